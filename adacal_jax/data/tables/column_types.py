"""Deciding each training column's type: number, category, date, or not a feature."""

import dataclasses
import re
import warnings
from collections.abc import Collection, Sequence

import numpy as np
from pyarrow.types import is_dictionary

from adacal_jax._io.cells import category_name, is_missing_or_dash, is_number
from adacal_jax._io.tables import names as patterns
from adacal_jax._io.tables.column import DATE, Column
from adacal_jax._io.tables.contents import Contents, holds_quantity
from adacal_jax._io.tables.table import as_floats, factorize, listed
from adacal_jax.data.tables.features import CategoryFeature, DateFeature, Feature, NumberFeature
from adacal_jax.errors import UserError

_MAX_CATEGORIES = 100
_MAX_AMOUNT_CATEGORIES = 20  # Up to this many distinct amounts are treated as categories.
_AMOUNT = re.compile(r"-?[$€£¥]?\s?-?\d+([,.'\s]\d{3})*([.,]\d+)?\s?[$€£¥]?")
_MIN_CATEGORY_ROWS = 3  # A category needs this many rows to get a one-hot feature.
_MIN_COUNTER_ROWS = 30
_MIN_MATCH_SHARE = 0.8  # A column holds amounts, or dates, if this share of its distinct cells does.


def _refuse_formatted_amounts(source: str, name: str, cells: list[str]) -> None:
    """Raises if many distinct `cells` look like amounts ("$1,200"), which would be dropped as free text."""
    # Few values can be categories, and a leading zero, as in 007, marks codes.
    if len(cells) <= _MAX_AMOUNT_CATEGORIES or any(re.fullmatch(r"0\d+", cell) for cell in cells):
        return
    if sum(bool(_AMOUNT.fullmatch(cell)) for cell in cells) >= _MIN_MATCH_SHARE * len(cells):
        example = next((cell for cell in cells if not is_number(cell)), cells[0])
        raise UserError(
            f"{source}, column {name!r} seems to hold amounts, such as {example!r}. Save them "
            "without thousands separators or currency signs, or leave them out with --ignore_columns."
        )


def _is_unique_id(name: str, num_distinct: int, num_rows: int) -> bool:
    """Whether a column is named like an ID or a row number, and nearly every row has its own value."""
    is_named_as_id = patterns.is_named_like(name, f"{patterns.ROW_NUMBER}|{patterns.IDENTIFIER}")
    return is_named_as_id and num_distinct > 0.9 * num_rows


def _is_row_counter(name: str, column: Column, line_numbers: np.ndarray) -> bool:
    """Whether a column only numbers the rows, and so is no feature.

    Its values must be distinct whole numbers, and either be nearly consecutive or have a column name like
    PassengerId.
    """
    values = as_floats(column.cells)  # NaN for text or a missing cell, which fails the whole-number test.
    if column.has_dates or len(values) < _MIN_COUNTER_ROWS or (values % 1 != 0).any():
        return False
    is_consecutive = np.ptp(values) <= 2 * np.ptp(line_numbers)  # Spans about as much as the file's lines.
    return len(np.unique(values)) == len(values) and bool(is_consecutive or re.search("[a-z]I[dD]$", name))


def _fit_date(name: str, column: Column, non_missing: list[str]) -> DateFeature | None:
    """Fits a date encoding if the column is typed as dates, or most of its `non_missing` cells look so.

    Returns None for any other column, and also, with a warning, if the dates cannot be parsed.
    """
    is_date = (bool(DATE.fullmatch(cell)) for cell in non_missing)
    if not non_missing or not (column.has_dates or sum(is_date) >= _MIN_MATCH_SHARE * len(non_missing)):
        return None
    try:
        return DateFeature.fit(name, column)
    except UserError as error:
        warnings.warn(f"{error} Until then, this column is not used as a date.", stacklevel=2)
        return None


