"""Training in memory. `fit.set_up` and `fit.fit` are the entry points, and nothing here writes a file."""
