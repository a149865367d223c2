"""Sums over confidence bins, and the errors that are read off them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from adacal_jax.metrics.inputs import TopLabel

BLOCK = 256  # Floats are added in blocks first: one long float32 sum drifts.
Z95 = 1.959963984540054
_NO_ERROR = 1e-6  # What float32 rounding can leave of an error of 0.


def equal_width_edges(num_bins: int) -> jax.Array:
    """The M + 1 edges m / M, rounded to float32."""
    return jnp.asarray((np.arange(num_bins + 1) / num_bins).astype(np.float32))


def equal_mass_edges(top: TopLabel, num_bins: int) -> jax.Array:
    """Edges that give the bins equal counts, the first bins taking the remainder."""
    ordered = jnp.sort(jnp.where(top.mask, top.confidence, 2.0))
    bins = jnp.arange(1, num_bins)
    ends = bins * (top.count // num_bins) + jnp.minimum(bins, top.count % num_bins)
    return jnp.concatenate([jnp.zeros(1, jnp.float32), ordered[ends - 1], jnp.ones(1, jnp.float32)])


def equal_width_index(values: jax.Array, num_bins: int) -> jax.Array:
    """The bin `(lo, hi]` of each value: find the nearest edge, then see on which side of it we are."""
    nearest = jnp.clip((values * num_bins + 0.5).astype(jnp.int32), 0, num_bins)
    return jnp.clip(nearest - (values <= equal_width_edges(num_bins)[nearest]), 0, num_bins - 1)


def sum_by_bin(top: TopLabel, edges: jax.Array, *columns: jax.Array) -> tuple[jax.Array, ...]:
    """Adds each `[N]` column up within the bins `(lo, hi]`. 0 falls in the first."""

    def blocks(x: jax.Array, fill: int) -> jax.Array:
        return jnp.pad(x, (0, -x.size % BLOCK), constant_values=fill).reshape(-1, BLOCK)

    confidence = blocks(jnp.where(top.mask, top.confidence, 2), 2)
    blocked = [blocks(lax.stop_gradient(column), 0) for column in columns]

    def one_bin(low: jax.Array, high: jax.Array) -> tuple[jax.Array, ...]:
        inside = (confidence > low) & (confidence <= high)
        # A masked sum: one-hot products would run in bfloat16 on a TPU.
        partial = lax.reduce(
            tuple(jnp.where(inside, column, 0) for column in blocked),
            tuple(np.zeros((), column.dtype) for column in blocked),
            lambda a, b: tuple(map(jnp.add, a, b)),
            (1,),
        )
        return tuple(x.sum() for x in partial)

    return jax.vmap(one_bin)(edges[:-1].at[0].set(-1), edges[1:])


class BinSums(NamedTuple):
    """Per bin: the examples, the right ones, and the sum of confidence - correct."""

    size: jax.Array
    hits: jax.Array
    excess: jax.Array

    @classmethod
    def of(cls, top: TopLabel, edges: jax.Array) -> "BinSums":
        hits = top.correct.astype(jnp.int32)
        return cls(*sum_by_bin(top, edges, jnp.ones_like(hits), hits, top.confidence - hits))

    @property
    def gaps(self) -> jax.Array:
        """conf(B) - acc(B) of equation 2.10; 0 for an empty bin."""
        return self.excess / jnp.maximum(self.size, 1)

    def ece(self) -> jax.Array:
        """Equation 2.11."""
        return jnp.abs(self.excess).sum() / self.size.sum()

    def overconfidence_error(self) -> jax.Array:
        """ECEOC of equation 4.2."""
        return jnp.maximum(self.excess, 0).sum() / self.size.sum()

    def underconfidence_error(self) -> jax.Array:
        """ECEUC of equation 4.2."""
        return jnp.maximum(-self.excess, 0).sum() / self.size.sum()

    def confidence_balance(self) -> jax.Array:
        """Equation 4.13."""
        over, under = self.overconfidence_error(), self.underconfidence_error()
        greater = jnp.maximum(over, under)
        return jnp.where(greater < _NO_ERROR, 1.0, jnp.minimum(over, under) / greater)

    def mce(self) -> jax.Array:
        return jnp.abs(self.gaps).max()

    def debiased_ece(self) -> jax.Array:
        accuracy = self.hits / jnp.maximum(self.size, 1)
        squares = self.gaps**2 - accuracy * (1 - accuracy) / jnp.maximum(self.size - 1, 1)
        total = jnp.where(self.size > 1, self.size * squares, 0).sum() / self.size.sum()
        return jnp.sqrt(jnp.maximum(total, 0))


def wilson_interval(hits: jax.Array, count: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Wilson's 95% interval for a proportion."""
    centre = (hits + Z95**2 / 2) / (count + Z95**2)
    half = Z95 * jnp.sqrt(hits / count * (count - hits) + Z95**2 / 4) / (count + Z95**2)
    return jnp.clip(centre - half, 0, hits / count), jnp.clip(centre + half, hits / count, 1)


class Reliability(NamedTuple):
    """What a reliability diagram draws. An empty bin has count 0, and NaN for the rest.

    Attributes:
      edges: `[M + 1]` bin edges.
      count: `[M]` examples in each bin.
      confidence: `[M]` mean confidence.
      accuracy: `[M]` share of right predictions.
      low, high: `[M]` Wilson 95% interval of the accuracy.
    """

    edges: jax.Array
    count: jax.Array  # type: ignore[assignment]
    confidence: jax.Array
    accuracy: jax.Array
    low: jax.Array
    high: jax.Array

    @classmethod
    def of(cls, top: TopLabel, edges: jax.Array) -> "Reliability":
        right = top.correct.astype(jnp.int32)
        count, hits, confidence = sum_by_bin(top, edges, jnp.ones_like(right), right, top.confidence)
        return cls(edges, count, confidence / count, hits / count, *wilson_interval(hits, count))
