"""Converts a metric's arguments to `Inputs`. Shapes and dtypes are checked here, and values later."""

import numbers
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from adacal_jax.errors import UserError
from adacal_jax.metrics.inputs import LARGEST_INT, Inputs, is_true, row_tolerance

Array = jax.Array | np.ndarray

MIN_ROWS_TO_GUESS = 20


class Options(TypedDict, total=False):
    """The keywords that all metrics share. The package's docstring explains them."""

    mask: ArrayLike | None
    from_logits: bool
    top_label: bool
    weights: ArrayLike | None
    binary: bool
    multilabel: bool
    ignore_label: int | None
    axis: int


def detach_tensor(value: Any) -> object:
    """Makes a PyTorch tensor convertible to NumPy, and returns any other value unchanged.

    The tensor is detached and moved to the CPU. Floats narrower than 32 bits become float32, because NumPy
    has no bfloat16.
    """
    if not hasattr(value, "detach"):
        return value
    value = value.detach().cpu()
    return value.float() if value.is_floating_point() and value.element_size() < 4 else value


def as_array(value: object, name: str) -> Array:
    """Converts an array-like to a JAX or NumPy array of real numbers. `name` is used in the error message."""
    if isinstance(value, jax.Array):
        return value
    try:
        array = np.asarray(detach_tensor(value))
    except jax.errors.TracerArrayConversionError:  # Such as a list of tracers.
        return jnp.asarray(value)
    # Bool, int, unsigned or float. NumPy does not count bfloat16 as a float, but JAX does.
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise UserError(f"{name} must hold real numbers, not {array.dtype}.")
    # 64-bit integers are narrowed here, because JAX would narrow them without checking their range.
    if array.dtype.kind in "iu" and array.dtype.itemsize > 4 and array.size:
        if max(-int(array.min()), int(array.max())) > LARGEST_INT:
            return array.astype(np.float32)  # int32 would overflow, perhaps into a valid label.
        return array.astype(np.int32)
    return array.astype(array.dtype.newbyteorder("="), copy=False)  # JAX needs the native byte order.


def subtract_row_max(logits: Array) -> Array:
    """Subtracts each row's maximum from float64 NumPy logits, and returns other arrays unchanged.

    The softmax stays the same, and a large common offset no longer costs precision in the cast to float32.
    """
    if not isinstance(logits, np.ndarray) or logits.dtype != np.float64 or not logits.size or not logits.ndim:
        return logits
    largest = logits.max(-1, keepdims=True)
    return logits - np.where(np.isfinite(largest), largest, 0)


def _with_classes_last(values: Array, labels: Array, axis: int) -> Array:
    """Moves the class `axis` to the end, and checks that the result is `[..., K]` for `[...]` labels."""
    if axis != -1:
        if not -values.ndim <= axis < values.ndim:
            raise UserError(f"axis is {axis}, but probs has shape {values.shape}.")
        values = values.__array_namespace__().moveaxis(values, axis, -1)
    if values.ndim == 0 or values.shape == labels.shape or values.shape[-1] < 2:
        raise UserError(
            f"probs has shape {values.shape} and labels {labels.shape}, but expected probs [..., K] with "
            "K >= 2 classes on the last axis, and labels [...]. For P(class 1) pass binary=True; for top-1 "
            "confidences and their correctness pass top_label=True; for one-hot labels pass their argmax. "
            "For several labels per example, pass multilabel=True."
        )
    if labels.shape != values.shape[:-1]:
        # An axis could hold the classes if removing it leaves the labels' shape.
        axes = [i for i in range(values.ndim) if values.shape[:i] + values.shape[i + 1 :] == labels.shape]
        hint = f" If the classes are on axis {axes[0]}, pass axis={axes[0]}." if axes else ""
        raise UserError(
            f"labels has shape {labels.shape}; expected {values.shape[:-1]} for probs {values.shape}.{hint}"
        )
    return values


