"""Calibration metrics that work under `jit`, `vmap` and sharding.

Every metric takes `probs` of shape `[..., K]` and `labels` of shape `[...]`, and returns a fraction.
Keywords that they share:

- `mask`: which examples count. A masked row may hold anything.
- `from_logits`: `probs` holds logits. This is never guessed.
- `top_label`: only the top-1 prediction is known. `probs` is then its confidence, of shape `[...]`,
  and `labels` says whether it was right.

Invalid input raises `ValueError` on concrete arrays, and gives NaN under a JAX transformation.
"""

from adacal_jax.metrics.bins import Reliability
from adacal_jax.metrics.classwise import classwise_ece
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
from adacal_jax.metrics.uncertainty import Interval, NoiseFloor, bootstrap_interval, noise_floor

__all__ = [
    "CalibrationState",
    "Interval",
    "NoiseFloor",
    "Reliability",
    "accuracy",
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
