"""The optimisers. A new one is a function and a row of `OPTIMIZERS`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from chex import ArrayTree

_MOMENTUM = 0.9


def _sgd(schedule: optax.Schedule, weight_decay: float) -> list[optax.GradientTransformation]:
    """Nesterov's, with coupled decay on every parameter, as in PyTorch."""
    return [optax.add_decayed_weights(weight_decay), optax.sgd(schedule, _MOMENTUM, nesterov=True)]


def _adamw(schedule: optax.Schedule, weight_decay: float) -> list[optax.GradientTransformation]:
    """Biases and the scales of norms do not decay."""
    return [
        optax.adamw(
            schedule,
            weight_decay=weight_decay,
            mask=lambda params: jax.tree.map(lambda p: p.ndim > 1, params),
        )
    ]


class Optimizer(NamedTuple):
    """How to build one, and its defaults."""

    build: Callable[[optax.Schedule, float], list[optax.GradientTransformation]]
    learning_rate: float
    weight_decay: float
    schedule: str


OPTIMIZERS = {"sgd": Optimizer(_sgd, 0.1, 5e-4, "step"), "adamw": Optimizer(_adamw, 1e-3, 0.05, "cosine")}


def clipped(
    parts: list[optax.GradientTransformation], clip_norm: float | None
) -> optax.GradientTransformation:
    return optax.chain(
        optax.identity() if clip_norm is None else optax.clip_by_global_norm(clip_norm), *parts
    )


def build_optimizer(
    name: str, rates: np.ndarray, weight_decay: float, clip_norm: float | None
) -> optax.GradientTransformation:
    parts = OPTIMIZERS[name].build(lambda step: jnp.asarray(rates.ravel(), jnp.float32)[step], weight_decay)
    return clipped(parts, clip_norm)


class Probe(NamedTuple):
    """What a user's own optimiser does to stand-ins for the parameters, since its settings cannot be read."""

    rates: np.ndarray  # `[epochs, steps]`: the size of each step under a steady gradient.
    signature: list[float]  # Differs between optimisers, and between their settings.


def probe(optimizer: optax.GradientTransformation, params: ArrayTree, epochs: int, steps: int) -> Probe:
    ones = jax.tree.map(lambda leaf: jnp.ones((1,) * leaf.ndim, jnp.float32), params)

    @jax.jit
    def step_sizes(gradients: jax.Array, value: jax.Array) -> jax.Array:
        held = jax.tree.map(lambda one: value * one, ones)

        def step(state: optax.OptState, gradient: jax.Array) -> tuple[optax.OptState, jax.Array]:
            updates, state = optimizer.update(jax.tree.map(lambda one: gradient * one, ones), state, held)
            return state, jnp.stack([jnp.abs(update).sum() for update in jax.tree.leaves(updates)]).mean()

        return jax.lax.scan(step, optimizer.init(held), gradients)[1]

    count = epochs * steps
    steady = np.asarray(step_sizes(np.full(count, 1e-2, np.float32), np.float32(1e-3)), np.float64)
    wild = np.resize(np.array([1e-3, -0.1, 10, 1e-5, 1, -100, 0], np.float32), count)
    runs = (steady, *(np.asarray(step_sizes(wild * size, np.float32(1)), np.float64) for size in (1, 1e-6)))
    return Probe(
        steady.reshape(epochs, steps),
        [float(part.mean()) for run in runs for part in np.array_split(run, min(3, count))],
    )
