"""I/O utilities: errors, atomic writes, locks, safe loading of arrays, and reading and writing tables."""
