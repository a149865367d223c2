"""The controller of `adacal`, which regularises a network to follow a schedule of validation temperatures.

The strength is the regulariser's hyperparameter, and raising it makes the network less confident. T is the
temperature that calibrates the validation logits, so log T is negative for an underconfident network and
positive for an overconfident one. The target for log T rises from negative to positive, to imitate the runs
whose fixed strength did best.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from adacal_jax.controller.protocol import Controller, as_arrays, check_bounds
from adacal_jax.controller.rules import AdaptiveState, init_epoch_count

_FIRST_TARGET, _LAST_TARGET = -0.25, 0.17  # Of the log-temperature, at the start and the end of a run.
_START_PROGRESS = 0.15  # The share of the run before the first update.
_RATE_PER_RUN, _MAX_RATE = 30.0, 3.0


def track_temperature(epochs: int, bounds: tuple[float, float] = (0.0, 1.5)) -> Controller:
    """Steers the strength so that the validation log-temperature follows a rising target.

    The update is `strength <- clip(strength + rate * (log T - target))`, where T is the temperature that
    calibrates the validation logits, and the rate is `30 / epochs`, and at most 3.

    The target rises linearly from -0.25 (underconfident) to 0.17 (overconfident), to imitate the runs with
    the best fixed strength. It need not end at 0, because post-hoc calibration removes the overconfidence.

    Call `update` after every epoch. Its signal is `log_temperature`.

    Args:
      epochs: the length of the run, whose learning rate should decay to zero.
      bounds: the `(low, high)` range that the strength is clipped to.

    Returns:
      A `Controller`.
    """
    check_bounds(bounds)
    rate = min(_RATE_PER_RUN / epochs, _MAX_RATE)

    def update(
        log_t: ArrayLike, state: AdaptiveState, strength: ArrayLike
    ) -> tuple[jax.Array, AdaptiveState]:
        log_t, strength = as_arrays(log_t, strength)
        epoch = state.epoch + 1
        progress = epoch / epochs
        target = _FIRST_TARGET + (_LAST_TARGET - _FIRST_TARGET) * progress
        updated = jnp.clip(strength + rate * (log_t - target), *bounds)
        # The first 15% of the run is a warm-up that keeps the initial strength. A NaN signal is skipped too.
        is_active = (progress >= _START_PROGRESS) & jnp.isfinite(log_t)
        return jnp.where(is_active, updated, strength), AdaptiveState(epoch)

    return Controller(init_epoch_count, update)
