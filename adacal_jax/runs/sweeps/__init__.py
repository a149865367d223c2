"""Sweeps: grids of runs in one folder, and the tables that compare them."""
