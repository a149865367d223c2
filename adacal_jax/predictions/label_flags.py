"""Applying the label flags to a file's labels, and raising where their numbering is ambiguous."""

from collections.abc import Sequence

import numpy as np

from adacal_jax._io.cells import canonical
from adacal_jax._io.tables.table import listed
from adacal_jax.errors import UserError
from adacal_jax.predictions.labels import USUAL_PAIRS, Labels, is_whole, usual_pair
from adacal_jax.predictions.reading import ReadOptions
from adacal_jax.predictions.tasks import Binary, Task, task_for

IGNORE_MISSING = "leave such rows out with --ignore_label=nan"


def renamed(labels: Labels, reading: ReadOptions) -> Labels:
    """Normalises the labels' spelling, and applies `--rename_labels`."""
    pairs = [pair.rpartition("=") for pair in reading.rename_labels or ()]  # Each is (old, "=", new).
    if not all(old and new for old, _, new in pairs):
        raise UserError("Write --rename_labels as OLD=NEW,OLD=NEW.")
    return labels.normalised({canonical(old).casefold(): canonical(new) for old, _, new in pairs})


def ignored_rows(labels: Labels, reading: ReadOptions) -> np.ndarray:
    """Returns which rows `--ignore_label` leaves out."""
    if (ignored := labels.among(reading.ignore_label or ())).all():
        raise UserError(f"{labels.place(0)}: --ignore_label leaves out every row.")
    return ignored


def _counting_order(names: list[str]) -> Sequence[int]:
    """Returns the indices of the class `names` in the order in which numeric labels count them.

    Both ["yes", "no"] and ["5", "3"] give [1, 0]. Other names keep their order.
    """
    if pair := usual_pair(names):  # (negative, positive), such as ("no", "yes"), or empty.
        return sorted(range(len(names)), key=lambda k: pair.index(names[k].casefold()))
    if all(map(is_whole, names)):
        return sorted(range(len(names)), key=lambda k: int(names[k]))
    return range(len(names))


def class_indices(labels: Labels, task: Task, predicted: np.ndarray, first_label: int | None) -> np.ndarray:
    """Returns `[N]` class indices. Labels match the class names, or else are column positions.

    Args:
      labels: the normalised labels.
      task: the classes.
      predicted: `[N]` predicted classes, used to catch labels that count from 1.
      first_label: the label of the first class, if the user gave one.
    """
    names = [canonical(name) for name in task.class_names]
    num_classes = len(names)
    first = first_label or 0
    numbered = all(map(is_whole, labels.names))
    # `labels.names` are the distinct labels. `positional` ones came from a numeric or a one-hot array.
    are_indices = (
        labels.positional and numbered and all(0 <= int(name) < num_classes for name in labels.names)
    )
    if first_label is not None or are_indices or (numbered and not set(labels.names) <= set(names)):
        # The labels number the classes, so call each class by its number: its place in `order`, counted from
        # `first`. The classes ["yes", "no"] have the order [1, 0], and are renamed ["1", "0"].
        order = range(num_classes) if labels.positional else _counting_order(names)
        names = [str(first + rank) for rank in np.argsort(order)]
        advice = (
            f"Labels run from {first} to {first + num_classes - 1}; "
            "if yours count from 1, pass --first_label=1."
        )
    else:
        advice = f"The classes are {listed(task.class_names, 5)}; to rename them pass --class_names."
    indices = task_for(names).encode_labels(  # Looks each label up in `names`.
        labels._replace(positional=False), f"{advice} For padding, pass --ignore_label."
    )
    if first_label is None and numbered and num_classes > 2:
        # If the classes count from 0 and no row has the first, the labels may count from 1. If the classes
        # count from 1 and no row has the last, the labels may count from 0.
        telltale_class, shift = (0, 1) if "0" in names else (num_classes - 1, -1)
        if telltale_class not in indices:
            advice = "Pass --first_label=1 if labels count from 1, else --first_label=0."
            refuse_shifted(labels, indices, predicted, shift, advice)
    return indices


def refuse_shifted(labels: Labels, true: np.ndarray, predicted: np.ndarray, shift: int, cure: str) -> None:
    """Raises if `true` equals `predicted + shift` far more often than `predicted`. `shift` is 1 or -1."""
    matches_if_shifted = true == predicted + shift
    if matches_if_shifted.mean() > max(0.25, 2 * np.mean(true == predicted)):
        raise UserError(
            f"{labels.place(int(matches_if_shifted.argmax()))}: the label is one "
            f"{'above' if shift > 0 else 'below'} the prediction, as in many rows. {cure}"
        )


def _two_labels(labels: Labels) -> list[str]:
    """Returns the one or two case-folded labels of a single score, and raises if there is a third."""
    # `labels.names` are the distinct labels, and `labels.codes` each row's index into them.
    commonest_first = np.argsort(-np.bincount(labels.codes), kind="stable")
    # The case-folded labels without repeats, the commonest first.
    present = list(dict.fromkeys(labels.names[code].casefold() for code in commonest_first))
    # A third label is refused. Blame the one outside a usual pair, such as no and yes, or else the rarest.
    if len(present) > 2:
        present = next(([*pair] for pair in USUAL_PAIRS if set(pair) <= set(present)), present)
    labels.refuse(
        lambda name: name.casefold() not in present[:2],
        "is a third label, but a single score implies two classes. Leave ties or padding out with "
        "--ignore_label; for more classes give one column per class, or predicted labels and confidences.",
    )
    return present


def binary_task(labels: Labels, positive_label: str | None) -> Binary:
    """Works out the negative and the positive class of a single score from its labels."""
    present = _two_labels(labels)
    usual = usual_pair(present)  # (negative, positive), or empty.
    if positive_label is None and not usual:
        raise UserError(
            f"{labels.place(0)}: the labels are {' and '.join(present)}. Name the positive class with "
            "--positive_label."
        )
    positive = usual[1] if positive_label is None else canonical(positive_label).casefold()
    # A usual pair names the negative class even if no row has it.
    both_classes = usual if positive in usual else present
    others = [name for name in both_classes if name != positive]
    if len(others) > 1:
        raise UserError(
            f"--positive_label is {positive_label!r}, but the labels are {' and '.join(present)}."
        )
    negative = others[0] if others else "other"
    spelling = {name.casefold(): name for name in reversed(labels.names)}  # The first spelling wins.
    return Binary((spelling.get(negative, negative), spelling.get(positive, positive)))
