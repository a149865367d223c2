"""From a metric's arguments, as users pass them, to `Inputs`. These checks need shapes alone."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from adacal_jax._io.errors import UserError
from adacal_jax.metrics.inputs import LARGEST_INT, Inputs, is_true, row_tolerance

Array = jax.Array | np.ndarray

_TELLING_ROWS = 20


def without_torch(value: Any) -> object:
    """A PyTorch tensor as NumPy can take it: off its device, without its gradient, and not in bfloat16."""
    if not hasattr(value, "detach"):
        return value
    value = value.detach().cpu()
    return value.float() if value.is_floating_point() and value.element_size() < 4 else value


def as_array(value: object, name: str) -> Array:
    """A JAX or NumPy array of real numbers, from anything array-like."""
    if isinstance(value, jax.Array):
        return value
    try:
        array = np.asarray(without_torch(value))
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise UserError(f"{name} must hold real numbers, not {array.dtype}.")
    if array.dtype.kind in "iu" and array.dtype.itemsize > 4 and array.size:
        if max(-int(array.min()), int(array.max())) > LARGEST_INT:
            return array.astype(np.float32)  # JAX would wrap it round, perhaps into a valid class.
        return array.astype(np.int32)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def recentred(logits: Array) -> Array:
    """Float64 logits less each row's largest, so that an offset does not cost digits in float32."""
    if not isinstance(logits, np.ndarray) or logits.dtype != np.float64 or not logits.size or not logits.ndim:
        return logits
    largest = logits.max(-1, keepdims=True)
    return logits - np.where(np.isfinite(largest), largest, 0)


def _check_classes(values: Array, labels: Array) -> None:
    if values.ndim == 0 or values.shape == labels.shape or values.shape[-1] < 2:
        raise UserError(
            f"probs has shape {values.shape} and labels {labels.shape}, but probs needs a last axis of two "
            "or more classes, which labels lacks. For P(class 1) pass binary=True; for top-1 confidences "
            "and their correctness pass top_label=True; for one-hot labels pass their argmax."
        )
    if labels.shape != values.shape[:-1]:
        fitting = [i for i in range(values.ndim) if values.shape[:i] + values.shape[i + 1 :] == labels.shape]
        cure = f" If the classes are on axis {fitting[0]}, pass axis={fitting[0]}." if fitting else ""
        raise UserError(
            f"labels has shape {labels.shape}, but probs {values.shape} needs {values.shape[:-1]}.{cure}"
        )


def like_labels(value: object, name: str, labels: Array) -> Array | None:
    if value is None:
        return None
    array = as_array(value, name)
    if array.shape != labels.shape:
        raise UserError(f"{name} has shape {array.shape}, but labels has {labels.shape}.")
    return array


def prepare(
    probs: ArrayLike,
    labels: ArrayLike,
    mask: ArrayLike | None = None,
    from_logits: bool = False,
    top_label: bool = False,
    weights: ArrayLike | None = None,
    binary: bool = False,
    ignore_label: int | None = None,
    axis: int = -1,
) -> Inputs:
    """Checks what shapes alone can tell, which also works on tracers."""
    if top_label and (from_logits or binary):
        other = "binary" if binary else "from_logits"
        raise UserError(f"{other} and top_label exclude each other: top_label takes top-1 confidences.")
    values = as_array(probs, "probs")
    targets = as_array(labels, "labels")
    if top_label or binary:
        form = "top_label" if top_label else "log_odds" if from_logits else "scores"
        if binary and values.shape == (*targets.shape, 1):
            values = values[..., 0]
        if targets.shape != values.shape:
            raise UserError(
                f"labels has shape {targets.shape}, but needs one for each of the {values.shape} scores."
            )
    else:
        form = "logits" if from_logits else "probs"
        if axis != -1:
            if not -values.ndim <= axis < values.ndim:
                raise UserError(f"axis is {axis}, but probs has shape {values.shape}.")
            values = values.__array_namespace__().moveaxis(values, axis, -1)
        _check_classes(values, targets)
        values = recentred(values) if from_logits else values
    kept = like_labels(mask, "mask", targets)
    if ignore_label is not None:
        counts = targets.astype(np.float32) != ignore_label  # In a narrow type the label would wrap round.
        kept = counts if kept is None else kept * counts
    return Inputs(values, targets, kept, form, like_labels(weights, "weights", targets))


def positive_int(value: int, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise UserError(f"{name} must be a whole number of at least 1 (static under jit), not {value!r}.")
    return int(value)


def looks_like_probabilities(values: Array) -> bool:
    """Whether supposed logits are known to be distributions, in more rows than a worked example has."""
    return (
        not isinstance(values, jax.core.Tracer)
        and values.ndim > 1
        and values.size >= _TELLING_ROWS * values.shape[-1] > _TELLING_ROWS
        and is_true(values.min() >= 0)
        and is_true(abs(values.sum(-1, dtype=np.float32) - 1).max() < row_tolerance(values.shape[-1]))
    )
