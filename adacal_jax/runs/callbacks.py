"""The callbacks that connect `training.fit` to a run folder."""

import contextlib
import json
import math
import socket
import time
from collections.abc import Callable

import jax
import numpy as np

from adacal_jax._io import file_names
from adacal_jax._io.console import say
from adacal_jax._io.files import write_text
from adacal_jax.errors import UserError
from adacal_jax.runs.checkpoint_arrays import Arrays, snapshot_from_arrays, snapshot_to_arrays
from adacal_jax.runs.checkpoints import Checkpoints
from adacal_jax.runs.folder import RunFolder
from adacal_jax.training.callbacks import Callbacks
from adacal_jax.training.history import Epoch
from adacal_jax.training.hosts import LeadProcess
from adacal_jax.training.progress import Progress
from adacal_jax.training.setup import Setup
from adacal_jax.training.state import Snapshot

# The bytes of checkpoints that a run aims to write in total. Deleted checkpoints count too, because
# Google Drive and versioned buckets charge for them.
CHECKPOINT_BUDGET = 1e9
_SECONDS_BETWEEN_LINES = 5


class FolderCallbacks(Callbacks, contextlib.ExitStack):
    """Resumes from the folder's last checkpoint, saves each epoch, and shows progress. Use it with `with`.

    With several hosts, only the lead host reads and writes the folder. It broadcasts what it reads.
    """

    def __init__(self, setup: Setup, folder: RunFolder, lead: LeadProcess, member: int):
        super().__init__()
        self._config, self._setup, self._folder, self._lead_host = folder.config, setup, folder, lead
        self._member = member  # The network's index in its ensemble, or 0.
        self._shows_progress = folder.config.progress and lead.is_this_process
        self._next_line_time = 0.0
        self._path = file_names.member_folder(folder.path, member)
        self._checkpoints = Checkpoints(self._path / file_names.CHECKPOINTS)
        self._log_scalars: Callable[[list[Epoch]], None] | None = None
        self._last_saved = time.monotonic()

    def on_start(self, initial: Snapshot) -> Snapshot:
        """Returns the snapshot to train from: the last checkpoint, or `initial` if there is none."""
        checkpoint = self._lead_host.call_and_broadcast(self._read_checkpoint)
        self._latest = initial if checkpoint is None else snapshot_from_arrays(checkpoint, initial)
        epochs_done = len(self._latest.history)
        # An interrupted run may have logged epochs after its last checkpoint, so rewrite the log.
        self._lead_host.call_and_broadcast(self._write_history, self._latest.history)
        if self._shows_progress:
            say(self._start_message(epochs_done))
        self._progress = Progress(
            self._config.epochs,
            steps_per_epoch=self._setup.learning_rates.shape[1],  # The learning rates are `[epochs, steps]`.
            epochs_done=epochs_done,
            shown=self._shows_progress,
        )
        # `ExitStack` calls these two when the `with` block ends.
        self.callback(self._progress.close)
        self.push(self._save_on_error)
        return self._latest

    def _start_message(self, epochs_done: int) -> str:
        config, mesh = self._config, self._setup.devices.mesh
        action = f"Resuming after epoch {epochs_done}" if epochs_done else "Training"
        member = f" member {self._member + 1} of {config.members}" if config.members else ""
        host = f" on {socket.gethostname()}" if jax.process_count() > 1 else ""
        return f"{action}{member} on {mesh.size} × {mesh.devices[0].device_kind}, in {config.workdir}{host}"

    def on_steps(self, count: int) -> None:
        self._progress.steps(count)

    def on_epoch(self, snapshot: Snapshot) -> None:
        """Logs the finished epoch, saves a checkpoint if one is due, and shows progress."""
        self._lead_host.call_and_broadcast(self._checkpoint_and_log, snapshot)
        self._progress.epoch(snapshot.history[-1])
        self._latest = snapshot

    def finish(self) -> None:
        """Waits for the last checkpoint. Every host hears if it could not be written."""
        self._lead_host.call_and_broadcast(self._checkpoints.close)

    def on_progress(self, text: str) -> None:
        """Prints the line, unless another was printed in the last few seconds."""
        if self._shows_progress and time.monotonic() > self._next_line_time:
            say(text)
            self._next_line_time = time.monotonic() + _SECONDS_BETWEEN_LINES

    def features(self, name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Returns a frozen backbone's features for some rows, cached in the folder under the key `name`."""
        if (features := self._lead_host.call_and_broadcast(self._folder.read_features, name)) is None:
            features = compute()  # Every host takes part, since it runs on all the devices.
            self._lead_host.call_and_broadcast(self._folder.save_features, name, features)
        return features

    def _read_checkpoint(self) -> Arrays | None:
        """Returns the arrays of the newest readable checkpoint, or None if there are no checkpoints."""
        self._path.mkdir(parents=True, exist_ok=True)
        self.callback(self._checkpoints.close)  # `ExitStack` calls it when the `with` block ends.
        return self._checkpoints.resume()

    def _write_history(self, history: list[Epoch]) -> None:
        """Rewrites `history.jsonl`, and logs new epochs to TensorBoard if that is enabled."""
        lines = [json.dumps(record, allow_nan=False) + "\n" for record in history]
        write_text(self._path / file_names.HISTORY, "".join(lines))
        if self._config.tensorboard:
            if self._log_scalars is None:
                # Imported late, because tensorboardX imports PyTorch if that is installed.
                from adacal_jax.runs.tensorboard_log import ScalarLog

                scalars = self.enter_context(
                    contextlib.closing(ScalarLog(self._path / file_names.TENSORBOARD))
                )
                self._log_scalars = scalars.catch_up
            self._log_scalars(history)

    def _checkpoint_and_log(self, snapshot: Snapshot) -> None:
        """Logs the epoch, and saves a checkpoint every few epochs, or after `checkpoint_minutes`."""
        epoch, epochs = len(snapshot.history), self._config.epochs
        checkpoint_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(snapshot.state))
        # Limit the bytes written over the run: if saving every epoch is 3 times the budget, save every 3rd.
        epochs_between_saves = math.ceil(epochs * checkpoint_bytes / CHECKPOINT_BUDGET)
        is_overdue = time.monotonic() - self._last_saved >= 60 * self._config.checkpoint_minutes
        # Counted back from the last epoch, so that it is always saved.
        if (epochs - epoch) % epochs_between_saves == 0 or is_overdue:
            self._checkpoints.save(epoch, snapshot_to_arrays(snapshot))
            self._last_saved = time.monotonic()
        self._write_history(snapshot.history)

    def _save_on_error(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        """An `__exit__` hook: saves the last finished epoch if a `UserError`, such as a bad image, occurs."""
        if isinstance(error, UserError) and self._lead_host.is_this_process:
            # `close` only waits for a pending save, which may be this epoch's. Saving still works after it.
            self._checkpoints.close()
            epoch = len(self._latest.history)
            if epoch > 0 and epoch not in self._checkpoints.epochs():
                self._checkpoints.save(epoch, snapshot_to_arrays(self._latest))
