"""Metrics that are a mean of one score an example."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from adacal_jax.metrics.inputs import Inputs, TopLabel, measure, prepare

PROBABILITY_FLOOR = 1e-12


def _nll(inputs: Inputs, _: TopLabel) -> jax.Array:
    if inputs.form == "logits":
        return -inputs.at_label(jax.nn.log_softmax(inputs.rows.astype(jnp.float32)))
    return -jnp.log(jnp.clip(inputs.at_label(inputs.rows), PROBABILITY_FLOOR, 1))


def _brier(inputs: Inputs, _: TopLabel) -> jax.Array:
    probs = inputs.probabilities(inputs.rows)
    return jnp.square(probs - jax.nn.one_hot(inputs.targets, probs.shape[1], dtype=jnp.float32)).sum(1)


SCORES: dict[str, Callable[[Inputs, TopLabel], jax.Array]] = {
    "accuracy": lambda _, top: top.correct.astype(jnp.float32),
    "top_label_brier": lambda _, top: jnp.square(top.confidence - top.correct),
    "nll": _nll,
    "brier": _brier,
}
NEED_ALL_CLASSES = ("nll", "brier", "classwise_ece")


def _mean_score(inputs: Inputs, top: TopLabel, *, name: str) -> jax.Array:
    return top.mean(SCORES[name](inputs, top))


def accuracy(
    probs: Any, labels: Any, *, mask: Any = None, from_logits: bool = False, top_label: bool = False
) -> jax.Array:
    """The share of right top-1 predictions. A tie goes to the lowest class."""
    return measure(_mean_score, prepare(probs, labels, mask, from_logits, top_label), name="accuracy")


def nll(probs: Any, labels: Any, *, mask: Any = None, from_logits: bool = False) -> jax.Array:
    """Mean negative log-likelihood. Exact from logits; a probability is floored at 1e-12."""
    return measure(_mean_score, prepare(probs, labels, mask, from_logits), name="nll")


def brier(probs: Any, labels: Any, *, mask: Any = None, from_logits: bool = False) -> jax.Array:
    """The mean of `sum_k (p_k - [y = k])^2`.

    >>> print(f"{brier([[0.7, 0.2, 0.1]], [1]):.2f}")
    1.14
    """
    return measure(_mean_score, prepare(probs, labels, mask, from_logits), name="brier")


def top_label_brier(
    probs: Any, labels: Any, *, mask: Any = None, from_logits: bool = False, top_label: bool = False
) -> jax.Array:
    """The mean of `(confidence - correct)^2`."""
    return measure(_mean_score, prepare(probs, labels, mask, from_logits, top_label), name="top_label_brier")
