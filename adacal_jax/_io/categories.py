"""Matching a cell to a known category, whichever way a file format spelled it."""

import collections
import contextlib
import datetime
import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from adacal_jax._io.cells import MISSING, canonical, category, is_gap, number

MISSING_CATEGORY = category(None)
_BOOLEAN_WORDS = {"yes": 1, "y": 1, "t": 1, "true": 1, "1": 1, "no": 0, "n": 0, "f": 0, "false": 0, "0": 0}


def _value(name: str) -> Hashable:
    """Returns what a name stands for: 007, 7 and 7.0 are one number, true is 1, and dates are instants."""
    if (text := canonical(name)).isdecimal() and len(text) < 100:
        return int(text)
    if not math.isnan(value := number(name)):
        return value
    with contextlib.suppress(ValueError):
        return datetime.datetime.fromisoformat(name.upper())
    return name.casefold()


def _as_float32(name: str) -> Hashable:
    """A fraction that was stored as float32, such as 0.1, has other digits as float64."""
    value = number(name)
    return np.float32(value) if abs(value) < 1e30 and value % 1 else name


class CategoryIndex:
    """Finds a category by its exact name, else by case-folded name, else by value.

    A looser match is used only if it is unique. So 7 finds "007", but not if "07" is a category too.
    """

    def __init__(self, names: Sequence[str]):
        self._names = list(names)
        keys: list[Callable[[str], Hashable]] = [str, str.casefold, _value, _as_float32]
        if {name.casefold() for name in names} <= {*_BOOLEAN_WORDS, MISSING_CATEGORY}:
            keys.append(lambda name: _BOOLEAN_WORDS.get(name.casefold(), name))
        self._lookups = []
        for key in keys:
            positions = collections.defaultdict(list)
            for position, name in enumerate(names):
                positions[key(name)].append(position)
            self._lookups.append((key, {value: at[0] for value, at in positions.items() if len(at) == 1}))

    def find(self, cell: str) -> int:
        """Returns the position of a cell's category, or the number of categories if it is unseen.

        A word for a missing value, such as NA, matches the missing category unless it is a category itself.
        """
        name = category(cell)
        for key, positions in self._lookups:
            if (position := positions.get(key(name))) is not None:
                return position
        return self.find("") if name != MISSING_CATEGORY and is_gap(cell) else len(self._names)

    def spellings(self, seen: Sequence[str] = ()) -> dict[str, int]:
        """Returns the result of `find` for the cells `seen`, and for each category's usual spellings."""
        cells = [*self._names, *seen, *MISSING, "?", "-", *_BOOLEAN_WORDS]
        for value in map(_value, self._names):
            if isinstance(value, int | float) and abs(value) < 1e30:
                single = np.float32(value)
                cells += [str(value), str(single), repr(float(single)), f"{single:.15g}"]
                cells += [f"{value:.{decimals}f}" for decimals in range(1, 5)]
            elif isinstance(value, datetime.datetime):
                cells += [str(value), value.isoformat(), str(value.date())]
        cased = (change(cell) for cell in cells for change in (str, str.lower, str.upper, str.title))
        return {cell: position for cell in cased if (position := self.find(cell)) < len(self._names)}