def _fit_category(
    name: str, column: Column, merge_missing_words: bool, min_coverage: float
) -> CategoryFeature | None:
    """Fits a one-hot encoding of the most common categories.

    Returns None if they cover less than the fraction `min_coverage` of the rows. With
    `merge_missing_words`, cells such as "NA" and "?" count as missing, not as categories of their own.
    """
    distinct_cells, cell_of_row = factorize(column.cells)
    # Normalise each cell, so that "Red" and "red " are one category. An empty cell becomes "(missing)".
    spellings = [
        category_name("" if merge_missing_words and is_missing_or_dash(cell) else cell).casefold()
        for cell in distinct_cells
    ]
    categories, category_of_cell = np.unique(np.array(spellings, object), return_inverse=True)
    rows_per_category = np.bincount(category_of_cell[cell_of_row])
    most_frequent = np.argsort(-rows_per_category, kind="stable")[:_MAX_CATEGORIES]
    common = most_frequent[rows_per_category[most_frequent] >= _MIN_CATEGORY_ROWS]
    if not len(common) or rows_per_category[common].sum() < min_coverage * len(cell_of_row):
        return None
    return CategoryFeature(column=name, categories=categories[common].tolist())


def fit_feature(contents: Contents, index: int, is_categorical: bool, infer_types: bool) -> Feature | None:
    """Fits the encoding of the column `index`. Returns None for IDs, free text and constant columns.

    The first of these that applies decides:

    1. The user declared it categorical (`is_categorical`): a category.
    2. It is constant, a unique ID, or a row counter: None.
    3. It holds dates: a date.
    4. It holds numbers that are not codes: a number.
    5. It holds amounts written as text, such as "$1,200": an error that asks for plain numbers.
    6. Otherwise: a category, or None for free text.

    `infer_types=False` reads a table as older releases did. They detected no dates or row counters, and
    treated words such as "NA" as empty cells, not as categories of their own.
    """
    name, column = contents.table.header[index], contents.column(index)
    if is_categorical:
        return _fit_category(name, column, merge_missing_words=False, min_coverage=0)
    distinct_cells, _ = factorize(column.cells)
    non_missing = [cell.strip() for cell in distinct_cells if not is_missing_or_dash(cell)]
    if len(distinct_cells) < 2 or _is_unique_id(name, len(distinct_cells), num_rows=len(column.cells)):
        return None
    if infer_types and _is_row_counter(name, column, contents.line_numbers):
        return None
    if infer_types and (date := _fit_date(name, column, non_missing)):
        return date
    # Numbers are codes, not quantities, if they are repeating IDs such as store_id, or stored as categories.
    is_code = patterns.is_named_like(name, patterns.IDENTIFIER) or is_dictionary(column.cells.type)
    if not is_code and holds_quantity(non_missing):
        return NumberFeature.fit(name, column)
    if not is_code:
        _refuse_formatted_amounts(contents.table.name, name, non_missing)
    # If the common categories cover under a fifth of the rows, it is free text, and this returns None.
    return _fit_category(name, column, merge_missing_words=not infer_types, min_coverage=0.2)


def fit_features(
    contents: Contents,
    columns: Sequence[int],
    categorical: Collection[int],
    infer_types: bool,
    sample_size: float,
) -> list[Feature]:
    """Fits an encoding for each usable column. Warns about the others, and raises if none is usable.

    Args:
      contents: the training rows.
      columns: the indices of the candidate columns.
      categorical: the indices of the columns that the user declared categorical.
      infer_types: detect dates and row counters, and keep a category such as "NA" apart from missing cells.
      sample_size: how many independent rows these are worth, for the tests of drift.
    """
    features, unused = [], []
    for index in columns:
        if (feature := fit_feature(contents, index, index in categorical, infer_types)) is None:
            unused.append(contents.table.header[index])
            continue
        # Record two baselines for new rows. First, the share of training rows with each kind of unusual
        # value, such as {"missing": 0.1, "unseen": 0.0}.
        unusual_masks = feature.encode(contents.column(index)).unusual
        shares = {kind: float(mask.mean()) for kind, mask in unusual_masks.items()}
        # Second, a histogram of its numbers or category indices, to monitor drift. Dates have none.
        values = feature.tracked_values(contents.column(index))
        histogram = None if values is None else feature.histogram_of(values, weights=None, rows=sample_size)
        features.append(dataclasses.replace(feature, usual_shares=shares, histogram=histogram))
    if unused:
        warnings.warn(
            "These columns are IDs, row counters, free text or constant, and are not features: "
            f"{listed(unused)}.",
            stacklevel=2,
        )
    if not features:
        raise contents.table.error_listing_columns("None of them can be a feature.")
    return features
