"""Inference: applying a trained network or a calibrator to new rows, and exporting them."""
