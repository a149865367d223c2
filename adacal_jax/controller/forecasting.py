"""The controller of `averaged_mix`, which aims for a calibrated EMA model at the end of the run.

The strength is the regulariser's hyperparameter, and the gap is mean confidence minus accuracy. The weights
lag behind a change in strength. Their effective strength (`absorbed`) is the one that they reflect so far.
On the "natural" scale, adding x to the strength lowers the gap by about x, so the two can be added.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from adacal_jax import averaging
from adacal_jax.controller.lag_model import LINEAR, Scale, at_epoch, uptake_by_epoch
from adacal_jax.controller.protocol import Controller, as_arrays, check_bounds

_MIN_INFLUENCE = 0.5  # Limits the overshoot to `shortfall / _MIN_INFLUENCE`, when few epochs are left.


class ForecastState(NamedTuple):
    epoch: jax.Array
    absorbed: jax.Array  # The effective strength (natural scale) of the weights and of their EMA, stacked.
    needed: jax.Array  # For each epoch so far, the strength (natural scale) that would have made its gap 0.


def _lag_dynamics(uptake: np.ndarray, ema_rate: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Builds a linear model of how the weights and their EMA lag behind the strength.

    A change in the regulariser's strength s takes effect gradually. Let w be the strength that the weights
    reflect so far, and m the one that their EMA reflects. Each epoch then does:

        w += uptake * (s - w)
        m += ema_rate * (w - m)

    Args:
      uptake: for each epoch, the fraction of the way that w moves towards s.
      ema_rate: for each epoch, the fraction of the way that m moves towards w.

    Returns:
      transitions: `[epochs, 2, 3]`. `transitions[e] @ [w, m, s]` is `[w, m]` one epoch later.
      influence: `[epochs + 1, 3]`. For the state after e epochs, `influence[e] @ [w, m, s]` is m at the end
        of the run, if s is held constant.
    """
    transitions = np.array(
        [
            [
                [1 - u, 0, u],  # w moves the fraction u of the way to s.
                [r * (1 - u), 1 - r, r * u],  # m moves the fraction r of the way to the new w.
                [0, 0, 1],  # s is held constant.
            ]
            for u, r in zip(uptake, ema_rate, strict=True)
        ]
    )
    influence = [np.array([0.0, 1, 0])]  # After the last epoch, the final m is m itself. Work backwards.
    for transition in transitions[::-1]:
        influence.append(influence[-1] @ transition)
    return transitions[:, :2], np.array(influence[::-1])


def _extrapolation_matrix(epochs: int, memory: float, trend: float) -> np.ndarray:
    """Returns an `[epochs, epochs]` matrix whose row e extrapolates the first e + 1 values to the last epoch.

    `matrix[e] @ values` fits a weighted least-squares line in log(epoch), and evaluates it at the last epoch.
    A value's weight falls linearly with its age in log(epoch), to 0 at `memory`. Beyond epoch e, the slope is
    multiplied by `trend`.
    """
    log_epochs = np.log(np.arange(1, epochs + 1))
    coefficients = np.zeros((epochs, epochs))
    for now in range(epochs):
        x = log_epochs[: now + 1]
        weights = np.maximum(1 - (x[now] - x) / memory, 0)
        weights /= weights.sum()
        centred_x = x - weights @ x
        variance = max(weights @ centred_x**2, 1e-9)  # The floor gives a single point a slope of 0.
        forecast_x = centred_x[now] + trend * (log_epochs[-1] - x[now])
        # The forecast is `mean + slope * forecast_x`, and both terms are linear in the values:
        #   mean = weights @ values
        #   slope = (weights * centred_x / variance) @ values
        coefficients[now, : now + 1] = weights * (1 + forecast_x * centred_x / variance)
    return coefficients


