"""Calibration metrics for the top-1 prediction, or for a binary classifier's score."""

import jax
from jax.typing import ArrayLike

from adacal_jax.metrics.arguments import positive_int, prepare
from adacal_jax.metrics.bins import BINNED, BinSums, Reliability, bin_edges
from adacal_jax.metrics.inputs import Inputs, TopPredictions
from adacal_jax.metrics.measure import measure
from adacal_jax.metrics.smoothing import smooth_error


def _binned_error(_: Inputs, top: TopPredictions, *, name: str, num_bins: int) -> jax.Array:
    metric, top = BINNED[name], top.with_counts()
    return metric.read(BinSums.of(top, bin_edges(top, num_bins, metric.equal_mass)))


def _binned(name: str, num_bins: int, inputs: Inputs) -> jax.Array:
    return measure(_binned_error, inputs, name=name, num_bins=positive_int(num_bins, "num_bins"))


def _smooth(_: Inputs, top: TopPredictions) -> jax.Array:
    return smooth_error(top)


def _reliability(_: Inputs, top: TopPredictions, *, num_bins: int, equal_mass: bool) -> Reliability:
    return Reliability.of(top, bin_edges(top, num_bins, equal_mass))


def ece(
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    num_bins: int = 15,
    mask: ArrayLike | None = None,
    from_logits: bool = False,
    top_label: bool = False,
    weights: ArrayLike | None = None,
    binary: bool = False,
    ignore_label: int | None = None,
    axis: int = -1,
    multilabel: bool = False,
) -> jax.Array:
    """Expected calibration error: the mean absolute gap between confidence and accuracy.

    `sum_m |B_m| / N * |acc(B_m) - conf(B_m)|` (equation 2.11), where `B_m` holds the examples whose top-1
    confidence falls in bin m. Bins are `(lo, hi]`.

    Sampling noise makes ECE positive even for a perfectly calibrated model, so compare it with `noise_floor`.

    Args:
      probs: `[..., K]` class probabilities, or `[...]` with `top_label` or `binary`.
      labels: `[...]` integer class labels, or 0 or 1 with `top_label` or `binary`.
      num_bins: the number of equal-width confidence bins, M.
      mask: `[...]` 1 for the examples to include and 0 for those to ignore.
      from_logits: whether `probs` holds logits (log-odds with `binary`) instead of probabilities.
      top_label: whether `probs` holds top-1 confidences and `labels` marks the correct predictions.
      weights: `[...]` non-negative sample weights.
      binary: whether `probs` holds P(positive) of a binary classifier.
      ignore_label: a label whose examples are ignored, such as -100 for padding.
      axis: the class axis of `probs`.
      multilabel: whether the scores and labels are `[..., L]`. The result is then the mean over labels.

    Returns:
      A scalar in [0, 1]. Lower is better.

    >>> print(f"{ece([[0.95, 0.05], [1.0, 0.0]], [0, 1]):.3f}")
    0.475
    """
    inputs = prepare(
        probs, labels, mask, from_logits, top_label, weights, binary, ignore_label, axis, multilabel
    )
    return _binned("ece", num_bins, inputs)


def overconfidence_error(
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    num_bins: int = 15,
    mask: ArrayLike | None = None,
    from_logits: bool = False,
    top_label: bool = False,
    weights: ArrayLike | None = None,
    binary: bool = False,
    ignore_label: int | None = None,
    axis: int = -1,
    multilabel: bool = False,
) -> jax.Array:
    """The part of ECE that comes from bins whose confidence exceeds their accuracy.

    `sum_m |B_m| / N * max(conf(B_m) - acc(B_m), 0)` (equation 4.2). This and `underconfidence_error` sum to
    `ece`.

    Args:
      probs: `[..., K]` class probabilities, or `[...]` with `top_label` or `binary`.
      labels: `[...]` integer class labels, or 0 or 1 with `top_label` or `binary`.
      num_bins: the number of equal-width confidence bins, M.
      mask: `[...]` 1 for the examples to include and 0 for those to ignore.
      from_logits: whether `probs` holds logits (log-odds with `binary`) instead of probabilities.
      top_label: whether `probs` holds top-1 confidences and `labels` marks the correct predictions.
      weights: `[...]` non-negative sample weights.
      binary: whether `probs` holds P(positive) of a binary classifier.
      ignore_label: a label whose examples are ignored, such as -100 for padding.
      axis: the class axis of `probs`.
      multilabel: whether the scores and labels are `[..., L]`. The result is then the mean over labels.

    Returns:
      A scalar in [0, 1]. Lower is better.
    """
    inputs = prepare(
        probs, labels, mask, from_logits, top_label, weights, binary, ignore_label, axis, multilabel
    )
    return _binned("overconfidence_error", num_bins, inputs)


