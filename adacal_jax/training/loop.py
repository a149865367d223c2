"""The training loop: train, validate, steer."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from adacal_jax._io.errors import UserError
from adacal_jax._io.files import jsonable
from adacal_jax.data.batches import BatchSource
from adacal_jax.data.dataset import Split
from adacal_jax.devices import Devices, to_host
from adacal_jax.training.averager import Averager
from adacal_jax.training.dispatch import Dispatcher
from adacal_jax.training.history import Epoch
from adacal_jax.training.predictor import Predictor
from adacal_jax.training.snapshot import Snapshot
from adacal_jax.training.validation import Steerer, Validation


class DivergedError(UserError):
    """The loss or the validation logits stopped being finite."""


class Parts(NamedTuple):
    """The components of the training loop. The test split is deliberately not one of them."""

    epochs: int
    devices: Devices
    batches: BatchSource
    dispatcher: Dispatcher
    averager: Averager
    predictor: Predictor
    validation: Validation
    steerer: Steerer
    train: Split  # Used to track the epoch in which each example is learned.


def run_epochs(
    parts: Parts, snapshot: Snapshot, on_steps: Callable[[int], None] = lambda steps: None
) -> Iterator[Snapshot]:
    """Trains from `snapshot` to the last epoch, and yields a new one after each."""
    state = parts.devices.put(snapshot.state)
    last_wrong = snapshot.last_wrong
    for epoch in range(len(snapshot.history) + 1, parts.epochs + 1):
        started = time.monotonic()
        state, loss = parts.dispatcher.run(state, parts.batches.epoch(epoch), on_steps)
        state = parts.averager.refreshed(state, epoch)
        logits = parts.validation.logits(state.weights)
        loss, strength = to_host((loss, state.strength))
        if not (np.isfinite(loss) and np.isfinite(logits).all()):
            raise DivergedError(
                f"The loss became NaN or infinite in epoch {epoch}. Earlier checkpoints are kept. Lower "
                "learning_rate, or set clip_norm."
            )
        state = parts.steerer.steer(state, logits, parts.validation.labels)
        if last_wrong is not None:
            is_correct = parts.predictor.logits(state.weights, parts.train.x).argmax(1) == parts.train.y
            last_wrong = np.where(is_correct, last_wrong, epoch)
        record = Epoch(
            epoch=epoch,
            strength=strength if parts.steerer.method.has_strength else None,
            train_loss=float(loss),
            val=parts.validation.metrics(logits),
            seconds=time.monotonic() - started,
        )
        snapshot = Snapshot(to_host(state), [*snapshot.history, jsonable(record)], last_wrong)
        yield snapshot
