"""A run folder as it lies on disk: its file names, its records, and the migration of older ones."""
