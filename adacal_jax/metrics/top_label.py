"""Calibration of the top-1 prediction, or of a binary score."""

import jax
from jax.typing import ArrayLike

from adacal_jax.metrics.arguments import positive_int, prepare
from adacal_jax.metrics.bins import BINNED, BinSums, Reliability, bin_edges
from adacal_jax.metrics.inputs import Inputs, TopLabel
from adacal_jax.metrics.measure import measure
from adacal_jax.metrics.smoothing import smooth_error


def _binned_error(_: Inputs, top: TopLabel, *, name: str, num_bins: int) -> jax.Array:
    metric, top = BINNED[name], top.with_counts()
    return metric.read(BinSums.of(top, bin_edges(top, num_bins, metric.equal_mass)))


def _binned(name: str, num_bins: int, inputs: Inputs) -> jax.Array:
    return measure(_binned_error, inputs, name=name, num_bins=positive_int(num_bins, "num_bins"))


def _smooth(_: Inputs, top: TopLabel) -> jax.Array:
    return smooth_error(top)


def _reliability(_: Inputs, top: TopLabel, *, num_bins: int, equal_mass: bool) -> Reliability:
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
) -> jax.Array:
    """Expected calibration error, `sum_m |B_m| / N * |acc(B_m) - conf(B_m)|` (equation 2.11).

    Sampling noise alone makes it positive: read it beside `noise_floor`.

    >>> print(f"{ece([[0.95, 0.05], [1.0, 0.0]], [0, 1]):.3f}")
    0.475
    """
    inputs = prepare(probs, labels, mask, from_logits, top_label, weights, binary, ignore_label, axis)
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
) -> jax.Array:
    """The part of ECE from bins whose confidence exceeds their accuracy (equation 4.2)."""
    inputs = prepare(probs, labels, mask, from_logits, top_label, weights, binary, ignore_label, axis)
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
) -> jax.Array:
    """The part of ECE from bins whose accuracy exceeds their confidence (equation 4.2)."""
    inputs = prepare(probs, labels, mask, from_logits, top_label, weights, binary, ignore_label, axis)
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
    """The smaller part of ECE over the larger (equation 4.13); 1 where both are 0."""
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
) -> jax.Array:
    """Maximum calibration error: the largest gap of a non-empty bin."""
    inputs = prepare(probs, labels, mask, from_logits, top_label, weights, binary, ignore_label, axis)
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
) -> jax.Array:
    """ECE on bins of equal counts. Confidences equal to an edge all go to the lower bin."""
    inputs = prepare(probs, labels, mask, from_logits, top_label, weights, binary, ignore_label, axis)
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
) -> jax.Array:
    """Root mean squared gap on equal-mass bins, less its sampling variance (Kumar et al., 2019)."""
    inputs = prepare(probs, labels, mask, from_logits, top_label, weights, binary, ignore_label, axis)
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
) -> jax.Array:
    """SmoothECE: residuals under a reflected Gaussian, at the bandwidth that equals the result."""
    inputs = prepare(probs, labels, mask, from_logits, top_label, weights, binary, ignore_label, axis)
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
    """Per-bin counts, confidences and accuracies with intervals, for a plot of your own."""
    inputs = prepare(probs, labels, mask, from_logits, top_label, weights, binary, ignore_label, axis)
    return measure(_reliability, inputs, num_bins=positive_int(num_bins, "num_bins"), equal_mass=equal_mass)