def underconfidence_error(
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    num_bins: int = 15,
    mask: ArrayLike | None = None,
    from_logits: bool = False,
    top_label: bool = False,
    weights: ArrayLike | None = None,
    binary: bool = False,
    ignore_label: int | None = None,
    axis: int = -1,
    multilabel: bool = False,
) -> jax.Array:
    """The part of ECE that comes from bins whose accuracy exceeds their confidence.

    `sum_m |B_m| / N * max(acc(B_m) - conf(B_m), 0)` (equation 4.2). This and `overconfidence_error` sum to
    `ece`.

    Args:
      probs: `[..., K]` class probabilities, or `[...]` with `top_label` or `binary`.
      labels: `[...]` integer class labels, or 0 or 1 with `top_label` or `binary`.
      num_bins: the number of equal-width confidence bins, M.
      mask: `[...]` 1 for the examples to include and 0 for those to ignore.
      from_logits: whether `probs` holds logits (log-odds with `binary`) instead of probabilities.
      top_label: whether `probs` holds top-1 confidences and `labels` marks the correct predictions.
      weights: `[...]` non-negative sample weights.
      binary: whether `probs` holds P(positive) of a binary classifier.
      ignore_label: a label whose examples are ignored, such as -100 for padding.
      axis: the class axis of `probs`.
      multilabel: whether the scores and labels are `[..., L]`. The result is then the mean over labels.

    Returns:
      A scalar in [0, 1]. Lower is better.
    """
    inputs = prepare(
        probs, labels, mask, from_logits, top_label, weights, binary, ignore_label, axis, multilabel
    )
    return _binned("underconfidence_error", num_bins, inputs)


def confidence_balance(
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    num_bins: int = 15,
    mask: ArrayLike | None = None,
    from_logits: bool = False,
    top_label: bool = False,
    weights: ArrayLike | None = None,
    binary: bool = False,
    ignore_label: int | None = None,
    axis: int = -1,
) -> jax.Array:
    """How evenly ECE is split between overconfidence and underconfidence.

    `min(over, under) / max(over, under)` (equation 4.13), where `over` is `overconfidence_error` and `under`
    is `underconfidence_error`.

    Args:
      probs: `[..., K]` class probabilities, or `[...]` with `top_label` or `binary`.
      labels: `[...]` integer class labels, or 0 or 1 with `top_label` or `binary`.
      num_bins: the number of equal-width confidence bins, M.
      mask: `[...]` 1 for the examples to include and 0 for those to ignore.
      from_logits: whether `probs` holds logits (log-odds with `binary`) instead of probabilities.
      top_label: whether `probs` holds top-1 confidences and `labels` marks the correct predictions.
      weights: `[...]` non-negative sample weights.
      binary: whether `probs` holds P(positive) of a binary classifier.
      ignore_label: a label whose examples are ignored, such as -100 for padding.
      axis: the class axis of `probs`.

    Returns:
      A scalar in [0, 1]. It is 0 if all the error is in one direction, and 1 if the two parts are equal or
      both 0.
    """
    inputs = prepare(probs, labels, mask, from_logits, top_label, weights, binary, ignore_label, axis)
    return _binned("confidence_balance", num_bins, inputs)


