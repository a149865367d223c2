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
        """Summarises a metric's `[draws]` simulated values, and tests `observed` against them.

        `terms` is the mean magnitude of the terms that the metric sums. It scales the tolerance for ties.
        """
        mean, low, high, p_value = summarise_null(np.asarray(observed), simulated, np.asarray(terms))
        return cls(float(mean), float(low), float(high), float(p_value))


class Resampler:
    """A bootstrap over rows, or over groups if there are any.

    More than 1,000 of them are first merged into random buckets, which preserves the variance of sums.
    """

    def __init__(self, count: int, groups: np.ndarray | None):
        self._rng = np.random.default_rng(0)
        # The bootstrap draws units: groups, or rows if there are no groups. For speed, they are first dealt
        # at random into at most `_BUCKETS` buckets, and it draws whole buckets.
        self._unit_of_row = np.arange(count) if groups is None else groups
        num_units = int(self._unit_of_row.max()) + 1
        self._num_buckets = min(num_units, _BUCKETS)
        self._bucket_of_row = (self._rng.permutation(num_units) % self._num_buckets)[self._unit_of_row]

    @functools.cached_property
    def _draw_counts(self) -> np.ndarray:
        """`[draws, buckets]`: how often each bucket is drawn."""
        picked = self._rng.integers(self._num_buckets, size=(DRAWS, self._num_buckets))
        return np.array([np.bincount(draw, minlength=self._num_buckets) for draw in picked], np.float64)

    def _sum_by_bucket_and_bin(self, values: np.ndarray, bins: Binning) -> np.ndarray:
        flat_index = self._bucket_of_row * len(bins) + bins.index  # Into the result, `[buckets, bins]`.
        return np.bincount(flat_index, values, minlength=self._num_buckets * len(bins)).reshape(-1, len(bins))

    def bootstrap_sums(self, values: np.ndarray | None) -> np.ndarray:
        """Returns the sum of `values` in each bootstrap draw, or the row count if `values` is None."""
        return self._draw_counts @ np.bincount(self._bucket_of_row, values, minlength=self._num_buckets)

    def bootstrap_means(self, outcomes: Outcomes, values: np.ndarray) -> np.ndarray:
        """Returns the weighted mean of `values` in each bootstrap draw, `[draws]`."""
        return self.bootstrap_sums(outcomes.weighted(values)) / self.bootstrap_sums(outcomes.weights)

    def bootstrap_bin_gaps(self, outcomes: Outcomes, bins: Binning) -> np.ndarray:
        """Returns `[draws, bins]`: each bin's mean `probability - outcome`, times its share of the draw."""
        # How often each bucket of rows was drawn, `[draws, buckets]`, times its sums, `[buckets, bins]`.
        residual_sums = self._draw_counts @ self._sum_by_bucket_and_bin(outcomes.weighted_residuals, bins)
        return (
            residual_sums / self.bootstrap_sums(outcomes.weights)[:, None]
        )  # Divides by each draw's total weight.

    @functools.cached_property
    def _multipliers(self) -> tuple[np.ndarray, np.ndarray]:
        """The wild bootstrap's noise: a random sign per row `[N]`, and `[draws, buckets]` normal draws.

        Each row is multiplied by its sign and its bucket's normal draw. The rows of a group share a sign. The
        signs keep unrelated rows uncorrelated, although those in one bucket share a normal draw.
        """
        rng = np.random.default_rng(1)
        signs = rng.choice([-1.0, 1.0], self._unit_of_row.max() + 1)[self._unit_of_row]
        return signs, rng.standard_normal((DRAWS, self._num_buckets))

    def multiplier_sums(self, values: np.ndarray, bins: Binning) -> np.ndarray:
        """Returns `[draws, bins]` multiplier-bootstrap sums: each group's values times a normal draw."""
        signs, normal_draws = self._multipliers
        return normal_draws @ self._sum_by_bucket_and_bin(signs * values, bins)


def redrawn_excess(sums: BinSums, draws: int) -> np.ndarray:
    """Simulates each cell's summed residuals under perfect calibration, `[draws, cells]`.

    A cell is a bin narrow enough to treat its rows as having one probability, so its hits are binomial.
    `sums` holds each cell's number of rows, its hits, and its excess: the sum of `probability - outcome`.
    """
    row_counts = np.asarray(sums.size, np.int64)
    expected_hits = np.asarray(sums.hits + sums.excess)  # The sum of the predicted probabilities.
    mean_probs = (expected_hits / np.maximum(row_counts, 1)).clip(0, 1)
    drawn_hits = np.random.default_rng(0).binomial(
        row_counts[:, None], mean_probs[:, None], (len(row_counts), draws)
    )
    return expected_hits - drawn_hits.T


def _python_fori_loop(start: int, stop: int, step: Callable, carry: tuple) -> tuple:
    """Runs the equivalent of `lax.fori_loop` in plain Python."""
    for index in range(start, stop):
        carry = step(index, carry)
    return carry


