"""Datasets: where they come from, how they are split, and how they are augmented."""

from adacal_jax.data.dataset import Dataset

__all__ = ["Dataset"]
