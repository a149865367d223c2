"""Prediction sets and a threshold to abstain at: fitted on half of the test rows, measured on the rest."""

import dataclasses

import numpy as np

from adacal_jax import conformal
from adacal_jax.metrics.log_space import probabilities
from adacal_jax.metrics.offline.outcomes import Outcomes
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.predictions.predictions import Predictions

CERTAINTY = 0.95
_FEWEST_ROWS = 100
_MOST_VALUES = 10_000_000


@dataclasses.dataclass(frozen=True)
class SetResult:
    """A class is in the set where its probability is at least its entry of `least_probability`."""

    coverage: float
    size: float
    lowest_class_coverage: float | None  # Among the classes with 20 rows or more.
    least_probability: list[float]


@dataclasses.dataclass(frozen=True)
class AbstentionResult:
    """`threshold` is None where no confidence is safe."""

    max_error: float
    certainty: float
    threshold: float | None
    answered: float
    error: float | None


@dataclasses.dataclass(frozen=True)
class Guarantees:
    probabilities: str  # "calibrated" or "as predicted".
    exact: bool  # Not with weights or groups.
    target: float
    overall: SetResult | None
    per_class: SetResult | None
    abstention: AbstentionResult


def _halves(count: int, groups: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    units = np.arange(count) if groups is None else groups
    is_first = (np.random.RandomState(1).permutation(units.max() + 1) % 2 == 0)[units]
    return np.flatnonzero(is_first), np.flatnonzero(~is_first)


def _sets(fitting: Rows, measuring: Rows, coverage: float, per_class: bool) -> SetResult:
    sets = conformal.fit(
        fitting.values, fitting.labels, coverage, per_class=per_class, weights=fitting.weights
    )
    members = np.asarray(sets.predict(measuring.values))
    labels = measuring.labels
    weights = np.ones(len(labels)) if measuring.weights is None else measuring.weights
    covered = members[np.arange(len(labels)), labels]
    common = np.bincount(labels) >= 20
    by_class = np.bincount(labels, weights * covered)[common] / np.bincount(labels, weights)[common]
    least = np.maximum(-sets.thresholds, 0).tolist()
    return SetResult(
        float(np.average(covered, weights=weights)),
        float(np.average(members.sum(1), weights=weights)),
        float(by_class.min()) if common.any() else None,
        least if per_class else least[:1],
    )


def _abstention(fitting: Outcomes, measuring: Outcomes, max_error: float) -> AbstentionResult:
    weights = fitting.weighted(np.ones(len(fitting)))
    safe = conformal.safe_threshold(
        fitting.probs, fitting.hits, weights, fitting.groups, max_error, CERTAINTY
    )
    kept = measuring.probs >= safe.threshold
    answered = measuring.mean(kept)
    error = measuring.mean(kept & ~measuring.hits) / answered if answered else None
    return AbstentionResult(max_error, CERTAINTY, safe.threshold if safe.answered else None, answered, error)


def guarantees(
    predictions: Predictions, top: Outcomes, calibrated: bool, coverage: float, max_error: float
) -> Guarantees | None:
    rows = predictions.test
    halves = _halves(len(rows), rows.groups)
    if min(map(len, halves)) < _FEWEST_ROWS / 2:
        return None

    def as_probabilities(half: np.ndarray) -> Rows:
        most = _MOST_VALUES // rows.values.shape[1]
        part = Rows(rows.values, rows.labels, rows.weights).take(
            np.random.RandomState(1).permutation(half)[:most] if len(half) > most else half
        )
        return part.with_values(np.asarray(probabilities(part.values))) if predictions.from_logits else part

    overall = per_class = None
    if predictions.task.can_be_calibrated:
        fitting, measuring = map(as_probabilities, halves)
        overall, per_class = (_sets(fitting, measuring, coverage, each) for each in (False, True))
    abstention = _abstention(top.take(halves[0]), top.take(halves[1]), max_error)
    return Guarantees(
        "calibrated" if calibrated else "as predicted", top.is_iid, coverage, overall, per_class, abstention
    )
