"""Metrics that are the mean of a per-example score: accuracy, NLL and the Brier scores."""

from collections.abc import Callable
from typing import Unpack

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from adacal_jax.metrics.arguments import Options, checked_inputs
from adacal_jax.metrics.inputs import Inputs, TopPredictions
from adacal_jax.metrics.measure import run_metric

PROBABILITY_FLOOR = 1e-12


def is_correct(inputs: Inputs, top: TopPredictions) -> jax.Array:
    """Returns whether each prediction is correct. A binary score above 0.5 predicts the positive class."""
    if inputs.is_binary:  # Here `top.correct` says whether the label is positive.
        return (top.confidence > 0.5) == top.correct
    return top.correct


def _nll(inputs: Inputs, top: TopPredictions) -> jax.Array:
    """Returns each example's `-log p(label)`, `[N]`. Probabilities are floored, but logits are not."""
    # In the two binary forms, `top.confidence` is P(positive), and `top.correct` is true for a positive.
    if inputs.form == "log_odds":  # For log-odds z: softplus(-z) for a positive, softplus(z) for a negative.
        return jax.nn.softplus(jnp.where(top.correct, -1, 1) * jnp.ravel(inputs.values).astype(jnp.float32))
    if inputs.form == "scores":  # Binary probabilities.
        log_probs = jnp.where(top.correct, jnp.log(top.confidence), jnp.log1p(-top.confidence))
        return -jnp.maximum(log_probs, jnp.log(PROBABILITY_FLOOR))
    if inputs.form == "logits":
        return -inputs.at_label(jax.nn.log_softmax(inputs.rows.astype(jnp.float32)))
    return -jnp.log(jnp.clip(inputs.at_label(inputs.rows), PROBABILITY_FLOOR, 1))


def _brier(inputs: Inputs, top: TopPredictions) -> jax.Array:
    if inputs.is_binary:  # `top.confidence` is then P(positive), and `top.correct` is the label.
        return jnp.square(top.confidence - top.correct)
    probs = inputs.probabilities(inputs.rows)
    return jnp.square(probs - jax.nn.one_hot(inputs.targets, probs.shape[1], dtype=jnp.float32)).sum(1)


# For each metric, the function that returns the `[N]` per-example scores whose mean it is.
SCORES: dict[str, Callable[[Inputs, TopPredictions], jax.Array]] = {
    "accuracy": lambda inputs, top: is_correct(inputs, top).astype(jnp.float32),
    "top_label_brier": lambda _, top: jnp.square(top.confidence - top.correct),
    "nll": _nll,
    "brier": _brier,
}


def _mean_score(inputs: Inputs, top: TopPredictions, *, name: str) -> jax.Array:
    return top.mean(SCORES[name](inputs, top))


def accuracy(probs: ArrayLike, labels: ArrayLike, **options: Unpack[Options]) -> jax.Array:
    """Top-1 accuracy: the fraction of examples whose most probable class is the label.

    A tie goes to the lowest class index. With `binary`, a probability above 0.5 predicts the positive class.

    Args:
      probs: `[..., K]` class probabilities, or `[...]` with `top_label` or `binary`.
      labels: `[...]` integer class labels, or 0 or 1 with `top_label` or `binary`.
      **options: the keywords that all metrics share, such as `mask` and `from_logits`.

    Returns:
      A scalar in [0, 1]. Higher is better.
    """
    return run_metric(_mean_score, checked_inputs(probs, labels, **options), name="accuracy")


def nll(probs: ArrayLike, labels: ArrayLike, **options: Unpack[Options]) -> jax.Array:
    """Negative log-likelihood: the mean of `-log p`, where p is the probability of the true class.

    From logits it is computed without clipping. Probabilities are clipped below at 1e-12.

    Args:
      probs: `[..., K]` class probabilities, or `[...]` with `binary`.
      labels: `[...]` integer class labels, or 0 or 1 with `binary`.
      **options: the keywords that all metrics share, such as `mask` and `from_logits`.

    Returns:
      A non-negative scalar, in nats. Lower is better.
    """
    return run_metric(_mean_score, checked_inputs(probs, labels, **options), name="nll")


def brier(probs: ArrayLike, labels: ArrayLike, **options: Unpack[Options]) -> jax.Array:
    """Brier score: the mean squared distance between the probabilities and the one-hot label.

    This is the mean over examples of `sum_k (p_k - [y = k])^2`, or of `(p - y)^2` with `binary`.

    Args:
      probs: `[..., K]` class probabilities, or `[...]` with `binary`.
      labels: `[...]` integer class labels, or 0 or 1 with `binary`.
      **options: the keywords that all metrics share, such as `mask` and `from_logits`.

    Returns:
      A scalar in [0, 2], or in [0, 1] with `binary`. Lower is better.

    >>> print(f"{brier([[0.7, 0.2, 0.1]], [1]):.2f}")
    1.14
    """
    return run_metric(_mean_score, checked_inputs(probs, labels, **options), name="brier")


def top_label_brier(probs: ArrayLike, labels: ArrayLike, **options: Unpack[Options]) -> jax.Array:
    """Brier score of the top-1 prediction: the mean of `(confidence - correct)^2`.

    With `binary`, it equals `brier`.

    Args:
      probs: `[..., K]` class probabilities, or `[...]` with `top_label` or `binary`.
      labels: `[...]` integer class labels, or 0 or 1 with `top_label` or `binary`.
      **options: the keywords that all metrics share, such as `mask` and `from_logits`.

    Returns:
      A scalar in [0, 1]. Lower is better.
    """
    return run_metric(_mean_score, checked_inputs(probs, labels, **options), name="top_label_brier")
