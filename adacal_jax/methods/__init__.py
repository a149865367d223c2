"""The registry of training methods, and the building blocks for defining your own.

`METHODS` maps each built-in name to its `Method`. `THESIS` and `AUTO` are ready-made `Steering`s, which use
`controller.adaptive` and `controller.auto`. For a scalar strength with averaged weights, `AUTO` uses
`controller.forecast` instead.
"""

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
