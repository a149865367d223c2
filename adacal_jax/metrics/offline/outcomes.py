"""Predicted probabilities with their binary outcomes: top-1 confidences, or a binary classifier's scores.

A report computes each metric once, so this package uses NumPy and compiles nothing. It shares its definitions
and formulas with `metrics`.
"""

import dataclasses
import functools

import numpy as np

from adacal_jax.metrics.bins import BinSums, equal_mass_edges, equal_width_edges, equal_width_index
from adacal_jax.metrics.noise import (
    effective_bin_size,
    effective_size,
    hit_and_miss_weights,
    null_residual_scale,
    wilson_interval,
)
from adacal_jax.metrics.ranking import ThresholdCounts


@dataclasses.dataclass(frozen=True, eq=False)
class Binning:
    """Bin edges, and the bin that each row falls into."""

    edges: np.ndarray
    index: np.ndarray  # Each row's bin `(lo, hi]`.

    @classmethod
    def of(cls, values: np.ndarray, edges: np.ndarray) -> "Binning":
        return cls(edges, np.searchsorted(edges[1:-1], values))

    def __len__(self) -> int:
        return len(self.edges) - 1

    def sum(self, values: np.ndarray | None) -> np.ndarray:
        """Returns the sum of `values` in each bin, or the row counts if `values` is None."""
        return np.bincount(self.index, values, len(self))

    def sum_columns(self, *columns: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(map(self.sum, columns))


@dataclasses.dataclass(frozen=True, eq=False)
class Outcomes:
    """Predicted probabilities of an event, and whether it occurred.

    Attributes:
      probs: the predicted probabilities, `[N]`.
      hits: whether the event occurred (a hit) or not (a miss), bool `[N]`.
      num_bins: the number of bins for binned metrics.
      weights: sample weights `[N]`, as scaled by `metrics.inputs.weights_as_counts`, or None.
      groups: group indices from 0, `[N]`, or None if the rows are independent.
      pooled_correlation: the `correlation` of the larger data set that these rows were taken from.
    """

    probs: np.ndarray
    hits: np.ndarray
    num_bins: int
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None
    pooled_correlation: float | None = None

    def __len__(self) -> int:
        return len(self.hits)

    @property
    def is_iid(self) -> bool:
        """Whether the rows are independent and equally weighted."""
        return self.weights is None and self.groups is None

    @functools.cached_property
    def total_weight(self) -> float:
        return len(self) if self.weights is None else float(self.weights.sum())

    @property
    def row_weights(self) -> np.ndarray:
        return self.weighted(np.ones(len(self)))

    def weighted(self, values: np.ndarray) -> np.ndarray:
        return values if self.weights is None else self.weights * values

    def mean(self, values: np.ndarray) -> float:
        return float(self.weighted(values).sum(dtype=np.float64) / self.total_weight)

    def sum_by_group(self, values: np.ndarray) -> np.ndarray:
        """Sums `values` within each independent unit: each group, or each row if there are no groups."""
        return values if self.groups is None else np.bincount(self.groups, values)

    def take(self, rows: np.ndarray) -> "Outcomes":
        """Returns the selected rows, with their groups renumbered from 0."""
        weights = None if self.weights is None else self.weights[rows]
        groups = None if self.groups is None else np.unique(self.groups[rows], return_inverse=True)[1]
        return Outcomes(
            self.probs[rows],
            self.hits[rows],
            self.num_bins,
            weights,
            groups,
            pooled_correlation=self.correlation,
        )

    @functools.cached_property
    def weighted_residuals(self) -> np.ndarray:
        """Each row's `weight * (probability - outcome)`."""
        return self.weighted(self.probs - self.hits)

    @functools.cached_property
    def probs_float32(self) -> np.ndarray:
        """The probabilities in float32. Binning uses these, as `metrics` does, so that 0.6 equals 9/15."""
        return self.probs.astype(np.float32)

    @functools.cached_property
    def equal_width_bins(self) -> Binning:
        index = equal_width_index(self.probs_float32, self.num_bins).astype(np.intp)
        return Binning(equal_width_edges(self.num_bins, np), index)

    @functools.cached_property
    def equal_mass_bins(self) -> Binning:
        """Bins that hold equal shares of the weight. Each inner edge is the last probability of its bin."""
        edges = equal_mass_edges(
            self.probs_float32, mask=np.ones(len(self), bool), weights=self.weights, num_bins=self.num_bins
        )
        return Binning.of(self.probs_float32, edges)

    def bin_sums(self, bins: Binning) -> BinSums:
        """Returns each bin's total weight, weighted hits and summed residuals."""
        return BinSums(
            size=bins.sum(self.weights),  # Without weights, it counts the rows.
            hits=bins.sum(self.weighted(self.hits)),
            excess=bins.sum(self.weighted_residuals),
        )

    def scaled_residuals(self) -> np.ndarray:
        """Returns the residuals, rescaled in each bin to the variance expected under perfect calibration."""
        bins = self.equal_mass_bins
        scale_by_bin = null_residual_scale(bins.sum_columns, self.probs, self.hits, self.row_weights)
        return self.weighted_residuals * scale_by_bin[bins.index]  # `index` is each row's bin.

    @functools.cached_property
    def effective_sample_size(self) -> float:
        """Kish's effective sample size, treating each group as one unit."""
        return effective_size(self.sum_by_group(self.row_weights))

    @functools.cached_property
    def correlation(self) -> float:
        """The intraclass correlation of the residuals, in [0, 1]: how alike the rows of one group are.

        Each group's sums are divided by its size, so that the largest groups do not dominate the estimate.
        """
        # A subset of the rows inherits the whole data set's estimate. Without groups the correlation is 0.
        if self.pooled_correlation is not None or self.groups is None:
            return self.pooled_correlation or 0.0
        centred = self.probs - self.hits - np.mean(self.probs - self.hits)
        group_sizes, squares = np.bincount(self.groups), self.sum_by_group(centred**2)
        # The sum of r_i r_j over a group's pairs of different rows is sum(r)^2 - sum(r^2).
        pair_products = ((self.sum_by_group(centred) ** 2 - squares) / np.maximum(group_sizes, 1)).sum()
        # If the group's residuals were all equal, that would be (size - 1) sum(r^2).
        max_pair_products = (squares * (group_sizes - 1) / np.maximum(group_sizes, 1)).sum()
        return float(np.clip(pair_products / max_pair_products, 0, 1)) if max_pair_products > 0 else 0.0

    def correlated_variance(self, deviations: np.ndarray) -> float:
        """Returns the variance of `sum(deviations * z)`, where each row has its own noise z of variance 1.

        The noise of two rows in one group correlates by `self.correlation`. A variance from the groups'
        observed sums would be far too small if a few large groups had small residuals.
        """
        independent = float(deviations @ deviations)
        fully_correlated = float((self.sum_by_group(deviations) ** 2).sum())
        return independent + self.correlation * (fully_correlated - independent)

    def design_effect(self) -> float:
        """Returns the variance of the summed residuals, divided by what it would be for independent rows.

        It is 1 without groups, and about m if each group is m copies of one row. It is the larger of two
        estimates: one measured from the groups' summed residuals, and one from the intraclass correlation.
        With too few groups for either, the rows of a group are assumed to be copies.
        """
        if self.groups is None or not self.weighted_residuals.any():
            return 1.0
        groups_with_hits = np.count_nonzero(self.sum_by_group(self.hits.astype(float)))
        groups_with_misses = np.count_nonzero(self.sum_by_group((~self.hits).astype(float)))
        if min(groups_with_hits, groups_with_misses) < 10:
            group_sizes = np.bincount(self.groups)
            return float(group_sizes @ group_sizes / len(self))  # The mean size of a row's group.
        mean_residual = self.weighted_residuals.sum() / self.total_weight
        centred = self.weighted_residuals - self.row_weights * mean_residual
        # Each estimate is a variance with groups, over the sum of squares `x @ x`, which is that without.
        measured = (self.sum_by_group(centred) ** 2).sum() / max(centred @ centred, 1e-300)
        row_stds = self.weighted(np.sqrt(self.probs * (1 - self.probs)))  # Bernoulli standard deviations.
        modelled = self.correlated_variance(row_stds) / max(row_stds @ row_stds, 1e-300)
        return max(1.0, float(measured), float(modelled))

    def standard_score(self, distance: float) -> float:
        """Returns how unlikely `distance`, a sum of residuals, is for a calibrated model, as a z-score >= 0.

        With many hits and misses this is about `|distance| / sqrt(variance)`. If one outcome is rare, the sum
        has a heavier tail than a normal, and that would overstate the evidence. So the tail is bounded by
        Bennett's inequality, as `exp(-h)`, and z is `sqrt(2 * h)`, where a normal has the same bound.
        """
        # The typical sample weights of a hit and of a miss. They are computed per bin, so use just one bin.
        single_bin = Binning(edges=np.array([0, 1]), index=np.zeros(len(self), np.intp))
        (hit_weight,), (miss_weight,) = hit_and_miss_weights(
            single_bin.sum_columns, self.hits, self.row_weights
        )
        p = self.probs
        residual_if_hit, residual_if_miss = (1 - p) * hit_weight, p * miss_weight  # Absolute values.
        # Without weights, E|residual|^k = p * (1 - p)^k + (1 - p) * p^k. Here p * (1 - p) is factored out.
        row_variances = self.weighted(p * (1 - p))
        variance = max(row_variances @ (residual_if_hit + residual_if_miss), 1e-12)
        third_absolute_moment = row_variances @ (residual_if_hit**2 + residual_if_miss**2)
        # Bennett's inequality needs the size of one term ("jump"), for which we take their ratio. The `max`
        # only matters if every p is 0 or 1, where both moments vanish.
        jump = max(third_absolute_moment / variance, min(hit_weight, miss_weight) / 2)
        # With groups, `design_effect` rows move as one term. That scales both its size and the variance.
        design_effect = self.design_effect()
        exponent = bennett_exponent(distance, variance * design_effect, jump * design_effect)
        return float(np.sqrt(2 * exponent))

    def diagram(self, bins: Binning) -> "Diagram":
        """Computes the reliability diagram, with Wilson intervals at each bin's effective sample size."""
        sums = self.bin_sums(bins)
        filled = np.asarray(sums.size > 0)
        size, hits, excess = sums.size[filled], sums.hits[filled], sums.excess[filled]
        # Each bin's typical sample weight of a hit, and of a miss. Both are 1 without weights.
        hit_weight, miss_weight = hit_and_miss_weights(bins.sum_columns, self.hits, self.row_weights)
        observed = (hits / size).clip(0, 1)
        sample_size = effective_bin_size(size, observed, hit_weight[filled], miss_weight[filled])
        low, high = wilson_interval(observed, sample_size / self.design_effect())  # Groups shrink it further.
        return Diagram(
            left=bins.edges[:-1][filled],
            share=size / size.sum(),
            predicted=(hits + excess) / size,  # `excess` is the summed probability less the hits.
            observed=observed,
            low=low,
            high=high,
        )

    def counts_by_threshold(self, scores: np.ndarray) -> tuple[ThresholdCounts, np.ndarray]:
        """Returns the summed weights of the hits and misses at each distinct score, and each row's rank.

        Both are ordered from the highest score, which has rank 0. Tied rows share a rank.
        """
        _, ranks = np.unique(-scores, return_inverse=True)
        counts = ThresholdCounts(
            hits=np.bincount(ranks, self.weighted(self.hits)),
            misses=np.bincount(ranks, self.weighted(~self.hits)),
        )
        return counts, ranks


@dataclasses.dataclass(frozen=True, eq=False)
class Diagram:
    """The data of a reliability diagram, with one entry per non-empty bin.

    Attributes:
      left: the bin's left edge.
      share: its fraction of the total weight.
      predicted: its mean predicted probability.
      observed: its observed frequency of hits.
      low: the lower end of the confidence interval for `observed`.
      high: the upper end of that interval.
    """

    left: np.ndarray
    share: np.ndarray
    predicted: np.ndarray
    observed: np.ndarray
    low: np.ndarray
    high: np.ndarray


def bennett_exponent(
    distance: np.ndarray | float, variance: np.ndarray | float, jump: np.ndarray | float
) -> np.ndarray:
    """Returns the exponent h in Bennett's inequality, `P(sum - mean >= |distance|) <= exp(-h)`.

    Args:
      distance: the deviation of a sum of independent terms from its mean.
      variance: the variance of the sum.
      jump: an upper bound on the size of one term.
    """
    # With the variance v and the distance t in units of `jump`, h = (v + t) * log(1 + t / v) - t.
    v, t = variance / np.square(jump), np.abs(distance) / jump
    return np.maximum((v + t) * np.log1p(t / v) - t, 0)  # Rounding could make it negative.
