"""A running average of the weights, whose horizon follows the run's length.

After step t the average moves 9 / (10 + t) of the way to the newest weights, so that at any time it spans
about the last tenth of the steps (Shamir and Zhang, 2013). It gains most under a learning rate that stays
high.

>>> average = update({"w": 0.0}, {"w": 1.0}, step=0)
>>> print(f"{average['w']:.1f}")
0.9
"""

from collections.abc import Callable, Iterable
from typing import TypeVar

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax.typing import ArrayLike

__all__ = ["batch_statistics", "update"]

T = TypeVar("T")


def rate(step: T) -> T:
    return 9 / (10 + step)  # type: ignore[operator, return-value]


def update(average: ArrayTree, params: ArrayTree, step: ArrayLike) -> ArrayTree:
    """The average after the optimiser's step number `step`, from 0. Start it at the first weights."""
    return jax.tree.map(
        lambda old, new: (old + rate(step) * jnp.subtract(new, old)).astype(jnp.result_type(old)),
        average,
        params,
    )


def of_one_batch(forward: Callable[[ArrayTree, T], ArrayTree], batch_stats: ArrayTree, batch: T) -> ArrayTree:
    """A running statistic becomes `m * old + (1 - m) * new`. Starting from 0 and from 1 tells m and `new`."""
    zeros, ones = (jax.tree.map(fill, batch_stats) for fill in (jnp.zeros_like, jnp.ones_like))

    def own(kept: jax.Array, from_zero: jax.Array, from_one: jax.Array) -> jax.Array:
        if not jnp.issubdtype(kept.dtype, jnp.floating):
            return kept
        taken = 1 - (from_one - from_zero).ravel()[jnp.abs(from_zero).argmin()]  # Where rounding costs least.
        return jnp.where(taken > 1e-6, from_zero / jnp.maximum(taken, 1e-6), kept)

    return jax.tree.map(own, batch_stats, forward(zeros, batch), forward(ones, batch))


def mean_of(trees: Iterable[ArrayTree]) -> ArrayTree:
    return jax.tree.map(
        lambda *leaves: (sum(leaves[1:], leaves[0]) / len(leaves)).astype(leaves[0].dtype), *trees
    )


def batch_statistics(
    forward: Callable[[ArrayTree, T], ArrayTree], batch_stats: ArrayTree, batches: Iterable[T]
) -> ArrayTree:
    """Batch norm's statistics measured anew, as averaged weights need them. The momentum need not be known.

    Args:
      forward: `(batch_stats, batch) -> batch_stats`, a pass in training mode with the averaged weights.
      batch_stats: the running statistics of the last weights. Those that `forward` does not move are kept.
      batches: about a thousand training examples, not mixed.
    """
    return mean_of(of_one_batch(forward, batch_stats, batch) for batch in batches)
