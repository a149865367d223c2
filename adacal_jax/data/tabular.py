"""Loading a table as a dataset."""

import dataclasses
import re

import numpy as np

from adacal_jax._io.cells import is_number, key, number
from adacal_jax._io.errors import UserError
from adacal_jax._io.memory import check_fits
from adacal_jax._io.tables import names
from adacal_jax._io.tables.contents import Contents
from adacal_jax._io.tables.table import TableReader, listed, texts
from adacal_jax.data import table_checks
from adacal_jax.data.annotations import annotations, class_labels
from adacal_jax.data.dataset import Annotated, Split, Splits
from adacal_jax.data.options import DataOptions
from adacal_jax.data.splitting import carved, finished
from adacal_jax.inputs.table import Table

_MAX_ROWS, _MAX_CELLS = 10_000_000, 200_000_000


def _named(table: TableReader, pattern: str) -> list[int]:
    """Returns the indices of the columns whose normalised name matches `pattern`."""
    return [column for column, name in enumerate(table.header) if re.fullmatch(pattern, key(name))]


def label_column(header: list[str], requested: str | None, source: object) -> int:
    """Finds the label column. Raises `UserError` unless exactly one column matches.

    Args:
      header: the column names.
      requested: the name that the user gave, or None to look for a conventional one such as "label".
      source: the table's name, for the error message.

    Returns:
      The column's index.
    """
    matches = [column for column, name in enumerate(header) if name == requested]
    matches = matches or [
        i
        for i, name in enumerate(header)
        if re.fullmatch(re.escape(key(requested)) if requested else names.TRUTH, key(name))
    ]
    if len(matches) != 1:
        lacking = f", and {requested!r} is there {len(matches)} times" if requested else ""
        raise UserError(
            f"{source} has the columns {listed(header)}{lacking}. "
            "Name the one to predict with --label_column."
        )
    return matches[0]


def _check_size(name: str, rows: float, values: float) -> None:
    if rows > _MAX_ROWS or values > _MAX_CELLS:
        raise UserError(
            f"{name} is too large to train on: the limit is {_MAX_ROWS:,} rows and {_MAX_CELLS:,} cells. "
            "Use a sample of its rows."
        )


def table_splits(table: TableReader, options: DataOptions) -> Splits:
    """Splits a table and encodes its features. The encoding is fitted on the training rows only."""
    label = label_column(table.header, options.label_column, table.name)
    ignored = {table.column(name, "ignore_columns") for name in options.listed("ignore_columns")}
    table.refuse_unreadable(set(range(len(table.header))) - ignored)
    table.unreadable, width = {}, len(table.header)
    contents = Contents.read(
        table, [], range(width), lambda name, rows, _: _check_size(name, rows, rows * width)
    )
    if not options.infer_types:
        contents = contents._replace(cells={index: texts(cells) for index, cells in contents.cells.items()})
    elif options.label_column is None:
        table_checks.refuse_doubtful_target(contents, label)
    labels = class_labels(contents, label)
    notes = annotations(contents, options)
    left_out = (options.group_column, options.weight_column)
    excluded = {label, *ignored, *(table.column(name, "group_column") for name in left_out if name)}
    unique = (contents.categories(column) for column in _named(table, names.IDENTIFIER))
    ids = next((cells for cells in unique if len(set(cells)) == len(cells)), contents.lines).astype(str)
    classes = sorted(
        set(labels.tolist()), key=lambda name: (number(name) if is_number(name) else np.inf, name)
    )
    rows = Annotated(
        (np.arange(len(labels))[:, None], labels),
        class_names=classes,
        annotations={"train": notes._replace(ids=ids)},
    )
    parts, class_names = carved(rows, options)

    def rows_of(split: Split) -> Contents:
        return contents.take(np.asarray(split.x)[:, 0])

    columns = [column for column in range(len(table.header)) if column not in excluded]
    categorical = {
        table.column(name, "categorical_columns") for name in options.listed("categorical_columns")
    }
    input_type = Table.fit(rows_of(parts["train"]), columns, categorical, options.infer_types)
    size = 4 * input_type.shape[0] * len(labels)
    check_fits(size, f"The features of {table.name}", "Use fewer rows, or --ignore_columns.")
    parts = {name: split._replace(x=input_type.transform(rows_of(split))) for name, split in parts.items()}
    splits = finished(parts, class_names, input_type, standardize=False)
    table_checks.warn_of_quantity_target(table.header[label], class_names)
    table_checks.warn_of_leaks(input_type, splits)
    table_checks.warn_of_copies(input_type, splits)
    target = f"Target: {table.header[label]!r}, with the {len(class_names):,} classes {listed(class_names)}."
    return dataclasses.replace(
        splits, summary=(target, f"Features by type: {input_type.describe()}.", *table.notes)
    )
