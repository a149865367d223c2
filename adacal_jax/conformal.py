"""Conformal prediction sets, and a confidence threshold below which to abstain, each with a guarantee.

Both need held-out rows that neither the model nor its calibrator was fitted on. The guarantees hold for new
rows from the same distribution, and not under distribution shift.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from adacal_jax._io.settings import check_share
from adacal_jax.decisions.thresholds import selective_threshold
from adacal_jax.errors import UserError, unknown
from adacal_jax.metrics.arguments import Array, as_array
from adacal_jax.metrics.log_space import row_slices
from adacal_jax.predictions.checked import checked_rows
from adacal_jax.predictions.values import expand_binary, refuse_invalid

__all__ = ["Abstention", "PredictionSets", "abstention", "fit"]


# Many rows may tie at the threshold, as with votes. This relative margin keeps them in despite rounding.
_TIE_TOLERANCE = 4e-6


def _uniform(probs: Array) -> Array:
    """Hashes each row of float32 `[N, K]` probabilities to a number in [0, 1), `[N, 1]`.

    It stands in for a uniform random draw, so that a row's prediction set does not depend on the batch.
    """
    # Round each float to its top 16 bits, so that rounding errors, as under `jit`, give the same number.
    bits = ((probs.view(np.uint32) + (1 << 15)) >> 16).sum(-1, keepdims=True, dtype=np.uint32)
    for _ in range(2):  # An xorshift-multiply hash, which mixes the bits.
        bits = (bits ^ (bits >> 16)) * np.uint32(0x45D9F3B)
    return (bits >> 8).astype(np.float32) / 2**24  # The top 24 bits, which float32 holds exactly.


def _aps(probs: Array) -> Array:
    """Returns the `[N, K]` nonconformity scores of adaptive prediction sets (APS).

    A class's score is the sum of the probabilities from the top class down to it, less a random part of its
    own probability.
    """
    xp = probs.__array_namespace__()
    order = xp.argsort(-probs, axis=-1, stable=True)
    cumulative = xp.take_along_axis(probs, order, axis=-1).cumsum(-1)
    # `argsort(order)` undoes the sort, which puts the sums back in class order.
    return xp.take_along_axis(cumulative, xp.argsort(order, axis=-1), axis=-1) - _uniform(probs) * probs


# LAC's score is 1 - p. Without the 1, which changes no set, float32 keeps small probabilities apart.
_SCORES: dict[str, Callable[[Array], Array]] = {"lac": lambda probs: -probs, "aps": _aps}


def _nonconformity(score: str, values: Array) -> Array:
    """Returns the float32 `[N, K]` scores of probabilities, or of an `[N, 1]` binary score's two classes."""
    if values.dtype != np.float64:  # 1 - p must not be computed in half precision.
        values = values.astype(np.float32)
    return _SCORES[score](expand_binary(values).astype(np.float32))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PredictionSets:
    """A fitted conformal predictor, as returned by `fit`. It is a pytree.

    Attributes:
      thresholds: `[K]`, the highest nonconformity score at which each class is in the set. It is infinite if
        there were too few rows to reach the coverage.
      score: the nonconformity score, "lac" (computed here as -p) or "aps".
    """

    thresholds: np.ndarray
    score: str = dataclasses.field(metadata={"static": True})

    def predict(self, probs: ArrayLike) -> Array:
        """Returns each row's prediction set. Works under `jit`.

        Args:
          probs: `[N, K]` probabilities, or `[N]` probabilities of class 1.

        Returns:
          A bool array `[N, K]`, true where the class's score is at most its threshold.
        """
        values = as_array(probs, "probs")
        values = values[:, None] if values.ndim == 1 else values
        # A single column is a binary score, and so stands for two classes.
        if values.ndim != 2 or max(values.shape[1], 2) != len(self.thresholds):
            raise UserError(
                f"These sets are for {len(self.thresholds)} classes, but probs has shape {values.shape}."
            )
        if not isinstance(values, jax.core.Tracer):
            refuse_invalid(np.asarray(values, np.float32), from_logits=False)
        scores = _nonconformity(self.score, values)
        return scores <= (self.thresholds + _TIE_TOLERANCE * abs(self.thresholds))[None]


def conformal_quantile(scores: np.ndarray, weights: np.ndarray, coverage: float) -> float:
    """Returns the ⌈(n + 1) coverage⌉-th smallest score, or infinity if there are too few scores.

    The "+ 1" stands for the unseen test row. With weights this is a weighted quantile, in which that row is
    given the largest weight.
    """
    order = np.argsort(scores)
    cumulative = weights[order].cumsum()
    total_weight = weights.sum() + weights.max(initial=0)  # With weights of 1, this is n + 1.
    # The 1e-12 stops rounding error from pushing a whole-number rank up to the next score.
    index = np.searchsorted(cumulative, total_weight * coverage * (1 - 1e-12))
    return scores[order[index]] if index < len(scores) and weights.any() else math.inf


