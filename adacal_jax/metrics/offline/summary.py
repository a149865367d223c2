"""The top-label metrics, with their noise floors and confidence intervals."""

import dataclasses

import numpy as np

from adacal_jax.metrics.bins import BINNED, BinSums
from adacal_jax.metrics.noise import (
    NoiseFloor,
    bias_corrected_interval,
    proportion_interval,
    summarise_null,
    wilson_interval,
)
from adacal_jax.metrics.offline.outcomes import Binning, Outcomes
from adacal_jax.metrics.offline.resampling import (
    SLOW_METRIC_DRAWS,
    NullDraws,
    Resampler,
    simulate_residual_sums,
    smooth_error,
)
from adacal_jax.metrics.offline.row_scores import RowScores
from adacal_jax.metrics.ranking import ThresholdCounts

Span = tuple[float, float]

_MAX_CURVE_POINTS = 2000
_MAX_SIMULATED_CELLS = 2_000_000


@dataclasses.dataclass(frozen=True, eq=False)
class MetricSet:
    """The top-label metrics by name: their values, 95% confidence intervals and noise floors."""

    values: dict[str, float]
    intervals: dict[str, Span]
    floors: dict[str, NoiseFloor]


def rate_interval(outcomes: Outcomes, resampler: Resampler) -> Span:
    """Returns a 95% confidence interval for the hit rate: Wilson's for i.i.d. rows, else bootstrap-based."""
    rate = np.asarray(min(outcomes.mean(outcomes.hits), 1.0))  # A weighted mean can round to just above 1.
    sample_size = np.asarray(outcomes.effective_sample_size)
    if outcomes.is_iid:
        low, high = wilson_interval(rate, sample_size)
    else:
        low, high = proportion_interval(rate, resampler.bootstrap_means(outcomes, outcomes.hits), sample_size)
    return float(low), float(high)


def mean_interval(outcomes: Outcomes, scores: np.ndarray, resampler: Resampler) -> Span:
    """Returns a 95% percentile bootstrap interval for the mean of per-row `scores`."""
    # One score that is not finite, such as an infinite NLL, makes both bounds infinite.
    resampled = (
        resampler.bootstrap_means(outcomes, scores) if np.isfinite(scores).all() else np.full(1, np.inf)
    )
    low, high = np.quantile(resampled, [0.025, 0.975], method="nearest")
    return low, high


def binned_intervals(outcomes: Outcomes, bins: Binning, resampler: Resampler, *names: str) -> dict[str, Span]:
    """Returns a bias-corrected bootstrap confidence interval for each binned metric in `names`."""
    # Each bin's mean `probability - outcome`, times its share of the weight.
    gaps = bins.sum(outcomes.weighted_residuals) / outcomes.total_weight
    resampled = resampler.bootstrap_bin_gaps(outcomes, bins)  # The same in each draw, `[draws, bins]`.
    sample_size = np.asarray(outcomes.effective_sample_size)
    filled = bins.sum(values=None) > 0  # The bins that hold any rows.
    estimates = {
        name: bias_corrected_interval(name, gaps[filled], resampled[:, filled], sample_size) for name in names
    }
    return {name: (float(low), float(high)) for name, (_, low, high) in estimates.items()}


def risk_coverage(curve: ThresholdCounts) -> tuple[np.ndarray, np.ndarray]:
    """Returns the coverage (fraction of rows kept) and risk (their error rate) at up to 2,000 thresholds."""
    covered = np.cumsum(curve.hits + curve.misses)  # The thresholds run from the highest confidence down.
    wrong = np.cumsum(curve.misses)
    plotted = np.unique(np.linspace(0, len(covered) - 1, _MAX_CURVE_POINTS).astype(int))
    return covered[plotted] / covered[-1], wrong[plotted] / covered[plotted]


