"""Calibration metrics that work under `jit`, `vmap` and sharding.

Every metric takes `probs` of shape `[..., K]` and `labels` of shape `[...]`, and returns a fraction.
Keywords that they share:

- `mask`: which examples count. A masked row may hold anything.
- `from_logits`: `probs` holds logits. This is never guessed.
- `top_label`: only the top-1 prediction is known. `probs` is then its confidence, of shape `[...]`,
  and `labels` says whether it was right.
- `weights`: how much of the population each example stands for, of the labels' shape.
- `binary`: `probs` is P(positive), or with `from_logits` its log-odds, of shape `[...]`, and `labels` is
  0 or 1. The errors are then those of that probability, and "overconfident" means too high.
- `ignore_label`: examples with this label do not count.
- `axis`: the axis of `probs` that holds the classes.

Invalid input raises `ValueError` on concrete arrays, and gives NaN under a JAX transformation.
"""

from adacal_jax.metrics.bins import Reliability
from adacal_jax.metrics.classwise import classwise_ece
from adacal_jax.metrics.floors import NoiseFloor, noise_floor
from adacal_jax.metrics.intervals import Interval, bootstrap_interval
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
