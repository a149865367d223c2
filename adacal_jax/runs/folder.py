"""Writing a run folder."""

import contextlib
import json
import math
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

from adacal_jax._io.claim import claim
from adacal_jax._io.errors import UserError
from adacal_jax._io.files import (
    atomic,
    make_folder,
    refuse_to_replace,
    remove_partials,
    write_json,
    write_text,
)
from adacal_jax.analysis.analysis import Options, analyse
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.predictions.runs import save_run_predictions
from adacal_jax.reporting.ownership import foreign_files
from adacal_jax.reporting.report import render_report
from adacal_jax.run_format import files
from adacal_jax.run_format.checkpoint import Arrays
from adacal_jax.run_format.records import Description, Epoch
from adacal_jax.runs.defaults import ResolvedConfig
from adacal_jax.runs.identity import differences
from adacal_jax.runs.stored import run_facts
from adacal_jax.training.checkpoints import Checkpoints
from adacal_jax.training.snapshot import Snapshot

# Drive and versioned buckets charge for deleted files too, so a fast run writes no more than this in all.
CHECKPOINT_BUDGET = 1e9


def progress_in(path: Path) -> int:
    """How much of a run this host's folder holds, to compare with the other hosts'."""
    marks = sum((path / name).exists() for name in (files.CONFIG, files.RESULTS))
    return marks + max(Checkpoints(path / files.CHECKPOINTS).epochs(), default=0)


def refuse_foreign_files(path: Path) -> None:
    """Raises unless the folder is a run's, or holds nothing that a run would replace."""
    if files.read_failure(path) is None:
        refuse_to_replace([path / files.FAILURE], "workdir")
    if not (path / files.CONFIG).exists() and (others := [n for n in files.ALL if (path / n).exists()]):
        raise UserError(
            f"{path} is not a run folder, and its {others[0]} would be lost. Choose another workdir."
        )
    if not (path / files.RESULTS).exists():
        refuse_to_replace(foreign_files(path), "workdir")


class RunFolder(contextlib.ExitStack):
    """A folder that is ours from `open` to the end of the `with` block."""

    def __init__(self, path: Path, config: ResolvedConfig, description: Description):
        super().__init__()
        self.path, self._config, self._description = path, config, description
        self._checkpoints = Checkpoints(path / files.CHECKPOINTS)
        self._log_scalars: Callable[[list[Epoch]], None] | None = None
        self._last_saved = time.monotonic()

    def open(self, claimed: bool) -> bool:
        """Claims the folder for this run, and says whether the run is finished."""
        make_folder(self.path, "workdir")
        if not claimed:
            self.enter_context(claim(self.path))
        self.callback(self._checkpoints.close)
        refuse_foreign_files(self.path)
        if not (self.path / files.CONFIG).exists():
            write_json(self.path / files.CONFIG, self._description)
        elif found := differences(files.read_description(self.path), self._description):
            raise UserError(f"{self.path} holds another run: {'; '.join(found)}. Choose another workdir.")
        remove_partials(self.path)
        (self.path / files.FAILURE).unlink(missing_ok=True)
        return all((self.path / name).exists() for name in (files.RESULTS, files.PREDICTIONS))

    def resume(self) -> Arrays | None:
        return self._checkpoints.resume()

    def log(self, history: list[Epoch]) -> None:
        lines = [json.dumps(record, allow_nan=False) + "\n" for record in history]
        write_text(self.path / files.HISTORY, "".join(lines))
        if self._config.tensorboard:
            if self._log_scalars is None:
                from adacal_jax.runs.scalars import ScalarLog  # tensorboardX imports PyTorch, if it is there.

                scalars = ScalarLog(self.path / files.TENSORBOARD)
                self.callback(scalars.close)
                self._log_scalars = scalars.catch_up
            self._log_scalars(history)

    def save(self, snapshot: Snapshot) -> None:
        """Logs the epoch, and keeps a checkpoint if the budget allows one or the last one is old."""
        arrays = snapshot.to_arrays()
        epoch = len(snapshot.history)
        epochs = self._config.epochs
        stride = math.ceil(epochs * sum(array.nbytes for array in arrays.values()) / CHECKPOINT_BUDGET)
        overdue = time.monotonic() - self._last_saved >= 60 * self._config.checkpoint_minutes
        if (epochs - epoch) % stride == 0 or overdue:
            self._checkpoints.save(epoch, arrays)
            self._last_saved = time.monotonic()
        self.log(snapshot.history)

    def keep(self, snapshot: Snapshot) -> None:
        """Saves a checkpoint of that epoch, unless there is one."""
        self._checkpoints.close()
        if snapshot.history and len(snapshot.history) not in self._checkpoints.epochs():
            self._checkpoints.save(len(snapshot.history), snapshot.to_arrays())

    def finish(self, predictions: Predictions, snapshot: Snapshot) -> None:
        """Saves the predictions and the results. The run is then finished, whatever becomes of its plots."""
        self._checkpoints.close()
        save_run_predictions(self.path / files.PREDICTIONS, predictions)
        if (learned_epochs := snapshot.learned_epochs()) is not None:
            with atomic(self.path / files.LEARNED_EPOCHS) as file:
                np.save(file, learned_epochs)
        facts = run_facts(self._description, snapshot.history, learned_epochs)
        results = analyse(predictions, Options(num_bins=self._config.num_bins), run=facts)
        if results.calibrated is not None:
            results.calibrated.calibrator.save(self.path / files.CALIBRATOR)
        write_json(self.path / files.RESULTS, results.to_json())
        if self._config.report:
            try:
                render_report(self.path, results)
            except Exception as error:  # Whatever a plot raises, the figures are safe.
                warnings.warn(
                    f"The run is finished, but its report could not be drawn ({error}). "
                    "To try again: python -m "
                    f"adacal_jax.evaluate --predictions={self.path}",
                    stacklevel=2,
                )
