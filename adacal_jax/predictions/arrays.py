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
from adacal_jax.predictions.assembly import build_predictions, ignored_note
from adacal_jax.predictions.checked import checked_weights, flatten_to_rows, per_row
from adacal_jax.predictions.label_flags import apply_rename_labels, ignored_rows
from adacal_jax.predictions.labels import Labels
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.predictions.reading import ReadOptions, check_size
from adacal_jax.predictions.validation import with_validation


def _parse_labels(source: str, labels: np.ndarray, row_numbers: np.ndarray, options: ReadOptions) -> Labels:
    """Reads `[N]` labels, or `[N, L]` as one long column. `source` and `row_numbers` are for errors."""

    def describe_location(cell: int) -> str:
        row, *column = np.unravel_index(cell, labels.shape)  # `[N]` labels have no column.
        return (
            f"{source}, label of row {row_numbers[row]}"
            + (f", column {column[0]}" if column else "")
            + " (from 0)"
        )

    return apply_rename_labels(Labels.of_array(labels.ravel(), describe_location), options)


def _with_extra_columns(
    name: str, rows: Rows, is_kept: np.ndarray, columns: Mapping[str, ArrayLike], options: ReadOptions
) -> Rows:
    """Returns `rows` with the sample weights, groups and segments that `options` names in `columns`.

    The columns cover all rows of the input, and the mask `is_kept` selects those that are in `rows`.
    """

    def column(key: str) -> np.ndarray:
        if key not in columns:
            raise UserError(
                f"{name} has no array {key!r}, only {listed(list(columns)) or 'predictions and labels'}."
            )
        array = per_row(columns[key], f"{key!r} of {name}", len(is_kept))[is_kept]
        return array.astype(str) if array.dtype.kind == "S" else array  # Bytes become text.

    categorical = options.categorical_columns or ()
    return dataclasses.replace(
        rows,
        weights=checked_weights(column(options.weight_column), len(rows)) if options.weight_column else None,
        groups=column(options.group_column) if options.group_column else None,
        segments={
            key: column(key).astype(str) if key in categorical else column(key)
            for key in options.segment_columns or ()
        },
    )


def from_arrays(
    name: str,
    values: ArrayLike,
    labels: ArrayLike,
    options: ReadOptions,
    class_names: Sequence[str] = (),
    columns: Mapping[str, ArrayLike] | None = None,
) -> Predictions:
    """Validates arrays of predictions and labels, and returns them as `Predictions`.

    Args:
      name: the source, for titles and messages.
      values: `[..., K]` probabilities or logits, or `[N]` binary scores.
      labels: `[...]` class indices or class names.
      options: the user's options on how to read them.
      class_names: the names of the classes, if the source itself provides them.
      columns: other per-row arrays, which `options` may name as sample weights, groups or segments.
    """
    values, labels = flatten_to_rows(name, values, labels, options.from_logits, options.multilabel)
    is_kept = np.ones(len(labels), bool)
    if options.ignore_label and not options.multilabel:  # With --multilabel, the flag is an error later on.
        is_kept = ~ignored_rows(_parse_labels(name, labels, np.arange(len(labels)), options), options)
        values, labels = values[is_kept], labels[is_kept]
    row_numbers = np.flatnonzero(is_kept)  # Each kept row's number in the input, for error messages.

    def describe_location(row: int, column: int | None) -> str:
        return (
            f"{name}, row {row_numbers[row]}" + ("" if column is None else f", column {column}") + " (from 0)"
        )

    predictions = build_predictions(
        source=name,
        values=values,
        labels=_parse_labels(name, labels, row_numbers, options),  # Again, so no ignored label is a class.
        from_logits=options.from_logits,
        describe_location=describe_location,
        source_class_names=class_names,
        options=options,
    )

    logits_word = "log-odds" if options.multilabel else "logits"
    form = logits_word if options.from_logits else "probabilities"
    width = f"{values.shape[1]:,} {'labels' if options.multilabel else 'classes'}"
    # `is_score` means a single column of binary scores, which are for the second class.
    subject = repr(predictions.class_names[1]) if predictions.is_score else width
    return dataclasses.replace(
        predictions,
        # Arrays have no validation split, so `test` holds all the kept rows.
        test=_with_extra_columns(name, predictions.test, is_kept, columns or {}, options),
        notes=(*ignored_note(len(is_kept) - len(row_numbers), options), *predictions.notes),
        read_summary=f"{form} of {subject}; {len(row_numbers):,} rows",
    )


def _load_array(name: str, array: Stored) -> np.ndarray:
    """Loads an array, unless its header shows that it is too large."""
    rows = math.prod(array.shape[:-1] if len(array.shape) > 1 else array.shape)  # Classes come last.
    # Items wider than a float64, such as long text, count as one value for every 8 bytes.
    check_size(name, rows, values=max(math.prod(array.shape), array.nbytes / 8))
    return array.read()


def read_npy(path: Path, labels: Path, options: ReadOptions) -> Predictions:
    """Reads predictions from the `.npy` file `path`, and their labels from the `.npy` file `labels`."""
    return from_arrays(
        path.name,
        _load_array(path.name, stored_array(path)),
        _load_array(path.name, stored_array(labels)),
        options,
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


def _refuse_unnamed_weights(path: Path, stored: Mapping[str, Stored], options: ReadOptions) -> None:
    """Raises if an array is named like sample weights, and no flag says whether to use it."""
    for key in ("sample_weight", "weight", "weights"):
        if key in stored and not options.weight_column and key not in (options.ignore_columns or ()):
            raise UserError(
                f"{path} holds {', '.join(stored)}. Name {key!r} with --weight_column (sample weights) "
                "or with --ignore_columns."
            )


def read_npz(path: Path, options: ReadOptions) -> Predictions:
    """Reads predictions from an `.npz` file, with validation data if it has `val_` arrays."""
    stored = stored_arrays(path)  # By key. Their data is not loaded yet.
    scores_key = values_key(path, stored, options.from_logits)  # "logits" or "probs".
    _refuse_unnamed_weights(path, stored, options)
    options = dataclasses.replace(options, from_logits=scores_key == "logits")
    split_keys = (scores_key, "labels", *options.metadata_columns)
    class_names = []
    if "class_names" in stored:
        class_names = _load_array(path.name, stored["class_names"]).astype(str).ravel().tolist()

    def read_split(prefix: str, title: str) -> Predictions:
        if missing := [prefix + key for key in split_keys if prefix + key not in stored]:
            raise UserError(f"{path} holds {', '.join(stored)}. It needs `{missing[0]}` too.")
        arrays = {key: _load_array(title, stored[prefix + key]) for key in split_keys}
        return from_arrays(title, arrays[scores_key], arrays["labels"], options, class_names, columns=arrays)

    test = read_split(prefix="", title=path.name)
    if unused := [key for key in stored if key.removeprefix("val_") not in (*split_keys, "class_names")]:
        test = dataclasses.replace(test, read_summary=f"{test.read_summary}; not used: {listed(unused)}")
    if any(key in stored for key in ("val_logits", "val_probs", "val_labels")):
        return with_validation(test, read_split(prefix="val_", title=f"{path.name} (validation)"))
    return test
