"""Training a classifier in memory: `fit(set_up(settings, splits, network, devices))`."""

from typing import NamedTuple

import jax
import numpy as np
import optax

from adacal_jax import methods
from adacal_jax.data.augment import AUGMENTATIONS
from adacal_jax.data.batches import Order, batch_source
from adacal_jax.data.dataset import Splits
from adacal_jax.devices import Devices
from adacal_jax.inputs.images import Images
from adacal_jax.inputs.streamed import Streamed
from adacal_jax.models import Classifier
from adacal_jax.models.network import Network, load_variables
from adacal_jax.training import frozen
from adacal_jax.training.averager import Averager
from adacal_jax.training.dispatch import Dispatcher
from adacal_jax.training.loop import Parts, run_epochs
from adacal_jax.training.optimizer import build_optimizer, clipped, probe
from adacal_jax.training.predictor import Predictor
from adacal_jax.training.schedule import learning_rates
from adacal_jax.training.settings import TrainingSettings
from adacal_jax.training.snapshot import Snapshot
from adacal_jax.training.state import Weights, first_state, first_weights
from adacal_jax.training.step import make_train_step
from adacal_jax.training.validation import Steerer, Validation

_ACCELERATOR_STEPS = 32


class Setup(NamedTuple):
    """Everything that `fit` starts from.

    Attributes:
      weights: the initial weights.
      rates: `[epochs, steps]` learning rates.
      optimizer_signature: numbers that identify a user's own optimiser, or None for a built-in one.
    """

    settings: TrainingSettings
    splits: Splits
    devices: Devices
    model: Classifier
    weights: Weights
    optimizer: optax.GradientTransformation
    rates: np.ndarray
    optimizer_signature: list[float] | None = None


class FittedModel(NamedTuple):
    """The result of `fit`: the model and its weights, the last snapshot, and the held-out logits."""

    model: Classifier
    weights: Weights
    snapshot: Snapshot
    val_logits: np.ndarray
    test_logits: np.ndarray


class Callbacks:
    """Hooks that `fit` calls, for checkpoints and progress. These defaults do nothing."""

    def on_start(self, initial: Snapshot) -> Snapshot:
        """Returns the snapshot to train from: `initial`, or a later one to resume."""
        return initial

    def on_steps(self, count: int) -> None:
        """Called as training steps complete."""

    def on_epoch(self, snapshot: Snapshot) -> None:
        """Called after each epoch has been validated."""


def _keys(seed: int) -> jax.Array:
    """Returns the random keys for the initial weights, the batch order and the training steps."""
    return jax.random.split(jax.random.key(seed), 3)


def _initial_weights(model: Classifier, network: Network, splits: Splits, key: jax.Array) -> Weights:
    statistics = splits.statistics
    if network.card is not None and isinstance(splits.input_type, Images):
        white = splits.input_type.white_level(splits.train.x)
        statistics = {
            name: white * np.array(getattr(network.card, name), np.float32) for name in ("mean", "std")
        }
    x = splits.train.x[:2]
    weights = first_weights(model, key, x.loaded() if isinstance(x, Streamed) else x, statistics)
    if network.variables is None:
        return weights
    collections = {"params": weights.params, "batch_stats": weights.batch_stats}
    for name, fresh in collections.items():
        if "backbone" in fresh:
            backbone = load_variables(fresh["backbone"], network.variables.get(name, {}), name)
            collections[name] = {**fresh, "backbone": backbone}
    return weights._replace(**collections)


