"""Plots for choosing a threshold: cost or net benefit by threshold, and error against the share answered."""

import numpy as np
from matplotlib.axes import Axes
from scipy import special

from adacal_jax.metrics.offline.outcomes import Binning, Outcomes
from adacal_jax.metrics.offline.summary import risk_coverage
from adacal_jax.reporting.rendering import drawing
from adacal_jax.reporting.rendering.page import Picture, stacked_figure
from adacal_jax.reporting.results import Analysis

_RARE = 0.02  # With fewer positives, or a lower threshold, the axis of thresholds is logarithmic.


def _set_up_threshold_axis(ax: Axes, positive_rate: float, rule_threshold: float | None) -> np.ndarray:
    """Returns 250 thresholds to plot at, and sets up the x axis, with a line at any `rule_threshold`.

    The axis is logarithmic if the positive rate or the rule's threshold is small.
    """
    lowest = min(positive_rate or 1, rule_threshold or 1, 1)  # Ignoring 0 and None.
    thresholds = np.linspace(0.002, 0.998, 250)
    if lowest < _RARE:  # Evenly spaced in log-odds, from a tenth of `lowest` up to expit(5), which is 99.3%.
        thresholds = special.expit(np.linspace(special.logit(lowest / 10), 5, 250))
        ax.set_xscale("log")
    ax.xaxis.set_major_formatter(drawing.PERCENT)
    if rule_threshold:
        ax.axvline(rule_threshold, color=drawing.RED, linewidth=1, label="The rule")
    return thresholds


def _share_above(outcomes: Outcomes, is_counted: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Returns `mean(is_counted & (probs > t))`, with sample weights, for each of the rising `thresholds`."""
    bins = Binning.of(outcomes.probs, edges=np.concatenate([[0], thresholds, [1]]))
    weight_in_bin = bins.sum(outcomes.weighted(1.0 * is_counted))
    weight_in_bin_or_above = weight_in_bin[::-1].cumsum()[::-1]
    return weight_in_bin_or_above[1:] / outcomes.total_weight  # Bin 0 is below every threshold.


def threshold_picture(analysis: Analysis) -> Picture:
    """Plots the cost by threshold if costs were given, and otherwise the net benefit (a decision curve)."""
    # Each case's P(positive) after any calibration, and in `hits` whether it is positive.
    outcomes, decision = analysis.final_predictions.outcomes, analysis.decision
    # A rule that refers cases, or limits the error by confidence, is not one threshold on P(positive).
    has_one_threshold = decision and decision.kind != "max_error" and not decision.outcome.referred
    positive_rate = outcomes.mean(outcomes.hits)
    figure, (ax,) = stacked_figure(4.2)
    thresholds = _set_up_threshold_axis(
        ax, positive_rate, decision.threshold if decision and has_one_threshold else None
    )
    true_positives = _share_above(outcomes, outcomes.hits, thresholds)
    false_positives = _share_above(outcomes, ~outcomes.hits, thresholds)
    if decision and decision.costs:
        costs = np.array(decision.costs)  # `[true, decided]`
        if analysis.final_predictions.predictions.task.positive == 0:  # Put the negative class first.
            costs = costs[::-1, ::-1]
        confusion = [  # `[true, decided, threshold]`, as shares of all the cases.
            [1 - positive_rate - false_positives, false_positives],
            [positive_rate - true_positives, true_positives],
        ]
        # `tensordot` sums cost times share over the four cells, which leaves the mean cost at each threshold.
        ax.plot(thresholds, 1000 * np.tensordot(costs, confusion), color=drawing.BLUE, label="Observed cost")
        ylabel = "Cost per 1,000"
        caption = "The cost if every case above a threshold is called positive, and none is referred."
    else:
        _draw_net_benefit(ax, thresholds, true_positives, false_positives, positive_rate)
        ylabel = "Net benefit per 1,000"
        caption = (
            "Net benefit: true positives, minus false positives weighted by the threshold's odds. "
            "The model is useful where it is above both grey lines."
        )
    drawing.add_legend(drawing.styled(ax, "Threshold on the calibrated probability", ylabel))
    return Picture.of("thresholds", caption, figure)


def _draw_net_benefit(
    ax: Axes,
    thresholds: np.ndarray,
    true_positives: np.ndarray,
    false_positives: np.ndarray,
    positive_rate: float,
) -> None:
    """Draws a decision curve: the net benefit per 1,000 cases, `TP - FP * t / (1 - t)` at threshold t.

    TP and FP are shares of all cases. Two grey lines show calling every case positive, and calling none.
    """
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


def risk_coverage_picture(analysis: Analysis) -> Picture:
    """Plots the risk-coverage curve. With a `max_error` rule, it marks the limit and where the rule is."""
    figure, (ax,) = stacked_figure(4.2)
    # Each row's top-1 confidence after any calibration, and whether that class is correct.
    top_label, decision = analysis.final_predictions.row_scores.top_label, analysis.decision
    counts, _ = top_label.counts_by_threshold(top_label.probs_float32)
    coverage, risk = risk_coverage(counts)
    drawing.draw_risk_coverage(coverage, risk, ax)
    if decision and decision.kind == "max_error" and decision.target:
        ax.axhline(decision.target, color=drawing.GREY, linestyle="--", linewidth=1, label="The limit")
        # The share of the cases that the rule does not pass to a person. The 1e-9 allows for rounding.
        if (answered := 1 - decision.outcome.referred) > 1e-9:
            ax.plot(
                answered,
                decision.outcome.wrong / answered,
                "o",
                color=drawing.RED,
                label="The rule",
                clip_on=False,
            )
        ax.set_ylim(top=max(ax.get_ylim()[1], 1.15 * decision.target))  # Keep the limit in view.
        drawing.add_legend(ax)
    return Picture.of(
        "risk_coverage", "The error rate if only the most confident cases are answered.", figure
    )
