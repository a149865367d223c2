"""Probabilities of events, and whether they came about: top-1 confidences, or a binary score.

A report computes each figure once, so this package uses NumPy and compiles nothing. The definitions are those
of `metrics`, whose arithmetic it shares.
"""

import dataclasses
import functools

import numpy as np

from adacal_jax.metrics.bins import BinSums, equal_mass_ends
from adacal_jax.metrics.noise import null_residual_scale, outcome_weights, wilson_interval
from adacal_jax.metrics.ranking import ThresholdCounts


@dataclasses.dataclass(frozen=True, eq=False)
class Binning:
    edges: np.ndarray
    index: np.ndarray  # Each row's bin `(lo, hi]`.

    @classmethod
    def of(cls, values: np.ndarray, edges: np.ndarray) -> "Binning":
        return cls(edges, np.searchsorted(edges[1:-1], values))

    def __len__(self) -> int:
        return len(self.edges) - 1

    def sum(self, values: np.ndarray | None) -> np.ndarray:
        return np.bincount(self.index, values, len(self))


@dataclasses.dataclass(frozen=True, eq=False)
class Outcomes:
    """`weights` are as `metrics.inputs.weights_as_counts` gives them, and `groups` are numbers from 0."""

    probs: np.ndarray
    hits: np.ndarray
    num_bins: int
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.hits)

    @property
    def is_iid(self) -> bool:
        """The rows are independent, and weigh the same."""
        return self.weights is None and self.groups is None

    @functools.cached_property
    def total(self) -> float:
        return len(self) if self.weights is None else float(self.weights.sum())

    def weighted(self, values: np.ndarray) -> np.ndarray:
        return values if self.weights is None else self.weights * values

    def mean(self, values: np.ndarray) -> float:
        return float(self.weighted(values).sum(dtype=np.float64) / self.total)

    def by_unit(self, values: np.ndarray) -> np.ndarray:
        """Sums over what is independent: the groups, or else the rows."""
        return values if self.groups is None else np.bincount(self.groups, values)

    def take(self, rows: np.ndarray) -> "Outcomes":
        weights = None if self.weights is None else self.weights[rows]
        groups = None if self.groups is None else np.unique(self.groups[rows], return_inverse=True)[1]
        return Outcomes(self.probs[rows], self.hits[rows], self.num_bins, weights, groups)

    @functools.cached_property
    def residuals(self) -> np.ndarray:
        return self.weighted(self.probs - self.hits)

    @functools.cached_property
    def rounded(self) -> np.ndarray:
        """Bins are cut in float32, as `metrics` cuts them, so that 0.6 and 9/15 are the same."""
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
            ordered, reached = self.rounded[order], self.weights[order].cumsum()
            ends = np.minimum(
                1 + np.searchsorted(reached, equal_mass_ends(reached[-1], self.num_bins)), len(self)
            )
        return Binning.of(self.rounded, np.concatenate([[0], ordered[ends - 1], [1]], dtype=np.float32))

    def sums(self, bins: Binning) -> BinSums:
        return BinSums(bins.sum(self.weights), bins.sum(self.weighted(self.hits)), bins.sum(self.residuals))

    def typical_weights(self, bins: Binning) -> tuple[np.ndarray, np.ndarray]:
        """Those of a hit and of a miss, in each bin."""
        hits, misses = self.weighted(1.0 * self.hits), self.weighted(1.0 - self.hits)
        return outcome_weights(*map(bins.sum, (hits, hits**2, misses, misses**2)))

    def null_residuals(self) -> np.ndarray:
        """The residuals, rescaled to the variance that a calibrated model's would have in their bin."""
        bins = self.equal_mass
        spread = self.weighted(self.probs * (1 - self.probs))
        sums = map(bins.sum, (spread * (1 - self.probs), spread * self.probs, self.residuals**2))
        return self.residuals * null_residual_scale(*self.typical_weights(bins), *sums)[bins.index]

    def design_effect(self) -> float:
        """The factor by which dependence within groups raises the variance of a sum of residuals."""
        if self.groups is None or not self.residuals.any():
            return 1.0
        centred = self.residuals - self.weighted(np.full(len(self), self.residuals.sum() / self.total))
        squares = (self.by_unit(centred) ** 2).sum() / max(centred @ centred, 1e-300)
        sizes = np.bincount(self.groups)
        if min(np.count_nonzero(self.by_unit(1.0 * side)) for side in (self.hits, ~self.hits)) < 10:
            return float(sizes @ sizes / len(self))  # Too few groups to tell, so the most that it could be.
        return max(1.0, float(squares))

    def standard_score(self, distance: float) -> float:
        """How many deviations of a calibrated model's summed residuals `distance` is worth.

        It allows for the long tail of rare outcomes, by the root of a Poisson count's deviance.
        """
        whole = Binning(np.array([0, 1]), np.zeros(len(self), np.intp))
        (hit,), (miss,) = self.typical_weights(whole)
        p = self.probs
        spread = self.weighted(self.probs * (1 - self.probs))
        variance = max(spread @ ((1 - p) * hit + p * miss), 1e-12)
        jump = max(spread @ (((1 - p) * hit) ** 2 + (p * miss) ** 2) / variance, min(hit, miss) / 2)
        effect = self.design_effect()
        return float(np.sqrt(2 * bennett_exponent(distance, variance * effect, jump * effect)))

    def diagram(self, bins: Binning) -> "Diagram":
        sums = self.sums(bins)
        filled = np.asarray(sums.size > 0)
        size, hits, excess = (np.asarray(x)[filled] for x in sums)
        hit_weight, miss_weight = (x[filled] for x in self.typical_weights(bins))
        observed = (hits / size).clip(0, 1)
        rows = size / ((1 - observed) * hit_weight + observed * miss_weight) / self.design_effect()
        predicted = (hits + excess) / size
        return Diagram(
            bins.edges[:-1][filled], size / size.sum(), predicted, observed, *wilson_interval(observed, rows)
        )

    def curve(self, scores: np.ndarray) -> tuple[ThresholdCounts, np.ndarray]:
        """Hits and misses at each distinct score, from the highest down, and each row's place there."""
        order = np.argsort(-scores)
        ordered, places = scores[order], np.zeros(len(self), np.intp)
        places[order[1:]] = (ordered[1:] != ordered[:-1]).cumsum()
        return ThresholdCounts(
            *(np.bincount(places, self.weighted(side)) for side in (self.hits, ~self.hits))
        ), places


@dataclasses.dataclass(frozen=True, eq=False)
class Diagram:
    """What a reliability diagram draws, for each bin that holds something."""

    left: np.ndarray
    share: np.ndarray
    predicted: np.ndarray
    observed: np.ndarray
    low: np.ndarray
    high: np.ndarray


def bennett_exponent(
    distance: np.ndarray | float, variance: np.ndarray | float, jump: np.ndarray | float
) -> np.ndarray:
    """A sum of that variance, of terms up to `jump`, strays so far with a chance under exp(-result)."""
    mean, excess = variance / np.square(jump), np.abs(distance) / jump
    return np.maximum((mean + excess) * np.log1p(excess / mean) - excess, 0)
