"""Plumbing: errors, atomic writes, locks, safe arrays, and tables in and out."""
