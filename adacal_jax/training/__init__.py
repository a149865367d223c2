"""The train step, the loop around it, sharding and checkpoints. Nothing here names a method."""
