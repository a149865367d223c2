"""An exponential moving average (EMA) of the weights, whose window grows with the number of steps.

After step t the average moves 9 / (10 + t) of the way to the newest weights, which is an EMA with decay
(1 + t) / (10 + t). At any time it therefore covers about the last tenth of the steps so far
(polynomial-decay averaging; Shamir and Zhang, 2013). It helps most when the learning rate stays high.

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
    """Returns the EMA's step size (1 - decay) at optimiser step `step`, counted from 0."""
    return 9 / (10 + step)  # type: ignore[operator, return-value]


def update(average: ArrayTree, params: ArrayTree, step: ArrayLike) -> ArrayTree:
    """Updates the EMA after one optimiser step, as `average + 9 / (10 + step) * (params - average)`.

    Args:
      average: the EMA so far. Initialise it with the initial weights.
      params: the weights after the step, a pytree with the structure of `average`.
      step: the index of the optimiser step, counted from 0.

    Returns:
      The new EMA, with the structure and dtypes of `average`.
    """
    return jax.tree.map(
        lambda old, new: (old + rate(step) * jnp.subtract(new, old)).astype(jnp.result_type(old)),
        average,
        params,
    )


def of_one_batch(forward: Callable[[ArrayTree, T], ArrayTree], batch_stats: ArrayTree, batch: T) -> ArrayTree:
    """Returns the batch-norm statistics of one batch alone, without knowing the layers' momentum m.

    `forward(old, batch)` returns the updated running statistics, `m * old + (1 - m) * new`, where `new` is
    the batch's own statistic. Two calls solve for it:

        from_zero = forward(0, batch) = (1 - m) * new
        from_one  = forward(1, batch) = (1 - m) * new + m
        m = from_one - from_zero,  new = from_zero / (1 - m)
    """
    zeros, ones = jax.tree.map(jnp.zeros_like, batch_stats), jax.tree.map(jnp.ones_like, batch_stats)

    def batch_statistic(original: jax.Array, from_zero: jax.Array, from_one: jax.Array) -> jax.Array:
        if not jnp.issubdtype(original.dtype, jnp.floating):
            return original
        # Every element gives the same m. The one where `from_zero` is nearest 0 has least rounding error.
        momentum = (from_one - from_zero).ravel()[jnp.abs(from_zero).argmin()]
        step_size = 1 - momentum  # It is 0 if `forward` does not update this statistic, which is then kept.
        return jnp.where(step_size > 1e-6, from_zero / jnp.maximum(step_size, 1e-6), original)

    return jax.tree.map(batch_statistic, batch_stats, forward(zeros, batch), forward(ones, batch))


def mean_of(trees: Iterable[ArrayTree]) -> ArrayTree:
    """Returns the leaf-wise mean of pytrees that have the same structure, keeping the leaves' dtypes."""
    return jax.tree.map(
        lambda *leaves: (sum(leaves[1:], leaves[0]) / len(leaves)).astype(leaves[0].dtype), *trees
    )


def batch_statistics(
    forward: Callable[[ArrayTree, T], ArrayTree], batch_stats: ArrayTree, batches: Iterable[T]
) -> ArrayTree:
    """Recomputes batch norm's running statistics for averaged weights, as the mean over some batches.

    The statistics collected during training belong to the latest weights, and do not fit their average. This
    calls `forward` twice per batch, so that it does not need to know the layers' momentum.

    Args:
      forward: `(batch_stats, batch) -> batch_stats`, a forward pass in training mode with the averaged
        weights.
      batch_stats: the running statistics of the latest weights. Those that `forward` does not update are
        kept.
      batches: batches of training examples, about a thousand examples in total, without mixup or CutMix.

    Returns:
      The new statistics, with the structure of `batch_stats`.
    """
    return mean_of(of_one_batch(forward, batch_stats, batch) for batch in batches)
