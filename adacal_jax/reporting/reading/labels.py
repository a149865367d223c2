"""From labels as people write them to class numbers."""

import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from adacal_jax.errors import UserError
from adacal_jax.reporting.reading.text import MISSING, number

_NO_YES = (("0", "1"), ("-1", "1"), ("no", "yes"), ("n", "y"), ("negative", "positive"), ("neg", "pos"))
_CERTAINLY_MISSING = ("", "nan", "#n/a", "<na>")


def canonical(label: object) -> str:
    """One spelling for 3, 3.0 and "3,0", and for TRUE and 1."""
    text = " ".join((label.decode(errors="replace") if isinstance(label, bytes) else str(label)).split())
    text = unicodedata.normalize("NFC", text)
    if text.casefold() in ("false", "true"):
        return str(int(text.casefold() == "true"))
    if text.isdecimal():
        return text.lstrip("0") or "0"
    value = number(text)
    return str(int(value)) if value.is_integer() and not text.endswith("%") else text


class Labels(NamedTuple):
    """A column of labels: its distinct spellings, which one each row has, and where a row is."""

    names: list[str]
    codes: np.ndarray
    place: Callable[[int], str]
    positional: bool  # They come from an array of numbers, which index the classes whatever their names.

    @classmethod
    def of(cls, column: np.ndarray, place: Callable[[int], str]) -> "Labels":
        seen: dict[str, int] = {}
        codes = np.array([seen.setdefault(item, len(seen)) for item in column.astype(str).tolist()])
        labels = cls([canonical(item) for item in seen], codes, place, column.dtype.kind in "biuf")
        # "none" or "NA" can be a class, but not among numbers.
        numbered = any(map(_is_whole, labels.names))
        missing = MISSING if numbered else _CERTAINLY_MISSING
        labels.refuse(
            lambda name: name.casefold() in missing, "is a missing label. Fill it in, or delete the row."
        )
        return labels

    def refuse(self, wrong: Callable[[str], bool], why: str) -> None:
        for code, name in enumerate(self.names):  # In the order of their first rows.
            if wrong(name):
                raise UserError(f"{self.place(int((self.codes == code).argmax()))}: {name[:40]!r} {why}")

    def encode(self, index: Callable[[str], int]) -> np.ndarray:
        return np.array([index(name) for name in self.names], np.int32)[self.codes]


def _is_whole(name: str) -> bool:
    return name.removeprefix("-").isdecimal()


def _folder(*groups: Sequence[str]) -> Callable[[str], str]:
    """Letter case is ignored, unless one group tells classes apart by it."""
    distinct = all(len({name.casefold() for name in group}) == len(set(group)) for group in groups)
    return str.casefold if distinct else str


def usual_pair(names: Sequence[str]) -> tuple[str, ...]:
    """The usual negative and positive name, such as no and yes, if `names` are among such a pair."""
    found = {canonical(name).casefold() for name in names}
    return next((pair for pair in _NO_YES if found <= set(pair)), ())


def _counting_order(names: list[str]) -> Sequence[int]:
    """The columns, from the one that the first label stands for to the last."""
    if pair := usual_pair(names):
        return sorted(range(len(names)), key=lambda k: pair.index(names[k].casefold()))
    if all(map(_is_whole, names)):
        return sorted(range(len(names)), key=lambda k: int(names[k]))
    return range(len(names))


