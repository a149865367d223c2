"""From a file of any supported kind to `Predictions`."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from adacal_jax.arrays import Stored, stored_array, stored_arrays
from adacal_jax.errors import UserError, unknown
from adacal_jax.metrics.inputs import as_array
from adacal_jax.reporting import run_files
from adacal_jax.reporting.predictions import Predictions, Rows
from adacal_jax.reporting.reading.columns import find_columns
from adacal_jax.reporting.reading.labels import Labels, binary_outcomes, canonical, class_indices, compare
from adacal_jax.reporting.reading.request import Request, check_size
from adacal_jax.reporting.reading.text import Table
from adacal_jax.reporting.reading.values import Place, checked_values, two_columns


def _assemble(
    name: str,
    values: np.ndarray,
    labels: Labels,
    logits: bool,
    place: Place,
    names: Sequence[str],
    request: Request,
) -> Predictions:
    """Predictions from `[N, K]` values, or from binary scores `[N, 1]`."""
    values, notes = checked_values(values, logits, place)
    positive = 1
    if values.shape[1] == 1:
        indices, names = binary_outcomes(labels, request.positive_label)
        values = two_columns(values, logits)
    else:
        names = request.class_names or names or [str(k) for k in range(values.shape[1])]
        if len(names) != values.shape[1] or len(set(names)) < len(names):
            raise UserError(
                f"There are {len(set(names))} distinct class names for the {values.shape[1]} classes of "
                f"{name}."
            )
        if request.first_label and list(names) == [str(k) for k in range(len(names))]:
            names = [str(k + request.first_label) for k in range(len(names))]
        indices = class_indices(labels, names, values.argmax(1), request.first_label)
        if request.positive_label is not None:
            keys, wanted = (
                [canonical(n).casefold() for n in group] for group in (names, [request.positive_label])
            )
            if len(names) > 2 or wanted[0] not in keys:
                raise UserError(
                    f"--positive_label must be one of two classes, but {name} has {', '.join(names[:5])}."
                )
            positive = keys.index(wanted[0])
    rows = Rows(values.astype(np.float32, copy=False), indices)
    return Predictions(name, rows, logits, tuple(names), positive=positive, notes=tuple(notes))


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
    return _assemble(name, values.reshape(len(values), -1), column, logits, place, names, request)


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
        found = _assemble(
            path.name,
            values,
            labels(0),
            request.from_logits or columns.logits,
            place,
            columns.class_names,
            request,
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
            correct, truth, names = compare(labels(0), labels(1), request.first_label)
            if len(names) == 2 and confidence.min() < 0.495:
                notes.append(
                    "Some confidences are under 50% with two classes. If they are P(positive), pass "
                    "--score_column."
                )
            found = Predictions(path.name, Rows(confidence, correct), class_names=names, true_classes=truth)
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
    positive = request.positive_label
    if positive is not None and positive not in names:
        raise unknown("--positive_label", positive, names)
    config = description["config"]
    title = f"{config['method']} on {Path(config['dataset']).name}"
    return Predictions(
        title, test, True, tuple(names), val, positive=1 if positive is None else names.index(positive)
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
