"""Datasets: where they come from, how they are split, and how they become the arrays that a network takes.

A run fits one `InputType` on its training data and saves it. Prediction encodes new data with the same
object. To add an input type, subclass `InputType` beside its loader, and list it in `registry.INPUT_TYPES`.
"""

from adacal_jax.data.dataset import Dataset

__all__ = ["Dataset"]
