"""Text: loading a column of it, and tokenising it."""
