"""Matching a cell to a known category, whichever way a file format spelled it."""

import collections
import contextlib
import datetime
import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from adacal_jax._io.cells import MISSING, canonical_label, category_name, is_missing_or_dash, parse_number

MISSING_CATEGORY = category_name(None)
_BOOLEAN_WORDS = {"yes": 1, "y": 1, "t": 1, "true": 1, "1": 1, "no": 0, "n": 0, "f": 0, "false": 0, "0": 0}
_FITS_FLOAT32 = 1e30  # Safely below the largest float32.


def _parsed_value(name: str) -> Hashable:
    """Parses a category's name as a number or a datetime if it is one, and otherwise case-folds it.

    Different spellings then compare equal: "007", "7" and "7.0" all give 7, and "true" gives 1.
    """
    if (text := canonical_label(name)).isdecimal() and len(text) < 100:  # `int` refuses very long text.
        return int(text)  # Exact, whereas a float would merge long IDs.
    if not math.isnan(value := parse_number(name)):
        return value
    with contextlib.suppress(ValueError):
        return datetime.datetime.fromisoformat(name.upper())  # It takes "Z" for UTC, but not "z".
    return name.casefold()


def _as_float32(name: str) -> Hashable:
    """Returns `name` as a float32 if it is a number with decimals, and otherwise unchanged.

    This lets "0.1" match "0.10000000149", which is how 0.1 prints after being stored as float32.
    """
    value = parse_number(name)  # NaN if it is not a number, which fails the first test below.
    has_decimals = abs(value) < _FITS_FLOAT32 and value % 1 != 0
    return np.float32(value) if has_decimals else name


class CategoryIndex:
    """Finds a category by its exact name, else by case-folded name, else by value.

    A looser match is used only if it is unique. So 7 finds "007", but not if "07" is a category too.
    """

    def __init__(self, names: Sequence[str]):
        self._names = list(names)
        # From the strictest match to the loosest.
        normalisers: list[Callable[[str], Hashable]] = [str, str.casefold, _parsed_value, _as_float32]
        # In a column of booleans, "yes", "T" and 1 are one category.
        if {name.casefold() for name in names} <= {*_BOOLEAN_WORDS, MISSING_CATEGORY}:
            normalisers.append(lambda name: _BOOLEAN_WORDS.get(name.casefold(), name))
        self._lookups = []  # Each normaliser, with a map from normalised name to category position.
        for normalise in normalisers:
            keys = list(map(normalise, names))
            counts = collections.Counter(keys)
            unambiguous = {key: position for position, key in enumerate(keys) if counts[key] == 1}
            self._lookups.append((normalise, unambiguous))

    def find(self, cell: str) -> int:
        """Returns the position of a cell's category, or the number of categories if it is unseen.

        A word for a missing value, such as NA, matches the missing category unless it is a category itself.
        """
        name = category_name(cell)
        for normalise, positions in self._lookups:
            if (position := positions.get(normalise(name))) is not None:
                return position
        if name != MISSING_CATEGORY and is_missing_or_dash(cell):
            return self.find("")  # An empty cell stands for the missing category.
        return len(self._names)

    def spellings(self, seen: Sequence[str] = ()) -> dict[str, int]:
        """Maps each likely spelling of a category to its position, for exports that cannot call `find`.

        For example, the category 0.1 is also spelled "0.10" and, after float32, "0.10000000149011612".
        `seen` adds spellings that occurred in the data.
        """
        candidates = [*self._names, *seen, *MISSING, "?", "-", *_BOOLEAN_WORDS]  # `MISSING` is "", "na", ...
        for value in map(_parsed_value, self._names):
            if isinstance(value, int | float) and abs(value) < _FITS_FLOAT32:
                as_float32 = np.float32(value)
                candidates += [
                    str(value),  # 0.1
                    str(as_float32),
                    repr(float(as_float32)),  # 0.10000000149011612
                    f"{as_float32:.15g}",  # 0.100000001490116
                    *(f"{value:.{decimals}f}" for decimals in range(1, 5)),  # 0.1 to 0.1000
                ]
            elif isinstance(value, datetime.datetime):
                candidates += [str(value), value.isoformat(), str(value.date())]
        positions = {
            spelling: self.find(spelling)
            for text in candidates
            for spelling in (str(text), text.lower(), text.upper(), text.title())
        }
        # `find` gives the number of categories for a spelling that matches none.
        return {spelling: position for spelling, position in positions.items() if position < len(self._names)}
