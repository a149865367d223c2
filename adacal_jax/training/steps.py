"""The one train step, and prediction."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from adacal_jax.data.augment import AUGMENTATIONS, standardize
from adacal_jax.methods import Batch, Regularizer
from adacal_jax.models import Classifier
from adacal_jax.training.sharding import Devices, to_host
from adacal_jax.training.state import Recipe, TrainState


class Feed(NamedTuple):
    """The training split on the device, this epoch's order of it, and the steps' raw random key."""

    inputs: jax.Array
    labels: jax.Array
    order: jax.Array
    key: jax.Array


def make_train_step(
    model: Classifier, regularizer: Regularizer, recipe: Recipe, devices: Devices
) -> Callable[[TrainState, Feed], TrainState]:
    """A pure step. Every random draw derives from the run's key and the step's number."""

    def train_step(state: TrainState, feed: Feed) -> TrainState:
        key = jax.random.fold_in(jax.random.wrap_key_data(feed.key), state.step)
        augment_key, batch_key, features_key, dropout_key = jax.random.split(key, 4)
        position = state.step % recipe.steps_per_epoch
        rows = lax.dynamic_slice_in_dim(feed.order, position * recipe.batch_size, recipe.batch_size)
        inputs, labels = lax.with_sharding_constraint((feed.inputs[rows], feed.labels[rows]), devices.sliced)
        inputs = standardize(AUGMENTATIONS[recipe.augment](augment_key, inputs), state.statistics)

        strength = regularizer.for_examples(state.strength, labels)
        batch = Batch(inputs, labels[None], jnp.ones((1, recipe.batch_size), jnp.float32))
        batch = regularizer.on_batch(batch_key, batch, strength)

        def objective(params: Any) -> tuple[jax.Array, Any]:
            logits, changed = model.apply(
                {"params": params, "batch_stats": state.batch_stats},
                lax.with_sharding_constraint(batch.inputs, devices.sliced),
                train=True,
                on_features=lambda features: regularizer.on_features(features_key, features, strength),
                rngs={"dropout": dropout_key},
                mutable=["batch_stats"],
            )
            losses = jnp.stack([regularizer.loss(logits, target, strength) for target in batch.labels])
            return (batch.weights * losses).sum(0).mean(), changed["batch_stats"]

        (loss, batch_stats), grads = jax.value_and_grad(objective, has_aux=True)(state.params)
        params, momentum = recipe.descend(grads, state.momentum, state.params, state.step)
        return dataclasses.replace(
            state,
            step=state.step + 1,
            params=params,
            batch_stats=batch_stats,
            momentum=momentum,
            epoch_loss=jnp.where(position == 0, 0, state.epoch_loss) + loss,
        )

    return train_step


def make_dispatch(
    step: Callable, devices: Devices, fused: bool
) -> Callable[[TrainState, Feed, Any], TrainState]:
    """Jits `step` with a donated state. If `fused`, a call takes any number of steps, on one trace."""

    def dispatch(state: TrainState, feed: Feed, count: jax.Array) -> TrainState:
        return lax.fori_loop(0, count, lambda _, s: step(s, feed), state) if fused else step(state, feed)

    return devices.jit(dispatch, donate_argnums=0)


class Predictor:
    """Logits for any number of examples, in batches of one size. The last batch is padded."""

    def __init__(self, model: Classifier, devices: Devices, batch_size: int):
        def predict(variables: dict, statistics: dict, inputs: jax.Array) -> Any:
            return model.apply(variables, standardize(inputs, statistics), train=False)

        self._devices, self._predict = devices, devices.jit(predict)
        self._size = -(-batch_size // devices.mesh.size) * devices.mesh.size

    def batches(self, x: np.ndarray) -> Iterator[jax.Array]:
        for start in range(0, len(x), self._size):
            rows = np.arange(start, start + self._size)
            yield self._devices.put(x.take(rows, axis=0, mode="clip"), sliced=True)

    def logits(self, state: Any, batches: Iterable[jax.Array], count: int) -> np.ndarray:
        """The logits of the first `count` rows, by the weights and statistics of `state`."""
        variables = {"params": state.params, "batch_stats": state.batch_stats}
        return np.concatenate(to_host([self._predict(variables, state.statistics, b) for b in batches]))[
            :count
        ]