def smooth_error(
    probs: np.ndarray, residuals: np.ndarray, cells: int = CELLS, halvings: int = 20
) -> np.ndarray:
    """Computes SmoothECE for one or more sets of residuals.

    Args:
      probs: the predicted probabilities, `[N]`.
      residuals: weighted residuals divided by the total weight, `[..., N]`.
      cells: the number of grid cells on [0, 1].
      halvings: the number of bisection steps in the search for the bandwidth.

    Returns:
      The SmoothECE of each set, `[...]`.
    """
    position = probs * cells
    left = np.minimum(position.astype(np.intp), cells - 1)
    right_share = position - left

    def on_grid(residual_set: np.ndarray) -> np.ndarray:
        # Each residual is split linearly between the grid points on either side of its probability.
        return np.bincount(left, residual_set * (1 - right_share), cells + 1) + np.bincount(
            left + 1, residual_set * right_share, cells + 1
        )

    return np.asarray(
        smooth_ece_from_grid(
            grid=np.apply_along_axis(on_grid, -1, residuals),  # `[..., cells + 1]`
            repeat=_python_fori_loop,  # The bisection's loop. The default, `lax.fori_loop`, would use JAX.
            halvings=halvings,
        )
    )


class NullDraws:
    """Residuals simulated under the null hypothesis that the predicted probabilities are calibrated.

    They are summed in fine cells that nest in both the equal-width and the equal-mass bins, so one simulation
    serves every metric.
    """

    def __init__(self, outcomes: Outcomes, resampler: Resampler):
        self._outcomes = outcomes
        # To simulate a calibrated model quickly, the rows are pooled into narrow bins ("cells"), within which
        # they are treated as having one probability. Large data sets get narrower cells.
        self._grid_resolution = 256 if len(outcomes) < 100_000 else 512
        # The cells are those of an even grid, split further at the edges of both kinds of bin.
        grid = np.linspace(0, 1, self._grid_resolution + 1, dtype=np.float32)
        edges = np.unique(
            np.concatenate([grid, outcomes.equal_width_bins.edges, outcomes.equal_mass_bins.edges])
        )
        # `rounded` is the probabilities in float32, like the edges. The first edge is repeated, so that
        # probabilities of exactly 0 get their own cell.
        cells = Binning.of(outcomes.probs_float32, np.concatenate([edges[:1], edges]))
        # Three `[cells]` arrays: the total weight, the weighted hits, and the summed residuals ("excess").
        cell_weights, cell_hits, cell_excess = outcomes.bin_sums(cells)
        filled = np.asarray(cell_weights > 0)
        self._upper_edges = cells.edges[1:][filled]
        self._sums = BinSums(size=cell_weights[filled], hits=cell_hits[filled], excess=cell_excess[filled])
        # `_null_excess` is `[draws, cells]`: the simulated sum of the residuals in each non-empty cell.
        if outcomes.is_iid:
            self._null_excess = redrawn_excess(self._sums, DRAWS)
        else:
            # Redrawn labels would ignore label-dependent weights and correlation within groups. So multiply
            # the residuals, rescaled to a calibrated model's variance, by normal draws (a wild bootstrap).
            self._null_excess = resampler.multiplier_sums(outcomes.null_residuals(), cells)[:, filled]
        self._mean_abs_residual = float(np.abs(outcomes.weighted_residuals).sum() / outcomes.total_weight)

    def noise_floor(self, name: str) -> Floor:
        return Floor.of(*self.simulate(name), self._mean_abs_residual)

    def simulate(self, name: str) -> tuple[float, np.ndarray]:
        """Returns the binned metric `name` as observed, and as simulated for a calibrated model, `[draws]`.

        The simulation was run on narrow bins ("cells"), so these are first merged into the metric's own bins.
        """
        metric = BINNED[name]
        bins = self._outcomes.equal_mass_bins if metric.equal_mass else self._outcomes.equal_width_bins
        # A cell lies wholly in one bin, so its upper edge tells which.
        bin_of_cell = Binning.of(self._upper_edges, bins.edges).index
        cell_to_bin = np.eye(len(bins))[bin_of_cell]  # One-hot `[cells, bins]`, to add up each bin's cells.
        actual = BinSums(*(cell_sums @ cell_to_bin for cell_sums in self._sums))
        # `_null_excess` is each cell's simulated sum of `probability - outcome`, `[draws, cells]`.
        simulated = actual.with_excess(self._null_excess @ cell_to_bin)
        return float(metric.read(actual)), np.asarray(metric.read(simulated))

    def smooth_noise_floor(self) -> Floor:
        """Compares the observed SmoothECE with its values for a simulated calibrated model."""
        # Each narrow bin ("cell") acts as one row, at its mean probability. Its residual is `excess`, the sum
        # of `probability - outcome`, so `hits + excess` is its summed probability.
        mean_probs = np.asarray((self._sums.hits + self._sums.excess) / self._sums.size).clip(0, 1)
        # The observed residuals go first, so that they are smoothed in the same way as the simulated ones.
        residuals = (
            np.vstack([self._sums.excess, self._null_excess[:FEW_DRAWS]]) / self._outcomes.total_weight
        )
        # Smooth on the even grid that the cells were cut from, with 10 bisection steps to find the bandwidth.
        errors = smooth_error(mean_probs, residuals, cells=self._grid_resolution, halvings=10)
        # `terms` sets how close a simulated error must be to the observed one to tie with it in the p-value.
        return Floor.of(observed=errors[0], simulated=errors[1:], terms=self._mean_abs_residual)
