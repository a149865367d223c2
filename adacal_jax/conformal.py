"""Answers with a guarantee: sets of classes that hold the truth, and a confidence below which to abstain.

Both need rows that neither the model nor its calibrator was fitted on, and hold for new rows that are drawn
as those were. Neither holds under a shift of the data.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike
from scipy import special

from adacal_jax._io.errors import UserError, unknown
from adacal_jax.metrics.arguments import Array, as_array
from adacal_jax.metrics.log_space import blocks
from adacal_jax.tasks.arrays import checked_rows
from adacal_jax.tasks.values import refuse_invalid

__all__ = ["Abstention", "PredictionSets", "abstention", "fit"]

_THRESHOLDS = 40


def _uniform(probs: Array) -> Array:
    """A number in [0, 1) from each row's own bits, so that a row's set is the same alone as in any batch."""
    bits = probs.view(np.uint32).sum(-1, keepdims=True, dtype=np.uint32)
    for _ in range(2):
        bits = (bits ^ (bits >> 16)) * np.uint32(0x45D9F3B)
    return (bits >> 8).astype(np.float32) / 2**24


def _aps(probs: Array) -> Array:
    xp = probs.__array_namespace__()
    order = xp.argsort(-probs, axis=-1, stable=True)
    reached = xp.take_along_axis(probs, order, axis=-1).cumsum(-1)
    return xp.take_along_axis(reached, xp.argsort(order, axis=-1), axis=-1) - _uniform(probs) * probs


# LAC's score is 1 - p. Without the 1, which changes no set, float32 keeps small probabilities apart.
_SCORES: dict[str, Callable[[Array], Array]] = {"lac": lambda probs: -probs, "aps": _aps}


def _all_classes(probs: Array) -> Array:
    probs = probs.astype(np.float32)
    return probs.__array_namespace__().concat([1 - probs, probs], axis=-1) if probs.shape[-1] == 1 else probs


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PredictionSets:
    """What `fit` returns. It is a pytree.

    Attributes:
      thresholds: `[K]`, the highest score at which each class is in the set; infinite with too few rows.
      score: "lac", which here is -p, or "aps".
    """

    thresholds: np.ndarray
    score: str = dataclasses.field(metadata={"static": True})

    def predict(self, probs: ArrayLike) -> Array:
        """Each row's set, as bool `[N, K]`, from `[N, K]` or `[N]` probabilities. Works under `jit`."""
        values = as_array(probs, "probs")
        values = values[:, None] if values.ndim == 1 else values
        if values.ndim != 2 or max(values.shape[1], 2) != len(self.thresholds):
            raise UserError(
                f"These sets are for {len(self.thresholds)} classes, but probs has shape {values.shape}."
            )
        if not isinstance(values, jax.core.Tracer):
            refuse_invalid(np.asarray(values, np.float32), False)
        return _SCORES[self.score](_all_classes(values)) <= self.thresholds[None]


def _threshold(scores: np.ndarray, weights: np.ndarray, coverage: float) -> float:
    """The ⌈(n + 1) coverage⌉-th smallest score. With weights, the new row counts as the heaviest."""
    order = np.argsort(scores)
    reached = weights[order].cumsum()
    place = np.searchsorted(reached, (weights.sum() + weights.max(initial=0)) * coverage * (1 - 1e-12))
    return scores[order[place]] if place < len(scores) and weights.any() else math.inf


def _check_share(value: float, name: str) -> None:
    if not 0 < value < 1:
        raise UserError(f"{name} must be between 0 and 1, not {value}.")


def fit(
    probs: ArrayLike,
    labels: ArrayLike,
    coverage: float = 0.9,
    score: str = "lac",
    per_class: bool = False,
    weights: ArrayLike | None = None,
) -> PredictionSets:
    """Sets that hold the true class with a probability of at least `coverage`, on average over rows.

    Args:
      probs: `[N, K]` probabilities, or `[N]` scores of class 1.
      labels: class numbers `[N]`.
      coverage: between 0 and 1.
      score: "lac" gives the smallest sets; "aps" gives larger ones to harder rows.
      per_class: reach the coverage within each true class. A class with too few rows is then in every set.
      weights: how much of the population each row stands for.

    >>> sets = fit([[0.9, 0.1]] * 8 + [[0.7, 0.3]], [0] * 8 + [1])
    >>> sets.predict([[0.8, 0.2], [0.6, 0.4]]).tolist()
    [[True, False], [True, True]]
    """
    _check_share(coverage, "coverage")
    if score not in _SCORES:
        raise unknown("score", score, _SCORES)
    _, rows = checked_rows(probs, labels, weights=weights)
    values, targets, given = rows.values, rows.labels, rows.weights
    counts = np.ones(len(targets)) if given is None else given
    classes = max(values.shape[1], 2)
    own = np.concatenate(
        [
            np.take_along_axis(_SCORES[score](_all_classes(values[r])), targets[r, None], 1)[:, 0]
            for r in blocks(values)
        ]
    )
    if not per_class:
        return PredictionSets(np.full(classes, _threshold(own, counts, coverage), np.float32), score)
    members = np.split(np.argsort(targets), np.bincount(targets, minlength=classes).cumsum()[:-1])
    return PredictionSets(
        np.array([_threshold(own[r], counts[r], coverage) for r in members], np.float32), score
    )


class Abstention(NamedTuple):
    """What `abstention` returns.

    Attributes:
      threshold: answer where the top class's probability is at least this; infinite if none is safe.
      answered: the share of the rows given that reach it.
      error: the error rate among those.
    """

    threshold: float
    answered: float
    error: float


def safe_threshold(
    confidence: np.ndarray,
    correct: np.ndarray,
    weights: np.ndarray,
    groups: np.ndarray | None,
    max_error: float,
    certainty: float,
) -> Abstention:
    """Tries a fixed number of thresholds, each with Clopper and Pearson's bound at its share of the doubt."""
    for threshold in np.unique(np.quantile(confidence, np.arange(_THRESHOLDS) / _THRESHOLDS, method="lower")):
        kept = weights * (confidence >= threshold)
        if not kept.any():
            break
        units = kept if groups is None else np.bincount(groups, kept)
        rows = units.sum() ** 2 / (units @ units)
        error = kept @ ~correct / kept.sum()
        if (
            error < 1
            and special.betaincc(rows * error + 1, rows * (1 - error), max_error)
            <= (1 - certainty) / _THRESHOLDS
        ):
            return Abstention(float(threshold), float(kept.sum() / weights.sum()), float(error))
    return Abstention(math.inf, 0.0, math.nan)


def abstention(
    probs: ArrayLike,
    labels: ArrayLike,
    max_error: float = 0.05,
    certainty: float = 0.95,
    weights: ArrayLike | None = None,
) -> Abstention:
    """The lowest confidence at which the error rate among the answered rows stays under `max_error`.

    The guarantee: with probability `certainty` over the rows given, that holds in the population. With
    weights it is approximate, since the bound then uses the effective number of rows.
    """
    _check_share(max_error, "max_error")
    _check_share(certainty, "certainty")
    _, rows = checked_rows(probs, labels, weights=weights)
    values, targets, given = rows.values, rows.labels, rows.weights
    values = np.hstack([1 - values, values]) if values.shape[1] == 1 else values
    counts = np.ones(len(targets)) if given is None else given
    return safe_threshold(values.max(1), values.argmax(1) == targets, counts, None, max_error, certainty)
