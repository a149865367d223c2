"""The linear probe as a training method, and as the starting point of fine-tuning."""

import dataclasses
import time

import jax
import numpy as np
import optax

from adacal_jax._io.files import jsonable
from adacal_jax.data.dataset import Annotations, Split
from adacal_jax.data.splitting import stratified
from adacal_jax.training import frozen
from adacal_jax.training.callbacks import Callbacks
from adacal_jax.training.end_epoch import epoch_metrics
from adacal_jax.training.familiarity import MAX_HELD_OUT, MAX_STORED, Familiarity, fit_familiarity
from adacal_jax.training.history import Epoch
from adacal_jax.training.probe import Probe, fit_probe
from adacal_jax.training.setup import FittedModel, Setup
from adacal_jax.training.state import Snapshot, TrainState, Weights, first_state


def _probe(setup: Setup, rows: Split, callbacks: Callbacks) -> Probe:
    """Fits the probe on `rows`, whose `x` are the backbone's features."""
    return fit_probe(
        features=np.asarray(rows.x),
        labels=rows.y,
        num_classes=setup.model.num_classes,
        weights=rows.annotations.weights,
        groups=rows.annotations.groups,
        progress=callbacks.on_progress,
    )


def with_probed_head(setup: Setup, state: TrainState, callbacks: Callbacks) -> TrainState:
    """Returns `state` with its random head replaced by a linear probe, fitted on the training split.

    Fine-tuning from a random head would distort the pretrained backbone's features.
    """
    train = setup.splits.train
    features = frozen.FrozenFeatures(setup, setup.weights, callbacks).extract(train.x, "train")
    params = {**state.params, "head": _probe(setup, train._replace(x=features), callbacks).head}
    return dataclasses.replace(  # If there is an EMA of the weights, it starts from the new head too.
        state, params=params, average=state.average._replace(params=params) if state.average else None
    )


def _concatenated(splits: list[Split]) -> Split:
    def annotation(name: str) -> np.ndarray | None:
        by_split = [getattr(split.annotations, name) for split in splits]
        return None if by_split[0] is None else np.concatenate(by_split)

    return Split(
        x=np.concatenate([np.asarray(split.x) for split in splits]),
        y=np.concatenate([split.y for split in splits]),
        annotations=Annotations(
            weights=annotation("weights"), groups=annotation("groups"), ids=annotation("ids")
        ),
    )


def _head_state(head: dict[str, np.ndarray]) -> TrainState:
    """Wraps a linear head in a `TrainState`, so that a probe is saved like any frozen-backbone run."""
    width = len(head["kernel"])
    # The head takes raw features, so mean 0 and std 1 turn the standardisation off.
    statistics = {"mean": np.zeros(width, np.float32), "std": np.ones(width, np.float32)}
    weights = Weights(params={"head": head}, batch_stats={}, statistics=statistics)
    # The rest are placeholders, since this state is never trained.
    return first_state(weights, jax.random.key(0), optax.identity(), strength=np.float32(0), controller=())


def _leave_one_out_familiarity(rows: Split, rate: float) -> Familiarity:
    """Fits the nearest-neighbour check for unfamiliar inputs without a held-out split, by leave-one-out.

    A row is compared only with stored rows outside its own group. That is fair, because the frozen backbone
    was not trained on `rows`, whose `x` are its features. `rate` is the share of familiar inputs to flag.
    """
    features = np.asarray(rows.x)
    groups = np.arange(len(rows.y)) if rows.annotations.groups is None else rows.annotations.groups
    # Two samples of row indices, which may overlap: those to store, and those that set the threshold.
    stored, _ = stratified(rows.y, MAX_STORED)
    held_out = np.random.RandomState(1).permutation(len(rows.y))[:MAX_HELD_OUT]
    return fit_familiarity(
        features[stored], features[held_out], rate, groups=(groups[stored], groups[held_out])
    )


def fit_linear_probe(setup: Setup, callbacks: Callbacks) -> FittedModel:
    """Fits logistic regression on the frozen backbone's features, and records it as a run of one epoch.

    It trains on the training and validation rows together, and validates on their out-of-fold logits. With
    `train_size` it uses the training rows alone, since that is how many were asked for.

    A resumed run fits the probe again, because a checkpoint does not hold the out-of-fold logits.
    """
    started = time.monotonic()
    settings, splits = setup.settings, setup.splits
    untrained = Snapshot(_head_state(setup.weights.params["head"]), history=[])
    saved_epochs = callbacks.on_start(untrained).history  # From the checkpoint, if the run is being resumed.
    extractor = frozen.FrozenFeatures(setup, setup.weights, callbacks)
    fitted_on = {"train": splits.train} if settings.train_size else {"train": splits.train, "val": splits.val}
    rows = _concatenated(
        [split._replace(x=extractor.extract(split.x, name)) for name, split in fitted_on.items()]
    )
    test_features = extractor.extract(splits.test.x, "test")
    probe = _probe(setup, rows, callbacks)
    score = jax.jit(lambda logits: epoch_metrics(logits, rows, settings.num_bins))
    record = Epoch(
        epoch=1,
        strength=None,
        train_loss=probe.train_loss,
        val=score(probe.held_out_logits),
        seconds=time.monotonic() - started,
    )
    snapshot = Snapshot(_head_state(probe.head), history=[jsonable(record)])
    if not saved_epochs:  # Do not log and save the one epoch twice.
        callbacks.on_epoch(snapshot)
    return FittedModel(
        snapshot=snapshot,
        val=rows,  # Cross-validation held out each of these rows once, so they all serve for validation.
        val_logits=probe.held_out_logits,
        test_logits=test_features @ probe.head["kernel"] + probe.head["bias"],
        test_features=test_features,
        familiarity=_leave_one_out_familiarity(rows, settings.unfamiliar_rate),
    )
