"""Bootstrap resampling and simulation under perfect calibration, on aggregated rows for speed. The bootstrap
draws whole "buckets": up to 1,000 random sets of rows, which never split a group. The simulation pools rows
into "cells": narrow probability bins. A residual is `probability - outcome`, and `excess` is their sum.

The seeds are fixed, so the same rows always give the same report.
"""

import functools

import numpy as np

from adacal_jax.metrics.bins import BINNED, BinSums
from adacal_jax.metrics.noise import NoiseFloor, summarise_null
from adacal_jax.metrics.offline.outcomes import Binning, Outcomes
from adacal_jax.metrics.smoothing import CELLS, smooth_ece_from_grid

DRAWS = 1000
SLOW_METRIC_DRAWS = 200  # For SmoothECE and classwise ECE.
_BUCKETS = 1000


class Resampler:
    """A bootstrap over rows, or over groups if there are any.

    More than 1,000 of them are first merged into random buckets, which preserves the variance of sums.
    """

    def __init__(self, count: int, groups: np.ndarray | None):
        self._rng = np.random.default_rng(0)
        # Without groups, each row is a group of its own. The groups are dealt at random into the buckets.
        self._group_of_row = np.arange(count) if groups is None else groups
        num_groups = int(self._group_of_row.max()) + 1
        self._num_buckets = min(num_groups, _BUCKETS)
        self._bucket_of_row = (self._rng.permutation(num_groups) % self._num_buckets)[self._group_of_row]

    @functools.cached_property
    def _times_drawn(self) -> np.ndarray:
        """`[draws, buckets]`: how often each bucket is drawn."""
        picked = self._rng.integers(self._num_buckets, size=(DRAWS, self._num_buckets))
        return np.array([np.bincount(draw, minlength=self._num_buckets) for draw in picked], np.float64)

    def _sum_by_bucket_and_bin(self, values: np.ndarray, bins: Binning) -> np.ndarray:
        flat_index = self._bucket_of_row * len(bins) + bins.index  # Into the result, `[buckets, bins]`.
        return np.bincount(flat_index, values, minlength=self._num_buckets * len(bins)).reshape(-1, len(bins))

    def bootstrap_sums(self, values: np.ndarray | None) -> np.ndarray:
        """Returns the sum of `values` in each bootstrap draw, or the row count if `values` is None."""
        return self._times_drawn @ np.bincount(self._bucket_of_row, values, minlength=self._num_buckets)

    def bootstrap_means(self, outcomes: Outcomes, values: np.ndarray) -> np.ndarray:
        """Returns the weighted mean of `values` in each bootstrap draw, `[draws]`."""
        return self.bootstrap_sums(outcomes.weighted(values)) / self.bootstrap_sums(outcomes.weights)

    def bootstrap_bin_gaps(self, outcomes: Outcomes, bins: Binning) -> np.ndarray:
        """Returns `[draws, bins]`: each bin's summed residuals in a draw, over the draw's total weight."""
        # `[draws, buckets] @ [buckets, bins]`
        residual_sums = self._times_drawn @ self._sum_by_bucket_and_bin(outcomes.weighted_residuals, bins)
        return residual_sums / self.bootstrap_sums(outcomes.weights)[:, None]

    @functools.cached_property
    def _multipliers(self) -> tuple[np.ndarray, np.ndarray]:
        """The noise that multiplies the residuals: `[N]` random signs, and `[draws, buckets]` normal draws.

        One normal draw per group would be slow, so a bucket shares one. A random sign for each group then
        keeps the groups of a bucket uncorrelated.
        """
        rng = np.random.default_rng(1)
        signs = rng.choice([-1.0, 1.0], self._group_of_row.max() + 1)[self._group_of_row]
        return signs, rng.standard_normal((DRAWS, self._num_buckets))

    def multiplier_sums(self, values: np.ndarray, bins: Binning) -> np.ndarray:
        """Returns `[draws, bins]` multiplier-bootstrap sums: each group's values times a normal draw."""
        signs, normal_draws = self._multipliers
        return normal_draws @ self._sum_by_bucket_and_bin(signs * values, bins)


def simulate_residual_sums(sums: BinSums, draws: int) -> np.ndarray:
    """Simulates each cell's summed residuals under perfect calibration, `[draws, cells]`.

    A cell is a bin narrow enough to treat its rows as having one probability, so its hits are binomial.
    """
    row_counts = np.asarray(sums.size, np.int64)
    expected_hits = np.asarray(sums.hits + sums.excess)  # The sum of the predicted probabilities.
    mean_probs = (expected_hits / np.maximum(row_counts, 1)).clip(0, 1)
    drawn_hits = np.random.default_rng(0).binomial(
        row_counts[:, None], mean_probs[:, None], (len(row_counts), draws)
    )
    return expected_hits - drawn_hits.T


