"""`UserError`, the subclass of `ValueError` that is raised for invalid input."""

from adacal_jax._io.errors import UserError

__all__ = ["UserError"]
