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
    """
    callbacks = callbacks or Callbacks()
    if setup.settings.method.probe:  # The method is a linear probe alone, with no training loop.
        return probing.fit_linear_probe(setup, callbacks)
    if setup.settings.freeze:
        setup = frozen.head_on_features(setup, callbacks)

    trainer = Trainer(setup)
    snapshot = callbacks.on_start(trainer.first_snapshot())  # Returns the checkpoint instead, on resuming.
    # Fine-tuning may start from a linear probe's head. A resumed run, which has a history, has one already.
    if setup.settings.from_probe and not snapshot.history:
        snapshot = snapshot._replace(state=probing.with_probed_head(setup, snapshot.state, callbacks))
    for snapshot in trainer.epochs(snapshot, callbacks.on_steps):  # noqa: B020
        callbacks.on_epoch(snapshot)
    snapshot = snapshot._replace(state=to_host(snapshot.state))  # The last epoch's.
    weights, splits = snapshot.state.weights, setup.splits
    device_weights = setup.devices.put(weights)

    # The out-of-distribution check, `familiarity`, works on the backbone's features. Compute them for the
    # test split and for subsamples of the other two. With `freeze`, the splits hold features already.
    features = {
        "train": capped(splits.train, size=MAX_STORED).x,
        "val": capped(splits.val, size=MAX_HELD_OUT).x,
        "test": splits.test.x,
    }
    if not setup.settings.freeze:
        # Not `callbacks`: the features that they cache come from the initial weights, not the trained ones.
        extractor = frozen.FrozenFeatures(setup, weights, Callbacks())
        features = {name: extractor.extract(inputs, name) for name, inputs in features.items()}
    return FittedModel(
        snapshot=snapshot,
        val=splits.val,
        val_logits=trainer.predictor(device_weights, splits.val.x),
        test_logits=trainer.predictor(device_weights, splits.test.x),
        test_features=np.asarray(features["test"]),
        familiarity=fit_familiarity(
            stored=np.asarray(features["train"]),
            held_out=np.asarray(features["val"]),
            rate=setup.settings.unfamiliar_rate,
        ),
    )
