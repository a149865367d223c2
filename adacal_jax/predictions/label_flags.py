"""Applying the label flags to a file's labels, and raising where their numbering is ambiguous."""

from collections.abc import Sequence

import numpy as np

from adacal_jax._io.cells import canonical_label
from adacal_jax._io.tables.table import listed
from adacal_jax.errors import UserError
from adacal_jax.predictions.labels import USUAL_PAIRS, Labels, is_whole, known_binary_pair
from adacal_jax.predictions.reading import ReadOptions
from adacal_jax.predictions.tasks import Binary, Task, task_for

MISSING_LABEL_ADVICE = "leave such rows out with --ignore_label=nan"


def apply_rename_labels(labels: Labels, options: ReadOptions) -> Labels:
    """Normalises the labels' spelling, and applies `--rename_labels`."""
    pairs = [pair.rpartition("=") for pair in options.rename_labels or ()]  # Each is (old, "=", new).
    if not all(old and new for old, _, new in pairs):
        raise UserError("Write --rename_labels as OLD=NEW,OLD=NEW.")
    return labels.with_canonical_spellings(
        {canonical_label(old).casefold(): canonical_label(new) for old, _, new in pairs}
    )


def ignored_rows(labels: Labels, options: ReadOptions) -> np.ndarray:
    """Returns which rows `--ignore_label` leaves out."""
    if (ignored := labels.among(options.ignore_label or ())).all():
        raise UserError(f"{labels.describe_location(0)}: --ignore_label leaves out every row.")
    return ignored


def _natural_ranks(names: list[str]) -> Sequence[int]:
    """Returns the rank of each class in `names`: negative before positive, or whole numbers by value.

    ["yes", "no"] gives [1, 0], and ["7", "3", "5"] gives [2, 0, 1]. Other names keep their order.
    """
    order = list(range(len(names)))
    if pair := known_binary_pair(names):
        order.sort(key=lambda k: pair.index(names[k].casefold()))
    elif all(map(is_whole, names)):
        order.sort(key=lambda k: int(names[k]))
    return np.argsort(order).tolist()  # Inverts the permutation.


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
    class_names = [canonical_label(name) for name in task.class_names]
    num_classes = len(class_names)
    are_numbers = all(map(is_whole, labels.names))  # `names` are the distinct labels.
    are_in_range = are_numbers and all(0 <= int(label) < num_classes for label in labels.names)
    are_class_names = set(labels.names) <= set(class_names)

    # 1. Decide which label stands for each class: its number, or its name.
    if (
        first_label is not None
        or (labels.are_class_indices and are_in_range)
        or (are_numbers and not are_class_names)
    ):
        first = first_label or 0
        ranks = range(num_classes) if labels.are_class_indices else _natural_ranks(class_names)
        label_of_class = [str(first + rank) for rank in ranks]
        advice = (
            f"Labels run from {first} to {first + num_classes - 1}; "
            "if yours count from 1, pass --first_label=1."
        )
    else:
        label_of_class = class_names
        advice = f"The classes are {listed(task.class_names, 5)}; to rename them pass --class_names."

    # 2. Look each row's label up in that list.
    indices = task_for(label_of_class).encode_labels(
        labels._replace(are_class_indices=False), f"{advice} For padding, pass --ignore_label."
    )

    # 3. Labels that are off by one leave the first or last class without rows. Check those with `predicted`.
    if first_label is None and are_numbers and num_classes > 2:
        shift, end_class = (1, 0) if "0" in label_of_class else (-1, num_classes - 1)
        if end_class not in indices:
            advice = "Pass --first_label=1 if labels count from 1, else --first_label=0."
            refuse_shifted(labels, indices, predicted, shift, advice)
    return indices


def refuse_shifted(labels: Labels, true: np.ndarray, predicted: np.ndarray, shift: int, advice: str) -> None:
    """Raises if the labels seem off by one, as when they count from 1 and the predictions from 0.

    The sign is that `true == predicted + shift` in over a quarter of the rows, and over twice as often as
    `true == predicted`. `shift` is 1 or -1, and `advice` ends the message.
    """
    matches_if_shifted = true == predicted + shift
    if matches_if_shifted.mean() > max(0.25, 2 * np.mean(true == predicted)):
        raise UserError(
            f"{labels.describe_location(int(matches_if_shifted.argmax()))}: the label is one "
            f"{'above' if shift > 0 else 'below'} the prediction, as in many rows. {advice}"
        )


def _one_or_two_labels(labels: Labels) -> list[str]:
    """Returns the one or two case-folded labels of a single score, and raises if there is a third."""
    commonest_first = np.argsort(-np.bincount(labels.codes), kind="stable")  # Indices into `labels.names`.
    # The case-folded labels without repeats, the commonest first.
    present = list(dict.fromkeys(labels.names[code].casefold() for code in commonest_first))
    # The two classes are a usual pair such as no and yes, if both occur, or else the two commonest labels.
    classes = next((pair for pair in USUAL_PAIRS if set(pair) <= set(present)), present[:2])
    labels.refuse(  # Raises only if there is a label for which this is true.
        lambda name: name.casefold() not in classes,
        "is a third label, but a single score implies two classes. Leave ties or padding out with "
        "--ignore_label; for more classes give one column per class, or predicted labels and confidences.",
    )
    return present


def binary_task(labels: Labels, positive_label: str | None) -> Binary:
    """Returns the task of a single score, with the classes (negative, positive) taken from its labels.

    The positive one is `positive_label`, which may be None for a known pair such as 0/1 or no/yes.
    """
    present = _one_or_two_labels(labels)
    known_pair = known_binary_pair(present)
    if positive_label is None and not known_pair:
        raise UserError(
            f"{labels.describe_location(0)}: the labels are {' and '.join(present)}. Name the positive "
            "class with --positive_label."
        )
    positive = known_pair[1] if positive_label is None else canonical_label(positive_label).casefold()
    # The negative class is the one that remains. A known pair supplies it even if no row has it.
    classes = known_pair if positive in known_pair else present
    negatives = [name for name in classes if name != positive]
    if len(negatives) > 1:  # `positive` is neither of the two labels.
        raise UserError(
            f"--positive_label is {positive_label!r}, but the labels are {' and '.join(present)}."
        )
    negative = negatives[0] if negatives else "other"  # If every row is positive, no label names it.
    # Restore the letter case of the data. Reversed, so that the first of several spellings wins.
    spelling = {name.casefold(): name for name in reversed(labels.names)}
    return Binary((spelling.get(negative, negative), spelling.get(positive, positive)))
