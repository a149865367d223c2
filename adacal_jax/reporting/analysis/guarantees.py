"""Conformal sets and an abstention threshold, fitted on half of the test rows and measured on the rest."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from adacal_jax import conformal
from adacal_jax._io.thresholds import printable_threshold
from adacal_jax.decisions.thresholds import selective_threshold
from adacal_jax.metrics.offline.outcomes import Outcomes
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.reporting.analysis.scored import ScoredPredictions

DEFAULT_MAX_ERROR = 0.05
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
    exact: bool  # False with weights, groups or a cross-fitted calibrator, which make them approximate.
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
            f"than the {coverage:.0%} asked for. Use the top class, or raise --coverage above {accuracy:.1%}."
        )
    if overall.lowest_class_coverage is not None and overall.lowest_class_coverage < coverage - 0.25:
        notes.append(
            f"With one threshold, one class is covered only {overall.lowest_class_coverage:.0%} of the time. "
            "Per-class thresholds cover every class."
        )
    if always := per_class.least_probability.count(0):
        needed = 2 * math.ceil(coverage / (1 - coverage) - 1e-9)
        notes.append(
            f"With per-class thresholds, {always} of the {classes} classes are in every set, since they have "
            f"too few rows. That takes about {needed} rows of each class."
        )
    if classes > 2 and overall.size > classes / 2:
        notes.append(
            "The sets hold over half of the classes. A lower --coverage or a better model would shrink them."
        )
    return notes


def _abstention(
    versions: Sequence[Outcomes], held_out: Outcomes, max_error: float, certainty: float
) -> AbstentionResult:
    """Finds the strictest threshold over the versions of the fitting half, and measures it on the other."""
    searches = [
        selective_threshold(x.probs, x.hits, x.weighted(np.ones(len(x))), x.groups, max_error, certainty)
        for x in versions
    ]
    threshold = max(math.inf if search.threshold is None else search.threshold for search in searches)
    kept = held_out.probs >= threshold
    answered = held_out.mean(kept)
    error = held_out.mean(kept & ~held_out.hits) / answered if answered else None
    return AbstentionResult(
        max_error, certainty, threshold if threshold < math.inf else None, answered, error
    )


def guarantees(
    scored: ScoredPredictions,
    is_calibrated: bool,
    saved: Callable[[np.ndarray], np.ndarray] | None,
    coverage: float,
    max_error: float,
    certainty: float,
) -> Guarantees | None:
    """Fits prediction sets and an abstention threshold on half of the test rows, and measures the rest.

    Args:
      scored: the predictions whose test rows are split.
      is_calibrated: whether they are a calibrator's output, for the report to say so.
      saved: if they are cross-fitted, a function from row indices to the saved calibrator's probabilities.
        Each threshold must then hold for those too.
      coverage: the target coverage of the prediction sets.
      max_error: the maximum error rate among the rows that are answered.
      certainty: the confidence level of that bound.

    Returns:
      The thresholds and their held-out metrics, or None for multi-label data or under 100 rows.
    """
    predictions, top = scored.predictions, scored.rows.top
    rows, task = predictions.test, predictions.task
    halves = _halves(len(rows), rows.groups)
    if rows.labels.ndim == 2 or min(map(len, halves)) < _MIN_ROWS / 2:
        return None
    overall = per_class = None
    warnings, tops = [], [top.take(halves[0])]
    if task.can_be_calibrated:
        max_rows = _MAX_VALUES // rows.values.shape[1]
        samples = [
            np.random.RandomState(1).permutation(x)[:max_rows] if len(x) > max_rows else x for x in halves
        ]
        parts = map(Rows(rows.values, rows.labels, rows.weights).take, samples)
        fitting, held_out = (x.with_values(task.probabilities(x, predictions.from_logits)) for x in parts)
        versions = [fitting]
        if saved is not None:
            probs = saved(samples[0])
            versions.append(fitting.with_values(probs))
            tops.append(
                dataclasses.replace(
                    top.take(samples[0]), probs=probs.max(1), hits=probs.argmax(1) == fitting.labels
                )
            )
        overall, per_class = (
            _sets(np.min([_thresholds(x, coverage, each) for x in versions], 0), held_out)
            for each in (False, True)
        )
        warnings = _set_warnings(overall, per_class, top.mean(top.hits), coverage)
    return Guarantees(
        "calibrated" if is_calibrated else "as predicted",
        top.is_iid and saved is None,
        coverage,
        overall,
        per_class,
        _abstention(tops, top.take(halves[1]), max_error, certainty),
        warnings,
    )
