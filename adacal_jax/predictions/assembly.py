"""Validating values and labels, and combining them into `Predictions`."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from adacal_jax._io.cells import canonical_label
from adacal_jax._io.tables.table import listed
from adacal_jax.errors import UserError
from adacal_jax.metrics.arguments import subtract_row_max
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.predictions.checked import checked_names
from adacal_jax.predictions.label_flags import MISSING_LABEL_ADVICE, binary_task, class_indices
from adacal_jax.predictions.labels import Labels
from adacal_jax.predictions.matching import class_positions
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.predictions.reading import ReadOptions
from adacal_jax.predictions.tasks import Binary, MultiLabel, Task, task_with_positive
from adacal_jax.predictions.values import Place, checked_values, expand_binary


def _class_names(
    source: str, source_names: Sequence[str], count: int, options: ReadOptions
) -> tuple[str, ...]:
    """Returns the class names: from `--class_names`, else from the source, else numbers."""
    flag_names = options.class_names
    if flag_names and list(source_names) != flag_names and sorted(source_names) == sorted(flag_names):
        raise UserError(f"{source} already names these classes, in another order. Drop --class_names.")
    first_label = options.first_label or 0
    return checked_names(source, flag_names or source_names or range(first_label, first_label + count), count)


def _named_binary(task: Task, names: Sequence[str]) -> Task:
    """Returns a binary score's task, with the classes "0" and "1" renamed to `names` (`--class_names`).

    Other classes cannot be renamed, so it raises unless `names` are those same classes, in any order.
    """
    if len(set(names)) == len(names) == 2:
        if class_positions(names, task.class_names) is not None:  # Both classes are among `names`.
            return task
        if task.class_names == ("0", "1"):
            return Binary(tuple(names))
    raise UserError(
        f"--class_names is {listed(names)}, but this score is for the labels {listed(task.class_names)}. "
        "Only the labels 0 and 1 can be given names, with 1 as the positive class."
    )


def _multilabel_task(source: str, source_names: Sequence[str], count: int, options: ReadOptions) -> Task:
    """Returns the task of `count` tags, and raises for a flag that is about a row's single label."""
    if (
        options.ignore_label
        or options.rename_labels
        or options.positive_label
        or options.first_label is not None
    ):
        raise UserError(
            "--ignore_label, --rename_labels, --positive_label and --first_label do not apply to "
            "--multilabel."
        )
    return MultiLabel(_class_names(source, source_names, count, options))


def build_predictions(
    source: str,
    values: np.ndarray,
    labels: Labels,
    from_logits: bool,
    describe_location: Place,
    source_class_names: Sequence[str],
    options: ReadOptions,
) -> Predictions:
    """Validates values and labels, infers the task, and returns `Predictions`.

    Args:
      source: the name of the data, for titles and messages.
      values: `[N, K]` values per class or tag, or `[N, 1]` binary scores, which become two columns.
      labels: the true labels. Multi-label ones are those of all cells, in row-major order.
      from_logits: whether `values` are logits rather than probabilities.
      describe_location: maps a row and column of `values` to its location, for error messages.
      source_class_names: the class names that the source provides, if any.
      options: the user's options on how to read the data.
    """
    if not options.multilabel:
        labels.refuse_missing(MISSING_LABEL_ADVICE)
    values, notes = checked_values(values, from_logits, describe_location, options.multilabel)
    is_score = values.shape[1] == 1 and not options.multilabel
    if options.multilabel:
        task = _multilabel_task(source, source_class_names, values.shape[1], options)
        indices = task.encode_labels(labels)
    elif is_score:
        task = binary_task(labels, options.positive_label)
        values = expand_binary(values.astype(np.float64), from_logits)
        # The classes are named after the labels, so a label such as -1 or 1 is a name, not an index.
        indices = task.encode_labels(labels._replace(are_class_indices=False))
        task = _named_binary(task, options.class_names) if options.class_names else task
    else:
        class_names = _class_names(source, source_class_names, values.shape[1], options)
        task = task_with_positive(source, class_names, options.positive_label)
        indices = class_indices(labels, task, predicted=values.argmax(1), first_label=options.first_label)
        values = np.asarray(subtract_row_max(values)) if from_logits else values
    return Predictions(
        source, task, Rows(values, indices), from_logits, notes=tuple(notes), is_score=is_score
    )


def ignored_note(count: int, options: ReadOptions) -> tuple[str, ...]:
    """Returns a note that `--ignore_label` dropped `count` rows, or no note if the flag is unset."""
    return (
        (f"{count:,} rows with the label {listed(options.ignore_label)} were left out.",)
        if options.ignore_label
        else ()
    )


def _seems_swapped(predictions: Predictions, options: ReadOptions) -> bool:
    """Whether label 1 seems to mean the class of column 0, and not that of column 1 as is assumed.

    If the assumption is right, the rows labelled 1 favour column 1 more than the other rows do.
    """
    values, has_label_1 = predictions.test.values, predictions.test.labels == 1
    margin = (values[:, 1] - values[:, 0]).clip(-50, 50)  # Logits may be infinite.
    if has_label_1.all() or not has_label_1.any() or not margin.std():
        return False
    # The evidence for the assumption is a z-score: the correlation over its standard error, 1 / sqrt(N).
    z_score = np.corrcoef(margin, has_label_1)[0, 1] * len(margin) ** 0.5
    # Label 1 usually marks the positive class. So if the user says that column 0 is the positive one, a swap
    # is likely, and only a significant correlation rules it out.
    user_says_column_0_is_positive = options.positive_label is not None and predictions.task.positive == 0
    z_score_to_rule_out_swap = 2 if user_says_column_0_is_positive else 0
    return z_score < z_score_to_rule_out_swap


def _seems_permuted(predictions: Predictions) -> bool:
    """Whether the class columns seem out of order: permuting them would raise accuracy by over 20 points.

    It is false with fewer than 10 rows per class, where that could be chance.
    """
    truth, predicted = predictions.test.labels, predictions.test.values.argmax(1)
    confusion = sparse.csr_array((np.ones(len(truth)), (truth, predicted)))  # Repeated cells are summed.
    usual_prediction = np.ravel(confusion.argmax(axis=1))  # The class predicted most often for each label.
    present_labels = np.unique(truth)
    is_one_to_one = len(set(usual_prediction[present_labels])) == len(present_labels)
    is_better = np.mean(usual_prediction[truth] == predicted) > np.mean(truth == predicted) + 0.2
    return is_one_to_one and len(truth) >= 10 * len(predictions.class_names) and bool(is_better)


def refuse_doubtful_order(predictions: Predictions, labels: Labels, options: ReadOptions) -> None:
    """Raises if a table's numeric labels seem to number the classes in another order than its columns do.

    With the columns `p_dog, p_cat`, label 0 is only assumed to mean dog. The predictions may contradict that.
    """
    class_names = {canonical_label(name).casefold() for name in predictions.class_names}
    labels_are_class_names = {label.casefold() for label in labels.names} <= class_names
    labels_were_one_hot = labels.are_class_indices  # In a table, only one-hot label columns set this field.
    # In these cases the order is given, so there is no assumption to check.
    if labels_are_class_names or labels_were_one_hot or options.class_columns or options.class_names:
        return
    seems_misordered = (
        _seems_swapped(predictions, options)
        if isinstance(predictions.task, Binary)
        else _seems_permuted(predictions)
    )
    if seems_misordered:
        raise UserError(
            f"{predictions.name}: the labels are numbers, but the predictions suggest that they do not index "
            f"the classes in the order {listed(predictions.class_names, 5)}. "
            "List the columns in the order of their labels with --class_columns."
        )