def _classwise_floor(cells: BinSums, observed: float, outcomes: Outcomes) -> NoiseFloor:
    """Compares the `observed` classwise ECE with its values for a simulated calibrated model.

    `cells` holds `[K, bins]` sums, one for each class and bin of that class's probability (a "cell").

    Each cell's number of true labels is redrawn independently, from its mean probability.
    """
    num_classes, _ = cells.hits.shape
    filled = np.asarray(cells.size > 0)  # `size` is each cell's number of rows.
    filled_cells = BinSums(size=cells.size[filled], hits=cells.hits[filled], excess=cells.excess[filled])
    affordable_draws = int(np.clip(_MAX_SIMULATED_CELLS // filled.sum(), 10, SLOW_METRIC_DRAWS))
    # `[draws, cells]`: each cell's term of classwise ECE.
    cell_errors = np.abs(simulate_residual_sums(filled_cells, affordable_draws)) / (
        num_classes * outcomes.total_weight
    )
    simulated = cell_errors.sum(1)
    if affordable_draws < SLOW_METRIC_DRAWS:
        # There are too many cells to simulate every draw. But their sum is about normal, so sample from that.
        simulated = np.random.default_rng(0).normal(
            loc=simulated.mean(), scale=cell_errors.var(0, ddof=1).sum() ** 0.5, size=SLOW_METRIC_DRAWS
        )
    # Real cells are not independent, as a row has exactly one label. That scales the variance by K / (K - 1).
    widened = simulated.mean() + (simulated - simulated.mean()) * (num_classes / (num_classes - 1)) ** 0.5
    # The terms summed are about the size of the mean class probability, 1 / K.
    return summarise_null(observed, simulated=widened, tie_tolerance_scale=1 / num_classes)


def _per_row_losses(scored: RowScores) -> dict[str, np.ndarray]:
    return {"top_label_brier": (scored.top_label.probs - scored.top_label.hits) ** 2, **scored.losses}


def _point_estimates(scored: RowScores) -> dict[str, float]:
    """Returns each metric's value by name, without intervals or noise floors."""
    outcomes = scored.top_label  # Each row's top-1 confidence (`probs`), and whether it is correct (`hits`).
    equal_width_sums, equal_mass_sums = (
        outcomes.bin_sums(outcomes.equal_width_bins),
        outcomes.bin_sums(outcomes.equal_mass_bins),
    )
    curve, _ = outcomes.counts_by_threshold(outcomes.probs_float32)
    return {
        "count": len(outcomes),
        "accuracy": outcomes.mean(outcomes.hits),
        **{name: outcomes.mean(losses) for name, losses in _per_row_losses(scored).items()},
        **{
            name: float(metric.read(equal_mass_sums if metric.equal_mass else equal_width_sums))
            for name, metric in BINNED.items()
        },
        "aurc": float(curve.aurc()),
        # A residual is `weight * (confidence - correct)`. Dividing by the total weight turns sums into means.
        "smooth_ece": float(
            smooth_error(outcomes.probs, outcomes.weighted_residuals / outcomes.total_weight)
        ),
    }


def compute_metrics(scored: RowScores, resampler: Resampler) -> MetricSet:
    """Computes a report's metrics, with confidence intervals and noise floors for those that have them."""
    top = scored.top_label  # Each row's top-1 confidence, and whether the prediction is correct.
    null_draws = NullDraws(top, resampler)
    # A noise floor is the error that a calibrated model shows by chance. `confidence_balance` has none.
    floors = {name: null_draws.noise_floor(name) for name in BINNED if name != "confidence_balance"}
    floors["smooth_ece"] = null_draws.smooth_noise_floor()
    values = _point_estimates(scored) | {"noise_floor": floors["ece"].mean}
    if scored.cells is not None:  # `[K, bins]` sums by class and probability bin. Top-1-only data has none.
        # `excess` is the sum of `probability - outcome`. Sum over the bins, then average over the classes.
        values["classwise_ece"] = float(np.abs(scored.cells.excess).sum(1).mean() / top.total_weight)
        if top.is_iid:  # This floor draws binomial counts, which needs independent, unweighted rows.
            floors["classwise_ece"] = _classwise_floor(scored.cells, values["classwise_ece"], top)

    intervals = binned_intervals(
        top, top.equal_width_bins, resampler, "ece", "overconfidence_error", "underconfidence_error"
    )
    intervals |= binned_intervals(top, top.equal_mass_bins, resampler, "equal_mass_ece")
    intervals["accuracy"] = rate_interval(top, resampler)
    intervals |= {
        name: mean_interval(top, losses, resampler) for name, losses in _per_row_losses(scored).items()
    }
    return MetricSet(values, intervals, floors)
