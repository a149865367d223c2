"""A run between two epochs, on the host: all that resuming needs."""

import dataclasses

import numpy as np

from adacal_jax.compat.runs import upgrade_checkpoint
from adacal_jax.run_format import checkpoint
from adacal_jax.run_format.checkpoint import Arrays
from adacal_jax.run_format.records import Epoch
from adacal_jax.training.state import TrainState


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """`last_wrong`, where kept, is the last epoch after which each training example was misclassified."""

    state: TrainState
    history: list[Epoch]
    last_wrong: np.ndarray | None = None

    def to_arrays(self) -> Arrays:
        arrays = checkpoint.flatten(self.state) | checkpoint.pack_history(self.history)
        return arrays if self.last_wrong is None else arrays | {"last_wrong": self.last_wrong}

    def restored(self, arrays: Arrays) -> "Snapshot":
        """A checkpoint of the run that starts with this snapshot."""
        state = checkpoint.unflatten(self.state, upgrade_checkpoint(arrays, checkpoint.flatten(self.state)))
        return Snapshot(state, checkpoint.unpack_history(arrays), arrays.get("last_wrong"))

    def learned_epochs(self) -> np.ndarray | None:
        """The first epoch from which each example stayed right, or -1 for never."""
        if self.last_wrong is None:
            return None
        return np.where(self.last_wrong == len(self.history), -1, self.last_wrong + 1)
