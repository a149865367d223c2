"""Bootstrap resampling and simulation under perfect calibration, on aggregated rows for speed.

The seeds are fixed, so the same rows always give the same report.
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from adacal_jax.metrics.bins import BINNED, BinSums
from adacal_jax.metrics.noise import summarise_null
from adacal_jax.metrics.offline.outcomes import Binning, Outcomes
from adacal_jax.metrics.smoothing import CELLS, smooth_ece_from_grid

DRAWS = 1000
FEW_DRAWS = 200
_BUCKETS = 1000


@dataclasses.dataclass(frozen=True)
class Floor:
    """A metric's distribution under perfect calibration, with the fields of `metrics.NoiseFloor`."""

    mean: float
    low: float
    high: float
    p_value: float

    @classmethod
    def of(cls, observed: float, simulated: np.ndarray, terms: float) -> "Floor":
        """Summarises a metric's `simulated` values and tests `observed` against them (`summarise_null`)."""
        return cls(*map(float, summarise_null(np.asarray(observed), simulated, np.asarray(terms))))


class Resampler:
    """A bootstrap over rows, or over groups if there are any.

    More than 1,000 of them are first merged into random buckets, which preserves the variance of sums.
    """

    def __init__(self, count: int, groups: np.ndarray | None):
        self._rng = np.random.default_rng(0)
        self._units = np.arange(count) if groups is None else groups
        units = int(self._units.max()) + 1
        self._size = min(units, _BUCKETS)
        self._buckets = (self._rng.permutation(units) % self._size)[self._units]

    @functools.cached_property
    def _draw_counts(self) -> np.ndarray:
        """`[draws, buckets]`: how often each bucket is drawn."""
        picked = self._rng.integers(self._size, size=(DRAWS, self._size))
        picked += self._size * np.arange(DRAWS)[:, None]
        return np.bincount(picked.ravel(), minlength=picked.size).reshape(picked.shape).astype(np.float64)

    def _by_bucket(self, values: np.ndarray | None, bins: Binning) -> np.ndarray:
        return np.bincount(self._buckets * len(bins) + bins.index, values, self._size * len(bins)).reshape(
            self._size, -1
        )

    def sums(self, values: np.ndarray | None) -> np.ndarray:
        """Returns the sum of `values` in each bootstrap draw, or the row count if `values` is None."""
        return self._draw_counts @ np.bincount(self._buckets, values, self._size)

    def means(self, outcomes: Outcomes, values: np.ndarray) -> np.ndarray:
        """Returns the weighted mean of `values` in each bootstrap draw, `[draws]`."""
        return self.sums(outcomes.weighted(values)) / self.sums(outcomes.weights)

    def gaps(self, outcomes: Outcomes, bins: Binning) -> np.ndarray:
        """Returns bootstrap calibration gaps, `[draws, bins]`, each weighted by its share of the data."""
        return (
            self._draw_counts
            @ self._by_bucket(outcomes.residuals, bins)
            / self.sums(outcomes.weights)[:, None]
        )

    @functools.cached_property
    def _multipliers(self) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(1)
        signs = rng.choice([-1.0, 1.0], self._units.max() + 1)[self._units]
        return signs, rng.standard_normal((DRAWS, self._size))

    def multiplied(self, values: np.ndarray, bins: Binning) -> np.ndarray:
        """Returns `[draws, bins]` multiplier-bootstrap sums: each group's values times a normal draw."""
        signs, factors = self._multipliers
        return factors @ self._by_bucket(signs * values, bins)


def redrawn_excess(sums: BinSums, draws: int) -> np.ndarray:
    """Simulates each cell's summed residuals under perfect calibration, `[draws, cells]`.

    A cell is a bin narrow enough to treat its rows as having one probability, so its hits are binomial.
    """
    size = np.asarray(sums.size, np.int64)
    expected_hits = np.asarray(sums.hits + sums.excess)
    mean_probs = (expected_hits / np.maximum(size, 1)).clip(0, 1)
    return (
        expected_hits
        - np.random.default_rng(0).binomial(size[:, None], mean_probs[:, None], (len(size), draws)).T
    )


