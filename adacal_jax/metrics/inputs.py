"""A metric's input, and the one checked read of its array."""

import dataclasses
import math
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from adacal_jax.metrics.zero_copy import InPlace

T = TypeVar("T")
EitherArray = Any  # JAX's or NumPy's, where reports share the metrics' arithmetic. Like gives like.

NEGATIVE_SLACK = 1e-6  # 1 - (the other probabilities) can round to just below 0.
LARGEST_INT = np.iinfo(np.int32).max
_OUT_OF_RANGE = np.uint32(2**32 - 1)


def row_tolerance(num_classes: int) -> float:
    """How far a row may miss 1: what bfloat16, or three decimals in each of K cells, explains."""
    return min(0.01 + 0.001 * math.sqrt(num_classes), 0.05)


def as_counts(weights: T) -> T:
    """Whole-number weights stay, as repeated rows. Others sum to Kish's effective number of rows."""
    xp, given = weights.__array_namespace__(), weights  # type: ignore[attr-defined]
    relative = given / xp.max(given)
    return xp.where(
        xp.all(xp.round(given) == given), given, relative * (relative.sum() / (relative**2).sum())
    )


class TopLabel(NamedTuple):
    """Each example's top-1 prediction, as `[N]` arrays. Masked rows are 0 and False.

    For a binary score, `confidence` is P(positive) and `correct` says whether the row is positive.
    """

    confidence: jax.Array
    correct: jax.Array
    mask: jax.Array
    invalid: jax.Array
    weights: jax.Array | None = None

    @property
    def count(self) -> jax.Array:  # type: ignore[override]
        return self.mask.sum()

    @property
    def total(self) -> jax.Array:
        """The summed weights, which without any is the count."""
        return self.count if self.weights is None else self.weights.sum()

    def weighted(self, values: jax.Array) -> jax.Array:
        return values if self.weights is None else self.weights * values

    def with_counts(self) -> "TopLabel":
        return self if self.weights is None else self._replace(weights=as_counts(self.weights))

    def mean(self, values: jax.Array) -> jax.Array:
        """The mean of `values` over the rows that count."""
        return self.weighted(jnp.where(self.mask, values, 0)).sum(dtype=jnp.float32) / self.total

    def guard(self, result: T) -> T:
        """`result`, with NaN in every float unless the input was valid."""
        ok = ~self.invalid.any() & self.mask.any()
        return jax.tree.map(
            lambda x: jnp.where(ok, x, jnp.nan) if jnp.issubdtype(x.dtype, jnp.floating) else x, result
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Inputs:
    """A metric's arguments, with checked shapes. `form` is a key of `_READERS`."""

    values: Any
    labels: Any
    mask: Any
    form: str = dataclasses.field(metadata={"static": True})
    weights: Any = None

    @property
    def is_binary(self) -> bool:
        return self.form in ("scores", "log_odds")

    @property
    def pieces(self) -> list[jax.Array]:
        """`rows`, in the parts that can be read without a copy."""
        if isinstance(self.values, InPlace):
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
            labels = jnp.where((labels >= 0) & (labels <= LARGEST_INT), labels, LARGEST_INT)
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
        weights = None
        if self.weights is not None:
            weights = jnp.ravel(self.weights).astype(jnp.float32)
            usable = (weights >= 0) & jnp.isfinite(weights)
            invalid |= mask & ~usable
            mask &= weights != 0
            weights = jnp.where(mask & usable, weights, 0)
        confidence = jnp.where(mask & valid, jnp.clip(confidence, 0, 1), 0)
        return TopLabel(confidence, correct & mask, mask, invalid, weights)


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

    Non-negative floats sort as their bits do. Below 2 the top two bits are 0. Shifting them out frees the
    lowest two to mark the label and the classes before it. So the label wins a tie only as with `argmax`.
    """
    probs, labels = inputs.rows.astype(jnp.float32), inputs.targets
    num_classes = probs.shape[1]
    tolerance = row_tolerance(num_classes)
    classes, own = jnp.arange(num_classes, dtype=jnp.int32)[None], labels[:, None]
    marks = (classes <= own).astype(jnp.uint32) + (classes < own)  # 2 before the label, 1 on it, 0 after it.
    ranks = (lax.bitcast_convert_type(jnp.where(probs > 0, probs, 0), jnp.uint32) << 2) + marks
    in_range = (probs >= -NEGATIVE_SLACK) & (probs <= 1 + tolerance)
    best, total = lax.reduce(
        (jnp.where(in_range, ranks, _OUT_OF_RANGE), lax.stop_gradient(probs)),
        (np.uint32(0), np.float32(0)),
        lambda a, b: (jnp.maximum(a[0], b[0]), a[1] + b[1]),
        (1,),
    )
    valid = (
        (best != _OUT_OF_RANGE) & (jnp.abs(total - 1) <= tolerance) & (labels >= 0) & (labels < num_classes)
    )
    return lax.bitcast_convert_type(best >> 2, jnp.float32), best & 3 == 1, valid


def _read_logits(inputs: Inputs) -> tuple[jax.Array, jax.Array, jax.Array]:
    logits, labels = inputs.rows.astype(jnp.float32), inputs.targets
    confidence = 1 / jnp.exp(logits - logits.max(1, keepdims=True)).sum(1)
    valid = jnp.isfinite(confidence) & (labels >= 0) & (labels < logits.shape[1])
    return confidence, logits.argmax(1) == labels, valid


def _read_top_label(inputs: Inputs) -> tuple[jax.Array, jax.Array, jax.Array]:
    confidence = jnp.ravel(inputs.values).astype(jnp.float32)
    correct = inputs.targets
    in_range = (confidence >= -NEGATIVE_SLACK) & (confidence <= 1 + NEGATIVE_SLACK)
    return confidence, correct == 1, in_range & ((correct == 0) | (correct == 1))


def _read_log_odds(inputs: Inputs) -> tuple[jax.Array, jax.Array, jax.Array]:
    scores = jax.nn.sigmoid(jnp.asarray(inputs.values, jnp.float32))
    return _read_top_label(dataclasses.replace(inputs, values=scores))


_READERS = {
    "probs": _read_probs,
    "logits": _read_logits,
    "top_label": _read_top_label,
    "scores": _read_top_label,
    "log_odds": _read_log_odds,
}


def is_true(flag: object) -> bool:
    """Whether `flag` is known to be true. Under a transformation nothing is known."""
    return not isinstance(flag, jax.core.Tracer) and bool(flag)
