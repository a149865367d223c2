"""Encoding a table's columns as features. The encoding is fitted on training rows and saved with the run."""

import re
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from adacal_jax._io.cells import category, is_missing, is_number, key
from adacal_jax._io.errors import UserError
from adacal_jax._io.tables import names
from adacal_jax._io.tables.contents import Contents
from adacal_jax._io.tables.table import distinct, listed, numbers

_MAX_CATEGORIES = 100
_MAX_AMOUNT_CATEGORIES = 20  # Up to this many distinct amounts are treated as categories.
_AMOUNT = re.compile(r"-?[$€£¥]?\s?-?\d+([,.'\s]\d{3})*([.,]\d+)?\s?[$€£¥]?")
_MIN_CATEGORY_ROWS = 3  # A category needs this many rows to get a one-hot feature.


def _is_gap(cell: str) -> bool:
    return is_missing(cell) or cell.strip() in ("?", "-")


def _categories(contents: Contents, column: int) -> tuple[list[str], np.ndarray]:
    """Returns a column's distinct values, normalised, and each row's index into them."""
    cells, codes = distinct(contents.texts[column])
    return [category(None if _is_gap(cell) else cell).casefold() for cell in cells], codes


def _quantities(contents: Contents, column: int) -> np.ndarray:
    """Parses a column as numbers, with NaN for missing cells. Raises on any other non-finite cell."""
    values = numbers(contents.texts[column])
    cells = contents.texts[column]
    for row in np.flatnonzero(~np.isfinite(values)).tolist():
        if not _is_gap(cell := cells[row].as_py()):
            raise UserError(
                f"{contents.place(row, column)}: {cell[:40]!r} is not a finite number, "
                "unlike the rest of its column. Fix it, or empty the cell."
            )
    return values


class Feature(NamedTuple):
    """The encoding of one column: one-hot if categorical, else scaled and compressed by arcsinh.

    Attributes:
      column: the column's name.
      categories: the categories that get a one-hot feature, or None for a numeric column.
      centre: the median of the training values.
      spread: a robust estimate of their standard deviation. Far beyond it, the encoding is logarithmic.
      has_gaps: whether training values were missing, which adds a missing-value indicator.
    """

    column: str
    categories: Sequence[str] | None = None
    centre: float = 0.0
    spread: float = 1.0
    has_gaps: bool = False

    @property
    def width(self) -> int:
        """The number of features that the column is encoded as."""
        return 1 + self.has_gaps if self.categories is None else len(self.categories)

    def encode(self, contents: Contents, column: int) -> np.ndarray:
        """Encodes a column as float32 `[N, width]`.

        An unseen category is all zeros. A missing number is imputed with `centre`, and flagged if `has_gaps`.
        """
        if self.categories is not None:
            present, codes = _categories(contents, column)
            return np.array([[name == known for known in self.categories] for name in present], np.float32)[
                codes
            ]
        values = _quantities(contents, column)
        scaled = np.nan_to_num(3 * np.arcsinh((values - self.centre) / self.spread / 3))
        return np.column_stack([scaled, np.isnan(values)] if self.has_gaps else [scaled]).astype(np.float32)


def _refuse_amounts(contents: Contents, name: str, cells: list[str]) -> None:
    """Raises if cells look like formatted amounts ("$1,200"), which would be dropped as free text."""
    if sum(bool(_AMOUNT.fullmatch(cell)) for cell in cells) >= 0.8 * len(cells):
        example = next((cell for cell in cells if not is_number(cell)), cells[0])
        raise UserError(
            f"{contents.table.name}, column {name!r} seems to hold amounts, such as {example!r}. Save them "
            "without thousands separators or currency signs, or leave them out with --ignore_columns."
        )


def _fit_feature(contents: Contents, column: int) -> Feature | None:
    """Fits one column's encoding. Returns None for IDs, free text and constant columns."""
    name = contents.table.header[column]
    cells = distinct(contents.texts[column])[0]
    known = [cell.strip() for cell in cells if not _is_gap(cell)]
    count = len(contents.lines)
    if len(cells) < 2 or (
        len(cells) > 0.9 * count and re.fullmatch(f"{names.ROW_NUMBER}|{names.IDENTIFIER}", key(name))
    ):
        return None
    is_code = re.fullmatch(names.IDENTIFIER, key(name)) or any(re.fullmatch(r"0\d+", cell) for cell in known)
    if known and not is_code and sum(map(is_number, known)) >= 0.8 * len(known):
        contents.refuse_unclear_marks(column)
        values = _quantities(contents, column)
        low, centre, high = np.nanquantile(values, [0.16, 0.5, 0.84]).tolist()
        return Feature(
            name,
            None,
            centre,
            (high - low) / 2 or float(np.nanstd(values)) or 1.0,
            bool(np.isnan(values).any()),
        )
    if not is_code and len(known) > _MAX_AMOUNT_CATEGORIES:
        _refuse_amounts(contents, name, known)
    categories, codes = _categories(contents, column)
    values, merged = np.unique(categories, return_inverse=True)
    counts = np.bincount(merged[codes])
    common = [
        index
        for index in np.argsort(-counts, kind="stable")[:_MAX_CATEGORIES]
        if counts[index] >= _MIN_CATEGORY_ROWS
    ]
    return Feature(name, values[common].tolist()) if counts[common].sum() >= 0.2 * count else None


def fit_features(contents: Contents, columns: Sequence[int]) -> list[Feature]:
    """Fits an encoding for each usable column. Warns about the others, and raises if none is usable."""
    fitted = {column: _fit_feature(contents, column) for column in columns}
    if unused := [contents.table.header[column] for column, feature in fitted.items() if feature is None]:
        warnings.warn(
            f"These columns are IDs, free text or constant, and are not features: {listed(unused)}.",
            stacklevel=2,
        )
    if len(unused) == len(columns):
        raise contents.table.fail("None of them can be a feature.")
    return [feature for feature in fitted.values() if feature is not None]