def forecast(
    learning_rates: Sequence[float] | np.ndarray,
    steps_per_epoch: int,
    bounds: tuple[float, float] = (0.0, 1.0),
    scale: Scale = LINEAR,
    *,
    averaged: bool = True,
    patience: float = 0.5,
    memory: float = 0.6,
    trend: float = 0.75,
    lag_steps: float = 50.0,
) -> Controller:
    """A controller that aims for a gap of 0 in the last epoch, for weights averaged by `averaging.update`.

    The signal is the `confidence_gap` (mean confidence minus accuracy) of the averaged model, which lags
    behind any change in the regulariser's strength. After each epoch, the controller:

    1. Updates `absorbed`, the strength that the weights and their EMA each reflect so far.
    2. Estimates the strength needed for a gap of 0 as the EMA's `absorbed` plus the gap, and extrapolates the
       trend of these estimates to the last epoch.
    3. Picks the strength that, if held constant, would bring the EMA's `absorbed` to that value by the end.

    The sums are on the natural scale (see `Scale`), where adding x to the strength lowers the gap by about x.
    The strength stays fixed for the first fifth of the run.

    Args:
      learning_rates: the learning rate of each epoch of the run, `[epochs]`.
      steps_per_epoch: the number of optimiser steps between two calls of `update`.
      bounds: the `(low, high)` range that the strength is clipped to.
      scale: the map from the strength to the natural scale. The default suits label smoothing.
      averaged: whether the signal comes from the EMA of the weights. If false, it comes from the latest
        weights.
      patience: the fraction of the run during which the strength may only rise, and only if the gap is
        positive, since models are underconfident early in training.
      memory: the width of the window that the trend is fitted on, in units of log(epoch).
      trend: the damping factor of the extrapolation. 1 continues the fitted trend, and 0 assumes that it
        stops.
      lag_steps: the time constant with which the weights follow the strength at the peak learning rate, in
        optimiser steps.

    Returns:
      A `Controller`.
    """
    check_bounds(bounds)
    # `[epochs]`: the fraction of the way that the weights' `absorbed` moves to the strength in each epoch.
    uptake = uptake_by_epoch(learning_rates, steps_per_epoch, lag_steps)
    epochs = len(uptake)
    # `averaging.rate(step)` is the EMA's 1 - decay. An epoch's decay is the product of its steps' decays.
    step_decays = 1 - averaging.rate(np.arange(epochs * steps_per_epoch).reshape(epochs, -1))
    ema_rate = 1 - step_decays.prod(1) if averaged else np.ones(epochs)  # At rate 1 the EMA is the weights.
    # A linear model of the lag. With `lag_state = [weights_absorbed, ema_absorbed, strength]` after e epochs:
    #   transitions[e] @ lag_state = [weights_absorbed, ema_absorbed] one epoch later
    #   influence[e] @ lag_state = ema_absorbed at the end of the run
    transitions, influence = _lag_dynamics(uptake, ema_rate)
    # `[epochs, epochs]`: row e, times a series known up to epoch e, predicts its value in the last epoch.
    extrapolation = _extrapolation_matrix(epochs, memory, trend)

    def init(strength: ArrayLike) -> ForecastState:
        natural = scale.to_natural(jnp.asarray(strength, jnp.float32))
        return ForecastState(
            epoch=jnp.zeros((), jnp.int32),
            absorbed=jnp.stack([natural, natural]),
            needed=jnp.zeros((epochs, *natural.shape), jnp.float32),
        )

    def update(
        signal: ArrayLike, state: ForecastState, strength: ArrayLike
    ) -> tuple[jax.Array, ForecastState]:
        gap, strength = as_arrays(signal, strength)

        ended_epoch, next_epoch = state.epoch, state.epoch + 1  # Counting from 0.

        # 1. Advance the lag model by one epoch: `[2, 3] @ [3]`. `at_epoch(table, e)` is `table[e]`.
        lag_state = jnp.concatenate([state.absorbed, scale.to_natural(strength)[None]])
        absorbed = jnp.tensordot(at_epoch(transitions, ended_epoch), lag_state, axes=1, precision="highest")
        weights_absorbed, ema_absorbed = absorbed

        # 2. Record the strength that would have made this gap 0, and extrapolate that to the last epoch.
        # A NaN gap repeats the previous estimate. In epoch 0 that is `history[-1]`, which is still 0.
        history = jnp.asarray(state.needed)  # `[epochs]`: one estimate for each epoch so far.
        estimate = jnp.where(jnp.isfinite(gap), ema_absorbed + gap, history[ended_epoch - 1])
        # Calls beyond the planned epochs overwrite the last entry.
        history = history.at[jnp.minimum(ended_epoch, epochs - 1)].set(estimate)
        target = jnp.tensordot(at_epoch(extrapolation, ended_epoch), history, axes=1, precision="highest")

        # 3. Solve for the constant strength s that makes `ema_absorbed` end the run at `target`:
        #   weights_coef * weights_absorbed + ema_coef * ema_absorbed + strength_coef * s = target
        # The coefficients sum to 1, so with s = target it would end `shortfall` too low. Each unit that is
        # added to s raises it by `strength_coef`.
        weights_coef, ema_coef, strength_coef = at_epoch(influence, next_epoch)
        shortfall = weights_coef * (target - weights_absorbed) + ema_coef * (target - ema_absorbed)
        proposed = scale.from_natural(target + shortfall / jnp.maximum(strength_coef, _MIN_INFLUENCE))

        # 4. Early in the run the strength may only rise, and for the first fifth it does not change.
        rise_only = jnp.where(gap > 0, jnp.maximum(proposed, strength), strength)
        proposed = jnp.where(next_epoch < patience * epochs, rise_only, proposed)
        active = jnp.isfinite(gap) & (next_epoch >= epochs / 5)
        new_strength = jnp.where(active, jnp.clip(proposed, *bounds), strength)
        return new_strength, ForecastState(epoch=next_epoch, absorbed=absorbed, needed=history)

    return Controller(init, update)
