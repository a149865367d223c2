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
from adacal_jax.training.end_epoch import Validation, epoch_metrics
from adacal_jax.training.familiarity import MAX_HELD_OUT, MAX_STORED, fit_familiarity
from adacal_jax.training.probe import Probe, fit_probe
from adacal_jax.training.setup import FittedModel, Setup
from adacal_jax.training.state import Epoch, Snapshot, TrainState, Weights, first_state


def _probe(setup: Setup, rows: Split, callbacks: Callbacks) -> Probe:
    features, notes = np.asarray(rows.x), rows.notes
    return fit_probe(
        features, rows.y, setup.model.num_classes, notes.weights, notes.groups, callbacks.on_progress
    )


def with_probed_head(setup: Setup, state: TrainState, callbacks: Callbacks) -> TrainState:
    """Replaces the random head by a probe of the training split, so that it does not distort the backbone."""
    train = setup.splits.train
    features = frozen.FrozenFeatures(setup, setup.weights, callbacks).of(train.x, "train")
    params = {**state.params, "head": _probe(setup, train._replace(x=features), callbacks).head}
    return dataclasses.replace(
        state, params=params, average=state.average and state.average._replace(params=params)
    )


def _joined(splits: list[Split]) -> Split:
    def column(name: str) -> np.ndarray | None:
        parts = [getattr(split.notes, name) for split in splits]
        return None if parts[0] is None else np.concatenate(parts)

    x, y = (np.concatenate(parts) for parts in zip(*(split.pair for split in splits), strict=True))
    return Split(x, y, Annotations(column("weights"), column("groups"), ids=column("ids")))


def _head_state(head: dict[str, np.ndarray]) -> TrainState:
    """Returns the state of a frozen run with this head, which takes its features as they are."""
    width = len(head["kernel"])
    weights = Weights(
        {"head": head}, {}, {"mean": np.zeros(width, np.float32), "std": np.ones(width, np.float32)}
    )
    return first_state(weights, jax.random.key(0), optax.identity(), np.float32(0), ())


def fit_linear_probe(setup: Setup, callbacks: Callbacks) -> FittedModel:
    """Fits the head on the training and validation rows together. It counts as a frozen run of one epoch.

    With `train_size` it uses the training rows alone, since that is how many were asked for.
    """
    started, settings, splits = time.monotonic(), setup.settings, setup.splits
    is_saved = callbacks.on_start(Snapshot(_head_state(setup.weights.params["head"]), [])).history
    extractor = frozen.FrozenFeatures(setup, setup.weights, callbacks)
    parts = {"train": splits.train} | ({} if settings.train_size else {"val": splits.val})
    rows = _joined([split._replace(x=extractor.of(split.x, name)) for name, split in parts.items()])
    test_features = extractor.of(splits.test.x, "test")
    probe = _probe(setup, rows, callbacks)
    score = jax.jit(lambda logits: epoch_metrics(Validation.of(logits, rows), settings.num_bins))
    record = Epoch(
        epoch=1,
        strength=None,
        train_loss=probe.train_loss,
        val=score(probe.held_out_logits),
        seconds=time.monotonic() - started,
    )
    snapshot = Snapshot(_head_state(probe.head), [jsonable(record)])
    if not is_saved:
        callbacks.on_epoch(snapshot)
    # The features did not learn from these rows, so each can be held out from the others.
    features, units = (
        np.asarray(rows.x),
        np.arange(len(rows.y)) if rows.notes.groups is None else rows.notes.groups,
    )
    stored = stratified(rows.y, MAX_STORED)[0]
    scored = np.random.RandomState(1).permutation(len(rows.y))[:MAX_HELD_OUT]
    groups = units[scored], units[stored]
    return FittedModel(
        setup.model,
        frozen.with_head(setup.weights, snapshot.state.weights),
        snapshot,
        rows,
        probe.held_out_logits,
        test_features @ probe.head["kernel"] + probe.head["bias"],
        test_features,
        fit_familiarity(features[stored], features[scored], settings.unfamiliar_rate, groups),
    )
