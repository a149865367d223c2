"""How well scores rank. A calibrated model need not be a useful one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from adacal_jax.metrics.arguments import prepare
from adacal_jax.metrics.inputs import EitherArray, Inputs, TopLabel
from adacal_jax.metrics.measure import measure
from adacal_jax.metrics.scores import is_right


class Curve(NamedTuple):
    """Thresholds from the highest score down, with the weight of the hits and of the misses that each adds.

    The arrays may be JAX's or NumPy's, and a threshold may be empty.
    """

    hits: EitherArray
    misses: EitherArray

    def _share_kept(self, part: jax.Array) -> jax.Array:
        kept = (self.hits + self.misses).cumsum(-1)
        return part.cumsum(-1) / (kept + (kept == 0))

    def auroc(self) -> jax.Array:
        hits, misses = (x / x.sum(-1, keepdims=True) for x in self)
        return (misses * (hits.cumsum(-1) - hits / 2)).sum(-1)

    def average_precision(self) -> jax.Array:
        return (self.hits * self._share_kept(self.hits)).sum(-1) / self.hits.sum(-1)

    def aurc(self) -> jax.Array:
        size = self.hits + self.misses
        return (size * self._share_kept(self.misses)).sum(-1) / size.sum(-1)


def _curve(scores: jax.Array, hits: jax.Array, top: TopLabel) -> Curve:
    weights = top.weighted(top.mask.astype(jnp.float32))
    order = jnp.argsort(-scores)
    ordered = scores[order]
    threshold = jnp.concatenate(
        [jnp.zeros(1, jnp.int32), (ordered[1:] != ordered[:-1]).cumsum(dtype=jnp.int32)]
    )
    return Curve(*(jnp.zeros_like(weights).at[threshold].add((weights * x)[order]) for x in (hits, ~hits)))


def _raw_scores(inputs: Inputs, top: TopLabel) -> jax.Array:
    """Log-odds are ranked as they are, since the sigmoid would tie the large ones."""
    return jnp.where(top.mask, jnp.ravel(inputs.values).astype(jnp.float32), 0)


def _auroc(inputs: Inputs, top: TopLabel) -> jax.Array:
    return _curve(_raw_scores(inputs, top), top.correct, top).auroc()


def _average_precision(inputs: Inputs, top: TopLabel) -> jax.Array:
    return _curve(_raw_scores(inputs, top), top.correct, top).average_precision()


def confidence_curve(inputs: Inputs, top: TopLabel) -> Curve:
    confidence = jnp.maximum(top.confidence, 1 - top.confidence) if inputs.is_binary else top.confidence
    return _curve(confidence, is_right(inputs, top), top)


def _aurc(inputs: Inputs, top: TopLabel) -> jax.Array:
    return confidence_curve(inputs, top).aurc()


def auroc(
    scores: ArrayLike,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    ignore_label: int | None = None,
) -> jax.Array:
    """The chance that a positive row outscores a negative one, a tie counting half. NaN with one class.

    `scores` are any real numbers that rise with P(positive), of the shape of the 0 or 1 `labels`.

    >>> print(auroc([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1]))
    0.75
    """
    return measure(_auroc, prepare(scores, labels, mask, True, False, weights, True, ignore_label))


def average_precision(
    scores: ArrayLike,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    ignore_label: int | None = None,
) -> jax.Array:
    """The mean precision at the positive rows' scores; NaN without any. Input as for `auroc`."""
    return measure(
        _average_precision, prepare(scores, labels, mask, True, False, weights, True, ignore_label)
    )


def aurc(
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    from_logits: bool = False,
    top_label: bool = False,
    weights: ArrayLike | None = None,
    binary: bool = False,
    ignore_label: int | None = None,
    axis: int = -1,
) -> jax.Array:
    """The area under the risk-coverage curve: the mean over rows of the error among those as confident."""
    return measure(
        _aurc, prepare(probs, labels, mask, from_logits, top_label, weights, binary, ignore_label, axis)
    )
