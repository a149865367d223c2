"""Calibration metrics for the top-1 prediction, or for a binary classifier's score."""

from typing import Unpack

import jax
from jax.typing import ArrayLike

from adacal_jax.metrics.arguments import Options, checked_inputs, positive_int
from adacal_jax.metrics.bins import BINNED, BinSums, Reliability, bin_edges
from adacal_jax.metrics.inputs import Inputs, TopPredictions
from adacal_jax.metrics.measure import run_metric
from adacal_jax.metrics.smoothing import residuals_on_grid, smooth_ece_from_grid


def _binned_error(_: Inputs, top: TopPredictions, *, name: str, num_bins: int) -> jax.Array:
    metric = BINNED[name]
    top = top.with_counts()  # The debiased error reads a bin's weight as its number of examples.
    return metric.read(BinSums.of(top, bin_edges(top, num_bins, metric.equal_mass)))


def _binned(name: str, num_bins: int, inputs: Inputs) -> jax.Array:
    return run_metric(_binned_error, inputs, name=name, num_bins=positive_int(num_bins, "num_bins"))


def _smooth_ece(_: Inputs, top: TopPredictions) -> jax.Array:
    return smooth_ece_from_grid(residuals_on_grid(top, top.weighted(top.confidence - top.correct)))


def _reliability(_: Inputs, top: TopPredictions, *, num_bins: int, equal_mass: bool) -> Reliability:
    return Reliability.of(top, bin_edges(top, num_bins, equal_mass))


def ece(probs: ArrayLike, labels: ArrayLike, *, num_bins: int = 15, **options: Unpack[Options]) -> jax.Array:
    """Expected calibration error: the mean absolute gap between confidence and accuracy.

    `sum_m |B_m| / N * |acc(B_m) - conf(B_m)|` (equation 2.11), where `B_m` holds the examples whose top-1
    confidence falls in bin m. Bins are `(lo, hi]`.

    Sampling noise makes ECE positive even for a perfectly calibrated model, so compare it with `noise_floor`.

    Args:
      probs: `[..., K]` class probabilities, or `[...]` with `top_label` or `binary`.
      labels: `[...]` integer class labels, or 0 or 1 with `top_label` or `binary`.
      num_bins: the number of equal-width confidence bins, M.
      **options: the keywords that all metrics share, such as `mask` and `from_logits`.

    Returns:
      A scalar in [0, 1]. Lower is better.

    >>> print(f"{ece([[0.95, 0.05], [1.0, 0.0]], [0, 1]):.3f}")
    0.475
    """
    return _binned("ece", num_bins, checked_inputs(probs, labels, **options))


def overconfidence_error(
    probs: ArrayLike, labels: ArrayLike, *, num_bins: int = 15, **options: Unpack[Options]
) -> jax.Array:
    """The part of ECE that comes from bins whose confidence exceeds their accuracy.

    `sum_m |B_m| / N * max(conf(B_m) - acc(B_m), 0)` (equation 4.2). This and `underconfidence_error` sum to
    `ece`.

    Args:
      probs: `[..., K]` class probabilities, or `[...]` with `top_label` or `binary`.
      labels: `[...]` integer class labels, or 0 or 1 with `top_label` or `binary`.
      num_bins: the number of equal-width confidence bins, M.
      **options: the keywords that all metrics share, such as `mask` and `from_logits`.

    Returns:
      A scalar in [0, 1]. Lower is better.
    """
    return _binned("overconfidence_error", num_bins, checked_inputs(probs, labels, **options))


def underconfidence_error(
    probs: ArrayLike, labels: ArrayLike, *, num_bins: int = 15, **options: Unpack[Options]
) -> jax.Array:
    """The part of ECE that comes from bins whose accuracy exceeds their confidence.

    `sum_m |B_m| / N * max(acc(B_m) - conf(B_m), 0)` (equation 4.2). This and `overconfidence_error` sum to
    `ece`.

    Args:
      probs: `[..., K]` class probabilities, or `[...]` with `top_label` or `binary`.
      labels: `[...]` integer class labels, or 0 or 1 with `top_label` or `binary`.
      num_bins: the number of equal-width confidence bins, M.
      **options: the keywords that all metrics share, such as `mask` and `from_logits`.

    Returns:
      A scalar in [0, 1]. Lower is better.
    """
    return _binned("underconfidence_error", num_bins, checked_inputs(probs, labels, **options))


def confidence_balance(
    probs: ArrayLike, labels: ArrayLike, *, num_bins: int = 15, **options: Unpack[Options]
) -> jax.Array:
    """How evenly ECE is split between overconfidence and underconfidence.

    `min(over, under) / max(over, under)` (equation 4.13), where `over` is `overconfidence_error` and `under`
    is `underconfidence_error`.

    Args:
      probs: `[..., K]` class probabilities, or `[...]` with `top_label` or `binary`.
      labels: `[...]` integer class labels, or 0 or 1 with `top_label` or `binary`.
      num_bins: the number of equal-width confidence bins, M.
      **options: the keywords that all metrics share, such as `mask` and `from_logits`.

    Returns:
      A scalar in [0, 1]. It is 0 if all the error is in one direction, and 1 if the two parts are equal or
      both 0.
    """
    return _binned("confidence_balance", num_bins, checked_inputs(probs, labels, **options))


