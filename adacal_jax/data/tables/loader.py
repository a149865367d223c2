"""Loading a table as a dataset."""

import dataclasses
import warnings
from typing import NamedTuple

import numpy as np

from adacal_jax._io.cells import is_number, normalised_name, parse_number
from adacal_jax._io.memory import check_fits
from adacal_jax._io.tables import names as patterns
from adacal_jax._io.tables.contents import Contents
from adacal_jax._io.tables.table import TableReader, as_strings, listed
from adacal_jax.data.annotations import annotations, class_labels
from adacal_jax.data.dataset import Annotated, Annotations, Splits
from adacal_jax.data.options import DataOptions
from adacal_jax.data.splitting import build_splits, train_val_test
from adacal_jax.data.tables import checks as table_checks
from adacal_jax.data.tables.column_types import fit_features
from adacal_jax.data.tables.encoder import TableEncoder
from adacal_jax.data.tables.unusual import UnusualValues
from adacal_jax.data.text.encoder import Text
from adacal_jax.data.text.loader import text_splits
from adacal_jax.errors import UserError
from adacal_jax.posthoc.reference import effective_rows

_MAX_ROWS, _MAX_CELLS = 10_000_000, 200_000_000


def label_column(table: TableReader, requested: str | None) -> int:
    """Returns the index of the column called `requested`, or without that of one with a name like "label"."""
    if requested:
        matches = table.find(requested)
    else:
        matches = [i for i, name in enumerate(table.header) if patterns.is_named_like(name, patterns.TRUTH)]
    if len(matches) != 1:
        detail = f"{requested!r} is there {len(matches)} times. " if requested else ""
        raise table.error_listing_columns(f"{detail}Name the one to predict with --label_column.")
    return matches[0]


class _LabelledTable(NamedTuple):
    """A table in memory, with the index of its label column, and each row's class name and annotations."""

    contents: Contents
    label_index: int
    labels: np.ndarray
    annotations: Annotations


def _row_ids(contents: Contents) -> np.ndarray:
    """Returns the first column that is named like an ID and has no repeats, or else the line numbers."""
    for column, name in enumerate(contents.table.header):
        if patterns.is_named_like(name, patterns.IDENTIFIER):
            id_of_row = contents.categories(column)  # `[N]`: each row's cell, as text.
            if len(set(id_of_row)) == len(id_of_row):
                return id_of_row.astype(str)
    return contents.line_numbers.astype(str)


def _read(table: TableReader, options: DataOptions) -> _LabelledTable:
    """Loads every column of a table, and parses its labels and annotations."""
    num_columns = len(table.header)

    # `Contents.read` calls this as it reads. Only the number of rows matters here.
    def check_size(name: str, num_rows: float, num_numeric_values: float) -> None:
        if num_rows > _MAX_ROWS or num_rows * num_columns > _MAX_CELLS:
            raise UserError(
                f"{name} is too large to train on: the limit is {_MAX_ROWS:,} rows and {_MAX_CELLS:,} cells. "
                "Use a sample of its rows."
            )

    label_index = label_column(table, options.label_column)
    ignored = {column for name in options.column_names("ignore_columns") for column in table.find(name)}
    # Cells such as a spreadsheet's #DIV/0! are an error, except in the ignored columns.
    table.refuse_unreadable(set(range(num_columns)) - ignored)
    table.unreadable = {}  # Or `Contents.read` would refuse those in the ignored columns too.
    contents = Contents.read(table, numeric=[], others=range(num_columns), check_size=check_size)
    if not options.infer_types:  # As older runs were read: every cell as text, whatever its stored type.
        contents = contents._replace(
            cells={index: as_strings(cells) for index, cells in contents.cells.items()}
        )
    if options.infer_types and options.label_column is None:  # The label column was guessed from its name.
        table_checks.refuse_doubtful_target(contents, label_index)
    ids = _row_ids(contents)
    return _LabelledTable(
        contents,
        label_index,
        labels=class_labels(contents, label_index),
        annotations=annotations(contents, options)._replace(ids=ids),
    )


def _fit_encoder(rows: Contents, label_index: int, options: DataOptions) -> TableEncoder:
    """Fits an encoding of every column but the label, the groups, the weights and those ignored."""
    reader = rows.table
    excluded_names = (options.group_column, options.weight_column, *options.column_names("ignore_columns"))
    # `flag` is the option that the error message blames if there is no such column.
    excluded = {reader.column_index(name, flag="ignore_columns") for name in excluded_names if name}
    columns = [
        column for column in range(len(reader.header)) if column != label_index and column not in excluded
    ]
    categorical = {
        reader.column_index(name, flag="categorical_columns")
        for name in options.column_names("categorical_columns")
    }
    groups = None
    if options.group_column:
        groups = rows.groups(reader.column_index(options.group_column, flag="group_column"))
    sample_size = effective_rows(len(rows.line_numbers), weights=None, groups=groups)
    features = fit_features(rows, columns, categorical, options.infer_types, sample_size)
    return TableEncoder(
        shape=(sum(feature.width for feature in features),), dtype="float32", features=features
    )


