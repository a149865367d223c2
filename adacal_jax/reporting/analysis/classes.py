"""Per-class metrics, and the base rate: the scores of a model that predicts the class frequencies."""

import dataclasses

import numpy as np
from scipy import special

from adacal_jax.metrics.offline.outcomes import Outcomes, bennett_exponent
from adacal_jax.metrics.offline.row_scores import RowScores
from adacal_jax.predictions.predictions import Predictions

LEVEL = 0.05  # The significance level.


@dataclasses.dataclass(frozen=True)
class ClassRow:
    name: str
    count: int
    recall: float | None
    predicted_over_observed: float | None
    flag: str | None


@dataclasses.dataclass(frozen=True)
class BaseRate:
    """The scores of a model that predicts the class frequencies for every row."""

    accuracy: float
    nll: float
    brier: float


def base_rate(predictions: Predictions) -> BaseRate | None:
    """Scores a model that predicts the class frequencies. Returns None if the true classes are unknown."""
    if (labels := predictions.task.true_classes(predictions.test)) is None:
        return None
    frequencies = np.bincount(labels, predictions.test.weights).astype(np.float64)
    frequencies /= frequencies.sum()
    return BaseRate(
        accuracy=float(frequencies.max()),
        nll=float(special.entr(frequencies).sum()),  # The entropy of the frequencies.
        brier=float(1 - frequencies @ frequencies),  # Their Gini impurity.
    )


def _mean_group_sizes(rows: Outcomes, labels: np.ndarray, num_classes: int) -> np.ndarray:
    """Returns `[K]`: the factor by which groups and weights can inflate the variance of each class's count.

    It is the weighted mean size of the groups that the class's rows are in: 1 for plain rows, and 5 for
    unweighted groups of five. A group's size is its total sample weight, and an ungrouped row is a group.
    """
    weights = rows.row_weights  # `[N]`, all 1 if there are no sample weights.
    group_of_row = np.arange(len(rows)) if rows.groups is None else rows.groups
    group_size_of_row = rows.sum_by_group(weights)[group_of_row]
    class_weights = np.maximum(np.bincount(labels, weights, num_classes), 1e-300)  # Never divide by 0.
    class_means = np.bincount(labels, weights * group_size_of_row, num_classes) / class_weights
    # A rare class may have no rows, or only small groups by chance, so use at least the overall mean.
    return np.maximum(class_means, rows.mean(group_size_of_row))  # `rows.mean` is weighted too.


def _is_significant(excess: np.ndarray, variances: np.ndarray, group_sizes: np.ndarray) -> np.ndarray:
    """Returns `[K]`: whether each class's `excess`, its predicted minus its observed count, is significant.

    `variances` are those of the counts if the rows were independent. `group_sizes` are each class's mean
    size of a group of dependent rows. The test uses Bennett's inequality, which holds for counts of any size.
    A normal approximation would flag rare classes by chance.
    """
    # At worst, the m rows of a group share one label. A count then jumps by m, and has m times the variance.
    grouped_variances = np.maximum(variances, 1e-12) * group_sizes
    exponent = bennett_exponent(excess, grouped_variances, jump=group_sizes)
    # This is `2 * exp(-exponent) < LEVEL / K`: the two-sided p-value against the Bonferroni-corrected level.
    return exponent > np.log(2 * len(excess) / LEVEL)


def class_table(predictions: Predictions, row_scores: RowScores) -> list[ClassRow]:
    """Returns each class's number of rows, recall and ratio of predicted to observed count.

    A class's predicted count is the sum of its probabilities. It is flagged if that differs significantly
    from its observed count. Both counts use the sample weights.
    """
    if (labels := predictions.task.true_classes(predictions.test)) is None:
        return []
    top1, num_classes = row_scores.top_label, len(predictions.class_names)
    num_rows = np.bincount(labels, minlength=num_classes)
    weighted_observed = np.bincount(labels, top1.weights, num_classes)
    weighted_correct = np.bincount(labels, top1.weighted(top1.hits), num_classes)
    # `excess` is each class's predicted minus observed count. Top-1 confidences alone cannot give it.
    excess, flagged = np.full(num_classes, np.nan), np.zeros(num_classes, bool)
    sums_by_bin = row_scores.cells  # `[K, probability bins]`.
    if sums_by_bin is not None and row_scores.spread is not None:
        excess = np.asarray(sums_by_bin.excess.sum(1))
        flagged = _is_significant(
            excess, variances=row_scores.spread, group_sizes=_mean_group_sizes(top1, labels, num_classes)
        )
    directions = np.where(excess > 0, "too often", "too rarely")
    return [
        ClassRow(
            name=name,
            count=int(num_rows[k]),
            recall=weighted_correct[k] / weighted_observed[k] if num_rows[k] else None,
            predicted_over_observed=1 + excess[k] / weighted_observed[k]
            if num_rows[k] and sums_by_bin is not None
            else None,
            flag=str(directions[k]) if flagged[k] else None,
        )
        for k, name in enumerate(predictions.class_names)
    ]
