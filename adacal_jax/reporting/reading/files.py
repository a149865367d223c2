"""From a file of any supported kind to `Predictions`."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from adacal_jax.arrays import Stored, stored_array, stored_arrays
from adacal_jax.errors import UserError
from adacal_jax.metrics.inputs import as_array
from adacal_jax.reporting import run_files
from adacal_jax.reporting.predictions import Predictions, Rows
from adacal_jax.reporting.reading.assembly import assemble, positive_class
from adacal_jax.reporting.reading.columns import check_against_labels, find_columns
from adacal_jax.reporting.reading.labels import Labels, binary_outcomes, compare
from adacal_jax.reporting.reading.request import Request, check_size
from adacal_jax.reporting.reading.text import Table
from adacal_jax.reporting.reading.values import checked_values


def from_arrays(
    name: str, values: Any, labels: Any, logits: bool, request: Request, names: Sequence[str] = ()
) -> Predictions:
    values, labels = np.asarray(as_array(values, f"The predictions of {name}")), np.asarray(labels)
    if values.dtype != np.float64:
        values = values.astype(np.float32, copy=False)
    if values.ndim > 2 and labels.shape == values.shape[:-1]:
        values, labels = values.reshape(-1, values.shape[-1]), labels.ravel()
    if (
        values.ndim not in (1, 2)
        or labels.shape not in (values.shape[:1], (*values.shape[:1], 1))
        or not values.size
    ):
        raise UserError(
            f"{name} has predictions of shape {values.shape} and labels of shape {labels.shape}. They must "
            "be [N, K] (or [N] for a binary score) and [N], with N above 0. For one-hot labels, save their "
            "argmax."
        )

    def place(row: int, column: int | None) -> str:
        return f"{name}, row {row}" + ("" if column is None else f", column {column}") + " (from 0)"

    column = Labels.of(labels.ravel(), lambda row: f"{name}, label of row {row} (from 0)")
    return assemble(name, values.reshape(len(values), -1), column, logits, place, names, request)


def _read_stored(name: str, *arrays: Stored) -> list[np.ndarray]:
    for array in arrays:
        rows = math.prod(array.shape[:-1] if len(array.shape) > 1 else array.shape)
        check_size(name, rows, max(math.prod(array.shape), array.nbytes / 8))
    return [array.read() for array in arrays]


def _read_npz(path: Path, request: Request) -> Predictions:
    stored = stored_arrays(path)
    kind = next((key for key in ("logits", "probs") if key in stored), None)
    held = f"{path} holds {', '.join(stored) or 'nothing'}."
    if kind is None or "labels" not in stored:
        raise UserError(f"{held} It needs `logits` or `probs`, and `labels`.")
    if request.from_logits and kind == "probs":
        raise UserError(
            f"{held} Its key says probabilities, but --from_logits says logits. Drop one or rename the other."
        )
    names = []
    if "class_names" in stored:
        names = _read_stored(path.name, stored["class_names"])[0].astype(str).ravel().tolist()

    def read(prefix: str, name: str) -> Predictions:
        values, labels = _read_stored(name, stored[f"{prefix}{kind}"], stored[f"{prefix}labels"])
        return from_arrays(name, values, labels, kind == "logits", request, names)

    if not {"val_logits", "val_probs", "val_labels"} & stored.keys():
        return read("", path.name)
    if not {f"val_{kind}", "val_labels"} <= stored.keys():
        raise UserError(f"{held} Its validation data needs both `val_{kind}` and `val_labels`.")
    return with_validation(read("", path.name), read("val_", f"{path.name} (validation)"))


def _read_table(path: Path, request: Request) -> Predictions:
    table = Table(path, request.encoding)
    columns, notes = find_columns(table, request)
    text_columns = [columns.label] + ([] if columns.prediction is None else [columns.prediction])
    lines, texts, values = table.read(text_columns, columns.values)

    def place(row: int, column: int | None) -> str:
        return table.place(lines[row], None if column is None else columns.values[column])

    def labels(position: int) -> Labels:
        return Labels.of(texts[position], lambda row: table.place(lines[row], text_columns[position]))

    if columns.kind != "top_label":
        truth = labels(0)
        names, logits = (
            check_against_labels(table, columns, truth, request),
            request.from_logits or columns.logits,
        )
        found = assemble(path.name, values, truth, logits, place, names, request)
        unused = np.setdiff1d(np.arange(values.shape[1]), found.test.labels)
        if (
            logits
            and not request.class_columns
            and len(unused) == 1
            and len(lines) >= 30 * values.shape[1] > 60
        ):
            raise UserError(  # Logits have no sum to give a stray column away.
                f"{path}: no row's label is the class of column {table.header[columns.values[unused[0]]]!r}. "
                "Leave it out with --ignore_columns, or if it is a class, list all with --class_columns."
            )
    elif request.from_logits or request.positive_label is not None:
        raise UserError(
            f"{path} holds top-1 confidences only, so --from_logits and --positive_label do not apply."
        )
    else:
        confidence = checked_values(values, False, place)[0][:, 0].astype(np.float32)
        if columns.prediction is None:
            found = Predictions(path.name, Rows(confidence, binary_outcomes(labels(0), None)[0]))
        else:
            correct, true_classes, names = compare(labels(0), labels(1), request.first_label)
            if len(names) == 2 and confidence.min() < 0.495 and not request.confidence_column:
                raise UserError(
                    f"{place(int(confidence.argmin()), 0)}: of two classes, the predicted one cannot have "
                    "under 50%. If this is the probability of the positive class, name the column with "
                    "--score_column; if it is the confidence all the same, with --confidence_column."
                )
            found = Predictions(
                path.name, Rows(confidence, correct), class_names=names, true_classes=true_classes
            )
    return dataclasses.replace(found, notes=(*table.notes, *notes, *found.notes))


def with_validation(test: Predictions, val: Predictions) -> Predictions:
    if test.top_label_only:
        raise UserError(
            f"{test.name} holds top-1 confidences only, which cannot be rescaled. Leave the validation data "
            "out."
        )
    if (test.from_logits, test.class_names, val.top_label_only) != (val.from_logits, val.class_names, False):
        raise UserError(
            f"{val.name} must have the form of {test.name}: the same classes in the same order, and both "
            "logits or both not."
        )
    if all(map(np.array_equal, test.test, val.test)):
        raise UserError(
            f"{val.name} has the very rows of {test.name}. Leave it out, and the scaling is cross-fitted."
        )
    return dataclasses.replace(
        test, val=val.test, notes=(*test.notes, *(f"Validation data: {note}" for note in val.notes))
    )


def read_run(folder: Path, request: Request) -> Predictions:
    description = run_files.read_config(folder)
    if not (folder / run_files.PREDICTIONS).is_file():
        raise run_files.unfinished(folder)
    stored, names = stored_arrays(folder / run_files.PREDICTIONS), description["data"]["class_names"]
    test, val = (
        Rows(stored[f"{prefix}logits"].read(), stored[f"{prefix}labels"].read()) for prefix in ("", "val_")
    )
    config = description["config"]
    title = f"{config['method']} on {Path(config['dataset']).name}"
    return Predictions(
        title, test, True, tuple(names), val, positive=positive_class(title, names, request.positive_label)
    )


def _read_one(source: str, labels: str | None, flag: str, request: Request) -> Predictions:
    path = Path(source).expanduser()
    if not path.exists():
        raise UserError(f"There is no file or folder {source}.")
    if (path.suffix.lower() == ".npy") != (labels is not None):
        raise UserError(
            f"An .npy file of predictions, and no other kind, needs its labels in --{flag}=FILE.npy."
        )
    if path.is_dir():
        return read_run(path, request)
    if labels is not None:
        values, targets = _read_stored(path.name, stored_array(path), stored_array(Path(labels).expanduser()))
        return from_arrays(path.name, values, targets, request.from_logits, request)
    return _read_npz(path, request) if path.suffix.lower() == ".npz" else _read_table(path, request)


def read_predictions(request: Request) -> Predictions:
    if not request.predictions:
        raise UserError("Say what to evaluate: --predictions=FILE_OR_RUN_FOLDER.")
    test = _read_one(request.predictions, request.labels, "labels", request)
    if request.val_predictions is None:
        if request.val_labels is not None:
            raise UserError("--val_labels needs --val_predictions.")
        return test
    return with_validation(
        test, _read_one(request.val_predictions, request.val_labels, "val_labels", request)
    )
