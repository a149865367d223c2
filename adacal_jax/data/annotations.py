"""Labels, groups, weights and segments, from the columns of a table."""

import numpy as np

from adacal_jax._io.cells import parse_number
from adacal_jax._io.tables.contents import Contents
from adacal_jax.data.dataset import Annotations
from adacal_jax.data.options import DataOptions
from adacal_jax.errors import UserError
from adacal_jax.predictions.labels import Labels

_FEW_CLASSES = 20  # A label column with more distinct values may hold IDs or measurements.


def annotations(contents: Contents, options: DataOptions) -> Annotations:
    """Reads each row's weight, group and segments from the columns that `options` names."""
    table = contents.table
    weights = groups = None
    if options.weight_column:
        weights = contents.weights(table.column_index(options.weight_column, "weight_column"))
    if options.group_column:
        column = table.column_index(options.group_column, "group_column")
        contents.groups(column)  # Raises if a group is missing.
        # Keep the groups' names, because integer codes would not agree between two tables.
        groups = contents.categories(column).astype(str)
    segments = {}
    categorical = {
        table.column_index(name, "categorical_columns")
        for name in options.column_names("categorical_columns")
    }
    for name in options.column_names("segment_columns"):
        column = table.column_index(name, "segment_columns")
        values = contents.segments(column, is_categorical=column in categorical)
        # A quantity comes as floats, and anything else as an object array of strings.
        segments[name] = values.astype(str) if values.dtype == object else values
    return Annotations(weights, groups, segments)


def class_labels(contents: Contents, column: int) -> np.ndarray:
    """Returns each row's class name. Spellings such as "Cat" and "cat " become one name.

    Raises if a label is missing, or the column seems to hold IDs or measurements instead of classes.
    """
    # The column's distinct cells, and each row's index into them.
    raw_names, raw_codes = contents.distinct_cells(column)
    labels = Labels(
        raw_names, raw_codes, describe_location=lambda row: contents.describe_location(row, column)
    ).with_canonical_spellings()
    labels.refuse_missing()
    num_classes = len(set(labels.names))
    # IDs are mostly unique, and measurements have fractions. `number` is NaN for text, which is no fraction.
    if num_classes > _FEW_CLASSES and (
        num_classes > len(labels.codes) / 2 or any(parse_number(name) % 1 > 0 for name in labels.names)
    ):
        raise UserError(
            f"{contents.table.name}: {contents.table.header[column]!r} has {num_classes:,} values, "
            "too many to be classes. Choose another --label_column."
        )
    # Names that differ only in case are one class. Reversed, so that the first spelling wins.
    spelling = {name.casefold(): name for name in reversed(labels.names)}
    return np.array([spelling[name.casefold()] for name in labels.names])[labels.codes]
