"""The monitor's plots over time."""

import math
from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from adacal_jax.reporting.rendering.drawing import BLUE, GREY, PERCENT, RED, styled
from adacal_jax.reporting.rendering.page import Picture, stacked_figure
from adacal_jax.serving.monitor.alarms import MIN_PSI
from adacal_jax.serving.monitor.series import Period
from adacal_jax.serving.monitor.summary import TITLES

_MAX_TICKS, _MAX_LINES = 6, 6


def _axes(periods: list[Period], title: str, alarms: list[bool], in_percent: bool) -> tuple[Figure, Axes]:
    """Returns axes with a position for each period, shaded where `alarms` is true."""
    figure, (ax,) = stacked_figure(3.0)
    styled(ax, xlabel="", ylabel="").set_title(title, loc="left", fontsize="medium", parse_math=False)
    ticks = range(0, len(periods), math.ceil(len(periods) / _MAX_TICKS))
    names = [periods[k].name.partition(" to ")[0][:16] for k in ticks]  # "rows 1 to 500" gives "rows 1".
    ax.set_xticks(ticks, names, rotation=30, ha="right", fontsize="small", parse_math=False)
    ax.set_xlim(-0.5, len(periods) - 0.5)
    for k in np.flatnonzero(alarms).tolist():
        ax.axvspan(k - 0.5, k + 0.5, color=RED, alpha=0.1, linewidth=0)
    if in_percent:
        ax.yaxis.set_major_formatter(PERCENT)
    return figure, ax


def _with_legend(caption: str, figure: Figure) -> Picture:
    legend = figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize="small")
    for text in legend.get_texts():
        text.set_parse_math(False)  # A "$" in a name must not start a formula.
    return Picture.of(name="", caption=caption, figure=figure)


def _mark_dots_and_crosses(
    ax: Axes, observed: list[float], under_label_shift: list[float], reference: float | None
) -> None:
    """Draws a dot for each period's observed value, and a cross for that under label shift. NaN is a gap."""
    if not np.isnan(observed).all():
        ax.plot(observed, "o", color="black", ms=3.5, label="Observed")
    if not np.isnan(under_label_shift).all():
        ax.plot(under_label_shift, "x", color=RED, label="If only the priors changed")
    if reference is not None:
        ax.axhline(reference, color=GREY, linestyle="--", linewidth=1, label="Reference")


def _metric_plot(periods: list[Period], metric: str, reference: float | None) -> Picture:
    """Plots a metric's estimated and observed values by period, with a line at its `reference` value."""
    figure, ax = _axes(
        periods,
        TITLES[metric],
        alarms=[period.miscalibrated for period in periods],
        in_percent=metric not in ("cost", "auroc"),
    )
    # NaN leaves a gap where a period lacks the metric.
    value, low, high = np.array([period.estimated.get(metric, (np.nan,) * 3) for period in periods]).T
    ax.vlines(range(len(periods)), low, high, color=BLUE, alpha=0.25, linewidth=min(8, 200 / len(periods)))
    ax.plot(value, ".-", color=BLUE, label="Estimated, 95% interval")
    _mark_dots_and_crosses(
        ax,
        observed=[period.observed.get(metric, np.nan) for period in periods],
        under_label_shift=[period.under_label_shift.get(metric, np.nan) for period in periods],
        reference=reference,
    )
    shading = " Shaded periods are miscalibrated." if any(period.miscalibrated for period in periods) else ""
    return _with_legend(f"{TITLES[metric]} by period.{shading}", figure)


def _drift_plot(periods: list[Period]) -> Picture:
    """Plots how far each distribution, such as the scores or an input column, is from the reference.

    Every period lists the same distributions in `changes`, in the same order. A change's `size` is its
    population stability index (PSI), except for the class priors, which are therefore left out.
    """
    psi_series = {
        change.name: [period.changes[k].size for period in periods]
        for k, change in enumerate(periods[0].changes)
        if not change.name.startswith("class priors")
    }
    # `period.drifted` names the distributions that raised an alarm. One for the class priors is not shaded.
    alarms = [any(name in psi_series for name in period.drifted) for period in periods]
    figure, ax = _axes(periods, "Drift from the reference (PSI)", alarms, in_percent=False)
    for name in sorted(psi_series, key=lambda name: -max(psi_series[name]))[:_MAX_LINES]:
        ax.plot(psi_series[name], ".-", label=name[:30])
    ax.axhline(MIN_PSI, color=GREY, linestyle="--", linewidth=1, label="Large enough to matter")
    ax.set_ylim(0, None)
    shading = " Shaded periods have drift in one of them." if any(alarms) else ""
    return _with_legend(
        f"The population stability index of the distributions that moved most.{shading} "
        "Class priors have their own test and plot.",
        figure,
    )


def _class_share_plot(periods: list[Period], class_name: str, reference_share: float) -> Picture:
    figure, ax = _axes(
        periods,
        f"Share of {class_name[:30]!r}",
        alarms=[bool(period.drifted) for period in periods],
        in_percent=True,
    )
    ax.plot(
        [period.mean_probabilities[class_name] for period in periods],
        ".-",
        color=BLUE,
        label="Mean probability",
    )
    _mark_dots_and_crosses(
        ax,
        observed=[period.observed_priors.get(class_name, np.nan) for period in periods],
        # Drawn as crosses. `priors` has the class shares estimated from the scores, assuming label shift.
        under_label_shift=[
            np.nan if period.contradicts_label_shift else period.priors[class_name] for period in periods
        ],
        reference=reference_share,
    )
    return _with_legend(
        f"How common {class_name!r} is. No cross is drawn where the scores contradict label shift.", figure
    )


def pictures(periods: list[Period], priors: dict[str, float], accuracy: float) -> Iterator[Picture]:
    """Draws the series. `priors` has the classes to draw, with their shares in the reference."""
    yield _drift_plot(periods)
    yield from (_class_share_plot(periods, name, share) for name, share in priors.items())
    for name in TITLES:  # A metric that is always 0 or absent gets no plot.
        if any(period.estimated[name].value for period in periods if name in period.estimated):
            yield _metric_plot(periods, name, accuracy if name == "accuracy" else None)
