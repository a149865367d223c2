"""Writing a run folder."""

import contextlib
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np

from adacal_jax.claim import claim
from adacal_jax.errors import UserError
from adacal_jax.files import atomic, make_folder, write_json, write_text
from adacal_jax.reporting import run_files
from adacal_jax.reporting.report import report_on_run
from adacal_jax.runs.fingerprint import differences
from adacal_jax.runs.scalars import ScalarLog
from adacal_jax.training.checkpoints import Arrays, Checkpoints
from adacal_jax.training.loop import Snapshot


class RunFolder(contextlib.ExitStack):
    """A folder that is ours from `open` to the end of the `with` block."""

    def __init__(self, path: Path, tensorboard: bool):
        super().__init__()
        self.path, self._tensorboard = path, tensorboard
        self._checkpoints = Checkpoints(path / run_files.CHECKPOINTS)
        self._scalars: ScalarLog | None = None

    def open(self, description: dict[str, Any], claimed: bool) -> bool:
        """Claims the folder for the run described, and says whether that run is finished."""
        make_folder(self.path, "workdir")
        if not claimed:
            self.enter_context(claim(self.path))
        self.callback(self._checkpoints.wait)
        if (self.path / run_files.CONFIG).exists():
            if found := differences(run_files.read_config(self.path), description):
                raise UserError(f"{self.path} holds another run: {'; '.join(found)}. Choose another workdir.")
        elif others := [name for name in run_files.ALL if (self.path / name).exists()]:
            raise UserError(
                f"{self.path} is not a run folder, and its {others[0]} would be lost. Choose another workdir."
            )
        else:
            write_json(self.path / run_files.CONFIG, description)
        for partial in self.path.glob(".*.partial"):
            partial.unlink(missing_ok=True)
        (self.path / run_files.FAILURE).unlink(missing_ok=True)
        return all((self.path / name).exists() for name in (run_files.RESULTS, run_files.PREDICTIONS))

    def resume(self) -> Arrays | None:
        """The newest sound checkpoint, if there is any."""
        newest = self._checkpoints.newest()
        if newest is None:
            return None
        for damaged in self._checkpoints.epochs():
            if damaged > newest[0]:
                print(
                    f"The checkpoint of epoch {damaged} is damaged; using that of epoch {newest[0]}.",
                    file=sys.stderr,
                )
                shutil.rmtree(self._checkpoints.folder / str(damaged))
        return newest[1]

    def log(self, history: list[dict[str, Any]]) -> None:
        write_text(
            self.path / run_files.HISTORY, "".join(json.dumps(r, allow_nan=False) + "\n" for r in history)
        )
        if self._tensorboard:
            if self._scalars is None:
                self._scalars = ScalarLog(self.path / run_files.TENSORBOARD)
                self.callback(self._scalars.close)
            self._scalars.catch_up(history)

    def save(self, snapshot: Snapshot) -> None:
        self._checkpoints.save(len(snapshot.history), snapshot.to_arrays())
        self.log(snapshot.history)

    def finish(self, predictions: dict[str, np.ndarray], learned_epochs: np.ndarray | None) -> None:
        """Writes the predictions, the report, and last of all `results.json`."""
        self._checkpoints.wait()
        with atomic(self.path / run_files.PREDICTIONS) as file:
            np.savez(file, **predictions)  # type: ignore[arg-type]
        if learned_epochs is not None:
            with atomic(self.path / run_files.LEARNED_EPOCHS) as file:
                np.save(file, learned_epochs)
        report_on_run(self.path)
