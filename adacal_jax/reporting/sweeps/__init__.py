"""Tables and figures that compare many runs."""
