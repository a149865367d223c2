"""Calibration of the top-1 prediction."""

from collections.abc import Callable
from typing import Any

import jax

from adacal_jax.metrics.bins import BinSums, Reliability, equal_mass_edges, equal_width_edges
from adacal_jax.metrics.inputs import Inputs, TopLabel, measure, positive_int, prepare
from adacal_jax.metrics.smoothing import smooth_error

# Each binned metric: how it is read off the sums, and whether its bins have equal mass.
BINNED: dict[str, tuple[Callable[[BinSums], jax.Array], bool]] = {
    "ece": (BinSums.ece, False),
    "overconfidence_error": (BinSums.overconfidence_error, False),
    "underconfidence_error": (BinSums.underconfidence_error, False),
    "confidence_balance": (BinSums.confidence_balance, False),
    "mce": (BinSums.mce, False),
    "equal_mass_ece": (BinSums.ece, True),
    "debiased_ece": (BinSums.debiased_ece, True),
}


def bin_edges(top: TopLabel, num_bins: int, equal_mass: bool) -> jax.Array:
    return equal_mass_edges(top, num_bins) if equal_mass else equal_width_edges(num_bins)


def binned_error(_: Inputs, top: TopLabel, *, name: str, num_bins: int) -> jax.Array:
    read, equal_mass = BINNED[name]
    return read(BinSums.of(top, bin_edges(top, num_bins, equal_mass)))


def _binned(name: str, num_bins: int, inputs: Inputs) -> jax.Array:
    return measure(binned_error, inputs, name=name, num_bins=positive_int(num_bins, "num_bins"))


def _smooth(_: Inputs, top: TopLabel) -> jax.Array:
    return smooth_error(top)


def _reliability(_: Inputs, top: TopLabel, *, num_bins: int, equal_mass: bool) -> Reliability:
    return Reliability.of(top, bin_edges(top, num_bins, equal_mass))


def ece(
    probs: Any,
    labels: Any,
    *,
    num_bins: int = 15,
    mask: Any = None,
    from_logits: bool = False,
    top_label: bool = False,
) -> jax.Array:
    """Expected calibration error, `sum_m |B_m| / N * |acc(B_m) - conf(B_m)|` (equation 2.11).

    Sampling noise alone makes it positive: read it beside `noise_floor`.

    >>> print(f"{ece([[0.95, 0.05], [1.0, 0.0]], [0, 1]):.3f}")
    0.475
    """
    return _binned("ece", num_bins, prepare(probs, labels, mask, from_logits, top_label))


def overconfidence_error(
    probs: Any,
    labels: Any,
    *,
    num_bins: int = 15,
    mask: Any = None,
    from_logits: bool = False,
    top_label: bool = False,
) -> jax.Array:
    """The part of ECE from bins whose confidence exceeds their accuracy (equation 4.2)."""
    return _binned("overconfidence_error", num_bins, prepare(probs, labels, mask, from_logits, top_label))


def underconfidence_error(
    probs: Any,
    labels: Any,
    *,
    num_bins: int = 15,
    mask: Any = None,
    from_logits: bool = False,
    top_label: bool = False,
) -> jax.Array:
    """The part of ECE from bins whose accuracy exceeds their confidence (equation 4.2)."""
    return _binned("underconfidence_error", num_bins, prepare(probs, labels, mask, from_logits, top_label))


def confidence_balance(
    probs: Any,
    labels: Any,
    *,
    num_bins: int = 15,
    mask: Any = None,
    from_logits: bool = False,
    top_label: bool = False,
) -> jax.Array:
    """The smaller part of ECE over the larger (equation 4.13); 1 where both are 0."""
    return _binned("confidence_balance", num_bins, prepare(probs, labels, mask, from_logits, top_label))


def mce(
    probs: Any,
    labels: Any,
    *,
    num_bins: int = 15,
    mask: Any = None,
    from_logits: bool = False,
    top_label: bool = False,
) -> jax.Array:
    """Maximum calibration error: the largest gap of a non-empty bin."""
    return _binned("mce", num_bins, prepare(probs, labels, mask, from_logits, top_label))


def equal_mass_ece(
    probs: Any,
    labels: Any,
    *,
    num_bins: int = 15,
    mask: Any = None,
    from_logits: bool = False,
    top_label: bool = False,
) -> jax.Array:
    """ECE on bins of equal counts. Confidences equal to an edge all go to the lower bin."""
    return _binned("equal_mass_ece", num_bins, prepare(probs, labels, mask, from_logits, top_label))


def debiased_ece(
    probs: Any,
    labels: Any,
    *,
    num_bins: int = 15,
    mask: Any = None,
    from_logits: bool = False,
    top_label: bool = False,
) -> jax.Array:
    """Root mean squared gap on equal-mass bins, less its sampling variance (Kumar et al., 2019)."""
    return _binned("debiased_ece", num_bins, prepare(probs, labels, mask, from_logits, top_label))


def smooth_ece(
    probs: Any, labels: Any, *, mask: Any = None, from_logits: bool = False, top_label: bool = False
) -> jax.Array:
    """SmoothECE: residuals under a reflected Gaussian, at the bandwidth that equals the result."""
    return measure(_smooth, prepare(probs, labels, mask, from_logits, top_label))


def reliability(
    probs: Any,
    labels: Any,
    *,
    num_bins: int = 15,
    mask: Any = None,
    from_logits: bool = False,
    top_label: bool = False,
    equal_mass: bool = False,
) -> Reliability:
    """Per-bin counts, confidences and accuracies with intervals, for a plot of your own."""
    inputs = prepare(probs, labels, mask, from_logits, top_label)
    return measure(_reliability, inputs, num_bins=positive_int(num_bins, "num_bins"), equal_mass=equal_mass)
