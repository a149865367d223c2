"""Conformal sets and an abstention threshold, fitted on half of the test rows and measured on the rest."""

import dataclasses

import numpy as np

from adacal_jax import conformal
from adacal_jax.metrics.log_space import probabilities
from adacal_jax.metrics.offline.outcomes import Outcomes
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.predictions.predictions import Predictions

CERTAINTY = 0.95
_MIN_ROWS = 100
_MAX_VALUES = 10_000_000


@dataclasses.dataclass(frozen=True)
class SetResult:
    """The coverage and mean size of conformal prediction sets.

    A class is in the set if its probability is at least its entry of `least_probability`, which has a single
    entry when all classes share a threshold.
    """

    coverage: float
    size: float
    lowest_class_coverage: float | None  # Among the classes with 20 rows or more.
    least_probability: list[float]


@dataclasses.dataclass(frozen=True)
class AbstentionResult:
    """The result of abstaining below `threshold`, which is None if none can guarantee `max_error`."""

    max_error: float
    certainty: float
    threshold: float | None
    answered: float
    error: float | None


@dataclasses.dataclass(frozen=True)
class Guarantees:
    probabilities: str  # "calibrated" or "as predicted".
    exact: bool  # False with weights or groups, which make the guarantees approximate.
    target: float
    overall: SetResult | None
    per_class: SetResult | None
    abstention: AbstentionResult


def _halves(count: int, groups: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Splits the row indices into two random halves, keeping each group together."""
    units = np.arange(count) if groups is None else groups
    is_first = (np.random.RandomState(1).permutation(units.max() + 1) % 2 == 0)[units]
    return np.flatnonzero(is_first), np.flatnonzero(~is_first)


def _sets(fitting: Rows, held_out: Rows, coverage: float, per_class: bool) -> SetResult:
    sets = conformal.fit(
        fitting.values, fitting.labels, coverage, per_class=per_class, weights=fitting.weights
    )
    members = np.asarray(sets.predict(held_out.values))
    labels = held_out.labels
    weights = np.ones(len(labels)) if held_out.weights is None else held_out.weights
    covered = members[np.arange(len(labels)), labels]
    common = np.bincount(labels) >= 20
    by_class = np.bincount(labels, weights * covered)[common] / np.bincount(labels, weights)[common]
    thresholds = np.maximum(-sets.thresholds, 0).tolist()
    return SetResult(
        float(np.average(covered, weights=weights)),
        float(np.average(members.sum(1), weights=weights)),
        float(by_class.min()) if common.any() else None,
        thresholds if per_class else thresholds[:1],
    )


def _abstention(fitting: Outcomes, held_out: Outcomes, max_error: float) -> AbstentionResult:
    weights = fitting.weighted(np.ones(len(fitting)))
    safe = conformal.safe_threshold(
        fitting.probs, fitting.hits, weights, fitting.groups, max_error, CERTAINTY
    )
    kept = held_out.probs >= safe.threshold
    answered = held_out.mean(kept)
    error = held_out.mean(kept & ~held_out.hits) / answered if answered else None
    return AbstentionResult(max_error, CERTAINTY, safe.threshold if safe.answered else None, answered, error)


def guarantees(
    predictions: Predictions, top: Outcomes, calibrated: bool, coverage: float, max_error: float
) -> Guarantees | None:
    """Fits prediction sets and an abstention threshold on half of the test rows, and measures the rest.

    Args:
      predictions: the predictions whose test rows are split.
      top: the top-label confidence and correctness of those rows.
      calibrated: whether the predictions have been calibrated, for the report to say so.
      coverage: the target coverage of the prediction sets.
      max_error: the maximum error rate among the rows that are answered.

    Returns:
      The thresholds and their held-out metrics, or None if either half has fewer than 50 rows.
    """
    rows = predictions.test
    halves = _halves(len(rows), rows.groups)
    if min(map(len, halves)) < _MIN_ROWS / 2:
        return None

    def as_probabilities(half: np.ndarray) -> Rows:
        max_rows = _MAX_VALUES // rows.values.shape[1]
        part = Rows(rows.values, rows.labels, rows.weights).take(
            np.random.RandomState(1).permutation(half)[:max_rows] if len(half) > max_rows else half
        )
        return part.with_values(np.asarray(probabilities(part.values))) if predictions.from_logits else part

    overall = per_class = None
    if predictions.task.can_be_calibrated:
        fitting, held_out = map(as_probabilities, halves)
        overall, per_class = (_sets(fitting, held_out, coverage, each) for each in (False, True))
    abstention = _abstention(top.take(halves[0]), top.take(halves[1]), max_error)
    return Guarantees(
        "calibrated" if calibrated else "as predicted", top.is_iid, coverage, overall, per_class, abstention
    )
