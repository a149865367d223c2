"""Validating arrays of predictions and labels, for reports and for `calibrate` and similar functions."""

from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from adacal_jax._io.tables.table import listed
from adacal_jax.errors import UserError
from adacal_jax.metrics.arguments import (
    Array,
    as_array,
    detach_tensor,
    looks_like_probabilities,
    subtract_row_max,
)
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.predictions.labels import Labels
from adacal_jax.predictions.tasks import MultiLabel, Task, numbered_classes, task_for
from adacal_jax.predictions.values import refuse_invalid, valid_rows


def checked_form(values: ArrayLike, from_logits: bool) -> Array:
    """Converts logits or probabilities to an array, and raises if supposed logits look like probabilities.

    Float64 logits are shifted to a row maximum of 0, so that a later cast to float32 keeps their precision.
    """
    values = as_array(values, "The logits" if from_logits else "The probabilities")
    if from_logits and looks_like_probabilities(values):
        raise UserError(
            "These values are taken as logits, but they look like probabilities. Pass logits, or "
            "from_logits=False."
        )
    return subtract_row_max(values) if from_logits else values


def per_row(column: object, name: str, count: int) -> np.ndarray:
    """Returns `column` as a 1-D array, and raises unless it has `count` values."""
    array = np.asarray(detach_tensor(column)).ravel()
    if len(array) != count:
        raise UserError(f"{name} has {len(array)} values, but there are {count} rows.")
    # An object array may not be sortable, so it becomes text. Segments are exempt, to keep None as missing.
    return array.astype(str) if array.dtype == object and name != "segments" else array


def checked_weights(weights: object, count: int) -> np.ndarray:
    """Returns `[count]` float64 sample weights, and raises unless finite, non-negative and not all 0."""
    array = per_row(as_array(weights, "weights"), "weights", count).astype(np.float64)
    if not (np.isfinite(array) & (array >= 0)).all() or not array.any():
        raise UserError("The weights must be finite and 0 or more, and not all 0.")
    return array


def column_names(probs: object) -> tuple[str, ...]:
    """Returns the column names of a DataFrame of predictions. Empty for an array, or for numbered columns."""
    columns = tuple(getattr(probs, "columns", ()))
    return columns if all(isinstance(name, str) for name in columns) else ()


def checked_names(source: str, names: Iterable[object], count: int) -> tuple[str, ...]:
    """Returns the class names as text, or numbers if there are none. Raises unless each class has its own."""
    texts = tuple(map(str, names)) or numbered_classes(count)
    if len(texts) != count or len(set(texts)) != count:
        raise UserError(
            f"Each of the {count} classes of {source} needs a distinct name, "
            f"but there are {len(texts)} class_names: {listed(texts)}."
        )
    return texts


def _without_one_hot(values: np.ndarray, labels: np.ndarray, from_logits: bool) -> np.ndarray:
    """Converts one-hot `[..., K]` labels to class indices. Returns other labels unchanged.

    Labels with the shape of `values` could also be one binary outcome per cell. It raises if that is unclear.
    """
    # One-hot labels are numeric, have the shape of `values`, and end in an axis of two classes or more.
    if (
        values.shape != labels.shape
        or values.ndim < 2
        or values.shape[-1] < 2
        or labels.dtype.kind not in "biuf"  # Not booleans or numbers.
    ):
        return labels
    is_one_hot = np.isin(labels, (0, 1)).all() and (labels.sum(-1) == 1).all()
    are_distributions = (
        not from_logits and valid_rows(values.reshape(-1, values.shape[-1]), from_logits=False).all()
    )
    if is_one_hot and (from_logits or are_distributions):
        return labels.argmax(-1)  # The labels and the values both have a class axis.
    if values.ndim > 2 and not is_one_hot and not are_distributions:
        return labels  # No sign of a class axis: these are binary outcomes, such as a stack of image masks.
    raise UserError(
        f"The scores and labels both have shape {values.shape}, but are not distributions with one-hot "
        "labels. If a row can have several labels, pass --multilabel (multilabel=True). Otherwise give "
        "class indices as labels, or flatten both to treat every cell as one binary score."
    )