def mce(
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    num_bins: int = 15,
    mask: ArrayLike | None = None,
    from_logits: bool = False,
    top_label: bool = False,
    weights: ArrayLike | None = None,
    binary: bool = False,
    ignore_label: int | None = None,
    axis: int = -1,
    multilabel: bool = False,
) -> jax.Array:
    """Maximum calibration error: the largest absolute gap between confidence and accuracy in any bin.

    `max_m |acc(B_m) - conf(B_m)|`, over the non-empty bins.

    Args:
      probs: `[..., K]` class probabilities, or `[...]` with `top_label` or `binary`.
      labels: `[...]` integer class labels, or 0 or 1 with `top_label` or `binary`.
      num_bins: the number of equal-width confidence bins, M.
      mask: `[...]` 1 for the examples to include and 0 for those to ignore.
      from_logits: whether `probs` holds logits (log-odds with `binary`) instead of probabilities.
      top_label: whether `probs` holds top-1 confidences and `labels` marks the correct predictions.
      weights: `[...]` non-negative sample weights.
      binary: whether `probs` holds P(positive) of a binary classifier.
      ignore_label: a label whose examples are ignored, such as -100 for padding.
      axis: the class axis of `probs`.
      multilabel: whether the scores and labels are `[..., L]`. The result is then the mean over labels.

    Returns:
      A scalar in [0, 1]. Lower is better.
    """
    inputs = prepare(
        probs, labels, mask, from_logits, top_label, weights, binary, ignore_label, axis, multilabel
    )
    return _binned("mce", num_bins, inputs)


def equal_mass_ece(
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    num_bins: int = 15,
    mask: ArrayLike | None = None,
    from_logits: bool = False,
    top_label: bool = False,
    weights: ArrayLike | None = None,
    binary: bool = False,
    ignore_label: int | None = None,
    axis: int = -1,
    multilabel: bool = False,
) -> jax.Array:
    """Expected calibration error on equal-mass bins, which hold equal numbers of examples.

    The formula is that of `ece`, with bin edges at quantiles of the confidence. All confidences equal to an
    edge go to the lower bin, so ties can make the counts unequal.

    Args:
      probs: `[..., K]` class probabilities, or `[...]` with `top_label` or `binary`.
      labels: `[...]` integer class labels, or 0 or 1 with `top_label` or `binary`.
      num_bins: the number of equal-mass confidence bins, M.
      mask: `[...]` 1 for the examples to include and 0 for those to ignore.
      from_logits: whether `probs` holds logits (log-odds with `binary`) instead of probabilities.
      top_label: whether `probs` holds top-1 confidences and `labels` marks the correct predictions.
      weights: `[...]` non-negative sample weights.
      binary: whether `probs` holds P(positive) of a binary classifier.
      ignore_label: a label whose examples are ignored, such as -100 for padding.
      axis: the class axis of `probs`.
      multilabel: whether the scores and labels are `[..., L]`. The result is then the mean over labels.

    Returns:
      A scalar in [0, 1]. Lower is better.
    """
    inputs = prepare(
        probs, labels, mask, from_logits, top_label, weights, binary, ignore_label, axis, multilabel
    )
    return _binned("equal_mass_ece", num_bins, inputs)


def debiased_ece(
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    num_bins: int = 15,
    mask: ArrayLike | None = None,
    from_logits: bool = False,
    top_label: bool = False,
    weights: ArrayLike | None = None,
    binary: bool = False,
    ignore_label: int | None = None,
    axis: int = -1,
    multilabel: bool = False,
) -> jax.Array:
    """Debiased L2 calibration error on equal-mass bins (Kumar et al., 2019).

    `sqrt(sum_m |B_m| / N * ((conf(B_m) - acc(B_m))^2 - v_m))`, where
    `v_m = acc(B_m) * (1 - acc(B_m)) / (|B_m| - 1)` estimates the sampling variance of the bin's accuracy.
    Bins with at most one example contribute 0, and a negative sum is clipped to 0.

    Args:
      probs: `[..., K]` class probabilities, or `[...]` with `top_label` or `binary`.
      labels: `[...]` integer class labels, or 0 or 1 with `top_label` or `binary`.
      num_bins: the number of equal-mass confidence bins, M.
      mask: `[...]` 1 for the examples to include and 0 for those to ignore.
      from_logits: whether `probs` holds logits (log-odds with `binary`) instead of probabilities.
      top_label: whether `probs` holds top-1 confidences and `labels` marks the correct predictions.
      weights: `[...]` non-negative sample weights.
      binary: whether `probs` holds P(positive) of a binary classifier.
      ignore_label: a label whose examples are ignored, such as -100 for padding.
      axis: the class axis of `probs`.
      multilabel: whether the scores and labels are `[..., L]`. The result is then the mean over labels.

    Returns:
      A scalar in [0, 1]. Lower is better.
    """
    inputs = prepare(
        probs, labels, mask, from_logits, top_label, weights, binary, ignore_label, axis, multilabel
    )
    return _binned("debiased_ece", num_bins, inputs)


