"""Loading a table as a dataset."""

import dataclasses
import re
import warnings
from typing import NamedTuple

import numpy as np

from adacal_jax._io.cells import is_number, key, number
from adacal_jax._io.memory import check_fits
from adacal_jax._io.tables import names
from adacal_jax._io.tables.contents import Contents
from adacal_jax._io.tables.table import TableReader, listed, texts
from adacal_jax.data.annotations import annotations, class_labels
from adacal_jax.data.dataset import Annotated, Annotations, Splits
from adacal_jax.data.options import DataOptions
from adacal_jax.data.splitting import carved, finished
from adacal_jax.data.tables import checks as table_checks
from adacal_jax.data.tables.column_types import fit_features
from adacal_jax.data.tables.encoder import Table
from adacal_jax.data.tables.unusual import UnusualValues
from adacal_jax.data.text.encoder import Text
from adacal_jax.data.text.loader import text_splits
from adacal_jax.errors import UserError

_MAX_ROWS, _MAX_CELLS = 10_000_000, 200_000_000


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


class _LabelledTable(NamedTuple):
    contents: Contents
    label: int
    labels: np.ndarray
    notes: Annotations

    @property
    def pair(self) -> tuple[np.ndarray, np.ndarray]:
        """The row numbers as inputs, and the labels. They are split before anything is encoded."""
        return np.arange(len(self.labels))[:, None], self.labels


def _read(table: TableReader, options: DataOptions) -> _LabelledTable:
    label = label_column(table.header, options.label_column, table.name)
    ignored = {column for name in options.listed("ignore_columns") for column in table.find(name)}
    table.refuse_unreadable(set(range(len(table.header))) - ignored)
    table.unreadable, width = {}, len(table.header)
    contents = Contents.read(
        table, [], range(width), lambda name, rows, _: _check_size(name, rows, rows * width)
    )
    if not options.infer_types:
        contents = contents._replace(cells={index: texts(cells) for index, cells in contents.cells.items()})
    elif options.label_column is None:
        table_checks.refuse_doubtful_target(contents, label)
    id_columns = [
        column for column, name in enumerate(table.header) if re.fullmatch(names.IDENTIFIER, key(name))
    ]
    unique = map(contents.categories, id_columns)
    ids = next((cells for cells in unique if len(set(cells)) == len(cells)), contents.lines).astype(str)
    labels = class_labels(contents, label)
    return _LabelledTable(contents, label, labels, annotations(contents, options)._replace(ids=ids))


def _fitted(rows: Contents, label: int, options: DataOptions) -> Table:
    table = rows.table
    left_out = (options.group_column, options.weight_column, *options.listed("ignore_columns"))
    excluded = {label, *(table.column(name, "ignore_columns") for name in left_out if name)}
    columns = [column for column in range(len(table.header)) if column not in excluded]
    categorical = {
        table.column(name, "categorical_columns") for name in options.listed("categorical_columns")
    }
    features = fit_features(rows, columns, categorical, options.infer_types)
    return Table(shape=(sum(feature.width for feature in features),), dtype="float32", features=features)


def _feature_splits(dataset: Annotated, tables: dict[str, _LabelledTable], options: DataOptions) -> Splits:
    main, features = tables["train"], None
    if options.group_copies:
        with warnings.catch_warnings(action="ignore"):  # This encoding only finds the copies.
            trial = _fitted(main.contents, main.label, options)
        features = {name: trial.column_codes(x.contents) for name, x in tables.items()}
    parts, classes = carved(dataset, options, features)
    rows = {name: tables.get(name, main).contents.take(np.asarray(x.x)[:, 0]) for name, x in parts.items()}
    table, input_type = main.contents.table, _fitted(rows["train"], main.label, options)
    size = 4 * input_type.shape[0] * sum(len(split.y) for split in parts.values())
    check_fits(size, f"The features of {table.name}", "Use fewer rows, or --ignore_columns.")
    unusual = UnusualValues(input_type.features)
    parts = {
        name: split._replace(x=input_type.transform(rows[name], unusual if name == "test" else None))
        for name, split in parts.items()
    }
    if options.test_data:
        unusual.report(rows["test"].table.name, len(parts["test"].y), allow=True)
    splits = finished(parts, classes, input_type, standardize=False)
    table_checks.warn_of_leaks(input_type, splits)
    return dataclasses.replace(splits, summary=(f"Features by type: {input_type.describe()}.",))


def table_splits(
    table: TableReader, options: DataOptions, test: TableReader | None = None, text: Text | None = None
) -> Splits:
    """Splits a table and encodes it. The encoding is fitted on the training rows only.

    Args:
      table: the data.
      options: which columns mean what, and how to split.
      test: the user's own test rows.
      text: the input type, if the input is the table's `text_column`.
    """
    tables = {"train": (main := _read(table, options))}
    if test is not None:
        tables["test"] = _read(test, options._replace(label_column=table.header[main.label]))
    classes = sorted(
        set(main.labels.tolist()), key=lambda name: (number(name) if is_number(name) else np.inf, name)
    )
    dataset = Annotated(
        main.pair,
        tables["test"].pair if test else None,
        class_names=classes,
        annotations={name: x.notes for name, x in tables.items()},
    )
    target = table.header[main.label]
    if text is None:
        splits = _feature_splits(dataset, tables, options)
    elif table.column(text.column, "text_column") == main.label:
        raise UserError(f"The column {target!r} cannot be both the text and the label.")
    else:
        contents = {name: x.contents for name, x in tables.items()}
        cells = {name: x.cells[x.table.column(text.column, "text_column")] for name, x in contents.items()}
        splits = text_splits(dataset, cells, options, text)
        splits = dataclasses.replace(splits, summary=(f"The only input is {text.column!r}.", *splits.summary))
    table_checks.warn_of_quantity_target(target, splits.class_names)
    line = f"Target: {target!r}, with the {len(classes):,} classes {listed(classes)}."
    explained = {
        key(name)
        for role in ("ignore", "categorical", "segment")
        for name in options.listed(f"{role}_columns")
    }
    ids = [
        k
        for k, name in enumerate(table.header)
        if names.is_identifier(name) and key(name) not in explained and k != main.label
    ]
    repeated_id = None if options.group_column else main.contents.repeated_id(ids)
    return dataclasses.replace(splits, summary=(line, *splits.summary, *table.notes), repeated_id=repeated_id)
