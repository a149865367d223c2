"""Joining checked values and labels into `Predictions`."""

from collections.abc import Sequence

import numpy as np

from adacal_jax._io.cells import canonical
from adacal_jax._io.errors import UserError
from adacal_jax._io.tables.table import listed
from adacal_jax.metrics.arguments import subtract_row_max
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.predictions.labels import IGNORE_MISSING, binary_task, class_indices
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.predictions.reading import ReadOptions
from adacal_jax.tasks.labels import Labels
from adacal_jax.tasks.task import Binary, Task, positive_class, task_for
from adacal_jax.tasks.values import Place, checked_values, two_columns


def _names(source: str, own: Sequence[str], count: int, reading: ReadOptions) -> list[str]:
    given = reading.class_names
    if given and list(own) != given and sorted(own) == sorted(given):
        raise UserError(f"{source} names these classes itself, in another order. Leave --class_names out.")
    names = list(given or own or (str(k + (reading.first_label or 0)) for k in range(count)))
    if len(names) != count or len(set(names)) < count:
        raise UserError(
            f"There are {len(set(names))} distinct class names for the {count} classes of {source}."
        )
    return names


def assemble(
    source: str,
    values: np.ndarray,
    labels: Labels,
    logits: bool,
    place: Place,
    names: Sequence[str],
    reading: ReadOptions,
) -> Predictions:
    """Predictions from `[N, K]` values, or from binary scores `[N, 1]`."""
    labels.refuse_missing(IGNORE_MISSING)
    values, notes = checked_values(values, logits, place)
    task: Task
    if values.shape[1] == 1:
        task = binary_task(labels, reading.positive_label)
        values, indices = two_columns(values, logits), task.encode_labels(labels._replace(positional=False))
    else:
        names = _names(source, names, values.shape[1], reading)
        task = task_for(names, positive_class(source, names, reading.positive_label))
        indices = class_indices(labels, task, values.argmax(1), reading.first_label)
        values = np.asarray(subtract_row_max(values)) if logits else values
    return Predictions(source, task, Rows(values, indices), logits, notes=tuple(notes))


def ignored_note(count: int, reading: ReadOptions) -> tuple[str, ...]:
    return (
        (f"{count:,} rows with the label {listed(reading.ignore_label)} were left out.",)
        if reading.ignore_label
        else ()
    )


def refuse_doubtful_order(found: Predictions, labels: Labels, reading: ReadOptions) -> None:
    """Labels that are numbers count the columns in order. Asks where the rows speak against that."""
    names = {canonical(name).casefold() for name in found.class_names}
    by_name = {name.casefold() for name in labels.names} <= names
    if by_name or labels.positional or reading.class_columns or reading.class_names:
        return
    values, truth = found.test.values, found.test.labels
    if isinstance(found.task, Binary):
        lead = (values[:, 1] - values[:, 0]).clip(-50, 50)
        second = truth == 1
        if not 0 < second.sum() < len(second) or not lead.std():
            return
        evidence = np.corrcoef(lead, second)[0, 1] * len(lead) ** 0.5
        doubtful = evidence < (2 if reading.positive_label is not None and found.task.positive == 0 else 0)
    else:
        pairs, counts = np.unique(np.stack([truth, values.argmax(1)]), axis=1, return_counts=True)
        usual = np.zeros(values.shape[1], np.int64)
        usual[pairs[0, counts.argsort()]] = pairs[1, counts.argsort()]  # Each label's commonest prediction.
        best = np.mean(usual[truth] == values.argmax(1))
        right = np.mean(truth == values.argmax(1))
        is_one_to_one = len(set(usual[np.unique(truth)])) == len(np.unique(truth))
        doubtful = is_one_to_one and len(truth) >= 10 * values.shape[1] and best > right + 0.2
    if doubtful:
        raise UserError(
            f"{found.name}: the labels are numbers, and the rows do not bear out that they count the "
            "classes in the "
            f"order {listed(found.class_names, 5)}. List the columns in the order of their labels with "
            "--class_columns."
        )
