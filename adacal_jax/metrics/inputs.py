"""A metric's inputs, and their reduction to validated top-1 predictions."""

import dataclasses
import math
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from adacal_jax.errors import UserError
from adacal_jax.metrics.zero_copy import ZeroCopyArray

T = TypeVar("T")
# A JAX or NumPy array, in code that the metrics and the reports share. Results are of the same kind.
EitherArray = Any

NEGATIVE_SLACK = 1e-6  # 1 - (the other probabilities) can round to just below 0.
LARGEST_INT = np.iinfo(np.int32).max
_OUT_OF_RANGE = np.uint32(2**32 - 1)


def row_tolerance(num_classes: int) -> float:
    """Returns how far the sum of a row of probabilities may be from 1.

    The 0.01 allows for bfloat16. The other term allows for rounding each of the K probabilities to three
    decimals, whose errors add up like sqrt(K).
    """
    return min(0.01 + 0.001 * math.sqrt(num_classes), 0.05)


def weights_as_counts(weights: T) -> T:
    """Rescales sample weights so that they can be used as counts of examples.

    Integer weights are returned unchanged, and mean repeated rows. Other weights are scaled to sum to Kish's
    effective sample size, `sum(w)^2 / sum(w^2)`.
    """
    xp = weights.__array_namespace__()  # type: ignore[attr-defined]
    are_integers = xp.all(xp.round(weights) == weights)
    relative = weights / xp.max(weights)  # At most 1, so that the squares cannot overflow.
    return xp.where(are_integers, weights, relative * (relative.sum() / (relative**2).sum()))


