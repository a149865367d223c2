"""The `auto` controller, which models the weights as following the strength with a first-order lag.

The strength is the regulariser's hyperparameter, and the gap is mean confidence minus accuracy. `absorbed` is
the strength that the weights reflect so far, and `needed` is the estimated one at which the gap would be 0.
Both are on the "natural" scale, on which adding x to the strength lowers the gap by about x.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from adacal_jax.controller.protocol import Controller, as_arrays, check_bounds
from adacal_jax.controller.signals import ClassGaps
from adacal_jax.errors import UserError


class Scale(NamedTuple):
    """An invertible map from a regulariser's strength to a "natural" scale that all regularisers share.

    On the natural scale, adding x to the strength lowers mean confidence by about x. A controller can
    therefore add a confidence gap to a strength directly, whatever the regulariser.

    Attributes:
      to_natural: converts a strength from the regulariser's units to the natural scale.
      from_natural: the inverse of `to_natural`.
    """

    to_natural: Callable[[jax.Array], jax.Array]
    from_natural: Callable[[jax.Array], jax.Array]


def linear_scale(slope: float = 1.0) -> Scale:
    """Builds the `Scale` of a regulariser whose effect on confidence is proportional to its strength.

    Args:
      slope: about how much mean confidence falls per unit of strength.

    Returns:
      A `Scale` with `natural = slope * strength`.
    """
    return Scale(lambda strength: slope * strength, lambda natural: natural / slope)


LINEAR = linear_scale()


class AutoState(NamedTuple):
    epoch: jax.Array
    absorbed: jax.Array  # The effective strength: what the weights reflect so far, on the natural scale.
    needed: jax.Array  # The estimated strength that would make the gap 0, on the natural scale.


def uptake_by_epoch(
    learning_rates: Sequence[float] | np.ndarray, steps_per_epoch: int, lag_steps: float
) -> np.ndarray:
    """Returns, for each epoch, the fraction of a change in strength that the weights adapt to within it.

    That is `1 - exp(-steps_per_epoch / lag_steps * learning_rate / peak_learning_rate)`, and at least 1e-6.
    """
    rates = np.asarray(learning_rates, np.float64)
    if rates.ndim != 1 or not rates.size or not (rates >= 0).all() or not rates.any() or steps_per_epoch < 1:
        raise UserError(
            "learning_rates must hold one non-negative learning rate per epoch, not all 0, "
            "and steps_per_epoch must be at least 1."
        )
    return np.maximum(-np.expm1(-rates / rates.max() * steps_per_epoch / lag_steps), 1e-6)


def at_epoch(table: np.ndarray, epoch: jax.Array) -> jax.Array:
    """Returns `table[epoch]` as float32, or the last entry if `epoch` is past the end. Works under `jit`."""
    return jnp.asarray(table, jnp.float32)[jnp.minimum(epoch, len(table) - 1)]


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
    """A controller with no step size to tune, which allows for the weights lagging behind the strength.

    It tracks the regularisation strength that the weights have adapted to so far (`absorbed`). That plus the
    gap (mean confidence minus accuracy) estimates the strength at which the gap would be 0 (`needed`). On the
    natural scale (see `Scale`), where adding x to the strength lowers the gap by about x:

        absorbed += uptake * (strength - absorbed)
        needed += gain * (absorbed + gap - needed)
        strength = clip(needed + overshoot * (needed - absorbed))

    A correction that has not yet taken effect is thus not applied twice, and there is no integral windup at a
    bound. `uptake`, `gain` and `overshoot` depend on the epoch's learning rate. While it is high, the
    estimate is smoothed more. Once it is too low for the weights to keep up, the strength overshoots on
    purpose. The strength stays fixed for the first fifth of the run.

    The signal is `confidence_gap`, or `class_gaps` for per-class strengths. Each class's estimate is then
    shrunk towards the mean over the classes, the more so the fewer validation examples it has.

    Args:
      learning_rates: the learning rate of each epoch of the run, `[epochs]`.
      steps_per_epoch: the number of optimiser steps between two calls of `update`.
      bounds: the `(low, high)` range that the strength is clipped to.
      scale: the map from the strength to the natural scale. The default suits label smoothing.
      early_gain: `gain`, the weight of the newest epoch in the estimate, at the peak learning rate.
      late_gain: `gain` as the learning rate approaches 0. In between, it is interpolated linearly.
      boost: the upper limit of `overshoot`.
      lag_steps: the lag's time constant at the peak learning rate, in optimiser steps.
      half_trust: the number of validation examples at which a class's own estimate and the mean over classes
        have equal weight.

    Returns:
      A `Controller`.
    """
    check_bounds(bounds)
    # `uptake`, `gain` and `overshoot` are `[epochs]` schedules. `at_epoch(schedule, e)` is `schedule[e]`.
    uptake = uptake_by_epoch(learning_rates, steps_per_epoch, lag_steps)  # In (0, 1].
    rates = np.asarray(learning_rates)
    relative_rates = rates / rates.max()
    gain = late_gain + (early_gain - late_gain) * relative_rates
    # An overshoot of `1 / uptake - 1` would bring `absorbed` to `needed` in one epoch. It grows without limit
    # as the learning rate falls, so it is damped by `late_gain` and capped at `boost`.
    overshoot = np.minimum(late_gain * (1 / uptake - 1), boost)
    first_active_epoch = max(1, round(len(rates) / 5))

    def init(strength: ArrayLike) -> AutoState:
        natural = scale.to_natural(jnp.asarray(strength, jnp.float32))
        return AutoState(epoch=jnp.zeros((), jnp.int32), absorbed=natural, needed=natural)

    def update(
        signal: ArrayLike | ClassGaps, state: AutoState, strength: ArrayLike
    ) -> tuple[jax.Array, AutoState]:
        gap, strength = as_arrays(signal.gap if isinstance(signal, ClassGaps) else signal, strength)
        ended_epoch, next_epoch = state.epoch, state.epoch + 1  # Counting from 0.

        # 1. The weights have moved the fraction `uptake` of the way to the strength.
        absorbed = state.absorbed + at_epoch(uptake, ended_epoch) * (
            scale.to_natural(strength) - state.absorbed
        )

        # 2. `needed` is a moving average of `estimate`, the strength that would have made this epoch's gap 0.
        estimate = absorbed + gap
        if isinstance(signal, ClassGaps):  # A class's support is its number of validation examples.
            estimate = _shrink_to_mean(estimate, signal.support, prior_count=half_trust)
        active = (next_epoch >= first_active_epoch) & jnp.isfinite(estimate)
        needed = jnp.where(
            active, state.needed + at_epoch(gain, ended_epoch) * (estimate - state.needed), state.needed
        )

        # 3. Aim beyond `needed` in the next epoch, so that the lagging weights reach it sooner.
        proposed = scale.from_natural(needed + at_epoch(overshoot, next_epoch) * (needed - absorbed))
        return (
            jnp.where(active, jnp.clip(proposed, *bounds), strength),
            AutoState(next_epoch, absorbed, needed),
        )

    return Controller(init, update)


def _shrink_to_mean(estimates: jax.Array, support: jax.Array, prior_count: float) -> jax.Array:
    """Shrinks `[K]` per-class estimates towards their mean, weighted by each class's number of examples.

    A class keeps `support / (support + prior_count)` of its distance from the mean. NaN becomes the mean.
    """
    known = jnp.isfinite(estimates)
    support = jnp.where(known, support, 0)
    estimates = jnp.where(known, estimates, 0)
    pooled = (support * estimates).sum() / support.sum()
    return pooled + jnp.where(known, support / (support + prior_count), 0) * (estimates - pooled)
