"""Building `Predictions` from in-memory arrays, or from `.npy` and `.npz` files."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from jax.typing import ArrayLike

from adacal_jax._io.arrays import Stored, stored_array, stored_arrays
from adacal_jax._io.tables.table import listed
from adacal_jax.errors import UserError
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.predictions.assembly import assemble, ignored_note
from adacal_jax.predictions.checked import as_rows, checked_weights, per_row
from adacal_jax.predictions.label_flags import ignored_rows, renamed
from adacal_jax.predictions.labels import Labels
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.predictions.reading import ReadOptions, check_size
from adacal_jax.predictions.validation import with_validation


def _parse_labels(name: str, labels: np.ndarray, row_numbers: np.ndarray, reading: ReadOptions) -> Labels:
    """Reads `[N]` labels, or `[N, L]` as one long column. `row_numbers` are for error messages."""

    def place(cell: int) -> str:
        row, *column = np.unravel_index(cell, labels.shape)  # `[N]` labels have no column.
        return (
            f"{name}, label of row {row_numbers[row]}"
            + (f", column {column[0]}" if column else "")
            + " (from 0)"
        )

    return renamed(Labels.of_array(labels.ravel(), place), reading)


def _with_extra_columns(
    name: str, rows: Rows, is_kept: np.ndarray, columns: Mapping[str, ArrayLike], reading: ReadOptions
) -> Rows:
    """Returns `rows` with the sample weights, groups and segments that `reading` names in `columns`.

    The columns cover all rows of the input, and the mask `is_kept` selects those that are in `rows`.
    """

    def column(key: str) -> np.ndarray:
        if key not in columns:
            raise UserError(
                f"{name} has no array {key!r}, only {listed(list(columns)) or 'predictions and labels'}."
            )
        array = per_row(columns[key], f"{key!r} of {name}", len(is_kept))[is_kept]
        return array.astype(str) if array.dtype.kind == "S" else array  # Bytes become text.

    categorical = reading.categorical_columns or ()
    return dataclasses.replace(
        rows,
        weights=checked_weights(column(reading.weight_column), len(rows)) if reading.weight_column else None,
        groups=column(reading.group_column) if reading.group_column else None,
        segments={
            key: column(key).astype(str) if key in categorical else column(key)
            for key in reading.segment_columns or ()
        },
    )


def from_arrays(
    name: str,
    values: ArrayLike,
    labels: ArrayLike,
    reading: ReadOptions,
    names: Sequence[str] = (),
    columns: Mapping[str, ArrayLike] | None = None,
) -> Predictions:
    """Validates arrays of predictions and labels, and returns them as `Predictions`.

    Args:
      name: the source, for titles and messages.
      values: `[..., K]` probabilities or logits, or `[N]` binary scores.
      labels: `[...]` class indices or class names.
      reading: the user's options on how to read them.
      names: the names of the classes, if the source itself provides them.
      columns: other per-row arrays, which `reading` may name as sample weights, groups or segments.
    """
    values, labels = as_rows(name, values, labels, reading.from_logits, reading.multilabel)
    is_kept = np.ones(len(labels), bool)
    if reading.ignore_label and not reading.multilabel:  # With --multilabel, the flag is an error later on.
        is_kept = ~ignored_rows(
            labels=_parse_labels(name, labels, row_numbers=np.arange(len(labels)), reading=reading),
            reading=reading,
        )
        values, labels = values[is_kept], labels[is_kept]
    row_numbers = np.flatnonzero(is_kept)  # Each kept row's number in the input, for error messages.

    def place(row: int, column: int | None) -> str:
        return (
            f"{name}, row {row_numbers[row]}" + ("" if column is None else f", column {column}") + " (from 0)"
        )

    # Only the kept rows are parsed here, so that an ignored label is not taken for a class.
    kept_labels = _parse_labels(name, labels, row_numbers, reading)
    predictions = assemble(name, values, kept_labels, reading.from_logits, place, names, reading)

    logits_word = "log-odds" if reading.multilabel else "logits"
    form = logits_word if reading.from_logits else "probabilities"
    width = f"{values.shape[1]:,} {'labels' if reading.multilabel else 'classes'}"
    # A binary score is for the second class.
    subject = repr(predictions.class_names[1]) if predictions.is_score else width
    return dataclasses.replace(
        predictions,
        # Arrays have no validation split, so `test` holds all the kept rows.
        test=_with_extra_columns(name, predictions.test, is_kept, columns or {}, reading),
        notes=(*ignored_note(len(is_kept) - len(row_numbers), reading), *predictions.notes),
        # This field is a line for the report, not the options: "logits of 10 classes; 500 rows".
        read_summary=f"{form} of {subject}; {len(row_numbers):,} rows",
    )


def _read(name: str, array: Stored) -> np.ndarray:
    """Loads an array, unless its header shows that it is too large."""
    rows = math.prod(array.shape[:-1] if len(array.shape) > 1 else array.shape)  # Classes come last.
    # Items wider than a float64, such as long text, count as one value for every 8 bytes.
    check_size(name, rows, values=max(math.prod(array.shape), array.nbytes / 8))
    return array.read()


def read_npy(path: Path, labels: Path, reading: ReadOptions) -> Predictions:
    """Reads predictions from the `.npy` file `path`, and their labels from the `.npy` file `labels`."""
    return from_arrays(
        path.name, _read(path.name, stored_array(path)), _read(path.name, stored_array(labels)), reading
    )


def values_key(path: Path, stored: Mapping[str, Stored], from_logits: bool) -> str:
    """Returns which array of an `.npz` file holds the predictions: "logits" if present, else "probs"."""
    kind = next((key for key in ("logits", "probs") if key in stored), None)
    if kind is None:
        raise UserError(f"{path} holds {', '.join(stored) or 'nothing'}. It needs `logits` or `probs`.")
    if from_logits and kind == "probs":
        raise UserError(
            f"{path} has the key `probs`, but --from_logits says logits. Drop one or rename the other."
        )
    return kind


def read_npz(path: Path, reading: ReadOptions) -> Predictions:
    """Reads predictions from an `.npz` file, with validation data if it has `val_` arrays."""
    stored = stored_arrays(path)
    values_name = values_key(path, stored, reading.from_logits)  # "logits" or "probs".
    contents = f"{path} holds {', '.join(stored)}."
    possible_weights = ({"weights", "weight", "sample_weight"} & stored.keys()) - set(
        reading.ignore_columns or ()
    )
    if possible_weights and not reading.weight_column:
        raise UserError(
            f"{contents} Name {min(possible_weights)!r} with --weight_column (sample weights) "
            "or with --ignore_columns."
        )
    names = (
        _read(path.name, stored["class_names"]).astype(str).ravel().tolist()
        if "class_names" in stored
        else []
    )
    keys = (
        values_name,
        "labels",
        *reading.metadata_columns,
    )  # `beside` names the weights, groups and segments.
    reading = dataclasses.replace(reading, from_logits=values_name == "logits")

    def read(prefix: str, name: str) -> Predictions:
        """Reads the split whose keys start with `prefix`: "" for test, or "val_"."""
        if missing := [prefix + key for key in keys if prefix + key not in stored]:
            raise UserError(f"{contents} It needs `{missing[0]}` too.")
        arrays = {key: _read(name, stored[prefix + key]) for key in keys}
        return from_arrays(name, arrays[values_name], arrays["labels"], reading, names, columns=arrays)

    test = read("", path.name)
    if unused := [key for key in stored if key.removeprefix("val_") not in (*keys, "class_names")]:
        test = dataclasses.replace(test, read_summary=f"{test.read_summary}; not used: {listed(unused)}")
    if not {"val_logits", "val_probs", "val_labels"} & stored.keys():
        return test
    return with_validation(test, read("val_", f"{path.name} (validation)"))
