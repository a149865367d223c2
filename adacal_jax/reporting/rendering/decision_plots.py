"""Plots for choosing a threshold: cost or net benefit by threshold, and error against the share answered."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import special

from adacal_jax.metrics.offline.outcomes import Binning, Outcomes
from adacal_jax.metrics.offline.summary import risk_coverage
from adacal_jax.reporting.rendering import drawing
from adacal_jax.reporting.rendering.page import Picture, stacked
from adacal_jax.reporting.results import Analysis

_RARE = 0.02  # With fewer positives, or a lower threshold, the axis of thresholds is logarithmic.


def _by_threshold(
    outcomes: Outcomes, marked: float | None, ylabel: str
) -> tuple[Axes, np.ndarray, np.ndarray, np.ndarray]:
    """Returns axes, thresholds, and the shares of all cases that are true and false positives at each."""
    lowest = min(x for x in (outcomes.mean(outcomes.hits), marked, 1) if x)
    _, (ax,) = stacked(4.2)
    drawing.styled(ax, "Threshold on the calibrated probability", ylabel)
    thresholds = np.linspace(0.002, 0.998, 250)
    if lowest < _RARE:
        thresholds = special.expit(np.linspace(special.logit(lowest / 10), 5, 250))
        ax.set_xscale("log")
    ax.xaxis.set_major_formatter(drawing.PERCENT)
    bins = Binning.of(outcomes.probs, np.concatenate([[0], thresholds, [1]]))
    true, false = (
        bins.sum(outcomes.weighted(1.0 * side))[::-1].cumsum()[::-1][1:] / outcomes.total
        for side in (outcomes.hits, ~outcomes.hits)
    )
    if marked:
        ax.axvline(marked, color=drawing.RED, linewidth=1, label="The rule")
    return ax, thresholds, true, false


def _cost(outcomes: Outcomes, costs: np.ndarray, marked: float | None) -> tuple[Axes, str]:
    """Plots the cost by threshold. `costs` is 2 by 2, with the negative class first."""
    ax, thresholds, true, false = _by_threshold(outcomes, marked, "Cost per 1,000")
    rate = outcomes.mean(outcomes.hits)
    shares = np.array([[1 - rate - false, false], [rate - true, true]])
    ax.plot(thresholds, 1000 * np.tensordot(costs, shares), color=drawing.BLUE, label="Observed cost")
    return ax, "The cost if every case above a threshold is called positive, and none is referred."


def _net_benefit(outcomes: Outcomes, marked: float | None) -> tuple[Axes, str]:
    ax, thresholds, true, false = _by_threshold(outcomes, marked, "Net benefit per 1,000")
    rate, odds = outcomes.mean(outcomes.hits), thresholds / (1 - thresholds)
    ax.plot(thresholds, 1000 * (true - false * odds), color=drawing.BLUE, label="The model")
    ax.plot(
        thresholds,
        1000 * (rate - (1 - rate) * odds),
        "--",
        color=drawing.GREY,
        linewidth=1,
        label="All positive",
    )
    ax.axhline(0, color=drawing.GREY, linewidth=1, label="None positive")
    ax.set_ylim(-100 * max(rate, 1e-6), 1300 * max(rate, 1e-6))
    return ax, (
        "Net benefit: true positives, minus false positives weighted by the threshold's odds. "
        "The model is useful where it is above both grey lines."
    )


def _threshold_picture(analysis: Analysis) -> Picture:
    scored, decision = analysis.shipped, analysis.decision
    has_one_threshold = decision and decision.kind != "max_error" and not decision.outcome.referred
    marked = decision.threshold if decision and has_one_threshold else None
    if decision and decision.costs:
        step = 1 if scored.predictions.task.positive else -1
        ax, caption = _cost(scored.outcomes, np.array(decision.costs)[::step, ::step], marked)
    else:
        ax, caption = _net_benefit(scored.outcomes, marked)
    ax.legend(frameon=False, fontsize="small")
    assert isinstance(ax.figure, Figure)
    return Picture.of("thresholds", caption, ax.figure)


def _risk_coverage(analysis: Analysis) -> Picture:
    figure, (ax,) = stacked(4.2)
    top, decision = analysis.shipped.rows.top, analysis.decision
    drawing.draw_risk_coverage(*risk_coverage(top.curve(top.rounded)[0]), ax)
    if decision and decision.kind == "max_error" and decision.target:
        ax.axhline(decision.target, color=drawing.GREY, linestyle="--", linewidth=1, label="The limit")
        if (answered := 1 - decision.outcome.referred) > 1e-9:
            ax.plot(
                answered,
                decision.outcome.wrong / answered,
                "o",
                color=drawing.RED,
                label="The rule",
                clip_on=False,
            )
        ax.set_ylim(top=max(ax.get_ylim()[1], 1.15 * decision.target))
        ax.legend(frameon=False, fontsize="small")
    return Picture.of(
        "risk_coverage", "The error rate if only the most confident cases are answered.", figure
    )


def decision_pictures(analysis: Analysis) -> Iterator[Picture]:
    if analysis.task in ("binary", "multilabel"):
        yield _threshold_picture(analysis)
    if analysis.task != "multilabel":
        yield _risk_coverage(analysis)
