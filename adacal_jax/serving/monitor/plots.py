"""The monitor's plots over time."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from adacal_jax.reporting.rendering.drawing import BLUE, GREY, PERCENT, RED, styled
from adacal_jax.reporting.rendering.page import Picture, stacked
from adacal_jax.serving.monitor.alarms import MIN_PSI
from adacal_jax.serving.monitor.series import Period
from adacal_jax.serving.monitor.summary import TITLES

_MAX_TICKS, _MAX_LINES = 6, 6


def _axes(periods: list[Period], title: str, alarms: list[bool], in_percent: bool) -> tuple[Figure, Axes]:
    """Returns axes with a position for each period, shaded where `alarms` is true."""
    figure, (ax,) = stacked(3.0)
    styled(ax, "", "").set_title(title, loc="left", fontsize="medium", parse_math=False)
    ticks = range(0, len(periods), -(-len(periods) // _MAX_TICKS))
    names = [periods[k].name.partition(" to ")[0][:16] for k in ticks]
    ax.set_xticks(ticks, names, rotation=30, ha="right", fontsize="small", parse_math=False)
    ax.set_xlim(-0.5, len(periods) - 0.5)
    for k in np.flatnonzero(alarms).tolist():
        ax.axvspan(k - 0.5, k + 0.5, color=RED, alpha=0.1, linewidth=0)
    if in_percent:
        ax.yaxis.set_major_formatter(PERCENT)
    return figure, ax


def _picture(caption: str, figure: Figure) -> Picture:
    legend = figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize="small")
    for text in legend.get_texts():
        text.set_parse_math(False)
    return Picture.of("", caption, figure)


def _metric(periods: list[Period], name: str, reference: float | None) -> Picture:
    figure, ax = _axes(
        periods, TITLES[name], [x.miscalibrated for x in periods], name not in ("cost", "auroc")
    )
    value, low, high = np.array([x.estimated.get(name, (np.nan,) * 3) for x in periods]).T
    ax.vlines(range(len(periods)), low, high, color=BLUE, alpha=0.25, linewidth=min(8, 200 / len(periods)))
    ax.plot(value, ".-", color=BLUE, label="Estimated, 95% interval")
    if any(name in x.observed for x in periods):
        ax.plot([x.observed.get(name, np.nan) for x in periods], "o", color="black", ms=3.5, label="Observed")
    if any(name in x.under_label_shift for x in periods):
        shifted = [x.under_label_shift.get(name, np.nan) for x in periods]
        ax.plot(shifted, "x", color=RED, label="If only the priors changed")
    if reference is not None:
        ax.axhline(reference, color=GREY, linestyle="--", linewidth=1, label="Reference")
    shading = " Shaded periods are miscalibrated." if any(x.miscalibrated for x in periods) else ""
    return _picture(f"{TITLES[name]} by period.{shading}", figure)


def _drift(periods: list[Period]) -> Picture:
    sizes = {
        change.name: [x.changes[k].size for x in periods]
        for k, change in enumerate(periods[0].changes)
        if not change.name.startswith("class priors")
    }
    alarms = [any(name in sizes for name in x.drifted) for x in periods]
    figure, ax = _axes(periods, "Drift from the reference (PSI)", alarms, False)
    for name in sorted(sizes, key=lambda name: -max(sizes[name]))[:_MAX_LINES]:
        ax.plot(sizes[name], ".-", label=name[:30])
    ax.axhline(MIN_PSI, color=GREY, linestyle="--", linewidth=1, label="Large enough to matter")
    ax.set_ylim(0, None)
    shading = " Shaded periods have drift in one of them." if any(alarms) else ""
    return _picture(
        f"The population stability index of the distributions that moved most.{shading} "
        "Class priors have their own test and plot.",
        figure,
    )


def _share(periods: list[Period], name: str, reference: float) -> Picture:
    figure, ax = _axes(periods, f"Share of {name[:30]!r}", [bool(x.drifted) for x in periods], True)
    ax.plot([x.mean_probabilities[name] for x in periods], ".-", color=BLUE, label="Mean probability")
    priors = [np.nan if x.contradicts_label_shift else x.priors[name] for x in periods]
    ax.plot(priors, "x", color=RED, label="If only the priors changed")
    if any(x.labelled_rows for x in periods):
        observed = [x.observed_priors.get(name, np.nan) for x in periods]
        ax.plot(observed, "o", color="black", ms=3.5, label="Observed")
    ax.axhline(reference, color=GREY, linestyle="--", linewidth=1, label="Reference")
    return _picture(
        f"How common {name!r} is. No cross is drawn where the scores contradict label shift.", figure
    )


def pictures(periods: list[Period], priors: dict[str, float], accuracy: float) -> Iterator[Picture]:
    """Draws the series. `priors` has the classes to draw, with their shares in the reference."""
    yield _drift(periods)
    yield from (_share(periods, name, share) for name, share in priors.items())
    for name in TITLES:
        if any(x.estimated[name].value for x in periods if name in x.estimated):
            yield _metric(periods, name, accuracy if name == "accuracy" else None)
