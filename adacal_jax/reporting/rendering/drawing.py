"""Draws precomputed bins and curves on matplotlib axes."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.ticker import FuncFormatter, NullLocator

from adacal_jax.metrics.offline.outcomes import Diagram

BLUE, RED, GREY = "#2b6cb0", "#c53030", "#718096"
PERCENT = FuncFormatter(lambda value, _: f"{100 * value:g}%")
_DIAGONAL, _OBSERVED = "Perfect calibration", "Observed, 95% interval"
_RARE = 0.05  # With most scores below this, the binary diagram has log axes.


def styled(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    """Labels `ax` and applies the report's style. Creates new axes if `ax` is None."""
    if ax is None:
        import matplotlib.pyplot as plt  # Imported late: pyplot picks a backend and keeps global state.

        _, ax = plt.subplots(figsize=(4.5, 4), layout="constrained")
    ax.set(xlabel=xlabel, ylabel=ylabel, axisbelow=True)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.25)
    return ax


def add_legend(ax: Axes, loc: Literal["best", "upper left"] = "best") -> None:
    """Adds a legend if anything has a label."""
    handles, _ = ax.get_legend_handles_labels()
    if handles:
        for text in ax.legend(loc=loc, frameon=False, fontsize="small").get_texts():
            text.set_parse_math(False)  # A "$" in a name is not LaTeX.


def _finished(ax: Axes, legend: bool = True) -> Axes:
    """Adds any legend, formats the ticks of both axes as percentages, and returns `ax`."""
    if legend:
        add_legend(ax, "upper left")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PERCENT)
        axis.set_minor_locator(NullLocator())
    return ax


def _draw_diagonal(ax: Axes, limits: tuple[float, float]) -> None:
    if not any(line.get_label() == _DIAGONAL for line in ax.lines):  # Plots that share axes draw it once.
        ax.plot(limits, limits, "--", color=GREY, linewidth=1, label=_DIAGONAL)


def next_color(ax: Axes) -> str:
    """Returns the first of our colours that no line or bar on `ax` has yet."""
    used = [to_hex(line.get_color()) for line in ax.lines] + [
        to_hex(bar.get_facecolor()) for bar in ax.patches
    ]
    return next((color for color in (BLUE, RED, "#2f855a", "#b7791f", "#6b46c1") if color not in used), GREY)


def draw_reliability(
    bins: Diagram, num_bins: int, ax: Axes | None, label: str | None = None, color: str | None = None
) -> Axes:
    """Draws a top-label reliability diagram from equal-width bins, and returns the axes."""
    ax = styled(ax, "Confidence", "Accuracy")
    color = color or next_color(ax)
    if label is None:  # A labelled plot may share its axes, and bars would hide the other model's points.
        ax.bar(
            bins.left,
            bins.observed,
            width=1 / num_bins,
            align="edge",
            color=color,
            alpha=0.25,
            edgecolor="white",
        )
    _draw_diagonal(ax, (0, 1))
    # How far each confidence interval reaches below and above its point.
    errors = np.maximum([bins.observed - bins.low, bins.high - bins.observed], 0)
    ax.errorbar(
        bins.predicted,
        bins.observed,
        yerr=errors,
        fmt="o",
        color=color,
        ms=3.5,
        lw=1,
        label=label or _OBSERVED,
    )
    ax.set(xlim=(0, 1.01), ylim=(0, 1.01))
    return _finished(ax)


def draw_confidence_histogram(
    bins: Diagram, num_bins: int, ax: Axes | None, label: str | None = None, color: str | None = None
) -> Axes:
    """Draws the fraction of examples in each confidence bin, and returns the axes."""
    ax = styled(ax, "Confidence", "Examples")
    color = color or (next_color(ax) if label else GREY)
    ax.bar(
        bins.left,
        bins.share,
        width=1 / num_bins,
        align="edge",
        color=color,
        alpha=0.6,
        edgecolor="white",
        label=label,
    )
    ax.set_xlim(0, 1.01)
    return _finished(ax)


