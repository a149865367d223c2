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
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.reporting.analysis.scored import ScoredPredictions

DEFAULT_MAX_ERROR = 0.05
_MIN_ROWS = 100
_MAX_VALUES = 10_000_000  # For prediction sets, each half is subsampled to at most this many probabilities.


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
    units = np.arange(count) if groups is None else groups  # Each row's group index, or else its own.
    # Shuffle the units, and deal them out alternately to the two halves.
    is_first = (np.random.RandomState(1).permutation(units.max() + 1) % 2 == 0)[units]
    return np.flatnonzero(is_first), np.flatnonzero(~is_first)


def _subsample(predictions: Predictions, indices: np.ndarray) -> tuple[np.ndarray, Rows]:
    """Selects the test rows at `indices`, or a random subset if they hold over `_MAX_VALUES` probabilities.

    Returns the indices that were kept, and those rows with probabilities as their values.
    """
    test = predictions.test
    if len(indices) > (max_rows := _MAX_VALUES // test.values.shape[1]):
        indices = np.random.RandomState(1).permutation(indices)[:max_rows]
    rows = Rows(test.values, test.labels, test.weights).take(indices)
    return indices, rows.with_values(predictions.task.probabilities(rows, predictions.from_logits))


def _thresholds(rows: Rows, coverage: float, per_class: bool) -> np.ndarray:
    """Fits split-conformal thresholds: a class is in the set if its probability is at least its threshold.

    `rows.values` holds `[N, K]` probabilities. Returns `[K]` thresholds if `per_class`, and otherwise `[1]`.
    """
    true_class_probs = rows.values[np.arange(len(rows)), rows.labels].astype(np.float64)
    weights = rows.row_weights
    subsets = (  # The row indices that each threshold is fitted on.
        conformal.class_members(rows.labels, rows.values.shape[1]) if per_class else [np.arange(len(rows))]
    )
    thresholds = []
    for subset in subsets:
        # The conformal score is minus the probability. With too few rows its quantile is infinite, which
        # gives a threshold of 0.
        quantile = conformal.conformal_quantile(-true_class_probs[subset], weights[subset], coverage)
        # It is rounded down to a short decimal that selects the same rows.
        thresholds.append(printable_threshold(max(-quantile, 0), true_class_probs[subset]))
    return np.array(thresholds)


def _conformal_sets(
    fit_samples: Sequence[Rows], held_out: Rows, coverage: float, per_class: bool
) -> SetResult:
    """Fits split-conformal prediction sets, and measures their coverage and size on the `held_out` rows.

    A class is in a row's set if its probability reaches a threshold. The thresholds are chosen to reach
    `coverage` on every one of `fit_samples`. All the `values` are `[N, K]` probabilities.
    """
    # The lowest threshold gives the largest sets, so it is the one that suits every sample.
    thresholds = np.min([_thresholds(sample, coverage, per_class) for sample in fit_samples], axis=0)
    in_set, labels = held_out.values >= thresholds, held_out.labels
    weights = held_out.row_weights
    covered, sizes = in_set[np.arange(len(labels)), labels], in_set.sum(1)
    is_common = np.bincount(labels) >= 20  # A class with fewer rows gives too noisy a coverage.
    class_coverage = (  # The weighted mean of `covered` in each common class.
        np.bincount(labels, weights * covered)[is_common] / np.bincount(labels, weights)[is_common]
    )
    return SetResult(
        coverage=float(np.average(covered, weights=weights)),
        size=float(np.average(sizes, weights=weights)),
        lowest_class_coverage=float(class_coverage.min()) if is_common.any() else None,
        least_probability=thresholds.tolist(),
        empty=float(np.average(sizes == 0, weights=weights)),
    )


def _warnings_about_sets(
    overall: SetResult, per_class: SetResult, accuracy: float, coverage: float
) -> list[str]:
    """Says where the prediction sets are of little use, and what would help.

    `overall` is the result with one threshold for all classes, and `per_class` with a threshold for each.
    """
    class_thresholds = per_class.least_probability
    notes, num_classes = [], len(class_thresholds)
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
    # A class with too few rows to fit a threshold on gets a threshold of 0, which puts it in every set.
    if in_every_set := class_thresholds.count(0):
        # Fitting a threshold takes coverage / (1 - coverage) rows. That is doubled, because half of the rows
        # are held out. The 1e-9 keeps a rounding error from adding a row.
        rows_needed = 2 * math.ceil(coverage / (1 - coverage) - 1e-9)
        notes.append(
            f"With per-class thresholds, {in_every_set} of the {num_classes} classes are in every set, since "
            f"they have too few rows. That takes about {rows_needed} rows of each class."
        )
    if num_classes > 2 and overall.size > num_classes / 2:
        notes.append(
            "The sets hold over half of the classes. A lower --coverage or a better model would shrink them."
        )
    return notes


def _abstention(
    fit_samples: Sequence[Outcomes], held_out: Outcomes, max_error: float, certainty: float
) -> AbstentionResult:
    """Fits the confidence below which the model abstains, and measures the result on the `held_out` rows.

    With probability `certainty`, the error rate of the answered rows is at most `max_error`. A threshold is
    fitted on each of `fit_samples`, and the highest is used, so that the bound holds for them all.

    In each `Outcomes`, `probs` holds the top-1 confidences, and `hits` whether the predictions are correct.
    """
    searches = [
        selective_threshold(
            scores=sample.probs,
            correct=sample.hits,
            weights=sample.row_weights,  # All 1 if there are no sample weights.
            groups=sample.groups,
            limit=max_error,
            certainty=certainty,
        )
        for sample in fit_samples
    ]
    # A search that found no threshold counts as infinity, at which no row is answered.
    threshold = max(math.inf if search.threshold is None else search.threshold for search in searches)
    is_answered = held_out.probs >= threshold
    answered = held_out.mean(is_answered)
    return AbstentionResult(
        max_error=max_error,
        certainty=certainty,
        threshold=threshold if threshold < math.inf else None,
        answered=answered,
        error=held_out.mean(is_answered & ~held_out.hits) / answered if answered else None,
    )


def fit_guarantees(
    scored: ScoredPredictions,
    is_calibrated: bool,
    predict_with_saved: Callable[[np.ndarray], np.ndarray] | None,
    coverage: float,
    max_error: float,
    certainty: float,
) -> Guarantees | None:
    """Fits prediction sets and an abstention threshold on half of the test rows, and measures the rest.

    Args:
      scored: the predictions whose test rows are split.
      is_calibrated: whether they are a calibrator's output, for the report to say so.
      predict_with_saved: given if `scored` holds out-of-fold probabilities. The calibrator that is saved for
        deployment is refitted on all the rows, so its probabilities differ, and the thresholds must hold for
        both. This function returns them for the given row indices.
      coverage: the target coverage of the prediction sets.
      max_error: the maximum error rate among the rows that are answered.
      certainty: the confidence level of that bound.

    Returns:
      The thresholds and their held-out metrics, or None for multi-label data or under 100 rows.
    """
    test = scored.predictions.test
    top1 = scored.row_scores.top_label  # The top-1 confidences (`probs`), and which are correct (`hits`).
    fit_indices, held_out_indices = _halves(len(test), test.groups)
    if test.labels.ndim == 2 or min(len(fit_indices), len(held_out_indices)) < _MIN_ROWS / 2:
        return None
    overall = per_class = None
    warnings = []
    abstention_samples = [top1.take(fit_indices)]
    if scored.predictions.task.can_be_calibrated:  # It has every class's probability, as the sets need.
        # `[N, K]` probabilities can be too many for memory, so they are computed for a subset of each half.
        subset_indices, fit_subset = _subsample(scored.predictions, fit_indices)
        _, held_out_subset = _subsample(scored.predictions, held_out_indices)
        conformal_samples = [fit_subset]
        if predict_with_saved is not None:
            # Fit both kinds of threshold on the saved calibrator's probabilities for that subset too.
            saved_probs = predict_with_saved(subset_indices)
            conformal_samples.append(fit_subset.with_values(saved_probs))
            abstention_samples.append(
                dataclasses.replace(
                    top1.take(subset_indices),
                    probs=saved_probs.max(1),
                    hits=saved_probs.argmax(1) == fit_subset.labels,
                )
            )
        overall = _conformal_sets(conformal_samples, held_out_subset, coverage, per_class=False)
        per_class = _conformal_sets(conformal_samples, held_out_subset, coverage, per_class=True)
        warnings = _warnings_about_sets(overall, per_class, accuracy=top1.mean(top1.hits), coverage=coverage)
    return Guarantees(
        probabilities="calibrated" if is_calibrated else "as predicted",
        # With weights, groups or cross-fitting, the guarantees hold only approximately.
        exact=top1.is_iid and predict_with_saved is None,
        target=coverage,
        overall=overall,
        per_class=per_class,
        abstention=_abstention(abstention_samples, top1.take(held_out_indices), max_error, certainty),
        warnings=warnings,
    )