def per_example_array(value: object, name: str, labels: Array, multilabel: bool = False) -> Array | None:
    """Converts an optional per-example argument to an array, and checks that it has the labels' shape.

    With `multilabel`, a `[...]` array is repeated for each label of `[..., L]`.
    """
    if value is None:
        return None
    array = as_array(value, name)
    if multilabel and array.shape == labels.shape[:-1]:
        return array.__array_namespace__().broadcast_to(array[..., None], labels.shape)
    if array.shape != labels.shape:
        raise UserError(f"{name} has shape {array.shape}, but labels has {labels.shape}.")
    return array


def _one_score_per_label(values: Array, labels: Array, binary: bool) -> Array:
    """Returns `values` with the labels' shape, or raises. A binary `[..., 1]` column loses its last axis."""
    if binary and values.shape == (*labels.shape, 1):
        values = values[..., 0]
    if labels.shape != values.shape:
        raise UserError(f"labels has shape {labels.shape}, but must match the scores' shape {values.shape}.")
    return values


def checked_inputs(
    probs: ArrayLike,
    labels: ArrayLike,
    mask: ArrayLike | None = None,
    from_logits: bool = False,
    top_label: bool = False,
    weights: ArrayLike | None = None,
    binary: bool = False,
    ignore_label: int | None = None,
    axis: int = -1,
    multilabel: bool = False,
) -> Inputs:
    """Checks a metric's arguments and bundles them as `Inputs`, with the class axis last.

    Only shapes, dtypes and options are checked, so this also works on tracers. `ignore_label` is merged into
    the mask. The package docstring describes the arguments.
    """
    binary = binary or multilabel  # Each of several labels has a binary score.
    if top_label and (from_logits or binary):
        raise UserError(
            "top_label expects top-1 confidences. It cannot be combined with "
            "from_logits, binary or multilabel."
        )
    values = as_array(probs, "probs")
    targets = as_array(labels, "labels")
    if top_label:
        form = "top_label"
        values = _one_score_per_label(values, targets, binary=False)
    elif binary:
        form = "log_odds" if from_logits else "scores"
        values = _one_score_per_label(values, targets, binary=True)
    else:
        form = "logits" if from_logits else "probs"
        values = _with_classes_last(values, targets, axis)
        values = subtract_row_max(values) if from_logits else values  # Keeps precision in float32.
    if multilabel and (values.ndim < 2 or axis not in (-1, values.ndim - 1)):
        raise UserError(f"multilabel needs [..., L] scores with the labels last, not shape {values.shape}.")
    included = per_example_array(mask, "mask", targets, multilabel)
    if ignore_label is not None:
        labelled = targets.astype(np.float32) != ignore_label  # A narrow integer dtype could overflow.
        # A product keeps a mask value other than 0 or 1, so that it is still reported as invalid later.
        included = labelled if included is None else included * labelled
    return Inputs(
        values,
        labels=targets,
        mask=included,
        form=form,
        weights=per_example_array(weights, "weights", targets, multilabel),
        multilabel=multilabel,
    )


def positive_int(value: int, name: str) -> int:
    """Returns `value` as an int, or raises `UserError` unless it is an integer of at least 1."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise UserError(f"{name} must be an integer of at least 1 (static under jit), not {value!r}.")
    return int(value)


def looks_like_probabilities(values: Array) -> bool:
    """Returns True if `values` has at least 20 rows, and every row is non-negative and sums to about 1.

    This detects probabilities that were passed as logits. A few hand-written rows of logits could look like
    probabilities by coincidence, hence the minimum. The result is False for a tracer.
    """
    # Under `jit` even a concrete JAX array's minimum is a tracer, for which `is_true` returns False.
    return (
        not isinstance(values, jax.core.Tracer)
        and values.ndim > 1
        and values.shape[-1] > 1
        and values.size >= MIN_ROWS_TO_GUESS * values.shape[-1]
        and is_true(values.min() >= 0)
        and is_true(abs(values.sum(-1, dtype=np.float32) - 1).max() < row_tolerance(values.shape[-1]))
    )
