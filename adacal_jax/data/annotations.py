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
    """Reads each row's sample weight, group and segments from the columns that `options` names.

    Rows of one group (a patient, say) stay in one split. Metrics are broken down by the segment columns.
    """
    table = contents.table
    weights = groups = None
    if options.weight_column:
        weights = contents.weights(table.column_index(options.weight_column, flag="weight_column"))
    if options.group_column:
        groups = contents.group_names(table.column_index(options.group_column, flag="group_column"))
    segments = {}
    categorical = {
        table.column_index(name, flag="categorical_columns")
        for name in options.column_names("categorical_columns")
    }
    for name in options.column_names("segment_columns"):
        column = table.column_index(name, flag="segment_columns")
        values = contents.segments(column, is_categorical=column in categorical)
        # A numeric column, such as age, comes as floats. Any other is an object array of strings.
        segments[name] = values.astype(str) if values.dtype == object else values
    return Annotations(weights, groups, segments)


def class_labels(contents: Contents, column: int) -> np.ndarray:
    """Returns each row's class name. Spellings such as "Cat" and "cat " become one name.

    Raises if a label is missing, or the column seems to hold IDs or measurements instead of classes.
    """
    distinct_labels, label_of_row = contents.distinct_cells(column)
    # The canonical spelling drops extra spaces and makes "3.0" into "3", but keeps the letter case.
    labels = Labels(
        distinct_labels, label_of_row, describe_location=lambda row: contents.describe_location(row, column)
    ).with_canonical_spellings()
    labels.refuse_missing()
    num_classes = len(set(labels.names))
    # IDs are mostly unique, and measurements have fractions. Text parses as NaN, and NaN > 0 is false.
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
