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


def _jumps(scored: RowScores, labels: np.ndarray, num_classes: int) -> np.ndarray:
    """Returns `[K]`: how much one independent unit (a weighted row, or a group) adds to each class's count.

    This is the size of one term in Bennett's inequality. It is 1 for unweighted, independent rows.
    """
    top = scored.top  # Only its weights and groups are used.
    weights = top.weighted(np.ones(len(top)))
    units = np.arange(len(top)) if top.groups is None else top.groups
    unit_weights = top.by_unit(weights)[units]  # For each row, the total weight of its unit.
    # The weighted mean of `unit_weights` over the rows of each class. A class without rows gets 0.
    per_class = np.bincount(labels, weights * unit_weights, num_classes) / np.maximum(
        np.bincount(labels, weights, num_classes), 1e-300
    )
    return np.maximum(per_class, top.mean(unit_weights))  # At least the mean over all the rows.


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
    # `excess` is each class's summed probability minus its observed count. Top-1 confidences do not give it.
    excess, flagged = np.full(num_classes, np.nan), np.zeros(num_classes, bool)
    if scored.cells is not None and scored.spread is not None:
        excess = np.asarray(scored.cells.excess.sum(1))  # From `[K, probability bins]`.
        # What one weighted row, or one group, adds to each class's count. Without either, it is 1.
        jumps = _jumps(scored, labels, num_classes)
        variances = np.maximum(scored.spread, 1e-12) * jumps  # `spread` is each class's sum of p (1 - p).
        # The two-sided bound on the p-value, 2 exp(-exponent), is below LEVEL / num_classes.
        flagged = bennett_exponent(excess, variances, jumps) > np.log(2 * num_classes / LEVEL)
    counts = np.bincount(labels, minlength=num_classes)
    directions = np.where(excess > 0, "too often", "too rarely")
    return [
        ClassRow(
            name=name,
            count=int(counts[k]),
            recall=correct[k] / observed[k] if counts[k] else None,
            predicted_over_observed=1 + excess[k] / observed[k]
            if counts[k] and scored.cells is not None
            else None,
            flag=str(directions[k]) if flagged[k] else None,
        )
        for k, name in enumerate(predictions.class_names)
    ]
