"""Labels, groups, weights and segments, from the columns of a table."""

import numpy as np

from adacal_jax._io.cells import CERTAINLY_MISSING, MISSING, canonical, is_number, number
from adacal_jax._io.errors import UserError
from adacal_jax._io.tables.contents import Contents
from adacal_jax._io.tables.table import distinct
from adacal_jax.data.dataset import Annotations
from adacal_jax.data.options import DataOptions


def annotations(contents: Contents, options: DataOptions) -> Annotations:
    table, weights, groups = contents.table, None, None
    if options.weight_column:
        weights = contents.weights(table.column(options.weight_column, "weight_column"))
    if options.group_column:
        column = table.column(options.group_column, "group_column")
        contents.groups(column)  # Refuses a missing one. Names, unlike numbers, agree between two tables.
        groups = contents.categories(column).astype(str)
    segments = {}
    for name in options.listed("segment_columns"):
        found = contents.segments(table.column(name, "segment_columns"))
        segments[name] = found.astype(str) if found.dtype == object else found
    return Annotations(weights, groups, segments)


def class_labels(contents: Contents, column: int) -> np.ndarray:
    """Each row's class by name, in one spelling."""
    cells, codes = distinct(contents.texts[column])
    names = list(map(canonical, cells))
    missing = MISSING if any(map(is_number, names)) else CERTAINLY_MISSING
    for code, name in enumerate(names):
        if name.casefold() in missing:
            raise UserError(
                f"{contents.place(int((codes == code).argmax()), column)}: the label is missing. Fill it in, "
                "or delete the row."
            )
    if len(set(names)) > max(20, len(codes) / 2) or (
        len(set(names)) > 20 and any(number(name) % 1 > 0 for name in names)
    ):
        raise UserError(
            f"{contents.table.name}: {contents.table.header[column]!r} has {len(set(names)):,} values, "
            "which are not classes. Name another --label_column."
        )
    spelling = {name.casefold(): name for name in reversed(names)}
    return np.array([spelling[name.casefold()] for name in names])[codes]
