"""Exports the rescaled probabilities of the evaluated rows."""

import hashlib
import os
from pathlib import Path

import numpy as np
import pyarrow as pa

from adacal_jax._io import file_names
from adacal_jax._io.files import Json, atomic, make_folder
from adacal_jax._io.tables.writing import write_table
from adacal_jax.errors import UserError
from adacal_jax.metrics.log_space import blocks
from adacal_jax.posthoc.table import maps_for
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.reporting.flags import INPUTS, EvaluateFlags
from adacal_jax.reporting.results import Analysis


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_export(path: Path, output: Path, request: EvaluateFlags, predictions: Predictions) -> None:
    """Raises `UserError` if the export to `path` is not possible, and otherwise creates its folder.

    An existing file may be replaced only if the report in `output` wrote it, or with `--overwrite`. Inputs
    and a run's files are never replaced.
    """
    if path.suffix.lower() not in (".csv", ".npy", ".npz"):
        raise UserError(f"--export must name a .csv, .npy or .npz file, not {path}.")
    if not predictions.task.can_be_calibrated:
        raise UserError(
            "--export needs every class's probability, and this table has top-1 confidences only."
        )
    if os.path.lexists(path):
        if path.exists() and any(source and path.samefile(source) for source in map(request.path, INPUTS)):
            raise UserError(f"--export would overwrite the input {path}. Choose another name.")
        if file_names.is_run_file(path):
            raise UserError(f"--export would overwrite {path}, which is part of a run. Choose another name.")
        earlier = output / file_names.RESULTS
        is_ours = path.is_file() and earlier.is_file() and _digest(path).encode() in earlier.read_bytes()
        if not (is_ours or request.overwrite):
            raise UserError(f"--export would overwrite {path}. Choose another name, or pass --overwrite.")
    make_folder(path.parent, "--export")


def _exported(results: Analysis, request: EvaluateFlags) -> tuple[str, Predictions]:
    """Returns the method and predictions to export: calibrated with `--calibrator`, else simply scaled."""
    task = results.scored["raw"].predictions.task
    name = task.scalings[0] if request.calibrator is None and task.scalings else "calibrated"
    if (fit := results.fit(name)) is None or not fit.converged:
        raise UserError("There is nothing to export: no scaling could be fitted. The report says why.")
    return fit.method, results.scored[name].predictions


def export(path: Path, results: Analysis, request: EvaluateFlags) -> Json:
    """Writes `[N, K]` probabilities in the input's order, and returns the entry for `results.json`."""
    method, predictions = _exported(results, request)
    rows, names = predictions.test, predictions.class_names
    probs = predictions.task.probabilities(rows, predictions.from_logits)
    weights = {} if rows.weights is None else {"weights": rows.weights}
    if path.suffix.lower() == ".csv":
        if rows.labels.ndim == 2:
            labels = {f"label_{name}": column for name, column in zip(names, rows.labels.T, strict=True)}
        else:
            labels = {"label": np.array(names, object)[rows.labels]}
        columns = [*labels.values(), *probs.T, *weights.values()]
        header = [*labels, *(f"p_{name}" for name in names), *weights]
        write_table(path, header, ([pa.array(column[part]) for column in columns] for part in blocks(probs)))
    else:
        with atomic(path) as file:
            if path.suffix.lower() == ".npy":
                np.save(file, probs)
            else:
                np.savez(file, probs=probs, labels=rows.labels, class_names=np.array(names), **weights)  # type: ignore[arg-type]
    hint = (
        ""
        if request.calibrator or rows.labels.ndim == 2
        else " To export the chosen calibrator's output, add --calibrator=auto."
    )
    return {
        "method": method,
        "sha256": _digest(path),
        "text": f"Exported {path.name}: {maps_for(rows.labels.ndim == 2)[method].title}.{hint}",
    }