class TopPredictions(NamedTuple):
    """Each example's top-1 prediction, as `[N]` arrays. Masked rows are 0 and False.

    Attributes:
      confidence: the largest class probability, or P(positive) for a binary score.
      correct: whether the prediction is correct, or for a binary score whether the label is positive.
      mask: whether the example is included. It is False for examples of weight 0.
      invalid: whether an unmasked example has invalid values, label, mask or weight.
      weights: the sample weights, or None.
    """

    confidence: jax.Array
    correct: jax.Array
    mask: jax.Array
    invalid: jax.Array
    weights: jax.Array | None = None

    @property
    def num_unmasked(self) -> jax.Array:
        return self.mask.sum()

    @property
    def total_weight(self) -> jax.Array:
        return self.num_unmasked if self.weights is None else self.weights.sum()

    @property
    def row_weights(self) -> jax.Array:
        """Each example's weight: 1 if there are no sample weights, and 0 if it is masked."""
        return self.weighted(self.mask.astype(jnp.float32))

    @property
    def is_unusable(self) -> jax.Array:
        return self.invalid.any() | ~self.mask.any()

    def weighted(self, values: jax.Array) -> jax.Array:
        return values if self.weights is None else self.weights * values

    def with_counts(self) -> "TopPredictions":
        return self if self.weights is None else self._replace(weights=weights_as_counts(self.weights))

    def mean(self, values: jax.Array) -> jax.Array:
        """Returns the weighted mean of `[N]` values over the unmasked examples."""
        return self.weighted(jnp.where(self.mask, values, 0)).sum(dtype=jnp.float32) / self.total_weight

    def guard(self, result: T) -> T:
        """Returns the pytree `result`, with NaN in its float leaves if the input is invalid or all masked."""
        return jax.tree.map(
            lambda leaf: (
                jnp.where(self.is_unusable, jnp.nan, leaf)
                if jnp.issubdtype(leaf.dtype, jnp.floating)
                else leaf
            ),
            result,
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Inputs:
    """A metric's arguments, after their shapes have been checked.

    Attributes:
      values: `[..., K]` probabilities or logits, or `[...]` confidences, binary scores or log-odds.
      labels: `[...]` labels.
      mask: `[...]` mask, or None.
      form: what `values` holds: "probs", "logits", "top_label", "scores" or "log_odds".
      weights: `[...]` sample weights, or None.
      multilabel: whether the last axis of every array holds labels, which are scored one by one.
    """

    values: Any
    labels: Any
    mask: Any
    form: str = dataclasses.field(metadata={"static": True})
    weights: Any = None
    multilabel: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def is_binary(self) -> bool:
        """Whether the values are a binary classifier's P(positive) or log-odds."""
        return self.form in ("scores", "log_odds")

    @property
    def rows(self) -> jax.Array:
        """The values as `[N, K]`, in their original dtype."""
        if self.form == "top_label":
            raise UserError("This metric needs every class's probability, so it cannot use top_label=True.")
        if isinstance(self.values, ZeroCopyArray):
            return jnp.concatenate(self.values.pieces)
        return jnp.asarray(self.values.reshape(-1, self.values.shape[-1]))

    @property
    def targets(self) -> jax.Array:
        """The labels as int32 `[N]`. A label that is not a whole number becomes -1."""
        labels = jnp.ravel(self.labels)
        if jnp.issubdtype(labels.dtype, jnp.floating):
            labels = jnp.where(labels == jnp.round(labels), labels, -1)
        if labels.dtype.itemsize > 4:  # The cast could wrap a 64-bit label round to a valid one.
            labels = jnp.where((labels >= 0) & (labels <= LARGEST_INT), labels, LARGEST_INT)
        return labels.astype(jnp.int32)

    def at_label(self, rows: jax.Array) -> jax.Array:
        """Returns the entry of each of the `[N, K]` rows at its true class, as float32 `[N]`."""
        picked = jnp.take_along_axis(rows, self.targets[:, None], axis=1, mode="clip")
        return picked[:, 0].astype(jnp.float32)

    def probabilities(self, rows: jax.Array) -> jax.Array:
        """Converts `self.rows`, or a slice of it, to float32 probabilities."""
        rows = rows.astype(jnp.float32)
        return jax.nn.softmax(rows) if self.form == "logits" else jnp.clip(rows, 0, 1)

    def top(self) -> TopPredictions:
        """Returns each example's top-1 prediction, with the mask applied and invalid rows flagged."""
        confidence, correct, valid_values = _READER_BY_FORM[self.form](self)
        included = jnp.ones_like(valid_values) if self.mask is None else jnp.ravel(self.mask) != 0
        # An included row is invalid if it has bad values or a bad label, mask entry or weight.
        invalid = included & ~valid_values
        if self.mask is not None:
            invalid |= included & (jnp.ravel(self.mask) != 1)  # A mask may hold only 0 and 1.
        weights = None
        if self.weights is not None:
            weights = jnp.ravel(self.weights).astype(jnp.float32)
            valid_weight = (weights >= 0) & jnp.isfinite(weights)
            invalid |= included & ~valid_weight
            included &= weights != 0
            weights = jnp.where(included & valid_weight, weights, 0)
        confidence = jnp.where(included & valid_values, jnp.clip(confidence, 0, 1), 0)
        return TopPredictions(confidence, correct & included, mask=included, invalid=invalid, weights=weights)


def _read_probs(inputs: Inputs) -> tuple[jax.Array, ...]:
    """Returns three `[N]` arrays: each row's confidence, correctness and validity.

    Joining the two pieces of a `ZeroCopyArray` would copy it, so each is read alone.
    """
    if not isinstance(inputs.values, ZeroCopyArray):
        return _read_prob_rows(inputs.rows, inputs.targets)
    # The pieces are the first row and the other rows, so the labels are split in the same place.
    results = map(_read_prob_rows, inputs.values.pieces, jnp.split(inputs.targets, [1]))
    return tuple(jnp.concatenate(pair) for pair in zip(*results, strict=True))


def _read_prob_rows(probs: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns each row's confidence, correctness and validity, in one pass over `[N, K]` probabilities.

    It is a faster form of `probs.max(1)`, `probs.argmax(1) == labels` and a check of the row's range and sum.
    Each probability is packed into an integer with a two-bit tag, so that one `max` also does the `argmax`.
    With label 1:

        probs   0.4  0.4  0.2
        tags    2    1    0     (2 before the label, 1 at the label, 0 after it)

    The integers sort by probability, then by tag, so the prediction is correct if their maximum has tag 1.
    Here it has tag 2: a tie goes to the lowest class, as in `argmax`.
    """
    probs = probs.astype(jnp.float32)
    num_classes = probs.shape[1]
    tolerance = row_tolerance(num_classes)
    classes, true_class = jnp.arange(num_classes, dtype=jnp.int32)[None], labels[:, None]
    tags = (classes <= true_class).astype(jnp.uint32) + (classes < true_class)  # 2, ..., 2, 1, 0, ..., 0
    # Floats in [0, 2) sort like their bits, of which the top two are 0. So a shift makes room for the tag
    # and loses nothing. A probability that has rounded to just below 0 counts as 0.
    packed = (lax.bitcast_convert_type(jnp.where(probs > 0, probs, 0), jnp.uint32) << 2) + tags
    in_range = (probs >= -NEGATIVE_SLACK) & (probs <= 1 + tolerance)
    # Each row's maximum and sum at once. A bad entry becomes `_OUT_OF_RANGE`, the largest uint32, and wins.
    row_max, row_sum = lax.reduce(
        (jnp.where(in_range, packed, _OUT_OF_RANGE), lax.stop_gradient(probs)),
        init_values=(np.uint32(0), np.float32(0)),
        computation=lambda a, b: (jnp.maximum(a[0], b[0]), a[1] + b[1]),
        dimensions=(1,),
    )
    valid = (
        (row_max != _OUT_OF_RANGE)
        & (jnp.abs(row_sum - 1) <= tolerance)
        & (labels >= 0)
        & (labels < num_classes)
    )
    confidence = lax.bitcast_convert_type(row_max >> 2, jnp.float32)  # Drops the tag.
    return confidence, (row_max & 0b11) == 1, valid  # Correct if the maximum has the label's tag.


def _read_logits(inputs: Inputs) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns three `[N]` arrays: each row's confidence, correctness and validity."""
    logits, labels = inputs.rows.astype(jnp.float32), inputs.targets
    confidence = 1 / jnp.exp(logits - logits.max(1, keepdims=True)).sum(1)  # The softmax's largest entry.
    valid = jnp.isfinite(confidence) & (labels >= 0) & (labels < logits.shape[1])
    return confidence, logits.argmax(1) == labels, valid


def _read_single_score(inputs: Inputs) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns each row's confidence, correctness and validity, from one score and a 0/1 label per row."""
    scores = jnp.ravel(inputs.values).astype(jnp.float32)
    confidence = jax.nn.sigmoid(scores) if inputs.form == "log_odds" else scores
    labels = inputs.targets
    in_range = (confidence >= -NEGATIVE_SLACK) & (confidence <= 1 + NEGATIVE_SLACK)  # Allows for rounding.
    return confidence, labels == 1, in_range & ((labels == 0) | (labels == 1))


# For each `Inputs.form`, the function that returns `[N]` arrays (confidence, correct, valid).
_READER_BY_FORM = {
    "probs": _read_probs,
    "logits": _read_logits,
    "top_label": _read_single_score,
    "scores": _read_single_score,
    "log_odds": _read_single_score,
}


def is_true(flag: object) -> bool:
    """Returns `bool(flag)`, or False for a tracer, whose value is unknown under a JAX transformation."""
    return not isinstance(flag, jax.core.Tracer) and bool(flag)
