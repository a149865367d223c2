"""Reading and writing tables.

To add a format, write a function that returns a `TableReader`, and list it in `opening.FORMATS`.
"""
