"""Controllers move a regulariser's strength, once an epoch, by a signal from validation.

Each is a pure `init` and `update` pair, like an optax transformation. A NaN signal holds the strength.

>>> ctl = adaptive(rate=0.5, start=1)
>>> strength, state = ctl.update(0.1, ctl.init(0.05), 0.05)
>>> print(f"{strength:.2f}")
0.10
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from adacal_jax.errors import UserError
from adacal_jax.metrics import Reliability
from adacal_jax.signals import ClassGaps, class_gaps, confidence_gap

__all__ = ["ClassGaps", "Controller", "adafocal", "adaptive", "class_gaps", "confidence_gap"]


class Controller(NamedTuple):
    """`init(strength) -> state`, and `update(signal, state, strength) -> (strength, state)`."""

    init: Callable[[Any], Any]
    update: Callable[[Any, Any, Any], tuple[Any, Any]]


class AdaptiveState(NamedTuple):
    epoch: jax.Array  # How many epochs have ended.


def _count_epochs(_: Any) -> AdaptiveState:
    return AdaptiveState(jnp.zeros((), jnp.int32))


def _check_bounds(bounds: tuple[float, float]) -> None:
    if not bounds[0] <= bounds[1]:
        raise UserError(f"bounds must be (low, high), not {bounds}.")


def _as_pair(gap: Any, strength: Any) -> tuple[jax.Array, jax.Array]:
    gap, strength = jnp.asarray(gap, jnp.float32), jnp.asarray(strength, jnp.float32)
    if gap.shape not in ((), strength.shape):
        raise UserError(f"A signal of shape {gap.shape} cannot steer a strength of shape {strength.shape}.")
    return gap, strength


def adaptive(rate: float = 0.5, start: int = 30, bounds: tuple[float, float] = (0.0, 1.0)) -> Controller:
    """The thesis's rule, `strength <- clip(strength + rate * gap)` (equations 4.4 and 4.11).

    Call `update` after every epoch. The call after epoch `start` is the first to move the strength.
    """
    _check_bounds(bounds)
    if not rate >= 0:
        raise UserError(f"rate must be 0 or more, not {rate}.")

    def update(gap: Any, state: AdaptiveState, strength: Any) -> tuple[jax.Array, AdaptiveState]:
        gap, strength = _as_pair(gap, strength)
        epoch = state.epoch + 1
        moved = jnp.clip(strength + rate * gap, *bounds)
        return jnp.where((epoch >= start) & jnp.isfinite(gap), moved, strength), AdaptiveState(epoch)

    return Controller(_count_epochs, update)


def adafocal(bounds: tuple[float, float] = (-2.0, 20.0), switch: float = 0.2) -> Controller:
    """AdaFocal's rule (Ghosh et al., 2022), a gamma for each bin of confidence.

    The strength is `{"gamma": [M], "edges": [M + 1]}`, and the signal is `metrics.reliability` with
    `equal_mass=True`. A gamma that shrinks below `switch` changes between focal and inverse focal.
    """
    _check_bounds(bounds)

    def update(bins: Reliability, state: AdaptiveState, strength: dict) -> tuple[dict, AdaptiveState]:
        gap, gamma = _as_pair(bins.confidence - bins.accuracy, strength["gamma"])
        sign = jnp.where(gamma >= 0, 1.0, -1.0)
        moved = gamma * jnp.exp(sign * gap)
        moved = jnp.clip(jnp.where(jnp.abs(moved) < switch, -sign * switch, moved), *bounds)
        edges = jnp.where(jnp.isfinite(bins.edges), bins.edges, strength["edges"])
        return {"gamma": jnp.where(jnp.isfinite(gap), moved, gamma), "edges": edges}, AdaptiveState(state.epoch + 1)

    return Controller(_count_epochs, update)


class Scale(NamedTuple):
    """A map between a strength and a natural scale, on which one unit lowers confidence by about 1."""

    to_natural: Callable[[jax.Array], jax.Array]
    from_natural: Callable[[jax.Array], jax.Array]


def linear_scale(slope: float = 1.0) -> Scale:
    """For a strength that lowers mean confidence by about `slope` a unit."""
    return Scale(lambda strength: slope * strength, lambda natural: natural / slope)


LINEAR = linear_scale()
