"""Reports: `Predictions` become typed `Results` in `analysis`, then text, plots and HTML in `rendering`."""
