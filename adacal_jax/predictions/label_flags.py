"""Applying the label flags to a file's labels, and raising where their numbering is ambiguous."""

from collections.abc import Sequence

import numpy as np

from adacal_jax._io.cells import canonical_label
from adacal_jax._io.tables.table import listed
from adacal_jax.errors import UserError
from adacal_jax.predictions.labels import USUAL_PAIRS, Labels, is_whole, known_binary_pair
from adacal_jax.predictions.reading import ReadOptions
from adacal_jax.predictions.tasks import Binary, Task, task_for

IGNORE_MISSING = "leave such rows out with --ignore_label=nan"


def renamed(labels: Labels, reading: ReadOptions) -> Labels:
    """Normalises the labels' spelling, and applies `--rename_labels`."""
    pairs = [pair.rpartition("=") for pair in reading.rename_labels or ()]  # Each is (old, "=", new).
    if not all(old and new for old, _, new in pairs):
        raise UserError("Write --rename_labels as OLD=NEW,OLD=NEW.")
    return labels.with_canonical_spellings(
        {canonical_label(old).casefold(): canonical_label(new) for old, _, new in pairs}
    )


def ignored_rows(labels: Labels, reading: ReadOptions) -> np.ndarray:
    """Returns which rows `--ignore_label` leaves out."""
    if (ignored := labels.among(reading.ignore_label or ())).all():
        raise UserError(f"{labels.describe_location(0)}: --ignore_label leaves out every row.")
    return ignored


def _natural_order(names: list[str]) -> Sequence[int]:
    """Returns the argsort of class `names`: negative before positive, or whole numbers by value.

    Both ["yes", "no"] and ["5", "3"] give [1, 0]. Other names, such as ["dog", "cat"], keep their order.
    """
    if pair := known_binary_pair(names):  # (negative, positive), such as ("no", "yes"), or empty.
        return sorted(range(len(names)), key=lambda k: pair.index(names[k].casefold()))
    if all(map(is_whole, names)):
        return sorted(range(len(names)), key=lambda k: int(names[k]))
    return range(len(names))


def class_indices(labels: Labels, task: Task, predicted: np.ndarray, first_label: int | None) -> np.ndarray:
    """Returns each row's class index, reading the labels as class names or else as class numbers.

    For the classes ("cat", "dog"), the label "dog" gives 1. So does the label 1, or 2 with `first_label=1`.
    It raises for a label that is neither, and for numbers that seem to be off by one.

    Args:
      labels: the normalised labels.
      task: the classes.
      predicted: `[N]` predicted classes, used to catch labels that count from 1.
      first_label: the label of the first class, if the user gave one.
    """
    class_keys = [canonical_label(name) for name in task.class_names]  # The label that stands for each class.
    num_classes = len(class_keys)
    first = first_label or 0
    # `labels.names` are the distinct labels. `positional` ones came from a numeric or a one-hot array.
    numbered = all(map(is_whole, labels.names))
    are_indices = (
        labels.are_class_indices and numbered and all(0 <= int(label) < num_classes for label in labels.names)
    )
    are_numbers_but_not_names = numbered and not set(labels.names) <= set(class_keys)
    if first_label is not None or are_indices or are_numbers_but_not_names:
        # The labels are class numbers, counted from `first`. Positional ones count the columns in order.
        # Others count the classes in natural order: ["7", "3", "5"] have the ranks [2, 0, 1].
        ranks = (
            range(num_classes)
            if labels.are_class_indices
            else np.argsort(_natural_order(class_keys)).tolist()
        )
        class_keys = [str(first + rank) for rank in ranks]
        advice = (
            f"Labels run from {first} to {first + num_classes - 1}; "
            "if yours count from 1, pass --first_label=1."
        )
    else:
        advice = f"The classes are {listed(task.class_names, 5)}; to rename them pass --class_names."
    indices = task_for(class_keys).encode_labels(
        labels._replace(
            are_class_indices=False
        ),  # Look each label up in `class_keys`, rather than use it as is.
        cure=f"{advice} For padding, pass --ignore_label.",
    )
    if first_label is None and numbered and num_classes > 2:
        # Labels that are off by one leave a class at one end without rows. Check those against `predicted`.
        advice = "Pass --first_label=1 if labels count from 1, else --first_label=0."
        read_as_zero_based = "0" in class_keys
        if read_as_zero_based and 0 not in indices:  # No row has the first class: they may count from 1.
            refuse_shifted(labels, indices, predicted, shift=1, cure=advice)
        elif not read_as_zero_based and num_classes - 1 not in indices:  # The other way round.
            refuse_shifted(labels, indices, predicted, shift=-1, cure=advice)
    return indices


def refuse_shifted(labels: Labels, true: np.ndarray, predicted: np.ndarray, shift: int, cure: str) -> None:
    """Raises if the labels seem off by one, as when they count from 1 and the predictions from 0.

    The sign is that `true == predicted + shift` in over a quarter of the rows, and over twice as often as
    `true == predicted`. `shift` is 1 or -1, and `cure` is the advice that ends the message.
    """
    matches_if_shifted = true == predicted + shift
    if matches_if_shifted.mean() > max(0.25, 2 * np.mean(true == predicted)):
        raise UserError(
            f"{labels.describe_location(int(matches_if_shifted.argmax()))}: the label is one "
            f"{'above' if shift > 0 else 'below'} the prediction, as in many rows. {cure}"
        )


def _two_labels(labels: Labels) -> list[str]:
    """Returns the one or two case-folded labels of a single score, and raises if there is a third."""
    # `labels.names` are the distinct labels, and `labels.codes` each row's index into them.
    commonest_first = np.argsort(-np.bincount(labels.codes), kind="stable")
    # The case-folded labels without repeats, the commonest first.
    present = list(dict.fromkeys(labels.names[code].casefold() for code in commonest_first))
    # The two classes are a usual pair such as no and yes, if both occur, or else the two commonest labels.
    pairs_present = [pair for pair in USUAL_PAIRS if set(pair) <= set(present)]
    classes = pairs_present[0] if pairs_present else present[:2]
    labels.refuse(  # Raises only if there is a label for which this is true.
        lambda name: name.casefold() not in classes,
        "is a third label, but a single score implies two classes. Leave ties or padding out with "
        "--ignore_label; for more classes give one column per class, or predicted labels and confidences.",
    )
    return present


def binary_task(labels: Labels, positive_label: str | None) -> Binary:
    """Returns the task of a single score, with the classes (negative, positive) taken from its labels.

    The positive one is `positive_label`, which may be None for a usual pair such as 0/1 or no/yes.
    """
    present = _two_labels(labels)  # The one or two labels that occur, case-folded.
    usual = known_binary_pair(
        present
    )  # Their (negative, positive) pair, such as ("no", "yes"), or else empty.
    if positive_label is None and not usual:
        raise UserError(
            f"{labels.describe_location(0)}: the labels are {' and '.join(present)}. Name the positive "
            "class with --positive_label."
        )
    positive = usual[1] if positive_label is None else canonical_label(positive_label).casefold()
    # The negative class is the one that remains. A usual pair supplies it even if no row has it.
    classes = usual if positive in usual else present
    negatives = [name for name in classes if name != positive]
    if len(negatives) > 1:  # `positive` is neither of the two labels.
        raise UserError(
            f"--positive_label is {positive_label!r}, but the labels are {' and '.join(present)}."
        )
    negative = negatives[0] if negatives else "other"  # If every row is positive, no label names it.
    spelling = {name.casefold(): name for name in reversed(labels.names)}  # Undoes the case folding.
    return Binary((spelling.get(negative, negative), spelling.get(positive, positive)))
