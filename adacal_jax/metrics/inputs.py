"""The door of every metric: shapes, one checked read of the array, and the cause of a refusal."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from adacal_jax.errors import UserError
from adacal_jax.metrics.borrowed import Borrowed, borrow

T = TypeVar("T")

NEGATIVE_SLACK = 1e-6  # 1 - (the other probabilities) can round to just below 0.
_TELLING_ROWS = 20
_POISON = np.iinfo(np.int32).max


def row_tolerance(num_classes: int) -> float:
    """How far a row may miss 1: what bfloat16, or three decimals in each of K cells, explains."""
    return min(0.01 + 0.001 * math.sqrt(num_classes), 0.05)


class TopLabel(NamedTuple):
    """Each example's top-1 prediction, as `[N]` arrays. Masked rows are 0 and False."""

    confidence: jax.Array
    correct: jax.Array
    mask: jax.Array
    invalid: jax.Array

    @property
    def count(self) -> jax.Array:  # type: ignore[override]
        return self.mask.sum()

    def mean(self, values: jax.Array) -> jax.Array:
        """The mean of `values` over the rows that count."""
        return jnp.where(self.mask, values, 0).sum(dtype=jnp.float32) / self.count

    def guard(self, result: T) -> T:
        """`result`, with NaN in every float unless the input was valid."""
        ok = ~self.invalid.any() & self.mask.any()
        return jax.tree.map(
            lambda x: jnp.where(ok, x, jnp.nan) if jnp.issubdtype(x.dtype, jnp.floating) else x, result
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Inputs:
    """A metric's arguments, with checked shapes. `form` is "probs", "logits" or "top_label"."""

    values: Any
    labels: Any
    mask: Any
    form: str = dataclasses.field(metadata={"static": True})

    @property
    def pieces(self) -> list[jax.Array]:
        """`rows`, in the parts that can be read without a copy."""
        if isinstance(self.values, Borrowed):
            return self.values.pieces
        return [jnp.reshape(self.values, (-1, self.values.shape[-1]))]

    @property
    def rows(self) -> jax.Array:
        """The values as `[N, K]`, in their own type."""
        return jnp.concatenate(self.pieces)

    @property
    def targets(self) -> jax.Array:
        """The labels as int32 `[N]`, with -1 for one that is not a whole number."""
        labels = jnp.ravel(self.labels)
        if jnp.issubdtype(labels.dtype, jnp.floating):
            labels = jnp.where(labels == jnp.round(labels), labels, -1)
        if labels.dtype.itemsize > 4:
            labels = jnp.where((labels >= 0) & (labels <= _POISON), labels, _POISON)
        return labels.astype(jnp.int32)

    def at_label(self, rows: jax.Array) -> jax.Array:
        """Each row's entry for its true class, as float32."""
        picked = jnp.take_along_axis(rows, self.targets[:, None], axis=1, mode="clip")
        return picked[:, 0].astype(jnp.float32)

    def probabilities(self, rows: jax.Array) -> jax.Array:
        """Some of `self.rows`, as float32 probabilities."""
        rows = rows.astype(jnp.float32)
        return jax.nn.softmax(rows) if self.form == "logits" else jnp.clip(rows, 0, 1)

    def top(self) -> TopLabel:
        confidence, correct, valid = _READERS[self.form](self)
        mask = jnp.ones_like(valid) if self.mask is None else jnp.ravel(self.mask) != 0
        invalid = mask & ~valid
        if self.mask is not None:
            invalid |= mask & (jnp.ravel(self.mask) != 1)
        return TopLabel(jnp.where(mask & valid, jnp.clip(confidence, 0, 1), 0), correct & mask, mask, invalid)


def _read_probs(inputs: Inputs) -> tuple[jax.Array, ...]:
    pieces = inputs.pieces
    if len(pieces) == 1:
        return _read_piece(inputs)
    labels = jnp.split(inputs.targets, [len(pieces[0])])
    found = [
        _read_piece(Inputs(piece, part, None, "probs")) for piece, part in zip(pieces, labels, strict=True)
    ]
    return tuple(map(jnp.concatenate, zip(*found, strict=True)))


def _read_piece(inputs: Inputs) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Maximum, tie-break, range check and row sum, all in one read of the array.

    Non-negative floats sort as their bits do. Doubling the bits frees the lowest one to say "this
    class comes before the label", so the label wins a tie only where `argmax` would choose it.
    """
    probs, labels = inputs.rows.astype(jnp.float32), inputs.targets
    num_classes = probs.shape[1]
    tolerance = row_tolerance(num_classes)

    def doubled(p: jax.Array) -> jax.Array:
        return 2 * lax.bitcast_convert_type(jnp.where(p > 0, p, 0), jnp.int32)

    earlier = jnp.arange(num_classes, dtype=jnp.int32)[None] < labels[:, None]
    in_range = (probs >= -NEGATIVE_SLACK) & (probs <= 1 + tolerance)
    best, total = lax.reduce(
        (jnp.where(in_range, doubled(probs) + earlier, _POISON), lax.stop_gradient(probs)),
        (np.int32(0), np.float32(0)),
        lambda a, b: (jnp.maximum(a[0], b[0]), a[1] + b[1]),
        (1,),
    )
    valid = (best != _POISON) & (jnp.abs(total - 1) <= tolerance) & (labels >= 0) & (labels < num_classes)
    confidence = lax.bitcast_convert_type(best >> 1, jnp.float32)
    return confidence, best == doubled(inputs.at_label(inputs.rows)), valid


def _read_logits(inputs: Inputs) -> tuple[jax.Array, jax.Array, jax.Array]:
    logits, labels = inputs.rows.astype(jnp.float32), inputs.targets
    confidence = 1 / jnp.exp(logits - logits.max(1, keepdims=True)).sum(1)
    valid = jnp.isfinite(confidence) & (labels >= 0) & (labels < logits.shape[1])
    return confidence, logits.argmax(1) == labels, valid


def _read_top_label(inputs: Inputs) -> tuple[jax.Array, jax.Array, jax.Array]:
    confidence, correct = jnp.ravel(inputs.values).astype(jnp.float32), inputs.targets
    in_range = (confidence >= -NEGATIVE_SLACK) & (confidence <= 1 + NEGATIVE_SLACK)
    return confidence, correct == 1, in_range & ((correct == 0) | (correct == 1))


_READERS = {"probs": _read_probs, "logits": _read_logits, "top_label": _read_top_label}


def as_array(value: Any, name: str) -> Any:
    """A JAX or NumPy array of real numbers, from anything array-like."""
    if isinstance(value, jax.Array):
        return value
    try:
        array = np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise UserError(f"{name} must hold real numbers, not {array.dtype}.")
    if array.dtype.kind in "iu" and array.dtype.itemsize > 4 and array.size:
        if max(-int(array.min()), int(array.max())) > _POISON:
            return array.astype(np.float32)  # JAX would wrap it round, perhaps into a valid class.
        return array.astype(np.int32)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def prepare(
    probs: Any, labels: Any, mask: Any = None, from_logits: bool = False, top_label: bool = False
) -> Inputs:
    """Checks what shapes alone can tell, which also works on tracers."""
    if from_logits and top_label:
        raise UserError("from_logits and top_label exclude each other: a top-1 logit is no confidence.")
    values, labels = as_array(probs, "probs"), as_array(labels, "labels")
    examples = values.shape if top_label else values.shape[:-1]
    if not top_label and (values.ndim == 0 or values.shape == labels.shape or values.shape[-1] < 2):
        raise UserError(
            f"probs has shape {values.shape} and labels {labels.shape}, but probs needs a last axis of two "
            "or more classes, which labels lacks. For P(class 1) pass stack([1 - p, p], -1); for top-1 "
            "confidences and their correctness pass top_label=True; for one-hot labels pass their argmax."
        )
    if labels.shape != examples:
        raise UserError(f"labels has shape {labels.shape}, but probs {values.shape} needs {examples}.")
    if mask is not None:
        mask = as_array(mask, "mask")
        if mask.shape != examples:
            raise UserError(f"mask has shape {mask.shape}, but labels has {examples}.")
    return Inputs(values, labels, mask, "top_label" if top_label else "logits" if from_logits else "probs")


def positive_int(value: int, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise UserError(f"{name} must be a whole number of at least 1 (static under jit), not {value!r}.")
    return int(value)


def is_true(flag: jax.Array) -> bool:
    """Whether `flag` is known to be true. Under a transformation nothing is known."""
    return not isinstance(flag, jax.core.Tracer) and bool(flag)


def looks_like_probabilities(values: Any) -> bool:
    """Whether supposed logits are known to be distributions, in more rows than a worked example has."""
    return (
        values.ndim > 1
        and values.size >= _TELLING_ROWS * values.shape[-1] > _TELLING_ROWS
        and is_true(values.min() >= 0)
        and is_true(abs(values.sum(-1, dtype=np.float32) - 1).max() < row_tolerance(values.shape[-1]))
    )


def auto_sharded(function: Callable[..., T], *args: Any) -> T:
    """Calls `function`, and leaves its partitioning to XLA even on a mesh with explicit axes."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*args)
    whole = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=whole)(*args)


