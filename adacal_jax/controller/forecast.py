"""The controller of `adacal`, which aims an averaged model at being calibrated when the run ends."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from adacal_jax import averaging
from adacal_jax.controller.lag_model import LINEAR, Scale, uptake_by_epoch
from adacal_jax.controller.protocol import Controller, as_arrays, check_bounds

_LEAST_GRIP = 0.5  # The strength overshoots by at most its inverse.


class ForecastState(NamedTuple):
    epoch: jax.Array
    absorbed: jax.Array  # The natural strength that the weights, and then their average, have taken in.
    needed: jax.Array  # For each epoch so far, the natural strength that would have closed its gap.


def _responses(uptake: np.ndarray, renewal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How (weights, average, strength) carry over an epoch, and each one's worth in the last average."""
    steps = np.array(
        [
            [[1 - u, 0, u], [r * (1 - u), 1 - r, r * u], [0, 0, 1]]
            for u, r in zip(uptake, renewal, strict=True)
        ]
    )
    worth = [np.array([0.0, 1, 0])]
    for step in steps[::-1]:
        worth.append(worth[-1] @ step)
    return steps[:, :2], np.array(worth[::-1])


def _forecast_weights(epochs: int, memory: float, trend: float) -> np.ndarray:
    """Row e extrapolates the first e + 1 epochs' values to the end, along a line in log time."""
    times = np.log(np.arange(1, epochs + 1))
    table = np.zeros((epochs, epochs))
    for now in range(epochs):
        weights = np.maximum(1 - (times[now] - times[: now + 1]) / memory, 0)
        weights /= weights.sum()
        offsets = times[: now + 1] - weights @ times[: now + 1]
        ahead = offsets[now] + trend * (times[-1] - times[now])
        table[now, : now + 1] = weights * (1 + ahead * offsets / max(weights @ offsets**2, 1e-9))
    return table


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
    """Steers towards a gap of 0 in the last epoch, for weights averaged by `averaging.update`.

    Like `auto`, it takes the gap plus the strength absorbed so far for the strength that is needed. It
    follows that need's trend to the end of the run, and sets the strength which, if held, the average would
    by then have absorbed. The signal is `confidence_gap` of the averaged model.

    Args:
      learning_rates, steps_per_epoch, bounds, scale: as for `auto`.
      averaged: the signal comes from averaged weights, and not from the last ones.
      patience: for this share of the run the strength does not fall, since a young model is underconfident.
      memory: how far back the trend is fitted, in the logarithm of time.
      trend: the share of that trend that is expected to go on.
      lag_steps: the steps in which the weights follow a change, at the highest learning rate.
    """
    check_bounds(bounds)
    uptake = uptake_by_epoch(learning_rates, steps_per_epoch, lag_steps)
    epochs = len(uptake)
    kept = 1 - averaging.rate(np.arange(epochs * steps_per_epoch).reshape(epochs, -1))
    steps, worth = _responses(uptake, 1 - kept.prod(1) if averaged else np.ones(epochs))
    ahead = _forecast_weights(epochs, memory, trend)

    def row(table: np.ndarray, index: jax.Array) -> jax.Array:
        return jnp.asarray(table, jnp.float32)[jnp.minimum(index, len(table) - 1)]

    def init(strength: ArrayLike) -> ForecastState:
        natural = scale.to_natural(jnp.asarray(strength, jnp.float32))
        return ForecastState(
            jnp.zeros((), jnp.int32),
            jnp.stack([natural] * 2),
            jnp.zeros((epochs, *natural.shape), jnp.float32),
        )

    def update(
        signal: ArrayLike, state: ForecastState, strength: ArrayLike
    ) -> tuple[jax.Array, ForecastState]:
        gap, strength = as_arrays(signal, strength)
        before = jnp.concatenate([state.absorbed, scale.to_natural(strength)[None]])
        absorbed = jnp.tensordot(row(steps, state.epoch), before, 1)
        epoch = state.epoch + 1
        needed = jnp.asarray(state.needed)
        seen = jnp.where(jnp.isfinite(gap), absorbed[1] + gap, needed[state.epoch - 1])
        needed = needed.at[jnp.minimum(state.epoch, epochs - 1)].set(seen)
        target = jnp.tensordot(row(ahead, state.epoch), needed, 1)
        (of_weights, of_average, grip) = row(worth, epoch)
        shortfall = of_weights * (target - absorbed[0]) + of_average * (target - absorbed[1])
        wanted = scale.from_natural(target + shortfall / jnp.maximum(grip, _LEAST_GRIP))
        wanted = jnp.where(
            epoch < patience * epochs, jnp.where(gap > 0, jnp.maximum(wanted, strength), strength), wanted
        )
        moves = jnp.isfinite(gap) & (epoch >= epochs / 5)
        return jnp.where(moves, jnp.clip(wanted, *bounds), strength), ForecastState(epoch, absorbed, needed)

    return Controller(init, update)
