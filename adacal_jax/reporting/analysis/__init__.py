"""From `Predictions` to `Results`. Nothing here writes a file or draws a plot."""
