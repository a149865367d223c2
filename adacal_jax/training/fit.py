"""Training a classifier in memory: `fit(set_up(settings, splits, network, devices))`."""

import dataclasses

import jax
import numpy as np
import optax

from adacal_jax import methods
from adacal_jax.data.augment import AUGMENTATIONS
from adacal_jax.data.batches import Order, batch_source
from adacal_jax.data.dataset import Splits
from adacal_jax.data.splitting import capped
from adacal_jax.devices import Devices
from adacal_jax.inputs.images import Images
from adacal_jax.inputs.streamed import Streamed
from adacal_jax.models import Classifier
from adacal_jax.models.network import Network, load_variables
from adacal_jax.training import frozen, probing
from adacal_jax.training.averager import Averager
from adacal_jax.training.callbacks import Callbacks
from adacal_jax.training.dispatch import Dispatcher
from adacal_jax.training.familiarity import MAX_HELD_OUT, MAX_STORED, fit_familiarity
from adacal_jax.training.loop import Parts, run_epochs
from adacal_jax.training.optimizer import build_optimizer, clipped, probe
from adacal_jax.training.schedule import learning_rates
from adacal_jax.training.settings import TrainingSettings
from adacal_jax.training.setup import FittedModel, Setup
from adacal_jax.training.snapshot import Snapshot
from adacal_jax.training.state import Weights, first_state, first_weights
from adacal_jax.training.step import make_train_step
from adacal_jax.training.validation import Steerer, Validation

_ACCELERATOR_STEPS = 32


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
    if network.variables is not None:
        statistics = network.variables.get("statistics", statistics)  # type: ignore[assignment]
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
    steps = 1 if settings.method.probe else steps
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
    lengths = splits.input_type.lengths(splits.train.x)
    is_queued = devices.platform != "cpu" and isinstance(splits.train.x, np.ndarray) and lengths is None
    chunk = min(settings.steps_per_dispatch or (_ACCELERATOR_STEPS if is_queued else 1), setup.rates.shape[1])
    batches = batch_source(
        splits.train, Order(order_key, count, settings.batch_size, chunk, lengths), devices
    )
    predictor = setup.predictor(model)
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
    if setup.settings.method.probe:
        return probing.fit_linear_probe(setup, callbacks)
    if setup.settings.freeze:
        extractor = frozen.FrozenFeatures(setup, setup.weights, callbacks)
        head, weights, features = frozen.head_on_features(setup.model, setup.weights, setup.splits, extractor)
        trained = setup._replace(model=head, weights=weights, splits=features)
    parts, snapshot = assemble(trained)
    snapshot = callbacks.on_start(snapshot)
    if setup.settings.from_probe and not snapshot.history:
        snapshot = dataclasses.replace(
            snapshot, state=probing.with_probed_head(setup, snapshot.state, callbacks)
        )
    for snapshot in run_epochs(parts, snapshot, callbacks.on_steps):  # noqa: B020
        callbacks.on_epoch(snapshot)
    weights, splits = snapshot.state.weights, setup.splits
    on_devices = setup.devices.put(weights)
    stored, held_out = capped(trained.splits.train, MAX_STORED).x, capped(trained.splits.val, MAX_HELD_OUT).x
    if not setup.settings.freeze:
        extractor = frozen.FrozenFeatures(setup, weights, Callbacks())
        stored, held_out = extractor.of(stored, "train"), extractor.of(held_out, "val")
    return FittedModel(
        setup.model,
        frozen.with_head(setup.weights, weights) if setup.settings.freeze else weights,
        snapshot,
        splits.val,
        parts.validation.logits(on_devices),
        parts.predictor.logits(on_devices, trained.splits.test.x),
        fit_familiarity(np.asarray(stored), np.asarray(held_out), setup.settings.unfamiliar_rate),
    )
