"""What `evaluate` does: read, analyse, save, render."""
