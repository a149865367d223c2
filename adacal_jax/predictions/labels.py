"""From labels as people write them to class numbers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from adacal_jax._io.cells import CERTAINLY_MISSING, MISSING, canonical
from adacal_jax._io.errors import UserError
from adacal_jax._io.tables.table import listed
from adacal_jax.predictions.reading import ReadOptions

_NO_YES = (("0", "1"), ("-1", "1"), ("no", "yes"), ("n", "y"), ("negative", "positive"), ("neg", "pos"))


def _renamings(reading: ReadOptions) -> dict[str, str]:
    pairs = [pair.rpartition("=") for pair in reading.rename_labels or ()]
    if not all(old and new for old, _, new in pairs):
        raise UserError("Write --rename_labels as OLD=NEW,OLD=NEW.")
    return {canonical(old).casefold(): canonical(new) for old, _, new in pairs}


class Labels(NamedTuple):
    """A column of labels: its distinct spellings, which one each row has, and where a row is."""

    names: list[str]
    codes: np.ndarray
    place: Callable[[int], str]
    positional: bool = (
        False  # They come from an array of numbers, which index the classes whatever their names.
    )

    @classmethod
    def of(
        cls, cells: Sequence[object], codes: np.ndarray, place: Callable[[int], str], reading: ReadOptions
    ) -> "Labels":
        renamed, names = _renamings(reading), map(canonical, cells)
        return cls([renamed.get(name.casefold(), name) for name in names], codes, place)

    def _missing(self) -> Sequence[str]:
        return MISSING if any(map(is_whole, self.names)) else CERTAINLY_MISSING

    def ignored(self, reading: ReadOptions) -> np.ndarray:
        """Which rows have a label that is to be left out."""
        unwanted = {canonical(label).casefold() for label in reading.ignore_label or ()}
        if "nan" in unwanted:
            unwanted.update(self._missing())
        found = np.array([name.casefold() in unwanted for name in self.names])[self.codes]
        if found.all():
            raise UserError(f"{self.place(0)}: --ignore_label leaves out this row and every other.")
        return found

    def refuse_missing(self) -> None:
        missing = self._missing()
        why = "is a missing label. Fill it in, or leave such rows out with --ignore_label=nan."
        self.refuse(lambda name: name.casefold() in missing, why)

    def refuse(self, wrong: Callable[[str], bool], why: str) -> None:
        for code, name in enumerate(self.names):  # In the order of their first rows.
            if wrong(name):
                raise UserError(f"{self.place(int((self.codes == code).argmax()))}: {name[:40]!r} {why}")

    def encode(self, index: Callable[[str], int]) -> np.ndarray:
        return np.array([index(name) for name in self.names], np.int32)[self.codes]


def is_whole(name: str) -> bool:
    return name.removeprefix("-").isdecimal()


def case_folder(names: Sequence[str]) -> Callable[[str], str]:
    """Letter case is ignored, unless these names tell classes apart by it."""
    return str.casefold if len({name.casefold() for name in names}) == len(set(names)) else str


def usual_pair(names: Sequence[str]) -> tuple[str, ...]:
    """The usual negative and positive name, such as no and yes, if `names` are among such a pair."""
    found = {canonical(name).casefold() for name in names}
    return next((pair for pair in _NO_YES if found <= set(pair)), ())


def _counting_order(names: list[str]) -> Sequence[int]:
    """The columns, from the one that the first label stands for to the last."""
    if pair := usual_pair(names):
        return sorted(range(len(names)), key=lambda k: pair.index(names[k].casefold()))
    if all(map(is_whole, names)):
        return sorted(range(len(names)), key=lambda k: int(names[k]))
    return range(len(names))


def class_indices(
    labels: Labels, class_names: Sequence[str], predicted: np.ndarray, first_label: int | None
) -> np.ndarray:
    """Labels as column numbers: by name where they are the classes' names, else by counting."""
    names = [canonical(name) for name in class_names]
    fold = case_folder(names)
    count = len(names)
    numbered = all(map(is_whole, labels.names))
    index = {fold(name): k for k, name in enumerate(names)}
    positional = labels.positional and numbered and all(0 <= int(name) < count for name in labels.names)
    if first_label is not None or positional or (numbered and not set(labels.names) <= index.keys()):
        first = first_label or 0
        order = range(count) if labels.positional else _counting_order(names)
        index = {str(first + rank): k for rank, k in enumerate(order)}
        cure = f"Labels run from {first} to {first + count - 1}; if yours count from 1, pass --first_label=1."
    else:
        cure = f"The classes are {listed(class_names, 5)}; to rename them pass --class_names."
    labels.refuse(
        lambda name: fold(name) not in index, f"is not a class. {cure} For padding, pass --ignore_label."
    )
    indices = labels.encode(lambda name: index[fold(name)])
    if first_label is None and numbered and count > 2:
        # With the first or the last class absent, counting from 0 and from 1 both fit.
        cure = "Pass --first_label=1 if labels count from 1, else --first_label=0."
        for absent, shift in ((0, 1), (count - 1, -1)):
            if absent not in indices and (shift == 1) == ("0" in index):
                refuse_shifted(labels, indices, predicted, shift, cure)
    return indices


def refuse_shifted(labels: Labels, true: np.ndarray, predicted: np.ndarray, shift: int, cure: str) -> None:
    shifted = true == predicted + shift
    if shifted.mean() > max(0.25, 2 * np.mean(true == predicted)):
        raise UserError(
            f"{labels.place(int(shifted.argmax()))}: the label is one {'above' if shift > 0 else 'below'} "
            f"the prediction, as in many rows. {cure}"
        )


def binary_outcomes(labels: Labels, positive_label: str | None) -> tuple[np.ndarray, tuple[str, str]]:
    """1 where the label is the positive one, and the names of the negative and the positive class."""
    spelling = {name.casefold(): name for name in reversed(labels.names)}
    commonest = np.argsort(-np.bincount(labels.codes), kind="stable")
    present = list(dict.fromkeys(labels.names[code].casefold() for code in commonest))
    if len(present) > 2:  # The stray label is the one outside a usual pair, or else the rarest.
        present = next(([*pair] for pair in _NO_YES if set(pair) <= set(present)), present)
    labels.refuse(
        lambda name: name.casefold() not in present[:2],
        "is a third label, but one score suits two classes. Leave ties or padding out with "
        "--ignore_label; for more "
        "classes give a column each, or predicted labels and confidences.",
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


def positive_class(source: str, names: Sequence[str], positive_label: str | None) -> int:
    """Which of two classes is the positive one: as asked, or as their names say, or the second."""
    keys = [canonical(name).casefold() for name in names]
    pair = usual_pair(names)
    if positive_label is None:
        return keys.index(pair[1]) if pair and pair[1] in keys else 1
    wanted = canonical(positive_label).casefold()
    if len(names) > 2 or wanted not in keys:
        raise UserError(f"--positive_label must be one of two classes, but {source} has {listed(names, 5)}.")
    return keys.index(wanted)
