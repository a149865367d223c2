"""Comparing a column of true labels with one of predicted labels.

Each is a `Labels`, whose `names` are the distinct labels, so replacing `names` relabels every row.
"""

import numpy as np

from adacal_jax._io.cells import canonical_label
from adacal_jax._io.tables.table import listed
from adacal_jax.errors import UserError
from adacal_jax.predictions.label_flags import refuse_shifted
from adacal_jax.predictions.labels import Labels, case_normaliser, is_whole, known_binary_pair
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
_PADDING_NUMBERS = (99, 255, 999, 9999, 65535)
_UNMATCHED_SHARE = 0.02


def _is_numbered(labels: Labels) -> bool:
    return all(map(is_whole, labels.names))


def _refuse_padding(true: Labels, predicted: Labels) -> None:
    """Raises for a true label that is never predicted and looks like padding, such as -100, 255 or "pad"."""
    predicted_names = {name.casefold() for name in predicted.names}
    highest_predicted = max((int(name) for name in predicted.names if is_whole(name)), default=np.inf)

    def is_padding(name: str) -> bool:
        # In a usual pair such as -1 and 1, both labels are classes.
        if name.casefold() in predicted_names or known_binary_pair([*true.names, *predicted.names]):
            return False
        if is_whole(name):
            # 99 may be a class too, unless it is far above every predicted label.
            return int(name) < 0 or (int(name) in _PADDING_NUMBERS and int(name) > 1.5 * highest_predicted)
        return name.casefold() in _PADDING

    true.refuse(
        is_padding,
        "is never predicted, and looks like padding. Leave it out with --ignore_label, "
        "or list it in --class_names.",
    )


def _numbers_to_class_names(labels: Labels, options: ReadOptions) -> Labels:
    """Replaces numeric labels with their names from `--class_names`."""
    first_label = options.first_label or 0
    class_names = list(map(canonical_label, options.class_names or ()))
    # Numbers that are class names themselves stay as they are.
    if not class_names or not _is_numbered(labels) or set(labels.names) <= set(class_names):
        return labels
    labels.refuse(
        lambda name: not 0 <= int(name) - first_label < len(class_names),
        "is not the number of one of --class_names.",
    )
    return labels._replace(names=[class_names[int(name) - first_label] for name in labels.names])


def _renumber_predictions(true: Labels, predicted: Labels, first_label: int | None) -> Labels:
    """Returns the numeric `predicted` labels in the true labels' numbering, which starts at `first_label`.

    With `first_label=1`, the predictions 0, 1, 2 become 1, 2, 3. Otherwise they stay as they are, and it
    raises if they seem to be off by one.
    """
    true_numbers, predicted_numbers = true.encode(int), predicted.encode(int)
    # The predicted labels may count from 0, as argmax does, while the true labels do not.
    if first_label is not None and predicted_numbers.min() < first_label:
        return predicted._replace(names=[str(int(name) + first_label) for name in predicted.names])
    # 1 if the true labels start at a higher number than the predicted ones, -1 if at a lower one, else 0.
    shift = int(np.sign(true_numbers.min() - predicted_numbers.min()))
    if shift != 0:
        refuse_shifted(  # Raises only if many rows are off by `shift`.
            true,
            true_numbers,
            predicted_numbers,
            shift,
            advice="Count both columns from the same number. If only the true labels count from 1, pass "
            f"--first_label=1. {_RENAME}",
        )
    return predicted


def _in_one_vocabulary(true: Labels, predicted: Labels, options: ReadOptions) -> tuple[Labels, Labels]:
    """Rewrites the true and predicted labels so that both use the same spelling and numbering."""
    # Each is a (negative, positive) pair, such as ("no", "yes") or ("0", "1"), or else empty.
    true_pair, predicted_pair = known_binary_pair(true.names), known_binary_pair(predicted.names)
    pairs_differ = true_pair and predicted_pair and not known_binary_pair([*true.names, *predicted.names])
    # 0/1 beside -1/1 is not translated, as -1 and 0 may be different classes.
    are_both_numeric = {true_pair, predicted_pair} == {("0", "1"), ("-1", "1")}
    if pairs_differ and not are_both_numeric:
        translation = dict(zip(predicted_pair, true_pair, strict=True))  # Such as {"0": "no", "1": "yes"}.
        # `names` are the distinct labels, so this relabels every row.
        predicted = predicted._replace(names=[translation[name.casefold()] for name in predicted.names])
    if _is_numbered(true) and _is_numbered(predicted):
        predicted = _renumber_predictions(true, predicted, options.first_label)
    true = _numbers_to_class_names(true, options)
    predicted = _numbers_to_class_names(predicted, options)
    if _is_numbered(true) != _is_numbered(predicted):
        unnumbered = predicted if _is_numbered(true) else true
        unnumbered.refuse(  # Raises a `UserError` at the first label that is wrong.
            wrong=lambda name: not is_whole(name),
            why="is not a class number like those of the other column. "
            "Give the numbers' names with --class_names.",
        )
    return true, predicted


def _refuse_unmatched(
    true: Labels, true_classes: np.ndarray, predicted_classes: np.ndarray, names: tuple[str, ...]
) -> None:
    """Raises if the two columns seem to spell one class differently.

    For example, "cat" is never predicted, and its rows are mostly predicted as "kitten", which is never true.
    `true_classes` and `predicted_classes` are `[N]` indices into `names`.
    """
    never_predicted = ~np.isin(true_classes, predicted_classes)
    never_true = ~np.isin(predicted_classes, true_classes)
    unmatched = never_predicted & never_true  # All three are `[N]` masks of rows.
    if unmatched.all() or (
        unmatched.sum() >= max(5, _UNMATCHED_SHARE * len(true_classes))  # More than a few stray rows,
        and unmatched.sum() > never_predicted.sum() / 2  # and most of those whose label is never predicted,
        and len(names) < len(true_classes) / 5  # and over 5 rows per class, or they may arise by chance.
    ):
        row = int(unmatched.argmax())
        raise UserError(
            f"{true.describe_location(row)}: "
            f"{listed([names[k] for k in np.unique(true_classes[unmatched])], 4)} is never predicted, and "
            f"{listed([names[k] for k in np.unique(predicted_classes[unmatched])], 4)} never true. "
            f"{_RENAME} If they do differ, list "
            "every class in --class_names."
        )


def compare_labels(
    true: Labels, predicted: Labels, options: ReadOptions
) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
    """Compares true and predicted labels, after reconciling their spelling and numbering.

    Returns:
      `[N]` 1 where the prediction is correct and else 0, `[N]` true class indices, and the class names.
    """
    if not options.class_names:
        _refuse_padding(true, predicted)
    true, predicted = _in_one_vocabulary(true, predicted, options)
    # Case is ignored, unless two known classes differ only in case, such as "a" and "A" in both columns.
    fold_case = case_normaliser(options.class_names or sorted(set(true.names) & set(predicted.names)))
    name_by_key = {fold_case(name): name for name in (*predicted.names, *true.names)}  # True labels win.
    # Whole numbers are sorted by value, and text alphabetically.
    keys = sorted(name_by_key, key=lambda key: (int(key) if is_whole(key) else 0, key))
    class_names = tuple(name_by_key[key] for key in keys)
    index_by_key = {key: index for index, key in enumerate(keys)}
    true_classes = true.encode(lambda name: index_by_key[fold_case(name)])
    predicted_classes = predicted.encode(lambda name: index_by_key[fold_case(name)])
    if not options.class_names:
        _refuse_unmatched(true, true_classes, predicted_classes, class_names)
    return (true_classes == predicted_classes).astype(np.int32), true_classes, class_names
