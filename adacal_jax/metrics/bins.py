"""Sums over confidence bins, and the errors that are read off them."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from adacal_jax.metrics.inputs import EitherArray, TopLabel, as_counts
from adacal_jax.metrics.noise import outcome_weights, wilson_interval

BLOCK = 256  # Floats are added in blocks first: one long float32 sum drifts.
_NO_ERROR = 1e-6  # What float32 rounding can leave of an error of 0.


def equal_width_edges(num_bins: int) -> jax.Array:
    """The M + 1 edges m / M, rounded to float32."""
    return jnp.asarray((np.arange(num_bins + 1) / num_bins).astype(np.float32))


def equal_mass_ends(total: EitherArray, num_bins: int) -> EitherArray:
    """The count at which each bin but the last is full."""
    bins = np.arange(1, num_bins, dtype=np.int32)
    return bins * (total // num_bins) + total.__array_namespace__().minimum(bins, total % num_bins)


def equal_mass_edges(top: TopLabel, num_bins: int) -> jax.Array:
    """Edges that give the bins equal counts, the first bins taking the remainder."""
    confidence = jnp.where(top.mask, top.confidence, 2.0)
    if top.weights is None:
        ordered = jnp.sort(confidence)
        ends = equal_mass_ends(top.count, num_bins)
    else:
        ordered, counts = lax.sort_key_val(confidence, as_counts(top.weights))
        reached = counts.cumsum()
        ends = 1 + jnp.searchsorted(reached, equal_mass_ends(reached[-1], num_bins))
        ends = jnp.minimum(ends, top.count)
    return jnp.concatenate([jnp.zeros(1, jnp.float32), ordered[ends - 1], jnp.ones(1, jnp.float32)])


def equal_width_index(values: jax.Array, num_bins: int) -> jax.Array:
    """The bin `(lo, hi]` of each value: find the nearest edge, then see on which side of it we are."""
    nearest = jnp.clip((values * num_bins + 0.5).astype(jnp.int32), 0, num_bins)
    return jnp.clip(nearest - (values <= equal_width_edges(num_bins)[nearest]), 0, num_bins - 1)


def sum_by_bin(top: TopLabel, edges: jax.Array, *columns: jax.Array) -> tuple[jax.Array, ...]:
    """Adds each `[N]` column up within the bins `(lo, hi]`. 0 falls in the first."""

    def blocks(x: jax.Array, fill: int) -> jax.Array:
        """`[blocks, 1, BLOCK]`. The bins go on the middle axis, so that each block is read once for all."""
        return jnp.pad(x, (0, -x.size % BLOCK), constant_values=fill).reshape(-1, 1, BLOCK)

    confidence = blocks(jnp.where(top.mask, top.confidence, 2), 2)
    low, high = edges[:-1].at[0].set(-1), edges[1:]
    inside = (confidence > low[None, :, None]) & (confidence <= high[None, :, None])
    # A masked sum: one-hot products would run in bfloat16 on a TPU.
    partial = lax.reduce(
        tuple(jnp.where(inside, blocks(lax.stop_gradient(column), 0), 0) for column in columns),
        tuple(np.zeros((), column.dtype) for column in columns),
        lambda a, b: tuple(map(jnp.add, a, b)),
        (2,),
    )
    return tuple(x.sum(0) for x in partial)


class BinSums(NamedTuple):
    """Per bin: the examples, the right ones, and the sum of confidence - correct, each weighted.

    The bins are the last axis. The arrays may be JAX's or NumPy's, so reports share these definitions.
    """

    size: EitherArray
    hits: EitherArray
    excess: EitherArray

    @classmethod
    def of(cls, top: TopLabel, edges: jax.Array) -> "BinSums":
        hits = top.correct.astype(jnp.int32)
        return cls(
            *sum_by_bin(top, edges, *map(top.weighted, (jnp.ones_like(hits), hits, top.confidence - hits)))
        )

    @property
    def _xp(self) -> ModuleType:
        return self.excess.__array_namespace__()

    def _per_example(self, sums: jax.Array) -> jax.Array:
        return sums / self._xp.where(self.size > 0, self.size, 1)

    def ece(self) -> jax.Array:
        """Equation 2.11."""
        return abs(self.excess).sum(-1) / self.size.sum(-1)

    def overconfidence_error(self) -> jax.Array:
        """ECEOC of equation 4.2."""
        return self._xp.maximum(self.excess, 0).sum(-1) / self.size.sum(-1)

    def underconfidence_error(self) -> jax.Array:
        """ECEUC of equation 4.2."""
        return self._xp.maximum(-self.excess, 0).sum(-1) / self.size.sum(-1)

    def confidence_balance(self) -> jax.Array:
        """Equation 4.13."""
        xp = self._xp
        over = self.overconfidence_error()
        under = self.underconfidence_error()
        greater = xp.maximum(over, under)
        return xp.where(greater < _NO_ERROR, 1.0, xp.minimum(over, under) / xp.maximum(greater, _NO_ERROR))

    def mce(self) -> jax.Array:
        """The largest conf(B) - acc(B) of equation 2.10."""
        return abs(self._per_example(self.excess)).max(-1)

    def debiased_ece(self) -> jax.Array:
        xp = self._xp
        gaps = self._per_example(self.excess)
        accuracy = self._per_example(self.hits)
        squares = gaps**2 - accuracy * (1 - accuracy) / xp.maximum(self.size - 1, 1)
        total = xp.where(self.size > 1, self.size * squares, 0).sum(-1) / self.size.sum(-1)
        return xp.sqrt(xp.maximum(total, 0))


class Binned(NamedTuple):
    """How a binned metric is read off the sums, and whether its bins have equal mass."""

    read: Callable[[BinSums], jax.Array]
    equal_mass: bool = False


BINNED = {
    "ece": Binned(BinSums.ece),
    "overconfidence_error": Binned(BinSums.overconfidence_error),
    "underconfidence_error": Binned(BinSums.underconfidence_error),
    "confidence_balance": Binned(BinSums.confidence_balance),
    "mce": Binned(BinSums.mce),
    "equal_mass_ece": Binned(BinSums.ece, equal_mass=True),
    "debiased_ece": Binned(BinSums.debiased_ece, equal_mass=True),
}


def bin_edges(top: TopLabel, num_bins: int, equal_mass: bool) -> jax.Array:
    return equal_mass_edges(top, num_bins) if equal_mass else equal_width_edges(num_bins)


class Reliability(NamedTuple):
    """What a reliability diagram draws. An empty bin has count 0, and NaN for the rest.

    Attributes:
      edges: `[M + 1]` bin edges.
      count: `[M]` examples in each bin, or their summed weights.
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
        columns = map(top.weighted, (jnp.ones_like(right), right, top.confidence))
        size, hits, confidence = sum_by_bin(top, edges, *columns)
        accuracy, rows = hits / size, size
        if top.weights is not None:  # As many rows as would give the same variance without weights.
            hit_weight, miss_weight = outcome_weights_by_bin(top, edges)
            rows = size / ((1 - accuracy) * hit_weight + accuracy * miss_weight)
        return cls(edges, size, confidence / size, accuracy, *wilson_interval(accuracy, rows))


def outcome_weights_by_bin(top: TopLabel, edges: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The typical weight of a hit and of a miss in each bin."""
    weights = top.weighted(top.mask.astype(jnp.float32))
    hits, misses = weights * top.correct, weights * ~top.correct
    return outcome_weights(*sum_by_bin(top, edges, hits, hits * weights, misses, misses * weights))
