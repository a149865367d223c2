"""The table of methods, and the parts from which to make your own."""

from adacal_jax.methods.method import Method, combine
from adacal_jax.methods.regularizers import Batch, Regularizer
from adacal_jax.methods.steering import AUTO, THESIS, Plan, Steering
from adacal_jax.methods.table import METHODS, get

__all__ = [
    "AUTO",
    "METHODS",
    "THESIS",
    "Batch",
    "Method",
    "Plan",
    "Regularizer",
    "Steering",
    "combine",
    "get",
]