def class_indices(
    labels: Labels, class_names: Sequence[str], predicted: np.ndarray, first_label: int | None
) -> np.ndarray:
    """Labels as column numbers: by name where they are the classes' names, else by counting."""
    names = [canonical(name) for name in class_names]
    fold, count, numbered = _folder(names), len(names), all(map(_is_whole, labels.names))
    index = {fold(name): k for k, name in enumerate(names)}
    positional = labels.positional and numbered and all(0 <= int(name) < count for name in labels.names)
    if first_label is not None or positional or (numbered and not set(labels.names) <= index.keys()):
        first, order = first_label or 0, range(count) if labels.positional else _counting_order(names)
        index = {str(first + rank): k for rank, k in enumerate(order)}
        cure = f"Labels run from {first} to {first + count - 1}; if yours count from 1, pass --first_label=1."
    else:
        listed = ", ".join(class_names[:5]) + ", ..." * (count > 5)
        cure = f"The classes are {listed}; to rename them pass --class_names."
    labels.refuse(lambda name: fold(name) not in index, f"is not a class. {cure}")
    indices = labels.encode(lambda name: index[fold(name)])
    if first_label is None and numbered and count > 2:
        # With the first or the last class absent, counting from 0 and from 1 both fit.
        cure = "Pass --first_label=1 if labels count from 1, else --first_label=0."
        for absent, shift in ((0, 1), (count - 1, -1)):
            if absent not in indices and (shift == 1) == ("0" in index):
                _refuse_shifted(labels, indices, predicted, shift, cure)
    return indices


def _refuse_shifted(labels: Labels, true: np.ndarray, predicted: np.ndarray, shift: int, cure: str) -> None:
    shifted = true == predicted + shift
    if shifted.mean() > max(0.25, 2 * np.mean(true == predicted)):
        raise UserError(
            f"{labels.place(int(shifted.argmax()))}: the label is one {'above' if shift > 0 else 'below'} "
            f"the prediction, as in many rows. {cure}"
        )


def binary_outcomes(labels: Labels, positive_label: str | None) -> tuple[np.ndarray, tuple[str, str]]:
    """1 where the label is the positive one, and the names of the negative and the positive class."""
    spelling = {name.casefold(): name for name in reversed(labels.names)}
    present = list(dict.fromkeys(name.casefold() for name in labels.names))
    labels.refuse(
        lambda name: name.casefold() not in present[:2],
        "is a third label, but one score suits two classes. Give a column a class, or predicted labels and "
        "confidences.",
    )
    usual = usual_pair(present)
    if positive_label is None and not usual:
        raise UserError(
            f"{labels.place(0)}: the labels are {' and '.join(present)}. Say which the score is for with "
            "--positive_label."
        )
    positive = usual[1] if positive_label is None else canonical(positive_label).casefold()
    others = [name for name in (usual if positive in usual else present) if name != positive]
    if len(others) > 1:
        raise UserError(
            f"--positive_label is {positive_label!r}, but the labels are {' and '.join(present)}."
        )
    negative = others[0] if others else "other"
    outcomes = labels.encode(lambda name: int(name.casefold() == positive))
    return outcomes, (spelling.get(negative, negative), spelling.get(positive, positive))


def compare(
    true: Labels, predicted: Labels, first_label: int | None
) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
    """For top-1-only data: whether each prediction is right, each true class, and the classes' names."""
    numbered = [all(map(_is_whole, column.names)) for column in (true, predicted)]
    fold = _folder(true.names, predicted.names)
    if any(numbered) and not all(numbered):
        (predicted if numbered[0] else true).refuse(
            lambda name: not _is_whole(name),
            "is not a class number like those of the other column. Write both alike.",
        )
    if all(numbered):
        numbers = [np.array([float(name) for name in c.names])[c.codes] for c in (true, predicted)]
        if numbers[0].min() > 0 and numbers[1].min() == 0 and first_label is None:
            _refuse_shifted(true, numbers[0], numbers[1], 1, "Count both columns from the same number.")
    spelling = {fold(name): name for name in (*predicted.names, *true.names)}
    ordered = sorted(spelling, key=lambda name: (int(name), "") if all(numbered) else (0, name))
    index = {name: k for k, name in enumerate(ordered)}
    truth, guess = (column.encode(lambda name: index[fold(name)]) for column in (true, predicted))
    return (truth == guess).astype(np.int32), truth, tuple(spelling[name] for name in ordered)
