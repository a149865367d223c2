"""What `predict` does: applying a calibrator or a run to new rows."""