def smooth_ece(
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    from_logits: bool = False,
    top_label: bool = False,
    weights: ArrayLike | None = None,
    binary: bool = False,
    ignore_label: int | None = None,
    axis: int = -1,
    multilabel: bool = False,
) -> jax.Array:
    """SmoothECE: a calibration error that uses kernel smoothing, not bins (Błasiok and Nakkiran, 2023).

    The residuals `confidence - correct` are smoothed over confidence with a Gaussian kernel that is reflected
    at 0 and 1. The error is the integral of the absolute smoothed residual. The bandwidth is chosen so that
    it equals the resulting error.

    Args:
      probs: `[..., K]` class probabilities, or `[...]` with `top_label` or `binary`.
      labels: `[...]` integer class labels, or 0 or 1 with `top_label` or `binary`.
      mask: `[...]` 1 for the examples to include and 0 for those to ignore.
      from_logits: whether `probs` holds logits (log-odds with `binary`) instead of probabilities.
      top_label: whether `probs` holds top-1 confidences and `labels` marks the correct predictions.
      weights: `[...]` non-negative sample weights.
      binary: whether `probs` holds P(positive) of a binary classifier.
      ignore_label: a label whose examples are ignored, such as -100 for padding.
      axis: the class axis of `probs`.
      multilabel: whether the scores and labels are `[..., L]`. The result is then the mean over labels.

    Returns:
      A scalar in [0, 1]. Lower is better.
    """
    inputs = prepare(
        probs, labels, mask, from_logits, top_label, weights, binary, ignore_label, axis, multilabel
    )
    return measure(_smooth, inputs)


def reliability(
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    num_bins: int = 15,
    equal_mass: bool = False,
    mask: ArrayLike | None = None,
    from_logits: bool = False,
    top_label: bool = False,
    weights: ArrayLike | None = None,
    binary: bool = False,
    ignore_label: int | None = None,
    axis: int = -1,
) -> Reliability:
    """Computes the per-bin statistics for plotting a reliability diagram.

    Args:
      probs: `[..., K]` class probabilities, or `[...]` with `top_label` or `binary`.
      labels: `[...]` integer class labels, or 0 or 1 with `top_label` or `binary`.
      num_bins: the number of confidence bins, M.
      equal_mass: whether the bins hold equal numbers of examples instead of having equal widths.
      mask: `[...]` 1 for the examples to include and 0 for those to ignore.
      from_logits: whether `probs` holds logits (log-odds with `binary`) instead of probabilities.
      top_label: whether `probs` holds top-1 confidences and `labels` marks the correct predictions.
      weights: `[...]` non-negative sample weights.
      binary: whether `probs` holds P(positive) of a binary classifier.
      ignore_label: a label whose examples are ignored, such as -100 for padding.
      axis: the class axis of `probs`.

    Returns:
      A `Reliability` with the bin edges, and each bin's count, mean confidence, accuracy and 95% confidence
      interval for the accuracy.
    """
    inputs = prepare(probs, labels, mask, from_logits, top_label, weights, binary, ignore_label, axis)
    return measure(_reliability, inputs, num_bins=positive_int(num_bins, "num_bins"), equal_mass=equal_mass)
