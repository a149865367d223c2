"""Conformal sets and an abstention threshold, fitted on half of the test rows and measured on the rest."""

import dataclasses
import math

import numpy as np

from adacal_jax import conformal
from adacal_jax._io.thresholds import printable_threshold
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
    empty: float  # The fraction of sets that hold no class.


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
    warnings: list[str]


def _halves(count: int, groups: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Splits the row indices into two random halves, keeping each group together."""
    units = np.arange(count) if groups is None else groups
    is_first = (np.random.RandomState(1).permutation(units.max() + 1) % 2 == 0)[units]
    return np.flatnonzero(is_first), np.flatnonzero(~is_first)


def _thresholds(rows: Rows, coverage: float, per_class: bool) -> np.ndarray:
    """Returns the least probability with which a class is in the set: `[K]`, or `[1]` for all classes."""
    own = rows.values[np.arange(len(rows)), rows.labels].astype(np.float64)
    weights = np.ones(len(rows)) if rows.weights is None else rows.weights
    members = (
        conformal.class_members(rows.labels, rows.values.shape[1]) if per_class else [np.arange(len(rows))]
    )
    least = (max(-conformal.conformal_quantile(-own[k], weights[k], coverage), 0) for k in members)
    return np.array([printable_threshold(x, own[k]) for x, k in zip(least, members, strict=True)])


def _sets(thresholds: np.ndarray, held_out: Rows) -> SetResult:
    members, labels = held_out.values >= thresholds, held_out.labels
    weights = np.ones(len(labels)) if held_out.weights is None else held_out.weights
    covered, sizes = members[np.arange(len(labels)), labels], members.sum(1)
    common = np.bincount(labels) >= 20
    by_class = np.bincount(labels, weights * covered)[common] / np.bincount(labels, weights)[common]
    return SetResult(
        float(np.average(covered, weights=weights)),
        float(np.average(sizes, weights=weights)),
        float(by_class.min()) if common.any() else None,
        thresholds.tolist(),
        float(np.average(sizes == 0, weights=weights)),
    )


def _set_warnings(overall: SetResult, per_class: SetResult, accuracy: float, coverage: float) -> list[str]:
    """Says where the sets are of little use, and what would help."""
    notes, classes = [], len(per_class.least_probability)
    if overall.empty > 0.01 and accuracy > coverage:
        notes.append(
            f"{overall.empty:.0%} of the sets are empty, because the top class alone is right more often "
            "than the "
            f"{coverage:.0%} asked for. Use the top class, or raise --coverage above {accuracy:.1%}."
        )
    if overall.lowest_class_coverage is not None and overall.lowest_class_coverage < coverage - 0.25:
        notes.append(
            f"With one threshold, one class is covered only {overall.lowest_class_coverage:.0%} of the time. "
            "Per-class thresholds cover every class."
        )
    if always := per_class.least_probability.count(0):
        notes.append(
            f"With per-class thresholds, {always} of the {classes} classes are in every set, since they have "
            "too "
            f"few rows. That takes about {2 * math.ceil(coverage / (1 - coverage) - 1e-9)} rows of each "
            "class."
        )
    if classes > 2 and overall.size > classes / 2:
        notes.append(
            "The sets hold over half of the classes. A lower --coverage or a better model would shrink them."
        )
    return notes


def _abstention(fitting: Outcomes, held_out: Outcomes, max_error: float) -> AbstentionResult:
    weights = fitting.weighted(np.ones(len(fitting)))
    safe = conformal.safe_threshold(
        fitting.probs, fitting.hits, weights, fitting.groups, max_error, CERTAINTY
    )
    threshold = printable_threshold(safe.threshold, fitting.probs)
    kept = held_out.probs >= threshold
    answered = held_out.mean(kept)
    error = held_out.mean(kept & ~held_out.hits) / answered if answered else None
    return AbstentionResult(max_error, CERTAINTY, threshold if safe.answered else None, answered, error)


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
      The thresholds and their held-out metrics, or None for multi-label data or under 100 rows.
    """
    rows = predictions.test
    halves = _halves(len(rows), rows.groups)
    if rows.labels.ndim == 2 or min(map(len, halves)) < _MIN_ROWS / 2:
        return None

    def as_probabilities(half: np.ndarray) -> Rows:
        max_rows = _MAX_VALUES // rows.values.shape[1]
        part = Rows(rows.values, rows.labels, rows.weights).take(
            np.random.RandomState(1).permutation(half)[:max_rows] if len(half) > max_rows else half
        )
        return (
            part.with_values(np.asarray(probabilities(part.values.astype(np.float64))))
            if predictions.from_logits
            else part
        )

    overall = per_class = None
    warnings = []
    if predictions.task.can_be_calibrated:
        fitting, held_out = map(as_probabilities, halves)
        overall, per_class = (_sets(_thresholds(fitting, coverage, each), held_out) for each in (False, True))
        warnings = _set_warnings(overall, per_class, top.mean(top.hits), coverage)
    abstention = _abstention(top.take(halves[0]), top.take(halves[1]), max_error)
    return Guarantees(
        "calibrated" if calibrated else "as predicted",
        top.is_iid,
        coverage,
        overall,
        per_class,
        abstention,
        warnings,
    )