def set_up(
    settings: TrainingSettings,
    splits: Splits,
    network: Network,
    devices: Devices,
    own_optimizer: optax.GradientTransformation | None = None,
) -> Setup:
    """Initialises the model and builds the optimiser. `own_optimizer` replaces the one in `settings`."""
    model = Classifier(network.backbone, len(splits.class_names))
    weights = _initial_weights(model, network, splits, _keys(settings.seed)[0])
    chosen, steps = settings.optimizer, len(splits.train.y) // settings.batch_size
    if own_optimizer is None:
        rates = learning_rates(
            chosen.schedule, chosen.learning_rate, settings.epochs, steps, chosen.warmup_epochs
        )
        optimizer = build_optimizer(chosen.name, rates, chosen.weight_decay, chosen.clip_norm)
        return Setup(settings, splits, devices, model, weights, optimizer, rates)
    params = {"head": weights.params["head"]} if settings.freeze else weights.params
    rates, signature = probe(own_optimizer, params, settings.epochs, steps)
    optimizer = clipped([own_optimizer], chosen.clip_norm)
    return Setup(settings, splits, devices, model, weights, optimizer, rates, signature)


def _plan(setup: Setup) -> methods.Plan:
    settings = setup.settings
    shared = {name: value for name, value in vars(settings).items() if name in methods.Plan._fields}
    return methods.Plan(
        tuple(setup.rates.mean(1).tolist()),
        setup.rates.shape[1],
        averaged=settings.optimizer.average,
        weights=setup.splits.val.notes.weights,
        **shared,
    )


def assemble(setup: Setup) -> tuple[Parts, Snapshot]:
    """Returns the components of the training loop, and the snapshot before the first step."""
    settings, splits, devices, model = setup.settings, setup.splits, setup.devices, setup.model
    _, order_key, step_key = _keys(settings.seed)
    method, count = settings.method, len(splits.train.y)
    step = make_train_step(
        model, method.regularizer, setup.optimizer, AUGMENTATIONS[settings.augment], devices.shard
    )
    is_queued = devices.platform != "cpu" and isinstance(splits.train.x, np.ndarray)
    chunk = min(settings.steps_per_dispatch or (_ACCELERATOR_STEPS if is_queued else 1), setup.rates.shape[1])
    batches = batch_source(splits.train, Order(order_key, count, settings.batch_size, chunk), devices)
    predictor = Predictor(model, devices, settings.batch_size)
    parts = Parts(
        epochs=settings.epochs,
        devices=devices,
        batches=batches,
        dispatcher=Dispatcher(step, devices),
        averager=Averager(model, batches, settings.batch_size, devices),
        predictor=predictor,
        validation=Validation(splits.val, predictor, settings.num_bins),
        steerer=Steerer(method, _plan(setup), devices),
        train=splits.train,
    )
    strength = method.regularizer.init(settings.strength, model.num_classes)
    controller = parts.steerer.controller.init(strength)
    state = first_state(
        setup.weights, step_key, setup.optimizer, strength, controller, settings.optimizer.average
    )
    return parts, Snapshot(state, [], np.zeros(count, np.int32) if settings.learned_epochs else None)


def fit(setup: Setup, callbacks: Callbacks | None = None) -> FittedModel:
    """Trains to the last epoch, then predicts the validation and test splits.

    Args:
      setup: the result of `set_up`.
      callbacks: hooks to resume, checkpoint and show progress.

    Returns:
      The fitted model. With `freeze`, its weights are the frozen backbone's and the trained head's.
    """
    callbacks, trained = callbacks or Callbacks(), setup
    if setup.settings.freeze:
        head, weights, features = frozen.head_on_features(
            setup.model, setup.weights, setup.splits, setup.devices, setup.settings.batch_size
        )
        trained = setup._replace(model=head, weights=weights, splits=features)
    parts, snapshot = assemble(trained)
    snapshot = callbacks.on_start(snapshot)
    for snapshot in run_epochs(parts, snapshot, callbacks.on_steps):  # noqa: B020
        callbacks.on_epoch(snapshot)
    weights = snapshot.state.weights
    on_devices = setup.devices.put(weights)
    return FittedModel(
        setup.model,
        frozen.with_head(setup.weights, weights) if setup.settings.freeze else weights,
        snapshot,
        parts.validation.logits(on_devices),
        parts.predictor.logits(on_devices, trained.splits.test.x),
    )
