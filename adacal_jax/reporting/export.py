"""Exports the calibrated probabilities of the evaluated rows."""

import hashlib
from pathlib import Path

import numpy as np
import pyarrow as pa

from adacal_jax._io import file_names
from adacal_jax._io.files import Json, atomic
from adacal_jax._io.outputs import check_output_file, content_of
from adacal_jax._io.tables.writing import write_table
from adacal_jax.errors import UserError
from adacal_jax.metrics.log_space import row_slices
from adacal_jax.posthoc import Calibrator
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.reporting.analysis.calibration import FEWEST_ROWS
from adacal_jax.reporting.flags import INPUTS, EvaluateFlags


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_export(path: Path, output: Path, flags: EvaluateFlags) -> None:
    """Raises unless `path` is new, or the report in `output` wrote it, or `--overwrite` allows it.

    It also raises if `path` is one of the files that the flags name as inputs.
    """
    if path.suffix.lower() not in (".csv", ".npy", ".npz"):
        raise UserError(f"--export must name a .csv, .npy or .npz file, not {path}.")
    # If the report exported this file, the text of its `results.json` contains the file's SHA-256.
    is_from_report = path.is_file() and _sha256(path).encode() in content_of(output / file_names.RESULTS)
    input_paths = filter(None, map(flags.path, (*INPUTS, "costs", "calibrator")))  # Unset flags give None.
    check_output_file(path, "--export", input_paths, overwrite=is_from_report or flags.overwrite)


def export(path: Path, predictions: Predictions, calibrator: Calibrator | None) -> Json:
    """Writes the test rows' `[N, K]` calibrated probabilities to a .csv, .npy or .npz file.

    A .csv or .npz file also gets their labels and any weights. Returns the entry for `results.json`.
    """
    if calibrator is None:
        raise UserError(
            f"There is nothing to export: a calibrator needs {FEWEST_ROWS} rows, or validation data."
        )
    rows, names = predictions.test, predictions.class_names
    probs = np.asarray(calibrator.predict(rows.values, rows.segments, from_logits=predictions.from_logits))
    weight_column = {} if rows.weights is None else {"weights": rows.weights}
    if path.suffix.lower() == ".csv":
        if rows.labels.ndim == 2:  # Multi-label: a column of zeros and ones for each label.
            label_columns = {
                f"label_{name}": column for name, column in zip(names, rows.labels.T, strict=True)
            }
        else:
            label_columns = {"label": np.array(names, object)[rows.labels]}
        columns = [*label_columns.values(), *probs.T, *weight_column.values()]
        header = [*label_columns, *(f"p_{name}" for name in names), *weight_column]
        # The table is written in blocks: each `block` is a slice of the rows.
        write_table(
            path, header, ([pa.array(column[block]) for column in columns] for block in row_slices(probs))
        )
    else:
        with atomic(path) as file:
            if path.suffix.lower() == ".npy":
                np.save(file, probs)
            else:
                np.savez(file, probs=probs, labels=rows.labels, class_names=np.array(names), **weight_column)  # type: ignore[arg-type]
    text = f"Wrote the calibrated probabilities of {len(rows):,} rows to {path}."
    return {"method": calibrator.method, "sha256": _sha256(path), "text": text}
