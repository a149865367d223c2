"""The state of training between two epochs, in host memory. It is all that resuming needs."""

import dataclasses

import numpy as np

from adacal_jax.training.history import Epoch
from adacal_jax.training.state import TrainState


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """`last_wrong`, if tracked, holds the last epoch after which each training example was misclassified."""

    state: TrainState
    history: list[Epoch]
    last_wrong: np.ndarray | None = None

    def learned_epochs(self) -> np.ndarray | None:
        """Returns the epoch from which each training example stayed correctly classified, or -1 for never."""
        if self.last_wrong is None:
            return None
        return np.where(self.last_wrong == len(self.history), -1, self.last_wrong + 1)
