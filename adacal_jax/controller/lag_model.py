"""The `auto` controller, which models how the weights lag behind the strength."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from adacal_jax._io.errors import UserError
from adacal_jax.controller.protocol import Controller, as_arrays, check_bounds
from adacal_jax.controller.signals import ClassGaps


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


def uptake_by_epoch(
    learning_rates: Sequence[float] | np.ndarray, steps_per_epoch: int, lag_steps: float
) -> np.ndarray:
    """The share of a change of strength that the weights take in during each epoch."""
    rates = np.asarray(learning_rates, np.float64)
    if rates.ndim != 1 or not rates.size or not (rates >= 0).all() or not rates.any() or steps_per_epoch < 1:
        raise UserError(
            "The controller needs a learning rate for each epoch, not all 0, "
            "and steps_per_epoch of 1 or more."
        )
    return np.maximum(-np.expm1(-rates / rates.max() * steps_per_epoch / lag_steps), 1e-6)


def auto(
    learning_rates: Sequence[float] | np.ndarray,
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
    check_bounds(bounds)
    uptake = uptake_by_epoch(learning_rates, steps_per_epoch, lag_steps)
    rates = np.asarray(learning_rates)
    relative = rates / rates.max()
    gains = late_gain + (early_gain - late_gain) * relative
    overshoot = np.minimum(late_gain * (1 / uptake - 1), boost)
    start = max(1, round(len(rates) / 5))

    def of_epoch(table: np.ndarray, index: jax.Array) -> jax.Array:
        return jnp.asarray(table, jnp.float32)[jnp.minimum(index, len(table) - 1)]

    def init(strength: ArrayLike) -> AutoState:
        natural = scale.to_natural(jnp.asarray(strength, jnp.float32))
        return AutoState(jnp.zeros((), jnp.int32), natural, natural)

    def update(
        signal: ArrayLike | ClassGaps, state: AutoState, strength: ArrayLike
    ) -> tuple[jax.Array, AutoState]:
        gap, strength = as_arrays(signal.gap if isinstance(signal, ClassGaps) else signal, strength)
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
    support = jnp.where(known, support, 0)
    estimates = jnp.where(known, estimates, 0)
    pooled = (support * estimates).sum() / support.sum()
    return pooled + jnp.where(known, support / (support + half_trust), 0) * (estimates - pooled)
