"""Tables: loading them, and encoding their columns as features."""
