"""The training loop: train, validate, steer, save."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from adacal_jax import metrics
from adacal_jax.errors import UserError
from adacal_jax.files import plain
from adacal_jax.training.checkpoints import Arrays, flatten, unflatten
from adacal_jax.training.progress import Progress
from adacal_jax.training.sharding import to_host
from adacal_jax.training.state import TrainState
from adacal_jax.training.trainer import Trainer

_FLOOR_DRAWS = 100


class DivergedError(UserError):
    """The loss or the validation logits stopped being finite."""


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A run between two epochs, on the host: all that resuming needs.

    `last_wrong` is, for each training example, the last epoch after which it was misclassified.
    """

    state: TrainState
    history: list[dict[str, Any]]
    last_wrong: np.ndarray | None

    def to_arrays(self) -> Arrays:
        arrays = flatten(self.state) | {"history": np.frombuffer(json.dumps(self.history).encode(), np.uint8)}
        return arrays if self.last_wrong is None else arrays | {"last_wrong": self.last_wrong}

    def restored(self, arrays: Arrays) -> "Snapshot":
        return Snapshot(
            unflatten(self.state, arrays), json.loads(arrays["history"].tobytes()), arrays.get("last_wrong")
        )

    def learned_epochs(self) -> np.ndarray | None:
        """The first epoch from which each example stayed right, or -1 for never."""
        if self.last_wrong is None:
            return None
        return np.where(self.last_wrong == len(self.history), -1, self.last_wrong + 1)


def _validation_figures(logits: np.ndarray, labels: np.ndarray, num_bins: int) -> dict[str, Any]:
    figures = (
        metrics.CalibrationState.empty(logits.shape[1], num_bins)
        .update(logits, labels, from_logits=True)
        .compute()
    )
    floor = metrics.noise_floor(
        jax.random.key(0), logits, labels, num_bins=num_bins, num_draws=_FLOOR_DRAWS, from_logits=True
    )
    return figures | {"noise_floor": floor.mean}


def epochs(
    trainer: Trainer, snapshot: Snapshot, num_bins: int, on_steps: Callable[[int], Any] = int
) -> Iterator[Snapshot]:
    """Trains from `snapshot` to the last epoch, and yields a new one after each."""
    state = trainer.devices.put(snapshot.state)
    for epoch in range(len(snapshot.history) + 1, trainer.recipe.epochs + 1):
        started = time.monotonic()
        state = trainer.run_epoch(state, trainer.feed(epoch), on_steps)
        val_logits = trainer.val_logits(state)
        loss, strength = to_host((state.epoch_loss, state.strength))
        if not (np.isfinite(loss) and np.isfinite(val_logits).all()):
            kept = f"The checkpoint of epoch {epoch - 1} is kept. " if epoch > 1 else ""
            raise DivergedError(
                f"The loss became NaN or infinite in epoch {epoch}. {kept}Lower learning_rate, or set "
                "clip_norm."
            )
        state = trainer.steer(state, val_logits)

        last_wrong = snapshot.last_wrong
        if last_wrong is not None:
            right = trainer.logits(state, trainer.train.x).argmax(1) == trainer.train.y
            last_wrong = np.where(right, last_wrong, epoch)
        record = {
            "epoch": epoch,
            "strength": strength if trainer.method.has_strength else None,
            "train_loss": loss / trainer.recipe.steps_per_epoch,
            "val": _validation_figures(val_logits, trainer.val.y, num_bins),
            "seconds": time.monotonic() - started,
        }
        snapshot = Snapshot(to_host(state), [*snapshot.history, plain(record)], last_wrong)
        yield snapshot


def fit(
    trainer: Trainer, snapshot: Snapshot, save: Callable[[Snapshot], Any], num_bins: int, shown: bool
) -> Snapshot:
    """Goes through `epochs`, saving each and showing progress. Returns the last snapshot."""
    recipe = trainer.recipe
    with contextlib.closing(
        Progress(recipe.epochs, recipe.steps_per_epoch, len(snapshot.history), shown)
    ) as progress:
        for latest in epochs(trainer, snapshot, num_bins, progress.steps):
            save(latest)
            progress.epoch(latest.history[-1])
            snapshot = latest
    return snapshot