def _repeat(start: int, stop: int, step: Callable, carry: tuple) -> tuple:
    """Runs the equivalent of `lax.fori_loop` in plain Python."""
    for index in range(start, stop):
        carry = step(index, carry)
    return carry


def smooth_error(
    chances: np.ndarray, residuals: np.ndarray, cells: int = CELLS, halvings: int = 20
) -> np.ndarray:
    """Computes SmoothECE for one or more sets of residuals.

    Args:
      chances: the predicted probabilities, `[N]`.
      residuals: weighted residuals divided by the total weight, `[..., N]`.
      cells: the number of grid cells on [0, 1].
      halvings: the number of bisection steps in the search for the bandwidth.

    Returns:
      The SmoothECE of each set, `[...]`.
    """
    position = chances * cells
    left = np.minimum(position.astype(np.intp), cells - 1)
    frac = position - left

    def on_grid(row: np.ndarray) -> np.ndarray:
        return np.bincount(left, row * (1 - frac), cells + 1) + np.bincount(left + 1, row * frac, cells + 1)

    return np.asarray(smooth_ece_from_grid(np.apply_along_axis(on_grid, -1, residuals), _repeat, halvings))


class NullDraws:
    """Residuals simulated under the null hypothesis that the predicted probabilities are calibrated.

    They are summed in fine cells that nest in both the equal-width and the equal-mass bins, so one simulation
    serves every metric.
    """

    def __init__(self, outcomes: Outcomes, resampler: Resampler):
        self._outcomes = outcomes
        self._grid = 256 if len(outcomes) < 100_000 else 512
        steps = np.linspace(0, 1, self._grid + 1, dtype=np.float32)
        edges = np.unique(np.concatenate([steps, outcomes.equal_width.edges, outcomes.equal_mass.edges]))
        # The first edge is repeated, so that probabilities of exactly 0 get their own cell.
        cells = Binning.of(outcomes.rounded, np.concatenate([edges[:1], edges]))
        sums = outcomes.sums(cells)
        filled = np.asarray(sums.size > 0)
        self._upper_edges = cells.edges[1:][filled]
        self._sums = BinSums(*(x[filled] for x in sums))
        if outcomes.is_iid:
            self._excess = redrawn_excess(self._sums, DRAWS)
        else:  # Simulated labels would ignore label-dependent weights and correlation within groups.
            self._excess = resampler.multiplied(outcomes.null_residuals(), cells)[:, filled]
        self._mean_abs_residual = float(np.abs(outcomes.residuals).sum() / outcomes.total)

    def floor(self, name: str) -> Floor:
        """Returns the noise floor of the binned metric `name`."""
        return Floor.of(*self.simulate(name), self._mean_abs_residual)

    def simulate(self, name: str) -> tuple[float, np.ndarray]:
        """Returns the observed value of the binned metric `name`, and its `[draws]` simulated values."""
        metric = BINNED[name]
        bins = self._outcomes.equal_mass if metric.equal_mass else self._outcomes.equal_width
        merging = np.eye(len(bins))[np.searchsorted(bins.edges[1:-1], self._upper_edges)]
        sums = BinSums(*(x @ merging for x in self._sums))
        excess = self._excess @ merging
        hits = np.clip(sums.hits + sums.excess - excess, 0, sums.size)
        return float(metric.read(sums)), np.asarray(metric.read(BinSums(sums.size, hits, excess)))

    def smooth_floor(self) -> Floor:
        """Returns the noise floor of SmoothECE."""
        mean_probs = np.asarray((self._sums.hits + self._sums.excess) / self._sums.size).clip(0, 1)
        residuals = np.vstack([self._sums.excess, self._excess[:FEW_DRAWS]]) / self._outcomes.total
        errors = smooth_error(mean_probs, residuals, self._grid, halvings=10)
        return Floor.of(errors[0], errors[1:], self._mean_abs_residual)
