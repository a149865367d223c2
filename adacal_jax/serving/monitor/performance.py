"""A period's metrics: estimated from the calibrated probabilities alone, and observed from its labels.

The estimates sum the probabilities into an expected confusion matrix, as NannyML's CBPE does.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from adacal_jax.decisions.rule import Rule
from adacal_jax.metrics.log_space import blocks
from adacal_jax.metrics.ranking import ThresholdCounts
from adacal_jax.posthoc.reference import sampled_rows, tracked_scores
from adacal_jax.serving.monitor.rows import NewRows

_Z = 1.96
_MAX_RANKED = 2_000_000  # AUROC is computed on a sample of this many scores.


class Estimate(NamedTuple):
    """An estimate, and the 95% interval for what the period's labels will show."""

    value: float
    low: float
    high: float


class _Ratio(NamedTuple):
    """A metric as the ratio of two sums over the cases. Each table is indexed by [decision, true class]."""

    numerator: np.ndarray
    denominator: np.ndarray
    decisions: np.ndarray
    limits: tuple[float, float] = (0.0, 1.0)


def _ratios(rows: NewRows, rule: Rule | None) -> dict[str, _Ratio]:
    count = rows.probs.shape[-1]

    def tables(decisions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Only the decisions that occur get a row, so that memory does not grow with classes squared."""
        actions = np.flatnonzero(np.bincount(decisions.ravel()))
        return actions, np.searchsorted(actions, decisions), np.ones((len(actions), count), np.float32)

    actions, index, every = tables(rows.probs.argmax(-1))
    ratios = {"accuracy": _Ratio(every * (actions[:, None] == np.arange(count)), every, index)}
    if rule is None or rows.decisions is None:
        return ratios
    actions, index, every = tables(rows.decisions)
    is_decided = every * (actions < count)[:, None]
    ratios["referred"] = _Ratio(every - is_decided, every, index)
    ratios["error"] = _Ratio(is_decided * (actions[:, None] != np.arange(count)), is_decided, index)
    if count == 2:
        is_called = every * (actions == rule.positive)[:, None]
        is_positive = every * (np.arange(2) == rule.positive)
        ratios["precision"] = _Ratio(is_called * is_positive, is_called, index)
        ratios["recall"] = _Ratio(is_called * is_positive, is_positive * is_decided, index)
    if rule.costs is not None:
        costs = np.vstack([rule.costs.T, np.full(count, rule.referral or 0)])
        ratios["cost"] = _Ratio(costs[actions], every, index, (float(costs.min()), float(costs.max())))
    return ratios


def _expected(table: np.ndarray, decisions: np.ndarray, probs: np.ndarray) -> np.ndarray:
    """Returns `[N, L]`: each case's expected entry of `table`."""
    table = table.astype(np.float32)
    return np.concatenate([np.einsum("nlk,nlk->nl", table[decisions[x]], probs[x]) for x in blocks(probs)])


def _mean(values: np.ndarray, rows: NewRows) -> float:
    return float(np.average(values.mean(1, dtype=np.float64), weights=rows.weights))


def _with_interval(value: float, variance: float, rows: float, limits: tuple[float, float]) -> Estimate:
    margin = _Z * math.sqrt(variance / rows)
    return Estimate(value, max(value - margin, limits[0]), min(value + margin, limits[1]))


def _estimated_ratio(ratio: _Ratio, rows: NewRows, effective: float) -> Estimate | None:
    def expected(table: np.ndarray) -> np.ndarray:
        return _expected(table, ratio.decisions, rows.probs)

    if not (total := _mean(expected(ratio.denominator), rows)):
        return None
    value = _mean(expected(ratio.numerator), rows) / total
    influence = (ratio.numerator - value * ratio.denominator) / total
    deviations = np.sqrt(np.maximum(expected(influence**2) - expected(influence) ** 2, 0))
    # A row's labels may be correlated, so their standard deviations add.
    return _with_interval(value, _mean(deviations.mean(1, keepdims=True) ** 2, rows), effective, ratio.limits)


def _ranked(rows: NewRows, positive: int) -> tuple[NewRows, np.ndarray, np.ndarray, np.ndarray]:
    """Returns the rows to rank, their distinct scores from the highest, and each case's rank and weight."""
    rows = rows.take(sampled_rows(len(rows), _MAX_RANKED // rows.probs.shape[1]))
    negated, ranks = np.unique(-tracked_scores(rows.probs, positive).ravel(), return_inverse=True)
    weights = np.ones(len(rows)) if rows.weights is None else rows.weights
    return rows, -negated.astype(np.float64), ranks, weights.repeat(rows.probs.shape[1]) / rows.probs.shape[1]


def _estimated_auroc(rows: NewRows, positive: int, effective: float) -> Estimate | None:
    _, scores, ranks, weights = _ranked(rows, positive)
    shares = np.bincount(ranks, weights / weights.sum())
    hits, misses = shares * scores, shares * (1 - scores)
    if not hits.any() or not misses.any():
        return None
    value = float(ThresholdCounts(hits, misses).auroc())
    hits_above, misses_above = ((x.cumsum() - x / 2) / x.sum() for x in (hits, misses))
    influence = (1 - misses_above - value) / hits.sum() - (hits_above - value) / misses.sum()
    return _with_interval(value, float((hits * (1 - scores)) @ influence**2), effective, (0.0, 1.0))


def estimated(rows: NewRows, rule: Rule | None, positive: int, reference_rows: float) -> dict[str, Estimate]:
    """Estimates the metrics without labels. It assumes that the probabilities are still calibrated.

    The intervals allow for chance in these rows' labels, and in the labels that the calibrator was fitted on.
    """
    effective = 1 / (1 / rows.effective + 1 / reference_rows)
    metrics = {name: _estimated_ratio(ratio, rows, effective) for name, ratio in _ratios(rows, rule).items()}
    metrics["auroc"] = _estimated_auroc(rows, positive, effective)
    return {name: estimate for name, estimate in metrics.items() if estimate is not None}


def expected_given(truth: np.ndarray, rows: NewRows, rule: Rule | None) -> dict[str, float]:
    """Returns the metrics of the rows' decisions if the `[N, L, K]` probabilities `truth` are right."""
    believed = dataclasses.replace(rows, probs=truth)
    metrics = {name: _estimated_ratio(ratio, believed, 1) for name, ratio in _ratios(rows, rule).items()}
    return {name: estimate.value for name, estimate in metrics.items() if estimate is not None}


def events(rows: NewRows, positive: int) -> np.ndarray:
    """Returns `[N, L]`: whether what `tracked_scores` gives the probability of happened."""
    return np.asarray(rows.labels) == (positive if rows.probs.shape[-1] == 2 else rows.probs.argmax(-1))


def observed(rows: NewRows, rule: Rule | None, positive: int) -> dict[str, float]:
    """Computes the same metrics from labelled rows. One that is undefined on them is left out."""
    metrics = {}
    for name, ratio in _ratios(rows, rule).items():
        part, whole = (_mean(table[ratio.decisions, rows.labels], rows) for table in ratio[:2])
        if whole:
            metrics[name] = part / whole
    rows, _, ranks, weights = _ranked(rows, positive)
    if (hits := events(rows, positive).ravel()).any() and not hits.all():
        metrics["auroc"] = float(
            ThresholdCounts(*(np.bincount(ranks, weights * x) for x in (hits, ~hits))).auroc()
        )
    return metrics
