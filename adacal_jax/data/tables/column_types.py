"""Deciding each training column's type: number, category, date, or not a feature."""

import dataclasses
import re
import warnings
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa

from adacal_jax._io.cells import category, is_gap, is_number, key
from adacal_jax._io.tables import names
from adacal_jax._io.tables.column import DATE, Column
from adacal_jax._io.tables.contents import Contents, holds_quantity
from adacal_jax._io.tables.table import distinct, listed, numbers
from adacal_jax.data.tables.features import CategoryFeature, DateFeature, Feature, NumberFeature
from adacal_jax.errors import UserError

_MAX_CATEGORIES = 100
_MAX_AMOUNT_CATEGORIES = 20  # Up to this many distinct amounts are treated as categories.
_AMOUNT = re.compile(r"-?[$€£¥]?\s?-?\d+([,.'\s]\d{3})*([.,]\d+)?\s?[$€£¥]?")
_MIN_CATEGORY_ROWS = 3  # A category needs this many rows to get a one-hot feature.
_MIN_COUNTER_ROWS = 30


def _refuse_amounts(source: str, name: str, cells: list[str]) -> None:
    """Raises if cells look like formatted amounts ("$1,200"), which would be dropped as free text."""
    if sum(bool(_AMOUNT.fullmatch(cell)) for cell in cells) >= 0.8 * len(cells):
        example = next((cell for cell in cells if not is_number(cell)), cells[0])
        raise UserError(
            f"{source}, column {name!r} seems to hold amounts, such as {example!r}. Save them "
            "without thousands separators or currency signs, or leave them out with --ignore_columns."
        )


def _is_row_counter(name: str, column: Column, lines: np.ndarray) -> bool:
    """Whether all values are distinct whole numbers, and are nearly consecutive or named like PassengerId."""
    values = numbers(column.cells)
    if column.has_dates or len(values) < _MIN_COUNTER_ROWS or (values % 1 != 0).any():
        return False
    is_consecutive = np.ptp(values) <= 2 * np.ptp(lines)
    return len(np.unique(values)) == len(values) and bool(is_consecutive or re.search("[a-z]I[dD]$", name))


def _fit_date(name: str, column: Column, known: list[str]) -> DateFeature | None:
    if not known or not (
        column.has_dates or sum(bool(DATE.fullmatch(cell)) for cell in known) >= 0.8 * len(known)
    ):
        return None
    try:
        return DateFeature.fit(name, column)
    except UserError as error:
        warnings.warn(f"{error} Until then, this column is not used as a date.", stacklevel=2)
        return None


def _fit_category(
    name: str, column: Column, merge_missing_words: bool, min_coverage: float
) -> CategoryFeature | None:
    """Keeps the most common categories. Returns None if they cover under `min_coverage` of the rows."""
    cells, codes = distinct(column.cells)
    categories = [
        category(None if merge_missing_words and is_gap(cell) else cell).casefold() for cell in cells
    ]
    values, merged = np.unique(np.array(categories, object), return_inverse=True)
    counts = np.bincount(merged[codes])
    common = [
        k for k in np.argsort(-counts, kind="stable")[:_MAX_CATEGORIES] if counts[k] >= _MIN_CATEGORY_ROWS
    ]
    if not common or counts[common].sum() < min_coverage * len(codes):
        return None
    return CategoryFeature(column=name, categories=values[common].tolist())


def fit_feature(contents: Contents, index: int, is_categorical: bool, infer_types: bool) -> Feature | None:
    """Fits one column's encoding. Returns None for IDs, free text and constant columns."""
    name, column = contents.table.header[index], contents.column(index)
    if is_categorical:
        return _fit_category(name, column, False, 0)
    cells = distinct(column.cells)[0]
    known = [cell.strip() for cell in cells if not is_gap(cell)]
    is_named_as_id = re.fullmatch(f"{names.ROW_NUMBER}|{names.IDENTIFIER}", key(name))
    if len(cells) < 2 or (is_named_as_id and len(cells) > 0.9 * len(contents.lines)):
        return None
    if infer_types and _is_row_counter(name, column, contents.lines):
        return None
    if infer_types and (date := _fit_date(name, column, known)):
        return date
    is_code = re.fullmatch(names.IDENTIFIER, key(name)) or pa.types.is_dictionary(column.cells.type)
    if not is_code and holds_quantity(known):
        return NumberFeature.fit(name, column)
    if (
        not is_code
        and len(known) > _MAX_AMOUNT_CATEGORIES
        and not any(re.fullmatch(r"0\d+", x) for x in known)
    ):
        _refuse_amounts(contents.table.name, name, known)
    return _fit_category(name, column, not infer_types, 0.2)


def fit_features(
    contents: Contents, columns: Sequence[int], categorical: Collection[int], infer_types: bool
) -> list[Feature]:
    """Fits an encoding for each usable column. Warns about the others, and raises if none is usable.

    Args:
      contents: the training rows.
      columns: the indices of the candidate columns.
      categorical: the indices of the columns that the user declared categorical.
      infer_types: detect dates and row counters, and keep a category such as "NA" apart from missing cells.
    """
    features, unused = [], []
    for index in columns:
        if (feature := fit_feature(contents, index, index in categorical, infer_types)) is None:
            unused.append(contents.table.header[index])
            continue
        unusual = feature.encode(contents.column(index)).unusual
        shares = {kind: float(rows.mean()) for kind, rows in unusual.items()}
        values = feature.tracked_values(contents.column(index))
        histogram = None if values is None else feature.histogram_of(values, None, len(values))
        features.append(dataclasses.replace(feature, usual_shares=shares, histogram=histogram))
    if unused:
        warnings.warn(
            "These columns are IDs, row counters, free text or constant, and are not features: "
            f"{listed(unused)}.",
            stacklevel=2,
        )
    if not features:
        raise contents.table.fail("None of them can be a feature.")
    return features
