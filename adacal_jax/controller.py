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
import numpy as np

from adacal_jax.errors import UserError
from adacal_jax.metrics import Reliability
from adacal_jax.signals import ClassGaps, class_gaps, confidence_gap

__all__ = [
    "ClassGaps",
    "Controller",
    "Scale",
    "adafocal",
    "adaptive",
    "auto",
    "class_gaps",
    "confidence_gap",
    "linear_scale",
]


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
        return {"gamma": jnp.where(jnp.isfinite(gap), moved, gamma), "edges": edges}, AdaptiveState(
            state.epoch + 1
        )

    return Controller(_count_epochs, update)


class Scale(NamedTuple):
    """A map between a strength and a natural scale, on which one unit lowers confidence by about 1."""

    to_natural: Callable[[jax.Array], jax.Array]
    from_natural: Callable[[jax.Array], jax.Array]


def linear_scale(slope: float = 1.0) -> Scale:
    """For a strength that lowers mean confidence by about `slope` a unit."""
    return Scale(lambda strength: slope * strength, lambda natural: natural / slope)


LINEAR = linear_scale()


class AutoState(NamedTuple):
    epoch: jax.Array
    absorbed: jax.Array  # The natural strength that the weights have taken in so far.
    needed: jax.Array  # The estimate of the natural strength that would close the gap.


def auto(
    learning_rates: Any,
    steps_per_epoch: int,
    bounds: tuple[float, float] = (0.0, 1.0),
    scale: Scale = LINEAR,
    *,
    early_gain: float = 0.25,
    late_gain: float = 0.6,
    boost: float = 2.0,
    lag_steps: float = 3.0,
    half_trust: float = 200.0,
) -> Controller:
    """A controller with no rate to tune, which knows that weights follow the strength with a lag.

    It estimates the strength that would close the gap as the gap plus the strength that the weights
    have absorbed so far. What has been asked for but has not yet shown is thus not asked for again,
    and nothing winds up at a bound. It waits out the first fifth of the run, averages more while the
    learning rate is high, and overshoots on purpose once the rate is too low for the weights to follow.

    The signal is `confidence_gap`, or `class_gaps` for a strength a class. Each class is then pulled
    towards the pooled estimate by how little support it has.

    Args:
      learning_rates: the learning rate of each epoch of the run.
      steps_per_epoch: optimiser steps between two calls of `update`.
      bounds: the strengths allowed.
      scale: the strength's natural scale. The default suits label smoothing.
      early_gain, late_gain: the weight of the newest epoch, at the highest learning rate and near none.
      boost: the most that the strength may overshoot, as a multiple of what is not absorbed yet.
      lag_steps: the steps in which the weights follow a change, at the highest learning rate.
      half_trust: the support at which a class's own gap counts as much as the pooled one.
    """
    _check_bounds(bounds)
    rates = np.asarray(learning_rates, np.float64)
    if rates.ndim != 1 or not rates.size or not (rates >= 0).all() or not rates.any() or steps_per_epoch < 1:
        raise UserError(
            "auto needs a learning rate for each epoch, not all 0, and steps_per_epoch of 1 or more."
        )
    relative = rates / rates.max()
    uptake = np.maximum(-np.expm1(-relative * steps_per_epoch / lag_steps), 1e-6)
    gains = late_gain + (early_gain - late_gain) * relative
    overshoot = np.minimum(late_gain * (1 / uptake - 1), boost)
    start = max(1, round(len(rates) / 5))

    def of_epoch(table: np.ndarray, index: jax.Array) -> jax.Array:
        return jnp.asarray(table, jnp.float32)[jnp.minimum(index, len(table) - 1)]

    def init(strength: Any) -> AutoState:
        natural = scale.to_natural(jnp.asarray(strength, jnp.float32))
        return AutoState(jnp.zeros((), jnp.int32), natural, natural)

    def update(signal: Any, state: AutoState, strength: Any) -> tuple[jax.Array, AutoState]:
        gap, strength = _as_pair(signal.gap if isinstance(signal, ClassGaps) else signal, strength)
        absorbed = state.absorbed + of_epoch(uptake, state.epoch) * (
            scale.to_natural(strength) - state.absorbed
        )
        seen = absorbed + gap
        if isinstance(signal, ClassGaps):
            seen = _shrunk(seen, signal.support, half_trust)
        epoch = state.epoch + 1
        moves = (epoch >= start) & jnp.isfinite(seen)
        needed = jnp.where(
            moves, state.needed + of_epoch(gains, state.epoch) * (seen - state.needed), state.needed
        )
        wanted = scale.from_natural(needed + of_epoch(overshoot, epoch) * (needed - absorbed))
        return jnp.where(moves, jnp.clip(wanted, *bounds), strength), AutoState(epoch, absorbed, needed)

    return Controller(init, update)


def _shrunk(estimates: jax.Array, support: jax.Array, half_trust: float) -> jax.Array:
    """Each class's estimate, pulled towards the pooled one. A class with no support gets the pooled one."""
    known = jnp.isfinite(estimates)
    support, estimates = jnp.where(known, support, 0), jnp.where(known, estimates, 0)
    pooled = (support * estimates).sum() / support.sum()
    return pooled + jnp.where(known, support / (support + half_trust), 0) * (estimates - pooled)