def mce(probs: ArrayLike, labels: ArrayLike, *, num_bins: int = 15, **options: Unpack[Options]) -> jax.Array:
    """Maximum calibration error: the largest absolute gap between confidence and accuracy in any bin.

    `max_m |acc(B_m) - conf(B_m)|`, over the non-empty bins.

    Args:
      probs: `[..., K]` class probabilities, or `[...]` with `top_label` or `binary`.
      labels: `[...]` integer class labels, or 0 or 1 with `top_label` or `binary`.
      num_bins: the number of equal-width confidence bins, M.
      **options: the keywords that all metrics share, such as `mask` and `from_logits`.

    Returns:
      A scalar in [0, 1]. Lower is better.
    """
    return _binned("mce", num_bins, checked_inputs(probs, labels, **options))


def equal_mass_ece(
    probs: ArrayLike, labels: ArrayLike, *, num_bins: int = 15, **options: Unpack[Options]
) -> jax.Array:
    """Expected calibration error on equal-mass bins, which hold equal numbers of examples.

    The formula is that of `ece`, with bin edges at quantiles of the confidence. All confidences equal to an
    edge go to the lower bin, so ties can make the counts unequal.

    Args:
      probs: `[..., K]` class probabilities, or `[...]` with `top_label` or `binary`.
      labels: `[...]` integer class labels, or 0 or 1 with `top_label` or `binary`.
      num_bins: the number of equal-mass confidence bins, M.
      **options: the keywords that all metrics share, such as `mask` and `from_logits`.

    Returns:
      A scalar in [0, 1]. Lower is better.
    """
    return _binned("equal_mass_ece", num_bins, checked_inputs(probs, labels, **options))


def debiased_ece(
    probs: ArrayLike, labels: ArrayLike, *, num_bins: int = 15, **options: Unpack[Options]
) -> jax.Array:
    """Debiased L2 calibration error on equal-mass bins (Kumar et al., 2019).

    `sqrt(sum_m |B_m| / N * ((conf(B_m) - acc(B_m))^2 - v_m))`, where
    `v_m = acc(B_m) * (1 - acc(B_m)) / (|B_m| - 1)` estimates the sampling variance of the bin's accuracy.
    Bins with at most one example contribute 0, and a negative sum is clipped to 0.

    Args:
      probs: `[..., K]` class probabilities, or `[...]` with `top_label` or `binary`.
      labels: `[...]` integer class labels, or 0 or 1 with `top_label` or `binary`.
      num_bins: the number of equal-mass confidence bins, M.
      **options: the keywords that all metrics share, such as `mask` and `from_logits`.

    Returns:
      A scalar in [0, 1]. Lower is better.
    """
    return _binned("debiased_ece", num_bins, checked_inputs(probs, labels, **options))


def smooth_ece(probs: ArrayLike, labels: ArrayLike, **options: Unpack[Options]) -> jax.Array:
    """SmoothECE: a calibration error that uses kernel smoothing, not bins (Błasiok and Nakkiran, 2023).

    The residuals `confidence - correct` are smoothed over confidence with a Gaussian kernel that is reflected
    at 0 and 1. The error is the integral of the absolute smoothed residual. The bandwidth is chosen so that
    it equals the resulting error.

    Args:
      probs: `[..., K]` class probabilities, or `[...]` with `top_label` or `binary`.
      labels: `[...]` integer class labels, or 0 or 1 with `top_label` or `binary`.
      **options: the keywords that all metrics share, such as `mask` and `from_logits`.

    Returns:
      A scalar in [0, 1]. Lower is better.
    """
    return run_metric(_smooth_ece, checked_inputs(probs, labels, **options))


def reliability(
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    num_bins: int = 15,
    equal_mass: bool = False,
    **options: Unpack[Options],
) -> Reliability:
    """Computes the per-bin statistics for plotting a reliability diagram.

    Args:
      probs: `[..., K]` class probabilities, or `[...]` with `top_label` or `binary`.
      labels: `[...]` integer class labels, or 0 or 1 with `top_label` or `binary`.
      num_bins: the number of confidence bins, M.
      equal_mass: whether the bins hold equal numbers of examples instead of having equal widths.
      **options: the keywords that all metrics share, such as `mask` and `from_logits`.

    Returns:
      A `Reliability` with the bin edges, and each bin's count, mean confidence, accuracy and 95% confidence
      interval for the accuracy.
    """
    inputs = checked_inputs(probs, labels, **options)
    return run_metric(
        _reliability, inputs, num_bins=positive_int(num_bins, "num_bins"), equal_mass=equal_mass
    )
