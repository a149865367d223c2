"""The error that bad input raises. It is a `ValueError`."""

from adacal_jax._io.errors import UserError

__all__ = ["UserError"]
