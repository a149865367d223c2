"""Confidence bins, per-bin sums, and the calibration errors that are computed from those sums. In `BinSums`,
`size` is each bin's number of examples, `hits` its correct ones, and `excess` its sum of the residuals
`confidence - correct`. Equation numbers are those of Pearce's thesis.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from adacal_jax.metrics.inputs import EitherArray, TopPredictions
from adacal_jax.metrics.noise import effective_bin_size, hit_and_miss_weights, wilson_interval

# One long float32 sum would accumulate rounding error, and XLA unrolls a short one.
_BLOCK_ROWS = 32
_EPSILON = 1e-6  # A calibration error below this is float32 rounding, and is treated as 0.


def equal_width_edges(num_bins: int, xp: ModuleType = jnp) -> EitherArray:
    """Returns the `[M + 1]` edges m / M of M equal-width bins, rounded to float32, as an array of `xp`."""
    return xp.asarray((np.arange(num_bins + 1) / num_bins).astype(np.float32))


def _equal_mass_ends(total: EitherArray, num_bins: int) -> EitherArray:
    """Returns the `[M - 1]` cumulative counts at which equal-mass bins end, for `total` sorted examples.

    The first bins take one extra example each, and the last bin, which ends at `total`, is omitted. So 11
    examples in 3 bins give `[4, 8]`.
    """
    bins_so_far = np.arange(1, num_bins, dtype=np.int32)
    extras_so_far = total.__array_namespace__().minimum(bins_so_far, total % num_bins)
    return bins_so_far * (total // num_bins) + extras_so_far


def equal_mass_edges(
    values: EitherArray, mask: EitherArray, weights: EitherArray | None, num_bins: int
) -> EitherArray:
    """Returns the `[M + 1]` edges of bins with equal counts. Any remainder goes to the first bins.

    `values` are `[N]` float32 probabilities. A row of weight w counts as w examples, so `weights` must have
    been scaled by `weights_as_counts`.
    """
    xp = values.__array_namespace__()
    values = xp.where(mask, values, 2.0)  # Above 1, so masked rows sort last.
    if weights is None:
        ordered = xp.sort(values)
        ends = _equal_mass_ends(mask.sum(), num_bins)  # How many sorted rows precede each inner edge.
    else:
        order = xp.argsort(values)
        ordered, cumulative = values[order], weights[order].cumsum()
        # The number of sorted rows that it takes to reach the cumulative weight at which each bin ends.
        ends = 1 + xp.searchsorted(cumulative, _equal_mass_ends(cumulative[-1], num_bins))
        ends = xp.minimum(ends, mask.sum())  # Stop before the masked rows.
    # The outer edges are 0 and 1. Each inner edge is the largest value in the bin that it ends.
    return xp.concatenate([xp.zeros(1, xp.float32), ordered[ends - 1], xp.ones(1, xp.float32)])


def equal_width_index(values: EitherArray, num_bins: int) -> EitherArray:
    """Returns the index of the equal-width bin `(lo, hi]` that holds each float32 value.

    This is `ceil(value * num_bins) - 1`, except that the product can round a value on an edge into the wrong
    bin. So each value is compared with its nearest edge instead.
    """
    xp = values.__array_namespace__()
    nearest_edge = xp.clip((values * num_bins + 0.5).astype(xp.int32), 0, num_bins)
    at_or_below = values <= equal_width_edges(num_bins, xp)[nearest_edge]
    return xp.clip(nearest_edge - at_or_below, 0, num_bins - 1)  # Edge m lies between bins m - 1 and m.


def sum_by_bin(top: TopPredictions, edges: jax.Array, *columns: jax.Array) -> tuple[jax.Array, ...]:
    """A weighted histogram: sums each `[N]` column by the bin of `top.confidence`, into an `[M]` array.

    Bins are `(lo, hi]`, and a confidence of 0 falls in the first. Masked rows are left out, and the sums have
    no gradient. Rows are summed in short blocks first, because one long float32 sum would lose precision.
    """

    def in_blocks(column: jax.Array, fill: int) -> jax.Array:
        """Pads `[N]` with `fill` to a whole number of blocks, and reshapes it to `[blocks, 1, rows]`."""
        padding = -column.size % _BLOCK_ROWS
        return jnp.pad(column, (0, padding), constant_values=fill).reshape(-1, 1, _BLOCK_ROWS)

    above_all_bins = 2  # The confidence given to masked rows and to padding.
    confidence = in_blocks(jnp.where(top.mask, top.confidence, above_all_bins), fill=above_all_bins)
    low, high = edges[:-1].at[0].set(-1), edges[1:]  # The first bin starts below 0, so that it includes 0.
    is_in_bin = (confidence > low[None, :, None]) & (confidence <= high[None, :, None])  # [blocks, M, rows]
    binned_columns = tuple(
        jnp.where(is_in_bin, in_blocks(lax.stop_gradient(column), fill=0), 0) for column in columns
    )
    # This is `[column.sum(2) for column in binned_columns]` in one pass. Each result is `[blocks, M]`.
    # A matmul would run in bfloat16 on a TPU.
    block_sums = lax.reduce(
        binned_columns,
        init_values=tuple(np.zeros((), column.dtype) for column in columns),
        computation=lambda a, b: tuple(map(jnp.add, a, b)),
        dimensions=(2,),
    )
    return tuple(sums.sum(0) for sums in block_sums)


class BinSums(NamedTuple):
    """Weighted per-bin sums, from which every binned top-label metric is computed.

    The bins are on the last axis. The arrays may be JAX or NumPy arrays, so that the reports use the same
    definitions as the metrics.

    Attributes:
      size: the number of examples.
      hits: the number of correct predictions.
      excess: the sum of `confidence - correct`, which is `|B| * (conf(B) - acc(B))`.
    """

    size: EitherArray
    hits: EitherArray
    excess: EitherArray

    @classmethod
    def of(cls, top: TopPredictions, edges: jax.Array) -> "BinSums":
        """Returns the sums of the predictions `top` over the bins with the given edges."""
        correct = top.correct.astype(jnp.int32)
        size, hits, excess = sum_by_bin(
            top,
            edges,
            top.weighted(jnp.ones_like(correct)),
            top.weighted(correct),
            top.weighted(top.confidence - correct),
        )
        return cls(size, hits, excess)

    def with_simulated_outcomes(self, excess: EitherArray) -> "BinSums":
        """Returns the sums for the same confidences, but new outcomes whose residuals sum to `excess`."""
        confidence_sum = self.hits + self.excess
        return self._replace(
            hits=self._array_module.clip(confidence_sum - excess, 0, self.size), excess=excess
        )

    @property
    def _array_module(self) -> ModuleType:
        return self.excess.__array_namespace__()

    def _bin_means(self, sums: jax.Array) -> jax.Array:
        return sums / self._array_module.where(self.size > 0, self.size, 1)  # An empty bin gives 0.

    def ece(self) -> jax.Array:
        """Returns the expected calibration error (equation 2.11)."""
        return abs(self.excess).sum(-1) / self.size.sum(-1)

    def overconfidence_error(self) -> jax.Array:
        """Returns the part of ECE from overconfident bins (ECEOC in equation 4.2)."""
        return self._array_module.maximum(self.excess, 0).sum(-1) / self.size.sum(-1)

    def underconfidence_error(self) -> jax.Array:
        """Returns the part of ECE from underconfident bins (ECEUC in equation 4.2)."""
        return self._array_module.maximum(-self.excess, 0).sum(-1) / self.size.sum(-1)

    def confidence_balance(self) -> jax.Array:
        """Returns min / max of the over- and underconfidence errors, or 1 if both are 0 (equation 4.13)."""
        xp = self._array_module
        over = self.overconfidence_error()
        under = self.underconfidence_error()
        greater = xp.maximum(over, under)
        return xp.where(greater < _EPSILON, 1.0, xp.minimum(over, under) / xp.maximum(greater, _EPSILON))

    def mce(self) -> jax.Array:
        """Returns the largest absolute gap `|conf(B) - acc(B)|` of any bin (see equation 2.10)."""
        return abs(self._bin_means(self.excess)).max(-1)

    def debiased_ece(self) -> jax.Array:
        """Returns the root mean square of `confidence - accuracy` by bin, less its sampling variance."""
        xp = self._array_module
        gaps = self._bin_means(self.excess)
        accuracy = self._bin_means(self.hits)
        debiased_squares = gaps**2 - accuracy * (1 - accuracy) / xp.maximum(self.size - 1, 1)
        # A bin of one example has no estimate of its variance, and contributes 0.
        mean_square = xp.where(self.size > 1, self.size * debiased_squares, 0).sum(-1) / self.size.sum(-1)
        return xp.sqrt(xp.maximum(mean_square, 0))


class BinnedMetric(NamedTuple):
    """A binned metric: the function that computes it from `BinSums`, and whether it uses equal-mass bins."""

    read: Callable[[BinSums], jax.Array]
    equal_mass: bool = False


BINNED = {
    "ece": BinnedMetric(BinSums.ece),
    "overconfidence_error": BinnedMetric(BinSums.overconfidence_error),
    "underconfidence_error": BinnedMetric(BinSums.underconfidence_error),
    "confidence_balance": BinnedMetric(BinSums.confidence_balance),
    "mce": BinnedMetric(BinSums.mce),
    "equal_mass_ece": BinnedMetric(BinSums.ece, equal_mass=True),
    "debiased_ece": BinnedMetric(BinSums.debiased_ece, equal_mass=True),
}


def bin_edges(top: TopPredictions, num_bins: int, equal_mass: bool) -> jax.Array:
    """Returns the `[M + 1]` edges of equal-mass or equal-width bins."""
    if equal_mass:
        # The bins are cut at whole numbers of examples, so `with_counts` rescales any fractional weights
        # to sum to the effective sample size.
        return equal_mass_edges(top.confidence, top.mask, top.with_counts().weights, num_bins)
    return equal_width_edges(num_bins)


class Reliability(NamedTuple):
    """The per-bin statistics of a reliability diagram with M bins.

    An empty bin has a count of 0, and NaN for its other statistics.

    Attributes:
      edges: `[M + 1]` bin edges.
      count: `[M]` number of examples in each bin, or the sum of their weights.
      confidence: `[M]` mean confidence.
      accuracy: `[M]` fraction of correct predictions.
      low, high: `[M]` bounds of the 95% Wilson confidence interval for the accuracy.
    """

    edges: jax.Array
    count: jax.Array  # type: ignore[assignment]
    confidence: jax.Array
    accuracy: jax.Array
    low: jax.Array
    high: jax.Array

    @classmethod
    def of(cls, top: TopPredictions, edges: jax.Array) -> "Reliability":
        """Computes the statistics from validated predictions. `reliability` does so from raw arrays.

        Args:
          top: the top-1 confidence, correctness, mask and weight of each example.
          edges: `[M + 1]` bin edges.

        Returns:
          The statistics of the M bins.
        """
        correct = top.correct.astype(jnp.int32)
        size, hits, confidence_sum = sum_by_bin(
            top,
            edges,
            top.weighted(jnp.ones_like(correct)),
            top.weighted(correct),
            top.weighted(top.confidence),
        )
        accuracy = hits / size
        sample_size = size
        if top.weights is not None:  # Unequal weights make a bin's accuracy less precise.
            # Each bin's typical sample weight of a correct prediction, and of a wrong one.
            hit_weight, miss_weight = hit_and_miss_weights(
                partial(sum_by_bin, top, edges), top.correct, top.weights
            )
            sample_size = effective_bin_size(size, accuracy, hit_weight, miss_weight)
        low, high = wilson_interval(accuracy, sample_size)
        return cls(edges, count=size, confidence=confidence_sum / size, accuracy=accuracy, low=low, high=high)
