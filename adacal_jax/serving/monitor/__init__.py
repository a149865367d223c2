"""Watching a deployed calibrator: drift, estimated performance, and observed performance by period."""