def _feature_splits(dataset: Annotated, tables: dict[str, _LabelledTable], options: DataOptions) -> Splits:
    """Splits the rows, fits the encoding on the training split, and encodes every split with it.

    `tables` has "train" and, if the user gave one, "test". `dataset`'s inputs are `[N, 1]` row numbers into
    those tables.
    """
    main = tables["train"]
    cell_hashes = None  # For each table, an `[N, columns]` hash of its encoded cells.
    if options.group_copies:
        # Duplicate rows must share a split. To find them, fit an encoder on all the rows, only to hash them.
        with warnings.catch_warnings(action="ignore"):
            hash_encoder = _fit_encoder(main.contents, main.label_index, options)
        cell_hashes = {name: hash_encoder.cell_hashes(table.contents) for name, table in tables.items()}
    row_number_splits, classes = train_val_test(dataset, options, features=cell_hashes)
    # Look up each split's raw cells. A split without a table of its own was held out from the main one.
    raw = {
        name: tables.get(name, main).contents.take(np.asarray(split.x).ravel())
        for name, split in row_number_splits.items()
    }
    encoder = _fit_encoder(raw["train"], main.label_index, options)
    nbytes = 4 * encoder.shape[0] * sum(len(split.y) for split in row_number_splits.values())  # As float32.
    check_fits(nbytes, f"The features of {main.contents.table.name}", "Use fewer rows, or --ignore_columns.")
    # Count the test values that are unlike the training rows, to warn of them if the user gave a test set.
    unusual = UnusualValues(encoder.features)
    encoded = {
        name: split._replace(x=encoder.transform(raw[name], unusual if name == "test" else None))
        for name, split in row_number_splits.items()
    }
    if options.test_data:
        unusual.report(raw["test"].table.name, len(encoded["test"].y), allow=True)
    splits = build_splits(encoded, classes, encoder, standardize=False)
    table_checks.warn_of_leaks(encoder, splits)
    return dataclasses.replace(splits, summary=(f"Features by type: {encoder.describe()}.",))


def _repeated_id(table: _LabelledTable, options: DataOptions) -> str | None:
    """Finds a column such as `patient_id` whose values repeat, and which should probably be `group_column`.

    Returns the name of the first column that is named like an ID and has a value in several rows, or None.
    It skips the label, and the ignored, categorical and segment columns.
    """
    skipped = {
        normalised_name(name)
        for option in ("ignore_columns", "categorical_columns", "segment_columns")
        for name in options.column_names(option)
    }
    return table.contents.repeated_id(
        column
        for column, name in enumerate(table.contents.table.header)
        if patterns.is_identifier(name)
        and normalised_name(name) not in skipped
        and column != table.label_index
    )


def table_splits(
    table: TableReader, options: DataOptions, test: TableReader | None = None, text: Text | None = None
) -> Splits:
    """Splits a table and encodes it. The encoding is fitted on the training rows only.

    Args:
      table: the data.
      options: which columns mean what, and how to split.
      test: the user's own test rows.
      text: the tokeniser, if the only input is the table's `text_column`. It names that column.
    """
    main = _read(table, options)
    target = table.header[main.label_index]
    tables = {"train": main}
    if test is not None:
        tables["test"] = _read(test, options._replace(label_column=target))
    # Numbers come first, by value, and then other names, alphabetically.
    classes = sorted(
        set(main.labels.tolist()), key=lambda name: (parse_number(name) if is_number(name) else np.inf, name)
    )
    # `[N, 1]` row numbers stand in for the inputs, so that they are split before anything is encoded.
    pairs = {name: (np.arange(len(rows.labels))[:, None], rows.labels) for name, rows in tables.items()}
    dataset = Annotated(
        train=pairs["train"],
        test=pairs.get("test"),
        class_names=classes,
        annotations={name: labelled.annotations for name, labelled in tables.items()},
    )
    if text is None:
        splits = _feature_splits(dataset, tables, options)
    elif table.column_index(text.column, flag="text_column") == main.label_index:
        raise UserError(f"The column {target!r} cannot be both the text and the label.")
    else:
        texts = {  # Each table's text column.
            name: rows.contents.cells[rows.contents.table.column_index(text.column, flag="text_column")]
            for name, rows in tables.items()
        }
        splits = text_splits(dataset, texts, options, text)
        splits = dataclasses.replace(splits, summary=(f"The only input is {text.column!r}.", *splits.summary))
    table_checks.warn_of_quantity_target(target, splits.class_names)
    target_line = f"Target: {target!r}, with the {len(classes):,} classes {listed(classes)}."
    return dataclasses.replace(
        splits,
        summary=(target_line, *splits.summary, *table.notes),  # Notes such as on skipped blank rows.
        repeated_id=None if options.group_column else _repeated_id(main, options),
    )
