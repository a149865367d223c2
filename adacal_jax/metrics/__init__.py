"""Calibration metrics that work under `jit`, `vmap` and sharding.

The metrics take `probs` of shape `[..., K]`, for K classes, and `labels` of shape `[...]`. All leading axes
index examples. Rates and errors are fractions, not percentages. The metrics share these keywords:

- `mask`: 1 for the examples to include and 0 for those to ignore. A masked row may hold anything, even NaN.
- `from_logits`: `probs` holds logits. This is never inferred from the values.
- `top_label`: only the top-1 prediction is known. `probs` is then its confidence, of shape `[...]`,
  and `labels` is 1 where the prediction was correct and 0 elsewhere. Not for `nll`, `brier` or
  `classwise_ece`.
- `weights`: sample weights with the shape of `labels`: how much of the population each example represents.
- `binary`: `probs` is P(positive), or with `from_logits` its log-odds, of shape `[...]`, and `labels` is
  0 or 1. Calibration errors then compare P(positive) with the observed rate of positives, and
  "overconfident" means that P(positive) is too high.
- `multilabel`: `probs` and `labels` are `[..., L]`, with a binary score for each label. The result is the
  mean over the labels, so this is only for the metrics that return one number.
- `ignore_label`: examples with this label are ignored.
- `axis`: the class axis of `probs`.

In the formulas, N is the number of examples, `B_m` is the set of examples in the m-th of M confidence bins,
and `conf(B_m)` and `acc(B_m)` are their mean confidence and accuracy. A bin's gap is `conf(B_m) - acc(B_m)`.
Equation numbers refer to Pearce's thesis.

Invalid input raises `ValueError`. Under a JAX transformation, where values cannot be inspected, invalid
values give a NaN result instead.
"""

from adacal_jax.metrics.bins import Reliability
from adacal_jax.metrics.classwise import classwise_ece
from adacal_jax.metrics.floors import noise_floor
from adacal_jax.metrics.intervals import Interval, bootstrap_interval
from adacal_jax.metrics.noise import NoiseFloor
from adacal_jax.metrics.ranking import aurc, auroc, average_precision
from adacal_jax.metrics.scores import accuracy, brier, nll, top_label_brier
from adacal_jax.metrics.state import CalibrationState
from adacal_jax.metrics.top_label import (
    confidence_balance,
    debiased_ece,
    ece,
    equal_mass_ece,
    mce,
    overconfidence_error,
    reliability,
    smooth_ece,
    underconfidence_error,
)

__all__ = [
    "CalibrationState",
    "Interval",
    "NoiseFloor",
    "Reliability",
    "accuracy",
    "aurc",
    "auroc",
    "average_precision",
    "bootstrap_interval",
    "brier",
    "classwise_ece",
    "confidence_balance",
    "debiased_ece",
    "ece",
    "equal_mass_ece",
    "mce",
    "nll",
    "noise_floor",
    "overconfidence_error",
    "reliability",
    "smooth_ece",
    "top_label_brier",
    "underconfidence_error",
]
