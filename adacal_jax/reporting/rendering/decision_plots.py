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


def _threshold_axes(outcomes: Outcomes, rule_threshold: float | None, ylabel: str) -> tuple[Axes, np.ndarray]:
    """Returns new axes with a line at `rule_threshold`, if any, and the thresholds to plot a curve at."""
    # The lower of the positive rate and the rule's threshold, ignoring 0 and None.
    lowest = min(outcomes.mean(outcomes.hits) or 1, rule_threshold or 1, 1)
    _, (ax,) = stacked(4.2)
    drawing.styled(ax, "Threshold on the calibrated probability", ylabel)
    thresholds = np.linspace(0.002, 0.998, 250)
    if lowest < _RARE:  # Evenly spaced in log-odds, from a tenth of `lowest` up to expit(5), which is 99.3%.
        thresholds = special.expit(np.linspace(special.logit(lowest / 10), 5, 250))
        ax.set_xscale("log")
    ax.xaxis.set_major_formatter(drawing.PERCENT)
    if rule_threshold:
        ax.axvline(rule_threshold, color=drawing.RED, linewidth=1, label="The rule")
    return ax, thresholds


def _true_and_false_positives(outcomes: Outcomes, thresholds: np.ndarray) -> list[np.ndarray]:
    """Returns the true positives and the false positives at each of `[T]` rising thresholds.

    Both are `[T]` weighted shares of all the cases. `outcomes.hits` marks the positive cases.
    """
    bins = Binning.of(outcomes.probs, edges=np.concatenate([[0], thresholds, [1]]))
    weights_by_bin = [bins.sum(outcomes.weighted(1.0 * rows)) for rows in (outcomes.hits, ~outcomes.hits)]
    # The cases above threshold t are in bins t + 1 and up, so sum from the top bin down and drop bin 0.
    return [weights[::-1].cumsum()[::-1][1:] / outcomes.total for weights in weights_by_bin]


def _plot_cost(outcomes: Outcomes, costs: np.ndarray, rule_threshold: float | None) -> tuple[Axes, str]:
    """Returns a plot of the cost by threshold, and a caption. `costs` is [true, decided], negative first."""
    ax, thresholds = _threshold_axes(outcomes, rule_threshold, "Cost per 1,000")
    true_positives, false_positives = _true_and_false_positives(outcomes, thresholds)
    positive_rate = outcomes.mean(outcomes.hits)
    confusion = np.array(  # `[true, decided, threshold]`, as shares of all the cases.
        [
            [1 - positive_rate - false_positives, false_positives],
            [positive_rate - true_positives, true_positives],
        ]
    )
    # `tensordot` sums cost times share over the four cells, which leaves the mean cost at each threshold.
    ax.plot(thresholds, 1000 * np.tensordot(costs, confusion), color=drawing.BLUE, label="Observed cost")
    return ax, "The cost if every case above a threshold is called positive, and none is referred."


def _plot_net_benefit(outcomes: Outcomes, rule_threshold: float | None) -> tuple[Axes, str]:
    """Returns a plot of the net benefit by threshold (a decision curve), and its caption."""
    ax, thresholds = _threshold_axes(outcomes, rule_threshold, "Net benefit per 1,000")
    true_positives, false_positives = _true_and_false_positives(outcomes, thresholds)
    positive_rate = outcomes.mean(outcomes.hits)
    odds = thresholds / (1 - thresholds)
    ax.plot(
        thresholds, 1000 * (true_positives - false_positives * odds), color=drawing.BLUE, label="The model"
    )
    ax.plot(
        thresholds,
        1000 * (positive_rate - (1 - positive_rate) * odds),
        "--",
        color=drawing.GREY,
        linewidth=1,
        label="All positive",
    )
    ax.axhline(0, color=drawing.GREY, linewidth=1, label="None positive")
    # From -10% to 130% of a perfect model's net benefit, which is the positive rate.
    ax.set_ylim(-100 * max(positive_rate, 1e-6), 1300 * max(positive_rate, 1e-6))
    return ax, (
        "Net benefit: true positives, minus false positives weighted by the threshold's odds. "
        "The model is useful where it is above both grey lines."
    )


def _threshold_picture(analysis: Analysis) -> Picture:
    """Plots the cost by threshold if costs were given, and otherwise the net benefit."""
    scored, decision = analysis.shipped, analysis.decision  # `shipped` is after any calibration.
    # A rule that refers cases, or limits the error by confidence, is not one threshold on P(positive).
    has_one_threshold = decision and decision.kind != "max_error" and not decision.outcome.referred
    rule_threshold = decision.threshold if decision and has_one_threshold else None
    if decision and decision.costs:
        # If class 0 is the positive one, reverse both axes to put the negative class first.
        step = 1 if scored.predictions.task.positive == 1 else -1
        ax, caption = _plot_cost(scored.outcomes, np.array(decision.costs)[::step, ::step], rule_threshold)
    else:
        ax, caption = _plot_net_benefit(scored.outcomes, rule_threshold)
    ax.legend(frameon=False, fontsize="small")
    assert isinstance(ax.figure, Figure)
    return Picture.of("thresholds", caption, ax.figure)


def _risk_coverage_picture(analysis: Analysis) -> Picture:
    """Plots the risk-coverage curve. With a `max_error` rule, it marks the limit and where the rule is."""
    figure, (ax,) = stacked(4.2)
    # Each row's top-1 confidence after any calibration, and whether that class is correct.
    top_label, decision = analysis.shipped.rows.top, analysis.decision
    counts, _ = top_label.curve(top_label.rounded)  # Correct and wrong rows at each float32 confidence.
    coverage, risk = risk_coverage(counts)
    drawing.draw_risk_coverage(coverage, risk, ax)
    if decision and decision.kind == "max_error" and decision.target:
        ax.axhline(decision.target, color=drawing.GREY, linestyle="--", linewidth=1, label="The limit")
        if (answered := 1 - decision.outcome.referred) > 1e-9:  # Not 0, allowing for rounding.
            ax.plot(
                answered,
                decision.outcome.wrong / answered,
                "o",
                color=drawing.RED,
                label="The rule",
                clip_on=False,
            )
        ax.set_ylim(top=max(ax.get_ylim()[1], 1.15 * decision.target))  # Keep the limit in view.
        ax.legend(frameon=False, fontsize="small")
    return Picture.of(
        "risk_coverage", "The error rate if only the most confident cases are answered.", figure
    )


def decision_pictures(analysis: Analysis) -> Iterator[Picture]:
    if analysis.task in ("binary", "multilabel"):
        yield _threshold_picture(analysis)
    if analysis.task != "multilabel":
        yield _risk_coverage_picture(analysis)
