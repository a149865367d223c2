"""What is written as a network trains: its history, TensorBoard scalars and checkpoints."""

import contextlib
import json
import math
import time
from collections.abc import Callable
from pathlib import Path

import jax

from adacal_jax._io import file_names
from adacal_jax._io.files import write_text
from adacal_jax.runs.checkpoint_arrays import Arrays, snapshot_to_arrays
from adacal_jax.runs.checkpoints import Checkpoints
from adacal_jax.runs.defaults import ResolvedConfig
from adacal_jax.training.state import Epoch, Snapshot

# The bytes of checkpoints that a run aims to write in total. Deleted checkpoints count too, because
# Google Drive and versioned buckets charge for them.
CHECKPOINT_BUDGET = 1e9


class EpochLog(contextlib.ExitStack):
    """The log of one network, in the folder `path`. Closing it waits for the last checkpoint."""

    def __init__(self, path: Path, config: ResolvedConfig):
        super().__init__()
        self.path, self._config = path, config
        self._checkpoints = Checkpoints(path / file_names.CHECKPOINTS)
        self._log_scalars: Callable[[list[Epoch]], None] | None = None
        self._last_saved = time.monotonic()

    def resume(self) -> Arrays | None:
        """Returns the arrays of the newest readable checkpoint, or None if there are no checkpoints."""
        self.path.mkdir(parents=True, exist_ok=True)
        self.callback(self._checkpoints.close)  # `ExitStack` calls it when this log is closed.
        return self._checkpoints.resume()

    def log(self, history: list[Epoch]) -> None:
        """Rewrites `history.jsonl`, and logs new epochs to TensorBoard if that is enabled."""
        lines = [json.dumps(record, allow_nan=False) + "\n" for record in history]
        write_text(self.path / file_names.HISTORY, "".join(lines))
        if self._config.tensorboard:
            if self._log_scalars is None:
                # Imported late, because tensorboardX imports PyTorch if that is installed.
                from adacal_jax.runs.tensorboard_log import ScalarLog

                scalars = ScalarLog(self.path / file_names.TENSORBOARD)
                self.callback(scalars.close)
                self._log_scalars = scalars.catch_up
            self._log_scalars(history)

    def save(self, snapshot: Snapshot) -> None:
        """Logs the epoch, and saves a checkpoint if `CHECKPOINT_BUDGET` allows or the last one is too old."""
        epoch, epochs = len(snapshot.history), self._config.epochs
        checkpoint_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(snapshot.state))
        # The shortest interval at which all of the run's checkpoints together fit the budget of bytes.
        epochs_between_saves = math.ceil(epochs * checkpoint_bytes / CHECKPOINT_BUDGET)
        is_overdue = time.monotonic() - self._last_saved >= 60 * self._config.checkpoint_minutes
        # Counted back from the last epoch, so that it is always saved.
        if (epochs - epoch) % epochs_between_saves == 0 or is_overdue:
            self._checkpoints.save(epoch, snapshot_to_arrays(snapshot))
            self._last_saved = time.monotonic()
        self.log(snapshot.history)

    def keep(self, snapshot: Snapshot) -> None:
        """Saves a checkpoint of the snapshot's epoch, unless one exists."""
        self._checkpoints.close()  # Waits for a save that is under way, which may be this epoch's.
        if snapshot.history and len(snapshot.history) not in self._checkpoints.epochs():
            self._checkpoints.save(len(snapshot.history), snapshot_to_arrays(snapshot))
