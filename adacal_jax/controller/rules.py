"""The published rules: the thesis's and AdaFocal's."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from adacal_jax._io.errors import UserError
from adacal_jax.controller.protocol import Controller, as_arrays, check_bounds
from adacal_jax.metrics import Reliability


class AdaptiveState(NamedTuple):
    epoch: jax.Array  # How many epochs have ended.


def _count_epochs(_: object) -> AdaptiveState:
    return AdaptiveState(jnp.zeros((), jnp.int32))


def adaptive(rate: float = 0.5, start: int = 30, bounds: tuple[float, float] = (0.0, 1.0)) -> Controller:
    """The thesis's rule, `strength <- clip(strength + rate * gap)` (equations 4.4 and 4.11).

    Call `update` after every epoch. The call after epoch `start` is the first to move the strength.
    """
    check_bounds(bounds)
    if not rate >= 0:
        raise UserError(f"rate must be 0 or more, not {rate}.")

    def update(gap: ArrayLike, state: AdaptiveState, strength: ArrayLike) -> tuple[jax.Array, AdaptiveState]:
        gap, strength = as_arrays(gap, strength)
        epoch = state.epoch + 1
        moved = jnp.clip(strength + rate * gap, *bounds)
        return jnp.where((epoch >= start) & jnp.isfinite(gap), moved, strength), AdaptiveState(epoch)

    return Controller(_count_epochs, update)


def adafocal(bounds: tuple[float, float] = (-2.0, 20.0), switch: float = 0.2) -> Controller:
    """AdaFocal's rule (Ghosh et al., 2022), a gamma for each bin of confidence.

    The strength is `{"gamma": [M], "edges": [M + 1]}`, and the signal is `metrics.reliability` with
    `equal_mass=True`. A gamma that shrinks below `switch` changes between focal and inverse focal.
    """
    check_bounds(bounds)

    def update(bins: Reliability, state: AdaptiveState, strength: dict) -> tuple[dict, AdaptiveState]:
        gap, gamma = as_arrays(bins.confidence - bins.accuracy, strength["gamma"])
        sign = jnp.where(gamma >= 0, 1.0, -1.0)
        moved = gamma * jnp.exp(sign * gap)
        moved = jnp.clip(jnp.where(jnp.abs(moved) < switch, -sign * switch, moved), *bounds)
        edges = jnp.where(jnp.isfinite(bins.edges), bins.edges, strength["edges"])
        return {"gamma": jnp.where(jnp.isfinite(gap), moved, gamma), "edges": edges}, AdaptiveState(
            state.epoch + 1
        )

    return Controller(_count_epochs, update)
