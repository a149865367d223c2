"""Writing a run folder."""

import contextlib
import dataclasses
import os
import shutil
import warnings
from pathlib import Path

import jax
import numpy as np

from adacal_jax._io import file_names
from adacal_jax._io.arrays import stored_array
from adacal_jax._io.claim import lock_folder
from adacal_jax._io.files import (
    atomic,
    make_folder,
    remove_partials,
    write_json,
    write_text,
)
from adacal_jax._io.outputs import OutputFolder
from adacal_jax.errors import UserError
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.reporting.analysis.analysis import Options, analyse
from adacal_jax.reporting.rendering.report_files import drawn_files
from adacal_jax.reporting.results import RunFacts
from adacal_jax.runs import metadata
from adacal_jax.runs.checkpoint_arrays import Arrays, flatten
from adacal_jax.runs.checkpoints import Checkpoints
from adacal_jax.runs.config import decision_flags
from adacal_jax.runs.defaults import ResolvedConfig
from adacal_jax.runs.identity import differences
from adacal_jax.runs.records import Description
from adacal_jax.runs.saved_predictions import prediction_arrays
from adacal_jax.runs.stored import run_facts
from adacal_jax.training.setup import FittedModel, Setup


def progress_in(path: Path) -> int:
    """Scores how much of the run this host's folder holds. The host with the most will write the run.

    config.json and results.json count 1 each, and each network counts its last checkpointed epoch.
    """
    file_count = sum((path / name).exists() for name in (file_names.CONFIG, file_names.RESULTS))
    networks = (path, *(path / file_names.MEMBERS).glob("*/"))  # The run's own, then an ensemble's others.
    saved_epochs = (Checkpoints(folder / file_names.CHECKPOINTS).epochs() for folder in networks)
    return file_count + sum(max(epochs, default=0) for epochs in saved_epochs)


def refuse_foreign_files(path: Path) -> None:
    """Raises `UserError` if a run in `path` would overwrite files that adacal_jax did not write."""
    # Without a config.json no run has started here, so a file with the name of a run's file is the user's.
    must_be_absent = [] if (path / file_names.CONFIG).exists() else list(file_names.ALL)
    # A sweep records a failed run in failure.json. Any other file of that name is the user's.
    has_sweep_failure = metadata.read_failure(path) is not None  # None if missing or in another format.
    if not has_sweep_failure:
        must_be_absent.append(file_names.FAILURE)
    if foreign := [name for name in must_be_absent if os.path.lexists(path / name)]:
        raise UserError(f"{path / foreign[0]} is not a run's, and would be lost. Choose another workdir.")
    if not (path / file_names.RESULTS).exists():  # A report is still to be written, so check its files too.
        report_folder(path).check()


def report_folder(path: Path) -> OutputFolder:
    """Returns the files of a run's report and calibrator, which are replaced together."""
    return OutputFolder(path, "run", "workdir")


def _save_arrays(path: Path, arrays: Arrays) -> None:
    with atomic(path) as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]


class RunFolder(contextlib.ExitStack):
    """A run folder, locked from `open` to the end of the `with` block."""

    def __init__(self, config: ResolvedConfig, description: Description):
        super().__init__()
        self.config, self.description = config, description
        self.path = Path(str(config.workdir)).expanduser().absolute()

    def open(self, claimed: bool) -> bool:
        """Creates and locks the folder, and checks that it does not hold a different run.

        Args:
          claimed: whether the caller holds the lock already.

        Returns:
          Whether the run is already finished.
        """
        make_folder(self.path, "workdir")
        if not claimed:
            self.enter_context(lock_folder(self.path))
        refuse_foreign_files(self.path)
        if not (self.path / file_names.CONFIG).exists():
            report_folder(self.path).replace({})  # Starts the list of the files that we wrote.
            write_json(self.path / file_names.CONFIG, self.description)
        elif changes := differences(metadata.read_description(self.path), self.description):
            raise UserError(f"{self.path} holds another run: {'; '.join(changes)}. Choose another workdir.")
        # Clear what an interrupted or failed attempt left.
        remove_partials(self.path)
        (self.path / file_names.FAILURE).unlink(missing_ok=True)
        return all((self.path / name).exists() for name in (file_names.RESULTS, file_names.PREDICTIONS))

    def start(self, setup: Setup) -> None:
        """Saves what training leaves unchanged: the input type's files, and a frozen backbone."""
        for name, text in setup.splits.input_type.files.items():  # Such as a tokenizer.
            write_text(self.path / name, text)
        if self.config.freeze:  # Checkpoints then hold only the head.
            _save_arrays(self.path / file_names.FROZEN, flatten(jax.device_get(setup.weights)))

    def read_features(self, name: str) -> np.ndarray | None:
        """Returns a block of frozen features that an interrupted run left, or None."""
        path = self.path / file_names.FEATURES / f"{name}.npy"
        return stored_array(path).read() if path.is_file() else None

    def save_features(self, name: str, features: np.ndarray) -> None:
        (self.path / file_names.FEATURES).mkdir(exist_ok=True)
        with atomic(self.path / file_names.FEATURES / f"{name}.npy") as file:
            np.save(file, features)

    def finish(self, predictions: Predictions, fitted: FittedModel) -> None:
        """Saves a trained run's outputs and their report, then deletes the cached backbone features."""
        _save_arrays(self.path / file_names.FAMILIAR, dataclasses.asdict(fitted.familiarity))
        _save_arrays(self.path / file_names.PREDICTIONS, prediction_arrays(predictions))
        if (learned_epochs := fitted.snapshot.learned_epochs()) is not None:
            with atomic(self.path / file_names.LEARNED_EPOCHS) as file:
                np.save(file, learned_epochs)
        self.report(predictions, run_facts(self.description, fitted.snapshot.history, learned_epochs))
        if self.config.freeze or self.config.pretrained:
            shutil.rmtree(self.path / file_names.FEATURES, ignore_errors=True)

    def report(self, predictions: Predictions, facts: RunFacts) -> None:
        """Saves the calibrator, the results and the page. If the page cannot be drawn, it only warns."""
        options = Options(num_bins=self.config.num_bins, **vars(decision_flags(self.config)))
        results = analyse(predictions, options, run=facts)
        files = results.files()
        try:
            if self.config.report:
                files |= drawn_files(results)
        except Exception as error:
            warnings.warn(
                f"The run is finished, but its report could not be drawn ({error}). "
                f"To try again: adacal evaluate --predictions={self.path}",
                stacklevel=2,
            )
        report_folder(self.path).replace(files)
