"""Plots of predictions. Each takes matplotlib axes, or makes new ones, and returns them."""

from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, NullFormatter

from adacal_jax import metrics
from adacal_jax.metrics.inputs import Inputs, TopLabel, measure, prepare

BLUE, RED, GREY = "#2b6cb0", "#c53030", "#718096"
PERCENT = FuncFormatter(lambda value, _: f"{100 * value:g}%")
_RARE = 0.05  # With most scores below this, the binary diagram has log axes.
_MOST_POINTS = 2000


def styled(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    if ax is None:
        import matplotlib.pyplot as plt  # Only on request: pyplot picks a backend and keeps global state.

        ax = plt.subplots(figsize=(4.5, 4), layout="constrained")[1]
    ax.set(xlabel=xlabel, ylabel=ylabel, axisbelow=True)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.25)
    return ax


def _in_percent(ax: Axes) -> Axes:
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PERCENT)
        axis.set_minor_formatter(NullFormatter())
    return ax


def _filled_bins(probs: Any, labels: Any, **options: Any) -> metrics.Reliability:
    """The bins that hold something, in NumPy, with their left edges."""
    bins = jax.device_get(metrics.reliability(probs, labels, **options))
    return metrics.Reliability(*(x[bins.count > 0] for x in bins._replace(edges=bins.edges[:-1])))


def _error_bars(bins: metrics.Reliability) -> np.ndarray:
    return np.maximum([bins.accuracy - bins.low, bins.high - bins.accuracy], 0)


def plot_reliability(
    probs: Any, labels: Any, *, ax: Axes | None = None, num_bins: int = 15, **options: Any
) -> Axes:
    """Accuracy against confidence by bin, with 95% intervals. `options` are the metrics' shared keywords."""
    bins = _filled_bins(probs, labels, num_bins=num_bins, **options)
    ax = styled(ax, "Confidence", "Accuracy")
    ax.bar(bins.edges, bins.accuracy, 1 / num_bins, align="edge", color=BLUE, alpha=0.25, edgecolor="white")
    ax.plot([0, 1], [0, 1], "--", color=GREY, linewidth=1, label="Calibrated")
    ax.errorbar(
        bins.confidence,
        bins.accuracy,
        _error_bars(bins),
        fmt="o",
        color=BLUE,
        ms=3.5,
        lw=1,
        label="Observed, 95% interval",
    )
    ax.set(xlim=(0, 1.01), ylim=(0, 1.01))
    ax.legend(loc="upper left", frameon=False, fontsize="small")
    return _in_percent(ax)


def plot_confidence_histogram(
    probs: Any, labels: Any, *, ax: Axes | None = None, num_bins: int = 15, **options: Any
) -> Axes:
    """The share of examples in each bin of confidence."""
    bins = _filled_bins(probs, labels, num_bins=num_bins, **options)
    ax = styled(ax, "Confidence", "Examples")
    ax.bar(
        bins.edges, bins.count / bins.count.sum(), 1 / num_bins, align="edge", color=GREY, edgecolor="white"
    )
    ax.set_xlim(0, 1.01)
    return _in_percent(ax)


def _top_label(_: Inputs, top: TopLabel) -> TopLabel:
    return top


def plot_risk_coverage(probs: Any, labels: Any, *, ax: Axes | None = None, **options: Any) -> Axes:
    """The error rate among the most confident examples, against their share. Ties are kept together."""
    top = jax.device_get(measure(_top_label, prepare(probs, labels, **options)))
    _, groups, sizes = np.unique(-top.confidence[top.mask], return_inverse=True, return_counts=True)
    kept, wrong = sizes.cumsum(), np.bincount(groups, ~top.correct[top.mask]).cumsum()
    shown = np.unique(np.linspace(0, len(kept) - 1, _MOST_POINTS).astype(int))
    ax = styled(ax, "Coverage: the most confident share", "Risk: errors among them")
    ax.plot(
        kept[shown] / kept[-1],
        (wrong / kept)[shown],
        color=BLUE,
        marker="o" if len(shown) < 30 else None,
        ms=3,
    )
    ax.set(xlim=(0, 1.01), ylim=(0, None))
    return _in_percent(ax)


def plot_binary_reliability(
    scores: Any, outcomes: Any, *, ax: Axes | None = None, num_bins: int = 15, mask: Any = None
) -> Axes:
    """The observed rate against P(positive) on equal-mass bins, on log axes where positives are rare."""
    bins = _filled_bins(scores, outcomes, num_bins=num_bins, mask=mask, top_label=True, equal_mass=True)
    ax = styled(ax, "Predicted probability", "Observed rate")
    x, y, low, high = np.asarray(bins.confidence), np.asarray(bins.accuracy), 0.0, 1.0
    if np.median(x) < _RARE:
        high = min(1.0, 1.5 * max(x.max(), float(bins.high.max())))
        low = max(min(x[x > 0].min(initial=high), y[y > 0].min(initial=high)) / 3, high * 1e-7)
        ax.set(xscale="log", yscale="log")
    none = (y == 0) & (low > 0)  # A log axis has no 0, so these sit on its floor.
    x, y = np.maximum(x, low), np.maximum(y, low)
    ax.plot([low, high], [low, high], "--", color=GREY, linewidth=1, label="Calibrated")
    ax.vlines(x, np.maximum(bins.low, low), bins.high, color=BLUE, linewidth=1)
    ax.plot(x[~none], y[~none], "o", color=BLUE, ms=3.5, clip_on=False, label="Observed, 95% interval")
    if none.any():
        ax.plot(x[none], y[none], "v", color=BLUE, ms=5, clip_on=False, label="No positives in the bin")
    ax.set(xlim=(low, high), ylim=(low, high))
    ax.legend(loc="upper left", frameon=False, fontsize="small")
    return _in_percent(ax)