@functools.partial(jax.jit, static_argnames=("core", "options"))
def _guarded(core: Callable[..., T], inputs: Inputs, args: tuple, options: tuple) -> tuple[T, jax.Array]:
    def guarded(inputs: Inputs, args: tuple) -> tuple[T, jax.Array]:
        top = inputs.top()
        return top.guard(core(inputs, top, *args, **dict(options))), top.invalid.any() | ~top.mask.any()

    return auto_sharded(guarded, inputs, args)


def measure(core: Callable[..., T], inputs: Inputs, *args: Any, **options: Any) -> T:
    """Runs `core(inputs, top, *args, **options)` jitted, with static options, and refuses bad input."""
    if inputs.labels.size == 0:
        raise UserError("There are no examples to measure: the arrays are empty.")
    given = dataclasses.replace(inputs, values=borrow(inputs.values)) if inputs.form == "probs" else inputs
    result, refused = _guarded(core, given, args, tuple(options.items()))
    if is_true(refused):
        raise UserError(explain(inputs))
    return result


def explain(inputs: Inputs) -> str:
    """Says what is wrong with the first invalid row."""
    if not all(getattr(leaf, "is_fully_addressable", True) for leaf in jax.tree.leaves(inputs)):
        return "The input is all masked, or has NaN, a label out of range or rows that are not probabilities."
    inputs = jax.device_get(inputs)
    invalid = np.asarray(inputs.top().invalid)
    if not invalid.any():
        return "There are no examples to measure: every row is masked."
    index = tuple(int(i) for i in np.unravel_index(invalid.argmax(), inputs.labels.shape))
    where = f"Row {index[0] if len(index) == 1 else index} ({invalid.sum()} of {invalid.size} are invalid)"
    row, label = np.asarray(inputs.values[index], np.float64), float(inputs.labels[index])
    if inputs.mask is not None and inputs.mask[index] != 1:
        return f"{where} has mask {inputs.mask[index]}. A mask is 0 or 1; weights are not supported."
    if np.isnan(row).any():
        return f"{where} holds NaN. Mend it, or leave it out with mask=."
    if inputs.form == "top_label":
        return (
            f"{where} has confidence {row:g} and correctness {label:g}; they must be in [0, 1], and 0 or 1."
        )
    if not (label.is_integer() and 0 <= label < row.size):
        return (
            f"{where} has label {label:g}, out of range: labels are whole numbers from 0 to {row.size - 1}. "
            "Leave padding out with mask=."
        )
    if inputs.form == "logits":
        return f"{where} has a logit of +inf, or no finite logit."
    return (
        f"{where} is not probabilities: it runs from {row.min():.4g} to {row.max():.4g} and sums to "
        f"{row.sum():.4g}. For logits pass from_logits=True."
    )
