"""From a resolved config to the parts that train it."""

from typing import NamedTuple

import jax
import numpy as np
import optax

from adacal_jax import methods
from adacal_jax.data.augment import AUGMENTATIONS
from adacal_jax.data.batches import Order, batch_source
from adacal_jax.data.dataset import Splits
from adacal_jax.devices import Devices
from adacal_jax.models import Classifier
from adacal_jax.runs.defaults import ResolvedConfig, recipe
from adacal_jax.runs.identity import METHOD_SETTINGS
from adacal_jax.training.averager import Averager
from adacal_jax.training.dispatch import Dispatcher
from adacal_jax.training.loop import Parts
from adacal_jax.training.optimizer import build_optimizer, clipped, probe
from adacal_jax.training.predictor import Predictor
from adacal_jax.training.schedule import learning_rates
from adacal_jax.training.snapshot import Snapshot
from adacal_jax.training.state import Weights, first_state
from adacal_jax.training.step import make_train_step
from adacal_jax.training.validation import Steerer, Validation

_ACCELERATOR_STEPS = 32


class Keys(NamedTuple):
    init: jax.Array
    order: jax.Array
    step: jax.Array

    @classmethod
    def of(cls, seed: int) -> "Keys":
        return cls(*jax.random.split(jax.random.key(seed), 3))


class Descent(NamedTuple):
    """`rates` are `[epochs, steps]`. `signature` tells a user's own optimiser from any other."""

    optimizer: optax.GradientTransformation
    rates: np.ndarray
    signature: list[float] | None = None


def descent(
    config: ResolvedConfig, splits: Splits, weights: Weights, own: optax.GradientTransformation | None
) -> Descent:
    how, steps = recipe(config), len(splits.train.y) // config.batch_size
    if own is not None:
        params = {"head": weights.params["head"]} if config.freeze else weights.params
        return Descent(clipped([own], config.clip_norm), *probe(own, params, config.epochs, steps))
    rates = learning_rates(how.schedule, config.learning_rate, config.epochs, steps, how.warmup_epochs)
    return Descent(build_optimizer(how.optimizer, rates, config.weight_decay, config.clip_norm), rates)


def _plan(config: ResolvedConfig, splits: Splits, rates: np.ndarray) -> methods.Plan:
    settings = {name: getattr(config, name) for name in METHOD_SETTINGS if name in methods.Plan._fields}
    by_epoch = tuple(rates.mean(1).tolist())
    return methods.Plan(
        by_epoch,
        rates.shape[1],
        averaged=recipe(config).average,
        weights=splits.val.notes.weights,
        **settings,
    )


def assemble(
    config: ResolvedConfig,
    splits: Splits,
    model: Classifier,
    weights: Weights,
    how: Descent,
    devices: Devices,
) -> tuple[Parts, Snapshot]:
    """The parts, and the snapshot before the first step."""
    keys, method = Keys.of(config.seed), methods.get(config.method)
    step = make_train_step(
        model, method.regularizer, how.optimizer, AUGMENTATIONS[config.augment], devices.shard
    )
    is_queued = devices.platform != "cpu" and isinstance(splits.train.x, np.ndarray)
    chunk = min(config.steps_per_dispatch or (_ACCELERATOR_STEPS if is_queued else 1), how.rates.shape[1])
    batches = batch_source(
        splits.train, Order(keys.order, len(splits.train.y), config.batch_size, chunk), devices
    )
    predictor = Predictor(model, devices, config.batch_size)
    parts = Parts(
        epochs=config.epochs,
        devices=devices,
        batches=batches,
        dispatcher=Dispatcher(step, devices),
        averager=Averager(model, batches, config.batch_size, devices),
        predictor=predictor,
        validation=Validation(splits.val, predictor, config.num_bins),
        steerer=Steerer(method, _plan(config, splits, how.rates), devices),
        train=splits.train,
    )
    strength = method.regularizer.init(config.strength, model.num_classes)
    state = first_state(
        weights,
        keys.step,
        how.optimizer,
        strength,
        parts.steerer.controller.init(strength),
        recipe(config).average,
    )
    return parts, Snapshot(
        state, [], np.zeros(len(splits.train.y), np.int32) if config.learned_epochs else None
    )
