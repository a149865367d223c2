"""The released layout of `results.json`."""

FORMAT_VERSION = 1
