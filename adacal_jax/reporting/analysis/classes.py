"""Per-class metrics, and the base rate: the scores of a model that predicts the class frequencies."""

import dataclasses

import numpy as np
from scipy import special

from adacal_jax.metrics.offline.outcomes import bennett_exponent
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


def _count_steps(scored: RowScores, labels: np.ndarray, num_classes: int) -> np.ndarray:
    """Returns `[K]`: the typical amount by which one independent observation raises each class's count.

    An observation is a group of rows or, without groups, one row. So the step is 1 for plain rows, and 5 for
    unweighted groups of five. A count that moves in larger steps is noisier.
    """
    rows = scored.top  # Only the rows' weights and groups are used.
    weights = rows.row_weights  # `[N]`, all 1 if there are no sample weights.
    group_of_row = np.arange(len(rows)) if rows.groups is None else rows.groups
    # `by_unit` sums within each group, so this is the total weight of each row's group, `[N]`.
    step_of_row = rows.by_unit(weights)[group_of_row]
    # The weighted mean step over the rows of each class. A class without rows gets 0.
    step_of_class = np.bincount(labels, weights * step_of_row, num_classes) / np.maximum(
        np.bincount(labels, weights, num_classes), 1e-300
    )
    # Any row could have been of any class, so no class gets less than the mean step over all the rows.
    return np.maximum(step_of_class, rows.mean(step_of_row))


def class_table(predictions: Predictions, scored: RowScores) -> list[ClassRow]:
    """Returns each class's count, recall and ratio of predicted to observed count.

    A class is flagged if its count differs significantly from its summed probability, at the 5% level with a
    Bonferroni correction over the classes. The test uses Bennett's inequality, which holds for counts of any
    size. A normal approximation would flag rare classes by chance.
    """
    if (labels := predictions.task.true_classes(predictions.test)) is None:
        return []
    top, num_classes = scored.top, len(predictions.class_names)
    # Each class's weighted number of rows, and of those whose top class is correct.
    observed = np.bincount(labels, top.weights, num_classes)
    correct = np.bincount(labels, top.weighted(top.hits), num_classes)
    # `excess` is each class's summed probability minus its observed count.
    excess, flagged = np.full(num_classes, np.nan), np.zeros(num_classes, bool)
    # Both of these need every class's probability, so they are None for data with only top-1 confidences.
    sums_by_bin, bernoulli_variances = scored.cells, scored.spread
    if sums_by_bin is not None and bernoulli_variances is not None:
        excess = np.asarray(sums_by_bin.excess.sum(1))  # From `[K, probability bins]`.
        # A count of plain rows has the variance sum(p (1 - p)). With weights or groups, the count moves in
        # steps of another size than 1, and its variance grows in proportion.
        steps = _count_steps(scored, labels, num_classes)
        variances = np.maximum(bernoulli_variances, 1e-12) * steps
        # The two-sided bound on the p-value, 2 exp(-exponent), is below LEVEL / num_classes.
        flagged = bennett_exponent(excess, variances, steps) > np.log(2 * num_classes / LEVEL)
    counts = np.bincount(labels, minlength=num_classes)
    directions = np.where(excess > 0, "too often", "too rarely")
    return [
        ClassRow(
            name=name,
            count=int(counts[k]),
            recall=correct[k] / observed[k] if counts[k] else None,
            predicted_over_observed=1 + excess[k] / observed[k]
            if counts[k] and sums_by_bin is not None
            else None,
            flag=str(directions[k]) if flagged[k] else None,
        )
        for k, name in enumerate(predictions.class_names)
    ]