def smooth_error(
    probs: np.ndarray, residuals: np.ndarray, resolution: int = CELLS, halvings: int = 20
) -> np.ndarray:
    """Computes SmoothECE for one or more sets of residuals.

    Args:
      probs: the predicted probabilities, `[N]`.
      residuals: weighted residuals divided by the total weight, `[..., N]`.
      resolution: the number of grid intervals on [0, 1].
      halvings: the number of bisection steps in the search for the bandwidth.

    Returns:
      The SmoothECE of each set, `[...]`.
    """
    position = probs * resolution
    left = np.minimum(position.astype(np.intp), resolution - 1)
    right_share = position - left

    def on_grid(residual_set: np.ndarray) -> np.ndarray:
        # Each residual is split linearly between the grid points on either side of its probability.
        return np.bincount(left, residual_set * (1 - right_share), resolution + 1) + np.bincount(
            left + 1, residual_set * right_share, resolution + 1
        )

    return np.asarray(smooth_ece_from_grid(np.apply_along_axis(on_grid, -1, residuals), halvings))


class NullDraws:
    """Residuals simulated under the null hypothesis that the predicted probabilities are calibrated.

    They are summed in fine cells that nest in both the equal-width and the equal-mass bins, so one simulation
    serves every metric.
    """

    def __init__(self, outcomes: Outcomes, resampler: Resampler):
        """Pools the rows into cells, and simulates each cell's summed residuals, `[draws, cells]`."""
        self._outcomes = outcomes
        # The cells are those of an even grid, split further at the edges of the metrics' two kinds of bin.
        self._grid_resolution = 256 if len(outcomes) < 100_000 else 512
        grid = np.linspace(0, 1, self._grid_resolution + 1, dtype=np.float32)
        edges = np.unique(
            np.concatenate([grid, outcomes.equal_width_bins.edges, outcomes.equal_mass_bins.edges])
        )
        # The first edge is repeated, so that probabilities of exactly 0 get their own cell.
        cells = Binning.of(outcomes.probs_float32, np.concatenate([edges[:1], edges]))
        size, hits, excess = outcomes.bin_sums(cells)
        filled = np.asarray(size > 0)
        self._upper_edges = cells.edges[1:][filled]
        self._cell_sums = BinSums(size[filled], hits[filled], excess[filled])
        if outcomes.is_iid:
            self._simulated_excess = simulate_residual_sums(self._cell_sums, DRAWS)
        else:
            # Redrawn labels would ignore label-dependent weights and correlation within groups. So multiply
            # the residuals, scaled to a calibrated model's variance, by normal noise, and sum them by cell.
            self._simulated_excess = resampler.multiplier_sums(outcomes.scaled_residuals(), cells)[:, filled]
        self._mean_abs_residual = float(np.abs(outcomes.weighted_residuals).sum() / outcomes.total_weight)

    def noise_floor(self, name: str) -> NoiseFloor:
        return summarise_null(*self.simulate(name), self._mean_abs_residual)

    def simulate(self, name: str) -> tuple[float, np.ndarray]:
        """Returns the binned metric `name` as observed, and as simulated for a calibrated model, `[draws]`.

        `__init__` ran the simulation on cells. This merges them into the metric's bins, and evaluates it.
        """
        metric = BINNED[name]
        bins = self._outcomes.equal_mass_bins if metric.equal_mass else self._outcomes.equal_width_bins
        # A cell lies wholly in one bin, so its upper edge tells which.
        bin_of_cell = Binning.of(self._upper_edges, bins.edges).index
        cell_to_bin = np.eye(len(bins))[bin_of_cell]  # One-hot `[cells, bins]`, to add up each bin's cells.
        observed = BinSums(*(field @ cell_to_bin for field in self._cell_sums))
        simulated = observed.with_simulated_outcomes(self._simulated_excess @ cell_to_bin)
        return float(metric.read(observed)), np.asarray(metric.read(simulated))

    def smooth_noise_floor(self) -> NoiseFloor:
        """Compares the observed SmoothECE with its values for a simulated calibrated model."""
        cell_weights, hits, excess = self._cell_sums
        mean_probs = np.asarray((hits + excess) / cell_weights).clip(0, 1)  # Each cell acts as one row.
        # The observed residuals go first, so that they are smoothed in the same way as the simulated ones.
        residuals = (
            np.vstack([excess, self._simulated_excess[:SLOW_METRIC_DRAWS]]) / self._outcomes.total_weight
        )
        errors = smooth_error(mean_probs, residuals, self._grid_resolution, halvings=10)
        return summarise_null(
            observed=errors[0], simulated=errors[1:], tie_tolerance_scale=self._mean_abs_residual
        )
