"""The built-in optimisers. To add one, write its build function and add an entry to `OPTIMIZERS`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from chex import ArrayTree

from adacal_jax.training.muon import muon

_MOMENTUM = 0.9


def _sgd(schedule: optax.Schedule, peak: float, weight_decay: float) -> list[optax.GradientTransformation]:
    """SGD with Nesterov momentum, and coupled (L2) weight decay on every parameter, as in PyTorch."""
    return [optax.add_decayed_weights(weight_decay), optax.sgd(schedule, _MOMENTUM, nesterov=True)]


def _adamw(schedule: optax.Schedule, peak: float, weight_decay: float) -> list[optax.GradientTransformation]:
    """AdamW, without weight decay on biases and normalisation scales."""
    return [
        optax.adamw(
            schedule,
            weight_decay=weight_decay,
            mask=lambda params: jax.tree.map(lambda leaf: leaf.ndim > 1, params),
        )
    ]


class Optimizer(NamedTuple):
    """An optimiser's `build(schedule, peak, weight_decay)` function, and its default hyperparameters.

    A `learning_rate` of None means that it and the batch size are chosen for the size of the run.
    """

    build: Callable[[optax.Schedule, float, float], list[optax.GradientTransformation]]
    learning_rate: float | None
    weight_decay: float
    schedule: str


OPTIMIZERS = {
    "sgd": Optimizer(_sgd, learning_rate=0.1, weight_decay=5e-4, schedule="step"),
    "adamw": Optimizer(_adamw, learning_rate=1e-3, weight_decay=0.05, schedule="cosine"),
    "muon": Optimizer(
        lambda *settings: [muon(*settings)], learning_rate=None, weight_decay=0.0, schedule="linear"
    ),
}


def clipped(
    parts: list[optax.GradientTransformation], clip_norm: float | None
) -> optax.GradientTransformation:
    """Chains the transformations in `parts`, after global-norm gradient clipping if `clip_norm` is set."""
    return optax.chain(
        optax.identity() if clip_norm is None else optax.clip_by_global_norm(clip_norm), *parts
    )


def build_optimizer(
    name: str, rates: np.ndarray, weight_decay: float, clip_norm: float | None
) -> optax.GradientTransformation:
    """Builds the optimiser `OPTIMIZERS[name]`, with per-step learning rates `[epochs, steps_per_epoch]`."""

    def schedule(step: jax.Array) -> jax.Array:
        return jnp.asarray(rates.ravel(), jnp.float32)[step]

    return clipped(OPTIMIZERS[name].build(schedule, float(rates.max()), weight_decay), clip_norm)


def measure_optimizer(
    optimizer: optax.GradientTransformation, params: ArrayTree, epochs: int, steps: int
) -> tuple[np.ndarray, list[float]]:
    """Infers an optax optimiser's learning rates, and a signature of its settings, as it exposes neither.

    Both come from the sizes of its updates on dummy parameters and synthetic gradients.

    Args:
      optimizer: the user's optax transformation.
      params: the model's parameters. Only their tree structure and ranks are used.
      epochs: the number of epochs in the run.
      steps: the number of optimiser steps per epoch.

    Returns:
      The size of each update under a constant gradient, `[epochs, steps]`, which stands in for the learning
      rate; and a few numbers that differ between optimisers, and between their hyperparameters.
    """
    # The dummy parameters have one element each.
    ones = jax.tree.map(lambda leaf: jnp.ones((1,) * leaf.ndim, jnp.float32), params)

    @jax.jit
    def update_sizes(gradients: jax.Array, param_value: jax.Array) -> jax.Array:
        """Returns the mean absolute update for each scalar of `gradients`, with the parameters held fixed."""
        dummy_params = jax.tree.map(lambda one: param_value * one, ones)

        def step(state: optax.OptState, gradient: jax.Array) -> tuple[optax.OptState, jax.Array]:
            updates, state = optimizer.update(
                jax.tree.map(lambda one: gradient * one, ones), state, dummy_params
            )
            return state, jnp.stack([jnp.abs(update).sum() for update in jax.tree.leaves(updates)]).mean()

        return jax.lax.scan(step, optimizer.init(dummy_params), gradients)[1]  # The outputs, not the state.

    total_steps = epochs * steps
    # Under a constant gradient, the size of the updates follows the learning-rate schedule.
    steady = np.asarray(update_sizes(np.full(total_steps, 1e-2, np.float32), np.float32(1e-3)), np.float64)
    # Gradients that vary in sign and size bring out settings such as momentum, clipping and epsilon.
    # `resize` repeats the pattern, and it is tried at two scales.
    erratic_gradients = np.resize(np.array([1e-3, -0.1, 10, 1e-5, 1, -100, 0], np.float32), total_steps)
    erratic = [
        np.asarray(update_sizes(erratic_gradients * scale, np.float32(1)), np.float64) for scale in (1, 1e-6)
    ]
    signature = [  # The mean update in each third of each trial.
        float(third.mean())
        for trial in (steady, *erratic)
        for third in np.array_split(trial, min(3, total_steps))
    ]
    return steady.reshape(epochs, steps), signature
