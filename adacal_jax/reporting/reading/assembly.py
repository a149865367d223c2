"""Joining checked values and labels into `Predictions`."""

from collections.abc import Sequence

import numpy as np

from adacal_jax.errors import UserError
from adacal_jax.reporting.predictions import Predictions, Rows
from adacal_jax.reporting.reading.labels import Labels, binary_outcomes, canonical, class_indices, usual_pair
from adacal_jax.reporting.reading.request import Request
from adacal_jax.reporting.reading.values import Place, checked_values, two_columns


def _names(source: str, own: Sequence[str], count: int, request: Request) -> list[str]:
    given = request.class_names
    if given and list(own) != given and sorted(own) == sorted(given):
        raise UserError(f"{source} names these classes itself, in another order. Leave --class_names out.")
    names = list(given or own or (str(k + (request.first_label or 0)) for k in range(count)))
    if len(names) != count or len(set(names)) < count:
        raise UserError(
            f"There are {len(set(names))} distinct class names for the {count} classes of {source}."
        )
    return names


def positive_class(source: str, names: Sequence[str], positive_label: str | None) -> int:
    """Which of two classes is the positive one: as asked, or as their names say, or the second."""
    keys, pair = [canonical(name).casefold() for name in names], usual_pair(names)
    if positive_label is None:
        return keys.index(pair[1]) if pair and pair[1] in keys else 1
    wanted = canonical(positive_label).casefold()
    if len(names) > 2 or wanted not in keys:
        raise UserError(
            f"--positive_label must be one of two classes, but {source} has {', '.join(names[:5])}."
        )
    return keys.index(wanted)


def assemble(
    source: str,
    values: np.ndarray,
    labels: Labels,
    logits: bool,
    place: Place,
    names: Sequence[str],
    request: Request,
) -> Predictions:
    """Predictions from `[N, K]` values, or from binary scores `[N, 1]`."""
    values, notes = checked_values(values, logits, place)
    if values.shape[1] == 1:
        indices, names = binary_outcomes(labels, request.positive_label)
        values, positive = two_columns(values, logits), 1
    else:
        names = _names(source, names, values.shape[1], request)
        indices = class_indices(labels, names, values.argmax(1), request.first_label)
        positive = positive_class(source, names, request.positive_label)
    rows = Rows(values.astype(np.float32, copy=False), indices)
    return Predictions(source, rows, logits, tuple(names), positive=positive, notes=tuple(notes))