def draw_risk_coverage(
    coverage: np.ndarray,
    risk: np.ndarray,
    ax: Axes | None,
    label: str | None = None,
    color: str | None = None,
) -> Axes:
    ax = styled(
        ax, "Coverage (share answered, most confident first)", "Risk (error rate among those answered)"
    )
    ax.plot(
        coverage,
        risk,
        color=color or next_color(ax),
        marker="o" if len(risk) < 30 else None,  # Mark the points only if there are few.
        ms=3,
        label=label,
    )
    ax.autoscale(axis="y")  # An earlier curve on these axes has fixed the limits.
    ax.set(xlim=(0, 1.01), ylim=(0, None))
    return _finished(ax)


def shared_range(diagrams: Sequence[Diagram]) -> tuple[float, float]:
    """Returns axis limits that fit all the diagrams. For rare positives they start above 0, for log axes."""
    predicted = np.concatenate([bins.predicted for bins in diagrams])
    if np.median(predicted) >= _RARE:  # Positives are not rare.
        return 0.0, 1.0
    points = np.concatenate([predicted, *(bins.observed for bins in diagrams)])
    # Leave a margin above the confidence intervals, whose tops are `bins.high`, and below the lowest non-zero
    # point. Span at most seven decades.
    high = min(1.0, 1.5 * max(predicted.max(), *(bins.high.max() for bins in diagrams)))
    low = max(points[points > 0].min(initial=high) / 3, high * 1e-7)
    return low, high


def _widened_limits(ax: Axes, bins: Diagram, limits: tuple[float, float]) -> tuple[float, float]:
    """Widens the `limits` of `bins` to show the diagram that is already on `ax` too, on that one's scale."""
    (low, high), (earlier_low, earlier_high) = limits, ax.get_xlim()
    if ax.get_xscale() != "log":
        return 0, max(high, earlier_high)
    # A log axis cannot start at 0, so then go down to the lowest prediction.
    return min(low or bins.predicted.min(), earlier_low), max(high, earlier_high)


def draw_binary_reliability(
    bins: Diagram,
    limits: tuple[float, float],
    ax: Axes | None,
    label: str | None = None,
    color: str | None = None,
    legend: bool = True,
) -> Axes:
    """Draws a binary reliability diagram: the observed rate against the predicted probability.

    `limits` is the range of both axes, which are logarithmic if it starts above 0. If `ax` already has a
    diagram, the range is widened to show both, and the scale is kept.
    """
    ax = styled(ax, "Predicted probability", "Observed rate")
    color = color or next_color(ax)
    axis_min, axis_max = _widened_limits(ax, bins, limits) if ax.lines else limits
    is_log_scale = axis_min > 0
    if is_log_scale:
        ax.set(xscale="log", yscale="log")
    is_zero = (bins.observed == 0) & is_log_scale  # A log axis has no 0, so draw these at its limit.
    predicted = np.maximum(bins.predicted, axis_min)
    observed = np.maximum(bins.observed, axis_min)
    # Start the diagonal six decades early: a later diagram may lower the axis, but will not redraw it.
    _draw_diagonal(ax, (axis_min / 1e6, 1))
    # Each bin's confidence interval.
    ax.vlines(predicted, np.maximum(bins.low, axis_min), bins.high, color=color, linewidth=1)
    ax.plot(
        predicted[~is_zero],
        observed[~is_zero],
        "o",
        color=color,
        ms=3.5,
        clip_on=False,
        label=label or _OBSERVED,
    )
    if is_zero.any():
        ax.plot(
            predicted[is_zero],
            observed[is_zero],
            "v",
            color=color,
            ms=5,
            clip_on=False,
            label="No positives in the bin",
        )
    ax.set(xlim=(axis_min, axis_max), ylim=(axis_min, axis_max))
    return _finished(ax, legend)
