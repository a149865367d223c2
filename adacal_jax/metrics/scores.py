"""Metrics that are a mean of one score an example."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from adacal_jax.metrics.arguments import prepare
from adacal_jax.metrics.inputs import Inputs, TopLabel
from adacal_jax.metrics.measure import measure

PROBABILITY_FLOOR = 1e-12


def is_right(inputs: Inputs, top: TopLabel) -> jax.Array:
    return (top.confidence > 0.5) == top.correct if inputs.is_binary else top.correct


def _nll(inputs: Inputs, top: TopLabel) -> jax.Array:
    if inputs.form == "log_odds":
        return jax.nn.softplus(jnp.where(top.correct, -1, 1) * jnp.ravel(inputs.values).astype(jnp.float32))
    if inputs.form == "scores":
        log_probs = jnp.where(top.correct, jnp.log(top.confidence), jnp.log1p(-top.confidence))
        return -jnp.maximum(log_probs, jnp.log(PROBABILITY_FLOOR))
    if inputs.form == "logits":
        return -inputs.at_label(jax.nn.log_softmax(inputs.rows.astype(jnp.float32)))
    return -jnp.log(jnp.clip(inputs.at_label(inputs.rows), PROBABILITY_FLOOR, 1))


def _brier(inputs: Inputs, top: TopLabel) -> jax.Array:
    if inputs.is_binary:
        return jnp.square(top.confidence - top.correct)
    probs = inputs.probabilities(inputs.rows)
    return jnp.square(probs - jax.nn.one_hot(inputs.targets, probs.shape[1], dtype=jnp.float32)).sum(1)


SCORES: dict[str, Callable[[Inputs, TopLabel], jax.Array]] = {
    "accuracy": lambda inputs, top: is_right(inputs, top).astype(jnp.float32),
    "top_label_brier": lambda _, top: jnp.square(top.confidence - top.correct),
    "nll": _nll,
    "brier": _brier,
}
NEED_ALL_CLASSES = ("nll", "brier", "classwise_ece")


def _mean_score(inputs: Inputs, top: TopLabel, *, name: str) -> jax.Array:
    return top.mean(SCORES[name](inputs, top))


def accuracy(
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
    """The share of right top-1 predictions. A tie goes to the lowest class."""
    inputs = prepare(probs, labels, mask, from_logits, top_label, weights, binary, ignore_label, axis)
    return measure(_mean_score, inputs, name="accuracy")


def nll(
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    from_logits: bool = False,
    weights: ArrayLike | None = None,
    binary: bool = False,
    ignore_label: int | None = None,
    axis: int = -1,
) -> jax.Array:
    """Mean negative log-likelihood. Exact from logits; a probability is floored at 1e-12."""
    inputs = prepare(probs, labels, mask, from_logits, False, weights, binary, ignore_label, axis)
    return measure(_mean_score, inputs, name="nll")


def brier(
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    from_logits: bool = False,
    weights: ArrayLike | None = None,
    binary: bool = False,
    ignore_label: int | None = None,
    axis: int = -1,
) -> jax.Array:
    """The mean of `sum_k (p_k - [y = k])^2`; of a binary score, the mean of `(p - y)^2`.

    >>> print(f"{brier([[0.7, 0.2, 0.1]], [1]):.2f}")
    1.14
    """
    inputs = prepare(probs, labels, mask, from_logits, False, weights, binary, ignore_label, axis)
    return measure(_mean_score, inputs, name="brier")


def top_label_brier(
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
    """The mean of `(confidence - correct)^2`."""
    inputs = prepare(probs, labels, mask, from_logits, top_label, weights, binary, ignore_label, axis)
    return measure(_mean_score, inputs, name="top_label_brier")
