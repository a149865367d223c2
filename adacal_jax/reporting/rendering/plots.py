"""Plots of predictions. Each takes matplotlib axes, or makes new ones, and returns them."""

from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike
from matplotlib.axes import Axes

from adacal_jax import metrics
from adacal_jax.metrics.arguments import checked_inputs
from adacal_jax.metrics.measure import run_metric
from adacal_jax.metrics.offline.outcomes import Diagram
from adacal_jax.metrics.offline.summary import risk_coverage
from adacal_jax.metrics.ranking import ThresholdCounts, confidence_curve
from adacal_jax.reporting.rendering import drawing


def _diagram(probs: ArrayLike, labels: ArrayLike, **options: Any) -> Diagram:
    """Computes `metrics.reliability`, and returns its non-empty bins as NumPy arrays."""
    edges, count, confidence, accuracy, low, high = map(
        np.asarray, metrics.reliability(probs, labels, **options)
    )
    filled = count > 0
    return Diagram(
        left=edges[:-1][filled],
        share=(count / count.sum())[filled],
        predicted=confidence[filled],
        observed=accuracy[filled],
        low=low[filled],
        high=high[filled],
    )


def plot_reliability(
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    ax: Axes | None = None,
    label: str | None = None,
    color: str | None = None,
    num_bins: int = 15,
    **options: Any,
) -> Axes:
    """Plots a reliability diagram: the accuracy of each confidence bin against its mean confidence.

    Error bars are 95% confidence intervals. Points below the diagonal are overconfident. Empty bins are
    omitted.

    Args:
      probs: `[..., K]` class probabilities, or `[...]` with `top_label` or `binary`.
      labels: `[...]` integer class labels, or 0 or 1 with `top_label` or `binary`.
      ax: the matplotlib axes to draw on. By default, a new figure is created.
      label: its name in the legend, to tell it from another plot on the same axes.
      color: a matplotlib colour. By default, one that the axes do not have yet.
      num_bins: the number of equal-width confidence bins.
      **options: the keywords shared by `adacal_jax.metrics`, such as `from_logits`, `mask` or `weights`.

    Returns:
      The axes that were drawn on.
    """
    return drawing.draw_reliability(
        _diagram(probs, labels, num_bins=num_bins, **options), num_bins, ax, label, color
    )


def plot_confidence_histogram(
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    ax: Axes | None = None,
    label: str | None = None,
    color: str | None = None,
    num_bins: int = 15,
    **options: Any,
) -> Axes:
    """Plots the fraction of examples in each confidence bin.

    Args:
      probs: `[..., K]` class probabilities, or `[...]` with `top_label` or `binary`.
      labels: `[...]` integer class labels, or 0 or 1 with `top_label` or `binary`.
      ax: the matplotlib axes to draw on. By default, a new figure is created.
      label: its name in the legend, to tell it from another plot on the same axes.
      color: a matplotlib colour. By default, one that the axes do not have yet.
      num_bins: the number of equal-width confidence bins.
      **options: the keywords shared by `adacal_jax.metrics`, such as `from_logits`, `mask` or `weights`.

    Returns:
      The axes that were drawn on.
    """
    return drawing.draw_confidence_histogram(
        _diagram(probs, labels, num_bins=num_bins, **options), num_bins, ax, label, color
    )


def plot_risk_coverage(
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    ax: Axes | None = None,
    label: str | None = None,
    color: str | None = None,
    **options: Any,
) -> Axes:
    """Plots the risk-coverage curve of selective prediction.

    Coverage is the fraction of examples kept, most confident first, and risk is the error rate among them.
    Examples with tied confidences are kept or dropped together.

    Args:
      probs: `[..., K]` class probabilities, or `[...]` with `top_label` or `binary`.
      labels: `[...]` integer class labels, or 0 or 1 with `top_label` or `binary`.
      ax: the matplotlib axes to draw on. By default, a new figure is created.
      label: its name in the legend, to tell it from another plot on the same axes.
      color: a matplotlib colour. By default, one that the axes do not have yet.
      **options: the keywords shared by `adacal_jax.metrics`, such as `from_logits`, `mask` or `weights`.

    Returns:
      The axes that were drawn on.
    """
    # The counts of correct (`hits`) and wrong (`misses`) predictions at each confidence, highest first.
    curve = jax.device_get(run_metric(confidence_curve, checked_inputs(probs, labels, **options)))
    filled = curve.hits + curve.misses > 0  # Some thresholds have no examples.
    coverage, risk = risk_coverage(
        ThresholdCounts(
            hits=curve.hits[filled].astype(np.float64), misses=curve.misses[filled].astype(np.float64)
        )
    )
    return drawing.draw_risk_coverage(coverage, risk, ax, label, color)


def plot_binary_reliability(
    scores: ArrayLike,
    outcomes: ArrayLike,
    *,
    ax: Axes | None = None,
    label: str | None = None,
    color: str | None = None,
    num_bins: int = 15,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> Axes:
    """Plots a binary reliability diagram: the observed rate of positives against P(positive).

    Error bars are 95% confidence intervals. The axes are logarithmic if positives are rare, that is, if the
    median bin's mean score is below 5%.

    Args:
      scores: `[...]` predicted probabilities of the positive class.
      outcomes: `[...]` 1 for positives and 0 for negatives.
      ax: the matplotlib axes to draw on. By default, a new figure is created.
      label: its name in the legend, to tell it from another plot on the same axes.
      color: a matplotlib colour. By default, one that the axes do not have yet.
      num_bins: the number of equal-mass bins.
      mask: `[...]` 1 for the examples to include and 0 for those to ignore.
      weights: `[...]` non-negative sample weights.

    Returns:
      The axes that were drawn on.
    """
    bins = _diagram(
        scores, outcomes, num_bins=num_bins, mask=mask, weights=weights, binary=True, equal_mass=True
    )
    return drawing.draw_binary_reliability(bins, drawing.shared_range([bins]), ax, label, color)
