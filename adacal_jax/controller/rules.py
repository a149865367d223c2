"""The published update rules: the thesis's and AdaFocal's."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from adacal_jax.controller.protocol import Controller, as_arrays, check_bounds
from adacal_jax.errors import UserError
from adacal_jax.metrics import Reliability


class AdaptiveState(NamedTuple):
    epoch: jax.Array  # The number of completed epochs.


def init_epoch_count(_: object) -> AdaptiveState:
    return AdaptiveState(jnp.zeros((), jnp.int32))


def adaptive(rate: float = 0.5, start: int = 30, bounds: tuple[float, float] = (0.0, 1.0)) -> Controller:
    """The thesis's integral controller, `strength <- clip(strength + rate * gap)` (equations 4.4 and 4.11).

    Call `update` after every epoch. Its signal is `confidence_gap`: a scalar, or `[K]` for per-class
    strengths.

    Args:
      rate: the step size, in units of strength per unit of gap. It must not be negative.
      start: the first epoch, counted from 1, after which the strength is updated.
      bounds: the `(low, high)` range that the strength is clipped to.

    Returns:
      A `Controller`.
    """
    check_bounds(bounds)
    if not rate >= 0:
        raise UserError(f"rate must be 0 or more, not {rate}.")

    def update(gap: ArrayLike, state: AdaptiveState, strength: ArrayLike) -> tuple[jax.Array, AdaptiveState]:
        gap, strength = as_arrays(gap, strength)
        epoch = state.epoch + 1
        updated = jnp.clip(strength + rate * gap, *bounds)
        return jnp.where((epoch >= start) & jnp.isfinite(gap), updated, strength), AdaptiveState(epoch)

    return Controller(init_epoch_count, update)


def adafocal(bounds: tuple[float, float] = (-2.0, 20.0), switch: float = 0.2) -> Controller:
    """AdaFocal's update rule, which keeps one focal-loss gamma per confidence bin (Ghosh et al., 2022).

    The controller adjusts the parameters of `losses.adafocal`. For M bins, they are the dict
    `{"gamma": [M], "edges": [M + 1]}`, which is passed as `strength`.

    After each epoch, give `update` the validation set's `bins`, from `metrics.reliability` with
    `equal_mass=True`. It multiplies each bin's gamma by `exp(sign(gamma) * (confidence - accuracy))`, and
    adopts the new bins' edges.

    Args:
      bounds: the `(low, high)` range that each gamma is clipped to. A negative gamma means inverse focal
        loss.
      switch: when `|gamma|` falls below this, gamma is set to this magnitude with the opposite sign, which
        switches the bin between focal and inverse focal loss.

    Returns:
      A `Controller`.
    """
    check_bounds(bounds)

    def update(bins: Reliability, state: AdaptiveState, strength: dict) -> tuple[dict, AdaptiveState]:
        gap, gamma = as_arrays(bins.confidence - bins.accuracy, strength["gamma"])
        sign = jnp.where(gamma >= 0, 1.0, -1.0)
        updated = gamma * jnp.exp(sign * gap)  # For either sign, overconfidence (gap > 0) raises gamma.
        # A gamma that nears 0 changes sign, which switches between focal and inverse focal loss.
        updated = jnp.clip(jnp.where(jnp.abs(updated) < switch, -sign * switch, updated), *bounds)
        new_strength = {  # Where `bins` holds NaN, as in an empty bin, the old value stays.
            "gamma": jnp.where(jnp.isfinite(gap), updated, gamma),
            "edges": jnp.where(jnp.isfinite(bins.edges), bins.edges, strength["edges"]),
        }
        return new_strength, AdaptiveState(state.epoch + 1)

    return Controller(init_epoch_count, update)
