"""Tables in and out. A new format is a function that returns a `Table`, and a row of `opening.FORMATS`."""
