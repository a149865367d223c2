"""Controllers adjust a regulariser's strength once per epoch, using a signal from the validation set.

The strength is the regulariser's hyperparameter, such as label smoothing's alpha. The usual signal is the
confidence gap: mean confidence minus accuracy, which is positive for an overconfident model.

A controller is a pair of pure functions, `init` and `update`, like an optax transformation. A NaN signal
leaves the strength unchanged.

>>> ctl = adaptive(rate=0.5, start=1)
>>> strength, state = ctl.update(0.1, ctl.init(0.05), 0.05)
>>> print(f"{strength:.2f}")
0.10
"""

from adacal_jax.controller.forecasting import forecast
from adacal_jax.controller.lag_model import Scale, auto, linear_scale
from adacal_jax.controller.protocol import Controller
from adacal_jax.controller.rules import adafocal, adaptive
from adacal_jax.controller.signals import ClassGaps, class_gaps, confidence_gap, log_temperature
from adacal_jax.controller.tracking import track_temperature

__all__ = [
    "ClassGaps",
    "Controller",
    "Scale",
    "adafocal",
    "adaptive",
    "auto",
    "class_gaps",
    "confidence_gap",
    "forecast",
    "linear_scale",
    "log_temperature",
    "track_temperature",
]
