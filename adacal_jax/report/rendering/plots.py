"""Plots of predictions. Each takes matplotlib axes, or makes new ones, and returns them."""

from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike
from matplotlib.axes import Axes

from adacal_jax import metrics
from adacal_jax.metrics.arguments import prepare
from adacal_jax.metrics.measure import measure
from adacal_jax.metrics.offline.outcomes import Diagram
from adacal_jax.metrics.offline.summary import risk_coverage
from adacal_jax.metrics.ranking import ThresholdCounts, confidence_curve
from adacal_jax.report.rendering import drawing


def _diagram(probs: ArrayLike, labels: ArrayLike, **options: Any) -> Diagram:
    edges, count, *figures = map(np.asarray, metrics.reliability(probs, labels, **options))
    return Diagram(*(x[count > 0] for x in (edges[:-1], count / count.sum(), *figures)))


def plot_reliability(
    probs: ArrayLike, labels: ArrayLike, *, ax: Axes | None = None, num_bins: int = 15, **options: Any
) -> Axes:
    """Accuracy against confidence by bin, with 95% intervals. `options` are the metrics' shared keywords."""
    return drawing.draw_reliability(_diagram(probs, labels, num_bins=num_bins, **options), num_bins, ax)


def plot_confidence_histogram(
    probs: ArrayLike, labels: ArrayLike, *, ax: Axes | None = None, num_bins: int = 15, **options: Any
) -> Axes:
    """The share of examples in each bin of confidence."""
    return drawing.draw_shares(_diagram(probs, labels, num_bins=num_bins, **options), num_bins, ax)


def plot_risk_coverage(
    probs: ArrayLike, labels: ArrayLike, *, ax: Axes | None = None, **options: Any
) -> Axes:
    """The error rate among the most confident examples, against their share. Ties are kept together."""
    curve = jax.device_get(measure(confidence_curve, prepare(probs, labels, **options)))
    filled = curve.hits + curve.misses > 0
    return drawing.draw_risk_coverage(
        *risk_coverage(ThresholdCounts(*(x[filled].astype(np.float64) for x in curve))), ax
    )


def plot_binary_reliability(
    scores: ArrayLike,
    outcomes: ArrayLike,
    *,
    ax: Axes | None = None,
    num_bins: int = 15,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> Axes:
    """The observed rate against P(positive) on equal-mass bins, on log axes where positives are rare."""
    bins = _diagram(
        scores, outcomes, num_bins=num_bins, mask=mask, weights=weights, binary=True, equal_mass=True
    )
    return drawing.draw_rates(bins, drawing.shared_range([bins]), ax)
