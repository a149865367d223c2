"""Rescaling a trained model's outputs. Fit on validation data, never on the rows that you score.

`calibrate` chooses and fits a `Calibrator`, which gives probabilities and saves as JSON. The `fit_*`
functions each fit one scaling, also under `jit`, and their `apply` returns logits. Invalid input is refused
as the metrics refuse it.
"""

from adacal_jax.posthoc.calibrator import Calibrator, load
from adacal_jax.posthoc.fitting import calibrate
from adacal_jax.posthoc.scaling import (
    Platt,
    Temperature,
    VectorScaling,
    fit_platt,
    fit_temperature,
    fit_vector_scaling,
)

__all__ = [
    "Calibrator",
    "Platt",
    "Temperature",
    "VectorScaling",
    "calibrate",
    "fit_platt",
    "fit_temperature",
    "fit_vector_scaling",
    "load",
]
