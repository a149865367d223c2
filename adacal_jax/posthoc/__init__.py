"""Post-hoc calibration of a trained model's outputs. Fit on validation data, never on the test data.

`calibrate` selects and fits a `Calibrator`, which returns probabilities and can be saved as JSON. Each
`fit_*` function fits one scaling method and works under `jit`; the `apply` method of its result returns
logits. Input is validated in the same way as for the metrics.
"""

from adacal_jax.posthoc.calibrator import Calibrator, load
from adacal_jax.posthoc.fitting import calibrate
from adacal_jax.posthoc.priors import estimate_priors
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
    "estimate_priors",
    "fit_platt",
    "fit_temperature",
    "fit_vector_scaling",
    "load",
]
