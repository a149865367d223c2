"""Parsing and normalising class labels in their many spellings."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from adacal_jax._io.cells import CERTAINLY_MISSING, MISSING, canonical_label, is_number
from adacal_jax._io.tables.table import factorize, to_column
from adacal_jax.errors import UserError
from adacal_jax.metrics.offline.rows import distinct_indices

USUAL_PAIRS = (("0", "1"), ("-1", "1"), ("no", "yes"), ("n", "y"), ("negative", "positive"), ("neg", "pos"))


class Labels(NamedTuple):
    """A column of labels, dictionary-encoded.

    Attributes:
      names: the distinct labels, as text.
      codes: `[N]` each row's index into `names`.
      describe_location: maps a row number to its location, for error messages.
      are_class_indices: the labels came from an array of numbers, so they are class indices and not names.
    """

    names: list[str]
    codes: np.ndarray
    describe_location: Callable[[int], str]
    are_class_indices: bool = False

    @classmethod
    def of_array(cls, labels: np.ndarray, place: Callable[[int], str]) -> "Labels":
        """Reads a 1-D array of class indices or class names. `place(row)` locates a row in an error."""
        # An object array, as from pandas, may hold only numbers. If so, give it a numeric dtype.
        if labels.dtype == object and not any(isinstance(label, str | None) for label in labels):
            labels = np.array(labels.tolist())
        if labels.dtype.kind in "biuf":  # Booleans, integers or floats.
            numbers, codes = np.unique(labels, return_inverse=True)
            return cls(list(map(canonical_label, numbers.tolist())), codes, place, are_class_indices=True)
        if labels.dtype == object:  # Text, in which None is a missing label.
            labels = np.asarray(["" if label is None else label for label in labels.tolist()])
        names, codes = factorize(to_column(np.asarray(labels).astype(str).tolist()))
        return cls(names, codes, place)

    def name_of_each_row(self) -> np.ndarray:
        return np.array(self.names)[self.codes]

    def filter(self, is_kept: np.ndarray) -> "Labels":
        """Returns the rows that the mask selects, without the names that none of them has."""
        kept_codes, new_codes = distinct_indices(self.codes[is_kept])
        return self._replace(
            names=[self.names[code] for code in kept_codes],
            codes=new_codes,
            describe_location=lambda row: self.describe_location(np.flatnonzero(is_kept)[row]),
        )

    def with_canonical_spellings(self, renamed: Mapping[str, str] | None = None) -> "Labels":
        """Gives each label one spelling, then applies `renamed`, whose keys are case-folded labels."""
        names = map(canonical_label, self.names)
        return self._replace(names=[(renamed or {}).get(name.casefold(), name) for name in names])

    def _words_for_missing(self) -> Sequence[str]:
        # "NA" or "None" may be a class, unless it stands among numbers.
        return MISSING if any(map(is_number, self.names)) else CERTAINLY_MISSING

    def among(self, wanted: Sequence[str]) -> np.ndarray:
        """Returns which rows have one of the `wanted` labels. "nan" stands for every missing label."""
        keys = {canonical_label(label).casefold() for label in wanted}
        if "nan" in keys:
            keys.update(self._words_for_missing())
        return np.array([name.casefold() in keys for name in self.names])[self.codes]

    def refuse_missing(self, cure: str = "delete the row") -> None:
        """Raises if any label is missing. `cure` is the advice that ends the error message."""
        missing = self._words_for_missing()
        self.refuse(lambda name: name.casefold() in missing, f"is a missing label. Fill it in, or {cure}.")

    def refuse(self, wrong: Callable[[str], bool], why: str) -> None:
        """Raises for the first label for which `wrong` is true, naming a row that has it."""
        for code, name in enumerate(self.names):
            if wrong(name):
                first_row = int((self.codes == code).argmax())
                raise UserError(f"{self.describe_location(first_row)}: {name[:40]!r} {why}")

    def encode(self, index: Callable[[str], int]) -> np.ndarray:
        """Maps each row's label through `index`, and returns int32 `[N]`."""
        return np.array([index(name) for name in self.names], np.int32)[self.codes]


def is_whole(name: str) -> bool:
    return name.removeprefix("-").isdecimal()


def case_normaliser(names: Sequence[str]) -> Callable[[str], str]:
    """Returns a function that ignores letter case, unless two of `names` differ only in case."""
    return str.casefold if len({name.casefold() for name in names}) == len(set(names)) else str


def known_binary_pair(names: Sequence[str]) -> tuple[str, ...]:
    """Returns the (negative, positive) pair, such as ("no", "yes"), that holds all `names`.

    Empty if none does.
    """
    present = {canonical_label(name).casefold() for name in names}
    return next((pair for pair in USUAL_PAIRS if present <= set(pair)), ())
