"""From `Results` to console text, plots and HTML."""
