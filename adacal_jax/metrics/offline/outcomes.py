"""Predicted probabilities with their binary outcomes: top-1 confidences, or a binary classifier's scores.

A report computes each metric once, so this package uses NumPy and compiles nothing. It shares its definitions
and formulas with `metrics`.
"""

import dataclasses
import functools

import numpy as np

from adacal_jax.metrics.bins import BinSums, equal_mass_ends
from adacal_jax.metrics.noise import effective_size, null_residual_scale, outcome_weights, wilson_interval
from adacal_jax.metrics.ranking import ThresholdCounts


@dataclasses.dataclass(frozen=True, eq=False)
class Binning:
    """Bin edges, and the bin that each row falls into."""

    edges: np.ndarray
    index: np.ndarray  # Each row's bin `(lo, hi]`.

    @classmethod
    def of(cls, values: np.ndarray, edges: np.ndarray) -> "Binning":
        """Assigns each value to a bin between `edges`."""
        return cls(edges, np.searchsorted(edges[1:-1], values))

    def __len__(self) -> int:
        return len(self.edges) - 1

    def sum(self, values: np.ndarray | None) -> np.ndarray:
        """Returns the sum of `values` in each bin, or the row counts if `values` is None."""
        return np.bincount(self.index, values, len(self))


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
    def total(self) -> float:
        """The sum of the weights, or the number of rows if there are none."""
        return len(self) if self.weights is None else float(self.weights.sum())

    def weighted(self, values: np.ndarray) -> np.ndarray:
        """Multiplies per-row `values` by the sample weights, if there are any."""
        return values if self.weights is None else self.weights * values

    def mean(self, values: np.ndarray) -> float:
        """Returns the weighted mean of per-row `values`."""
        return float(self.weighted(values).sum(dtype=np.float64) / self.total)

    def by_unit(self, values: np.ndarray) -> np.ndarray:
        """Sums `values` within each independent unit: each group, or each row if there are no groups."""
        return values if self.groups is None else np.bincount(self.groups, values)

    def take(self, rows: np.ndarray) -> "Outcomes":
        """Returns the selected rows, with their groups renumbered from 0."""
        weights = None if self.weights is None else self.weights[rows]
        groups = None if self.groups is None else np.unique(self.groups[rows], return_inverse=True)[1]
        return Outcomes(self.probs[rows], self.hits[rows], self.num_bins, weights, groups, self.correlation)

    @functools.cached_property
    def residuals(self) -> np.ndarray:
        """Each row's `weight * (probability - outcome)`."""
        return self.weighted(self.probs - self.hits)

    @functools.cached_property
    def rounded(self) -> np.ndarray:
        """The probabilities in float32. Binning uses these, as `metrics` does, so that 0.6 equals 9/15."""
        return self.probs.astype(np.float32)

    @functools.cached_property
    def equal_width(self) -> Binning:
        return Binning.of(self.rounded, (np.arange(self.num_bins + 1) / self.num_bins).astype(np.float32))

    @functools.cached_property
    def equal_mass(self) -> Binning:
        if self.weights is None:
            ordered = np.sort(self.rounded)
            ends = equal_mass_ends(np.asarray(len(self)), self.num_bins)
        else:
            order = np.argsort(self.rounded)
            ordered, cumulative = self.rounded[order], self.weights[order].cumsum()
            ends = np.minimum(
                1 + np.searchsorted(cumulative, equal_mass_ends(cumulative[-1], self.num_bins)), len(self)
            )
        return Binning.of(self.rounded, np.concatenate([[0], ordered[ends - 1], [1]], dtype=np.float32))

    def sums(self, bins: Binning) -> BinSums:
        """Returns each bin's total weight, weighted hits and summed residuals."""
        return BinSums(bins.sum(self.weights), bins.sum(self.weighted(self.hits)), bins.sum(self.residuals))

    def typical_weights(self, bins: Binning) -> tuple[np.ndarray, np.ndarray]:
        """Returns the typical sample weight of a hit and of a miss in each bin."""
        hits, misses = self.weighted(1.0 * self.hits), self.weighted(1.0 - self.hits)
        return outcome_weights(*map(bins.sum, (hits, hits**2, misses, misses**2)))

    def null_residuals(self) -> np.ndarray:
        """Returns the residuals, rescaled in each bin to the variance expected under perfect calibration."""
        bins = self.equal_mass
        variances = self.weighted(self.probs * (1 - self.probs))
        sums = map(bins.sum, (variances * (1 - self.probs), variances * self.probs, self.residuals**2))
        return self.residuals * null_residual_scale(*self.typical_weights(bins), *sums)[bins.index]

    @functools.cached_property
    def effective_units(self) -> float:
        """Kish's effective sample size, treating each group as one unit."""
        return effective_size(self.by_unit(self.weighted(np.ones(len(self)))))

    @functools.cached_property
    def correlation(self) -> float:
        """The correlation of residuals within a group. Every group informs it, not only the largest ones."""
        if self.pooled_correlation is not None or self.groups is None:
            return self.pooled_correlation or 0.0
        centred = self.probs - self.hits - np.mean(self.probs - self.hits)
        sizes, squares = np.bincount(self.groups), self.by_unit(centred**2)
        products = ((self.by_unit(centred) ** 2 - squares) / np.maximum(sizes, 1)).sum()
        pairs = (squares * (sizes - 1) / np.maximum(sizes, 1)).sum()
        return float(np.clip(products / pairs, 0, 1)) if pairs > 0 else 0.0

    def correlated_variance(self, deviations: np.ndarray) -> float:
        """Returns the variance of a sum of per-row terms with these signed standard deviations.

        It assumes `correlation` within every group. A variance from the groups' own sums is far too small
        when a few large groups happen to have small residuals.
        """
        independent = float(deviations @ deviations)
        return independent + self.correlation * (float((self.by_unit(deviations) ** 2).sum()) - independent)

    def design_effect(self) -> float:
        """The factor by which dependence within groups raises the variance of a sum of residuals."""
        if self.groups is None or not self.residuals.any():
            return 1.0
        centred = self.residuals - self.weighted(np.full(len(self), self.residuals.sum() / self.total))
        variance_ratio = (self.by_unit(centred) ** 2).sum() / max(centred @ centred, 1e-300)
        sizes = np.bincount(self.groups)
        if min(np.count_nonzero(self.by_unit(1.0 * side)) for side in (self.hits, ~self.hits)) < 10:
            return float(sizes @ sizes / len(self))  # Too few groups to estimate it: assume the worst case.
        deviations = self.weighted(np.sqrt(self.probs * (1 - self.probs)))
        modelled = self.correlated_variance(deviations) / max(deviations @ deviations, 1e-300)
        return max(1.0, float(variance_ratio), float(modelled))

    def standard_score(self, distance: float) -> float:
        """Converts `distance`, a sum of residuals, to a z-score under perfect calibration.

        It uses the square root of the Poisson deviance, to allow for the heavy tail of rare outcomes.
        """
        single_bin = Binning(np.array([0, 1]), np.zeros(len(self), np.intp))
        (hit,), (miss,) = self.typical_weights(single_bin)
        p = self.probs
        variances = self.weighted(self.probs * (1 - self.probs))
        variance = max(variances @ ((1 - p) * hit + p * miss), 1e-12)
        jump = max(variances @ (((1 - p) * hit) ** 2 + (p * miss) ** 2) / variance, min(hit, miss) / 2)
        effect = self.design_effect()
        return float(np.sqrt(2 * bennett_exponent(distance, variance * effect, jump * effect)))

    def diagram(self, bins: Binning) -> "Diagram":
        """Computes the reliability diagram, with Wilson intervals at each bin's effective sample size."""
        sums = self.sums(bins)
        filled = np.asarray(sums.size > 0)
        size, hits, excess = (np.asarray(x)[filled] for x in sums)
        hit_weight, miss_weight = (x[filled] for x in self.typical_weights(bins))
        observed = (hits / size).clip(0, 1)
        effective_n = size / ((1 - observed) * hit_weight + observed * miss_weight) / self.design_effect()
        predicted = (hits + excess) / size
        return Diagram(
            bins.edges[:-1][filled],
            size / size.sum(),
            predicted,
            observed,
            *wilson_interval(observed, effective_n),
        )

    def curve(self, scores: np.ndarray) -> tuple[ThresholdCounts, np.ndarray]:
        """Returns the hits and misses at each distinct score, highest first, and each row's index in them."""
        order = np.argsort(-scores)
        ordered, ranks = scores[order], np.zeros(len(self), np.intp)
        ranks[order[1:]] = (ordered[1:] != ordered[:-1]).cumsum()
        return ThresholdCounts(
            *(np.bincount(ranks, self.weighted(side)) for side in (self.hits, ~self.hits))
        ), ranks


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
    mean, excess = variance / np.square(jump), np.abs(distance) / jump
    return np.maximum((mean + excess) * np.log1p(excess / mean) - excess, 0)