def class_members(labels: np.ndarray, num_classes: int) -> list[np.ndarray]:
    """Returns the row indices of each class: the rows sorted by label, and split where each class ends."""
    return np.split(np.argsort(labels), np.bincount(labels, minlength=num_classes).cumsum()[:-1])


def fit(
    probs: ArrayLike,
    labels: ArrayLike,
    coverage: float = 0.9,
    score: str = "lac",
    per_class: bool = False,
    weights: ArrayLike | None = None,
) -> PredictionSets:
    """Fits split conformal prediction sets, which contain the true class with probability >= `coverage`.

    The coverage is marginal: it holds on average over rows. The threshold is the ⌈(N + 1) coverage⌉-th
    smallest nonconformity score of the true classes.

    >>> sets = fit([[0.9, 0.1]] * 8 + [[0.7, 0.3]], [0] * 8 + [1])
    >>> sets.predict([[0.8, 0.2], [0.6, 0.4]]).tolist()
    [[True, False], [True, True]]

    Args:
      probs: `[N, K]` held-out probabilities, or `[N]` probabilities of class 1.
      labels: integer class indices, `[N]`.
      coverage: the target coverage, strictly between 0 and 1.
      score: the nonconformity score. "lac" (1 - p) gives the smallest sets. "aps" (adaptive prediction sets)
        gives larger sets to harder rows.
      per_class: whether to reach the coverage within each true class (class-conditional coverage). A class
        with too few rows is then in every set.
      weights: sample weights, `[N]`: how much of the population each row represents.

    Returns:
      The fitted `PredictionSets`.
    """
    check_share(coverage, "coverage")
    if score not in _SCORES:
        raise unknown("score", score, _SCORES)
    _task, rows = checked_rows(probs, labels, weights=weights)
    checked_probs, row_weights = rows.values, rows.row_weights  # The weights are all 1 if none were given.
    num_classes = max(checked_probs.shape[1], 2)  # One column holds a binary score.

    def true_class_scores(chunk: slice) -> np.ndarray:
        scores = _nonconformity(score, checked_probs[chunk])
        return np.take_along_axis(scores, rows.labels[chunk, None], axis=1)[:, 0]

    true_scores = np.concatenate([true_class_scores(chunk) for chunk in row_slices(checked_probs)])
    if per_class:
        thresholds = [
            conformal_quantile(true_scores[members], row_weights[members], coverage)
            for members in class_members(rows.labels, num_classes)
        ]
    else:
        thresholds = [conformal_quantile(true_scores, row_weights, coverage)] * num_classes
    return PredictionSets(np.array(thresholds, np.float32), score)


class Abstention(NamedTuple):
    """A confidence threshold for selective prediction, as returned by `abstention`.

    Attributes:
      threshold: predict if the top class's probability is at least this, and otherwise abstain. It is
        infinite if no threshold meets the error bound.
      answered: the fraction of the held-out rows that reach the threshold.
      error: the error rate among those rows, or NaN if there are none.
    """

    threshold: float
    answered: float
    error: float


def abstention(
    probs: ArrayLike,
    labels: ArrayLike,
    max_error: float = 0.05,
    certainty: float = 0.95,
    weights: ArrayLike | None = None,
) -> Abstention:
    """Finds the lowest confidence threshold that keeps the error rate of answered rows under `max_error`.

    With probability `certainty` over the draw of the held-out rows, the population's error rate is within
    `max_error`. With weights the guarantee is approximate, since it rests on the effective sample size.
    `decisions.fit(max_error=...)` finds the same threshold.

    Args:
      probs: `[N, K]` held-out probabilities, or `[N]` probabilities of class 1.
      labels: integer class indices, `[N]`.
      max_error: the highest acceptable error rate among the answered rows, strictly between 0 and 1.
      certainty: the confidence level of the guarantee, strictly between 0 and 1.
      weights: sample weights, `[N]`: how much of the population each row represents.

    Returns:
      An `Abstention`: the threshold, the fraction of rows answered, and their error rate.
    """
    check_share(max_error, "max_error")
    check_share(certainty, "certainty")
    _task, rows = checked_rows(probs, labels, weights=weights)
    rows = rows.with_clean_weights()
    class_probs = expand_binary(rows.values.astype(np.float64))
    confidence, correct = class_probs.max(1), class_probs.argmax(1) == rows.labels
    threshold = selective_threshold(
        confidence, correct, rows.row_weights, groups=None, limit=max_error, certainty=certainty
    ).threshold
    if threshold is None:
        return Abstention(threshold=math.inf, answered=0.0, error=math.nan)
    answered_weights = rows.row_weights * (confidence >= threshold)
    return Abstention(
        threshold,
        answered=float(answered_weights.sum() / rows.row_weights.sum()),
        error=float(answered_weights @ ~correct / answered_weights.sum()),
    )
