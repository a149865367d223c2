"""Training a classifier in memory: `fit(set_up(settings, splits, network, devices))`."""

import numpy as np

from adacal_jax.data.splitting import capped
from adacal_jax.devices import to_host
from adacal_jax.training import frozen, probing
from adacal_jax.training.callbacks import Callbacks
from adacal_jax.training.familiarity import MAX_HELD_OUT, MAX_STORED, fit_familiarity
from adacal_jax.training.loop import Trainer
from adacal_jax.training.setup import FittedModel, Setup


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
    trainer = Trainer(trained)
    snapshot = callbacks.on_start(trainer.first_snapshot())
    if setup.settings.from_probe and not snapshot.history:
        snapshot = snapshot._replace(state=probing.with_probed_head(setup, snapshot.state, callbacks))
    for snapshot in trainer.epochs(snapshot, callbacks.on_steps):  # noqa: B020
        callbacks.on_epoch(snapshot)
    snapshot = snapshot._replace(state=to_host(snapshot.state))
    weights, splits = snapshot.state.weights, setup.splits
    on_devices = setup.devices.put(weights)
    stored, held_out = capped(trained.splits.train, MAX_STORED).x, capped(trained.splits.val, MAX_HELD_OUT).x
    test = trained.splits.test.x
    if not setup.settings.freeze:
        extractor = frozen.FrozenFeatures(setup, weights, Callbacks())
        stored, held_out = extractor.of(stored, "train"), extractor.of(held_out, "val")
        test = extractor.of(test, "test")
    return FittedModel(
        setup.model,
        frozen.with_head(setup.weights, weights) if setup.settings.freeze else weights,
        snapshot,
        splits.val,
        trainer.predictor(on_devices, trained.splits.val.x),
        trainer.predictor(on_devices, trained.splits.test.x),
        np.asarray(test),
        fit_familiarity(np.asarray(stored), np.asarray(held_out), setup.settings.unfamiliar_rate),
    )