def flatten_to_rows(
    source: str, probs: ArrayLike, labels: ArrayLike, from_logits: bool, multilabel: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Checks that the shapes of predictions and labels agree, and flattens their leading axes.

    Returns:
      Float `[N, K]` values or `[N, 1]` binary scores, and `[N]` labels. With `multilabel`, both are `[N, L]`.
    """
    values = np.asarray(as_array(probs, f"The predictions of {source}"))
    # NumPy does not count bfloat16 as a float, but JAX does.
    fits_float32 = jnp.issubdtype(values.dtype, jnp.floating) and values.itemsize <= 4
    values = values.astype(np.float32 if fits_float32 else np.float64, copy=False)
    targets = np.asarray(detach_tensor(labels))
    shapes = f"In {source}, the predictions have shape {values.shape} and the labels {targets.shape}."
    if not values.size:
        raise UserError(f"{shapes} There is nothing to use: the arrays are empty.")
    if multilabel:
        if values.ndim != 2 or values.shape != targets.shape or values.shape[1] < 2:
            raise UserError(f"{shapes} Multi-label ones must both be [N, L], with two labels or more.")
        return values, targets
    targets = _without_one_hot(values, targets, from_logits)
    if targets.shape == (*values.shape[:1], 1) and values.ndim <= 2:  # `[N, 1]` labels become `[N]`.
        targets = targets[:, 0]
    if targets.shape not in (values.shape, values.shape[:-1]):
        raise UserError(
            f"{shapes} They must be [N, K] (or [N] for a binary score) and [N], with the classes last."
        )
    return values.reshape(targets.size, -1), targets.ravel()


def refuse_if_also_names(indices: set[str], class_names: Sequence[str]) -> None:
    """Raises if the distinct labels `indices` could be class names too, and would then mean other classes.

    If a class never occurs, the labels 1 and 2 could be indices of the classes "1", "2" and "3", or names.
    """
    if indices < set(class_names) and any(class_names[int(label)] != label for label in indices):
        raise UserError(
            f"The labels {listed(sorted(indices))} may be indices into the classes {listed(class_names)}, "
            "or their names. Give the names, as strings."
        )


def checked_rows(
    probs: ArrayLike,
    labels: ArrayLike,
    from_logits: bool = False,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    class_names: Sequence[str] = (),
    multilabel: bool = False,
) -> tuple[Task, Rows]:
    """Validates predictions and labels.

    Returns:
      The task, and the rows. Their values are `[N, K]`, or `[N, 1]` if `probs` holds binary scores.
    """
    values, targets = flatten_to_rows("the arguments", probs, labels, from_logits, multilabel)
    if values.shape[1] > 1 and not multilabel:
        values = np.asarray(checked_form(values, from_logits))  # Rejects probabilities passed as logits.
    refuse_invalid(values, from_logits, multilabel)  # Rejects NaN, values out of range and wrong row sums.

    num_classes = max(values.shape[1], 2)  # One column is a binary score.
    has_class_names = len(class_names) > 0
    class_names = checked_names("the arguments", class_names, num_classes)  # By default "0", "1", ...
    task = MultiLabel(class_names) if multilabel else task_for(class_names)

    labels_per_row = num_classes if multilabel else 1
    true_labels = Labels.of_array(targets.ravel(), lambda cell: f"The label of row {cell // labels_per_row}")
    distinct_labels = set(true_labels.names)
    # Numeric labels are normally class indices. If they do not all lie in 0 to K - 1, they are looked up
    # among the given class names instead, such as the labels 1 to 5 for the classes "1" to "5".
    if has_class_names and not distinct_labels.issubset(numbered_classes(num_classes)):
        true_labels = true_labels._replace(are_class_indices=False)
    if true_labels.are_class_indices and not multilabel:
        refuse_if_also_names(distinct_labels, class_names)
    needs_class_names = not has_class_names and not true_labels.are_class_indices  # The labels are text.
    advice_on_error = "Name the classes with class_names." if needs_class_names else ""
    return task, Rows(
        values=values if from_logits else values.clip(0, 1),
        labels=task.encode_labels(true_labels, advice_on_error).astype(np.int64),
        weights=None if weights is None else checked_weights(weights, len(values)),
        groups=None if groups is None else per_row(groups, "groups", len(values)),
    )
