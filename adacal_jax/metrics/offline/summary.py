"""The top-label metrics, with their noise floors and confidence intervals."""

import dataclasses

import numpy as np

from adacal_jax.metrics.bins import BINNED, BinSums
from adacal_jax.metrics.noise import GAP_SIGNS, bias_corrected_interval, proportion_interval, wilson_interval
from adacal_jax.metrics.offline.outcomes import Binning, Outcomes
from adacal_jax.metrics.offline.resampling import (
    FEW_DRAWS,
    Floor,
    NullDraws,
    Resampler,
    redrawn_excess,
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
    floors: dict[str, Floor]


def rate_interval(outcomes: Outcomes, resampler: Resampler) -> Span:
    """Returns a 95% confidence interval for the hit rate: Wilson's for i.i.d. rows, else bootstrap-based."""
    rate = np.asarray(min(outcomes.mean(outcomes.hits), 1.0))
    count = np.asarray(outcomes.effective_units)
    if outcomes.is_iid:
        low, high = wilson_interval(rate, count)
    else:
        low, high = proportion_interval(rate, resampler.means(outcomes, outcomes.hits), count)
    return float(low), float(high)


def mean_interval(outcomes: Outcomes, scores: np.ndarray, resampler: Resampler) -> Span:
    """Returns a 95% percentile bootstrap interval for the mean of per-row `scores`."""
    resampled = resampler.means(outcomes, scores) if np.isfinite(scores).all() else np.full(1, np.inf)
    low, high = np.quantile(resampled, [0.025, 0.975], method="nearest")
    return low, high


def binned_intervals(outcomes: Outcomes, bins: Binning, resampler: Resampler, *names: str) -> dict[str, Span]:
    """Returns a bias-corrected bootstrap confidence interval for each binned metric in `names`."""
    gaps, resampled = bins.sum(outcomes.residuals) / outcomes.total, resampler.gaps(outcomes, bins)
    count = np.asarray(outcomes.effective_units)
    filled = bins.sum(None) > 0
    estimates = {
        name: bias_corrected_interval(name, gaps[filled], resampled[:, filled], count) for name in names
    }
    return {name: (float(low), float(high)) for name, (_, low, high) in estimates.items()}


def risk_coverage(curve: ThresholdCounts) -> tuple[np.ndarray, np.ndarray]:
    """Returns the coverage (fraction of rows kept) and risk (their error rate) at up to 2,000 thresholds."""
    kept = np.cumsum(curve.hits + curve.misses)
    wrong = np.cumsum(curve.misses)
    shown = np.unique(np.linspace(0, len(kept) - 1, _MAX_CURVE_POINTS).astype(int))
    return kept[shown] / kept[-1], wrong[shown] / kept[shown]


def _classwise_floor(cells: BinSums, observed: float, outcomes: Outcomes) -> Floor:
    """Simulates the noise floor of classwise ECE.

    Cells are simulated independently. In real data each row has exactly one label, which makes the variance
    of their sum K / (K - 1) times larger, so the simulated spread is widened to match.
    """
    classes, filled = len(cells.size), np.asarray(cells.size > 0)
    draws = int(np.clip(_MAX_SIMULATED_CELLS // filled.sum(), 10, FEW_DRAWS))
    errors = np.abs(redrawn_excess(BinSums(*(x[filled] for x in cells)), draws)) / (classes * outcomes.total)
    totals = errors.sum(1)
    if draws < FEW_DRAWS:  # A sum over this many cells is approximately normal.
        totals = np.random.default_rng(0).normal(totals.mean(), errors.var(0, ddof=1).sum() ** 0.5, FEW_DRAWS)
    widened = totals.mean() + (totals - totals.mean()) * (classes / (classes - 1)) ** 0.5
    return Floor.of(observed, widened, 1 / classes)


def _per_row_losses(scored: RowScores) -> dict[str, np.ndarray]:
    return {"top_label_brier": (scored.top.probs - scored.top.hits) ** 2, **scored.losses}


def _point_estimates(scored: RowScores) -> dict[str, float]:
    """Returns each metric's value by name, without intervals or noise floors."""
    top = scored.top
    width_sums, mass_sums = top.sums(top.equal_width), top.sums(top.equal_mass)
    curve, _ = top.curve(top.rounded)
    return {
        "count": len(top),
        "accuracy": top.mean(top.hits),
        **{name: top.mean(losses) for name, losses in _per_row_losses(scored).items()},
        **{
            name: float(metric.read(mass_sums if metric.equal_mass else width_sums))
            for name, metric in BINNED.items()
        },
        "aurc": float(curve.aurc()),
        "smooth_ece": float(smooth_error(top.probs, top.residuals / top.total)),
    }


def compute_metrics(scored: RowScores, resampler: Resampler) -> MetricSet:
    """Computes a report's metrics, with confidence intervals and noise floors for those that have them."""
    top = scored.top
    null_draws = NullDraws(top, resampler)
    floors = {name: null_draws.floor(name) for name in BINNED if name != "confidence_balance"}
    floors["smooth_ece"] = null_draws.smooth_floor()
    values = _point_estimates(scored) | {"noise_floor": floors["ece"].mean}
    if scored.cells is not None:
        values["classwise_ece"] = float(np.abs(scored.cells.excess).sum(1).mean() / top.total)
        if top.is_iid:
            floors["classwise_ece"] = _classwise_floor(scored.cells, values["classwise_ece"], top)

    intervals = binned_intervals(
        top, top.equal_width, resampler, *(n for n in GAP_SIGNS if not BINNED[n].equal_mass)
    )
    intervals |= binned_intervals(top, top.equal_mass, resampler, "equal_mass_ece")
    intervals["accuracy"] = rate_interval(top, resampler)
    intervals |= {name: mean_interval(top, x, resampler) for name, x in _per_row_losses(scored).items()}
    return MetricSet(values, intervals, floors)
