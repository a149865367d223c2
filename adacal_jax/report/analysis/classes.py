"""The table of classes, and what knowing only their shares would score."""

import dataclasses

import numpy as np
from scipy import special

from adacal_jax.metrics.offline.outcomes import bennett_exponent
from adacal_jax.metrics.offline.row_scores import RowScores
from adacal_jax.predictions.predictions import Predictions

LEVEL = 0.05


@dataclasses.dataclass(frozen=True)
class ClassRow:
    name: str
    count: int
    recall: float | None
    predicted_over_observed: float | None
    flag: str | None


@dataclasses.dataclass(frozen=True)
class BaseRate:
    """The scores of a model that gives every row the classes' shares."""

    accuracy: float
    nll: float
    brier: float


def base_rate(predictions: Predictions) -> BaseRate | None:
    if (labels := predictions.task.true_classes(predictions.test)) is None:
        return None
    shares = np.bincount(labels, predictions.test.weights).astype(np.float64)
    shares /= shares.sum()
    return BaseRate(float(shares.max()), float(special.entr(shares).sum()), float(1 - shares @ shares))


def _jumps(scored: RowScores, labels: np.ndarray, size: int) -> np.ndarray:
    """How much one independent unit adds to each class's count: a row's weight, or a whole group's."""
    top = scored.top
    weights = top.weighted(np.ones(len(top)))
    units = np.arange(len(top)) if top.groups is None else top.groups
    unit_weights = top.by_unit(weights)[units]
    own = np.bincount(labels, weights * unit_weights, size) / np.maximum(
        np.bincount(labels, weights, size), 1e-300
    )
    return np.maximum(own, top.mean(unit_weights))


def class_table(predictions: Predictions, scored: RowScores) -> list[ClassRow]:
    """A class is flagged where a calibrated model would not give its count, at the 5% level over all classes.

    Bennett's inequality holds for counts of any size, where a normal tail flags rare classes by chance.
    """
    if (labels := predictions.task.true_classes(predictions.test)) is None:
        return []
    top, size = scored.top, len(predictions.class_names)
    observed, right = (np.bincount(labels, x, size) for x in (top.weights, top.weighted(top.hits)))
    excess, flagged = np.full(size, np.nan), np.zeros(size, bool)
    if scored.cells is not None and scored.spread is not None:
        excess = np.asarray(scored.cells.excess.sum(1))
        jumps = _jumps(scored, labels, size)
        flagged = bennett_exponent(excess, np.maximum(scored.spread, 1e-12) * jumps, jumps) > np.log(
            2 * size / LEVEL
        )
    counts = np.bincount(labels, minlength=size)
    directions = np.where(excess > 0, "too often", "too rarely")
    return [
        ClassRow(
            name,
            int(counts[k]),
            right[k] / observed[k] if counts[k] else None,
            1 + excess[k] / observed[k] if counts[k] and scored.cells is not None else None,
            str(directions[k]) if flagged[k] else None,
        )
        for k, name in enumerate(predictions.class_names)
    ]
