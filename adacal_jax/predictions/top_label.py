"""Comparing a column of true labels with one of predicted labels."""

import numpy as np

from adacal_jax._io.cells import canonical
from adacal_jax._io.tables.table import listed
from adacal_jax.errors import UserError
from adacal_jax.predictions.label_flags import refuse_shifted
from adacal_jax.predictions.labels import Labels, case_folder, is_whole, usual_pair
from adacal_jax.predictions.reading import ReadOptions

_PADDING = (
    "pad",
    "<pad>",
    "[pad]",
    "padding",
    "ignore",
    "unknown",
    "unlabeled",
    "unlabelled",
    "?",
    "-",
    "na",
    "n/a",
    "none",
    "null",
)
_RENAME = "Say which labels are the same with --rename_labels=OLD=NEW,..."
_UNMATCHED_SHARE = 0.02


def _is_numbered(labels: Labels) -> bool:
    return all(map(is_whole, labels.names))


def _refuse_padding(true: Labels, predicted: Labels) -> None:
    """Raises for a true label that is never predicted and looks like padding, such as -100, 255 or "pad"."""
    predicted_names = {name.casefold() for name in predicted.names}
    highest = max((int(name) for name in predicted.names if is_whole(name)), default=np.inf)

    def is_padding(name: str) -> bool:
        if name.casefold() in predicted_names or usual_pair([*true.names, *predicted.names]):
            return False
        if is_whole(name):
            return int(name) < 0 or (int(name) in (99, 255, 999, 9999, 65535) and int(name) > 1.5 * highest)
        return name.casefold() in _PADDING

    why = (
        "is never predicted, and looks like padding. Leave it out with --ignore_label, "
        "or list it in --class_names."
    )
    true.refuse(is_padding, why)


def _by_name(labels: Labels, reading: ReadOptions) -> Labels:
    """Replaces numeric labels with their names from `--class_names`."""
    first = reading.first_label or 0
    names = list(map(canonical, reading.class_names or ()))
    if not names or not _is_numbered(labels) or set(labels.names) <= set(names):
        return labels
    labels.refuse(
        lambda name: not 0 <= int(name) - first < len(names), "is not the number of one of --class_names."
    )
    return labels._replace(names=[names[int(name) - first] for name in labels.names])


def _in_one_vocabulary(true: Labels, predicted: Labels, reading: ReadOptions) -> tuple[Labels, Labels]:
    """Rewrites the true and predicted labels so that both use the same spelling and numbering."""
    pair, other = usual_pair(true.names), usual_pair(predicted.names)
    if (
        pair
        and other
        and not usual_pair([*true.names, *predicted.names])
        and {pair[0], other[0]} != {"0", "-1"}
    ):
        predicted = predicted._replace(names=[pair[other.index(name.casefold())] for name in predicted.names])
    if _is_numbered(true) and _is_numbered(predicted):
        truth, guess = (column.encode(int) for column in (true, predicted))
        # The predicted labels may count from 0, as argmax does, while the true labels do not.
        if reading.first_label is not None and guess.min() < reading.first_label:
            predicted = predicted._replace(
                names=[str(int(name) + reading.first_label) for name in predicted.names]
            )
        elif truth.min() > guess.min():
            refuse_shifted(
                true,
                truth,
                guess,
                1,
                f"If only the true labels count from 1, pass --first_label=1. {_RENAME}",
            )
        elif truth.min() < guess.min():
            refuse_shifted(true, truth, guess, -1, "Count both columns from the same number.")
    true = _by_name(true, reading)
    predicted = _by_name(predicted, reading)
    if _is_numbered(true) != _is_numbered(predicted):
        why = (
            "is not a class number like those of the other column. "
            "Give the numbers' names with --class_names."
        )
        (predicted if _is_numbered(true) else true).refuse(lambda name: not is_whole(name), why)
    return true, predicted


def _refuse_unmatched(true: Labels, truth: np.ndarray, guess: np.ndarray, names: tuple[str, ...]) -> None:
    """Raises if the two columns seem to spell one class differently.

    The sign is a true label that is never predicted, whose rows mostly get a prediction that is never true.
    """
    never_predicted = ~np.isin(truth, guess)
    never_true = ~np.isin(guess, truth)
    both = never_predicted & never_true
    if both.all() or (
        both.sum() >= max(5, _UNMATCHED_SHARE * len(both))
        and 2 * both.sum() > never_predicted.sum()
        and len(names) < len(both) / 5
    ):
        row = int(both.argmax())
        raise UserError(
            f"{true.place(row)}: {listed([names[k] for k in np.unique(truth[both])], 4)} is never "
            "predicted, and "
            f"{listed([names[k] for k in np.unique(guess[both])], 4)} never true. "
            f"{_RENAME} If they do differ, list "
            "every class in --class_names."
        )


def compare(
    true: Labels, predicted: Labels, reading: ReadOptions
) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
    """Compares true and predicted labels, after reconciling their spelling and numbering.

    Returns:
      `[N]` 1 where the prediction is correct and else 0, `[N]` true class indices, and the class names.
    """
    if not reading.class_names:
        _refuse_padding(true, predicted)
    true, predicted = _in_one_vocabulary(true, predicted, reading)
    fold = case_folder(reading.class_names or sorted(set(true.names) & set(predicted.names)))
    spelling = {fold(name): name for name in (*predicted.names, *true.names)}
    ordered = sorted(spelling, key=lambda name: (int(name) if is_whole(name) else 0, name))
    index = {name: k for k, name in enumerate(ordered)}
    names = tuple(spelling[name] for name in ordered)
    truth, guess = (column.encode(lambda name: index[fold(name)]) for column in (true, predicted))
    if not reading.class_names:
        _refuse_unmatched(true, truth, guess, names)
    return (truth == guess).astype(np.int32), truth, names
