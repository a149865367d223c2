"""A period's metrics: estimated from the calibrated probabilities alone, and observed from its labels.

The estimates sum the probabilities into an expected confusion matrix, as NannyML's CBPE does.

`rows.probs` is `[N, L, K]`: rows, labels and classes. L is 1 unless the scores are multi-label, and then K
is 2. A case is one label of one row.
"""

import math
from typing import NamedTuple

import numpy as np

from adacal_jax.decisions.rule import Rule
from adacal_jax.metrics.log_space import blocks
from adacal_jax.metrics.ranking import ThresholdCounts
from adacal_jax.posthoc.reference import sampled_rows, tracked_scores
from adacal_jax.serving.monitor.rows import NewRows

_Z = 1.96  # The normal quantile of a 95% interval.
_MAX_RANKED = 2_000_000  # AUROC is computed on a sample of this many scores.


class Estimate(NamedTuple):
    """An estimate, and the 95% interval for what the period's labels will show."""

    value: float
    low: float
    high: float


class _Ratio(NamedTuple):
    """A metric as the ratio of two sums over the cases.

    Attributes:
      numerator, denominator: `[D, K]` tables of what a case adds to each sum, by decision and true class.
      decisions: `[N, L]` each case's row in the tables.
      limits: the metric's lowest and highest possible values.
    """

    numerator: np.ndarray
    denominator: np.ndarray
    decisions: np.ndarray
    limits: tuple[float, float] = (0.0, 1.0)


def _ratios(rows: NewRows, rule: Rule | None) -> dict[str, _Ratio]:
    """Returns by name the accuracy of the top class, and the metrics of the rule if there is one.

    Each is a ratio of two sums over the cases. Its two `[D, K]` tables say what a case adds to the numerator
    and to the denominator, with a row for each decision and a column for each true class.
    """
    num_classes = rows.probs.shape[-1]

    def table_layout(decisions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the `[D]` distinct decisions, each case's index into them, and a `[D, K]` table of ones.

        Only decisions that occur get a row, so that memory does not grow with classes squared.
        """
        used = np.flatnonzero(np.bincount(decisions.ravel()))  # The distinct decisions, sorted.
        return used, np.searchsorted(used, decisions), np.ones((len(used), num_classes), np.float32)

    # A table of ones counts every case. Multiplied by a condition, it counts the cases that meet it.
    top_classes, top_index, top_ones = table_layout(rows.probs.argmax(-1))
    is_correct = top_ones * (top_classes[:, None] == np.arange(num_classes))
    ratios = {"accuracy": _Ratio(numerator=is_correct, denominator=top_ones, decisions=top_index)}
    if rule is None or rows.decisions is None:
        return ratios

    decisions, index, ones = table_layout(rows.decisions)
    is_decided = ones * (decisions < num_classes)[:, None]  # The decision `num_classes` is "refer".
    ratios["referred"] = _Ratio(numerator=ones - is_decided, denominator=ones, decisions=index)
    ratios["error"] = _Ratio(
        numerator=is_decided * (decisions[:, None] != np.arange(num_classes)),  # Decided, and wrongly.
        denominator=is_decided,
        decisions=index,
    )
    if num_classes == 2:
        is_called_positive = ones * (decisions == rule.positive)[:, None]
        is_positive = ones * (np.arange(2) == rule.positive)
        ratios["precision"] = _Ratio(
            numerator=is_called_positive * is_positive, denominator=is_called_positive, decisions=index
        )
        ratios["recall"] = _Ratio(
            numerator=is_called_positive * is_positive, denominator=is_positive * is_decided, decisions=index
        )
    if rule.costs is not None:
        # `[K + 1, K]` by decision and true class. The last row is the cost of referring, `rule.referral`.
        costs = np.vstack([rule.costs.T, np.full(num_classes, rule.referral or 0)])
        ratios["cost"] = _Ratio(
            numerator=costs[decisions],
            denominator=ones,
            decisions=index,
            limits=(float(costs.min()), float(costs.max())),
        )
    return ratios


def _weighted_mean(values: np.ndarray, rows: NewRows) -> float:
    return float(np.average(values.mean(1, dtype=np.float64), weights=rows.weights))


def _with_interval(
    value: float, variance: float, effective_rows: float, limits: tuple[float, float]
) -> Estimate:
    margin = _Z * math.sqrt(variance / effective_rows)
    return Estimate(value, max(value - margin, limits[0]), min(value + margin, limits[1]))


def _estimated_ratio(
    ratio: _Ratio, rows: NewRows, truth: np.ndarray, effective_rows: float
) -> Estimate | None:
    """Estimates a metric as if the labels were drawn from the probabilities `truth`. None if undefined."""

    def expected(table: np.ndarray) -> np.ndarray:
        """Returns `[N, L]`: each case's `table[decision, true class]`, averaged over its probabilities."""
        table = table.astype(np.float32)
        return np.concatenate(
            [np.einsum("nlk,nlk->nl", table[ratio.decisions[block]], truth[block]) for block in blocks(truth)]
        )

    if not (denominator := _weighted_mean(expected(ratio.denominator), rows)):
        return None
    value = _weighted_mean(expected(ratio.numerator), rows) / denominator
    # The delta method: the variance of the ratio is that of each case's first-order influence on it.
    influence = (ratio.numerator - value * ratio.denominator) / denominator
    case_std = np.sqrt(np.maximum(expected(influence**2) - expected(influence) ** 2, 0))  # `[N, L]`
    # A row's labels may be correlated, so their standard deviations add.
    variance = _weighted_mean(case_std.mean(1, keepdims=True) ** 2, rows)
    return _with_interval(value, variance, effective_rows, ratio.limits)


def _ranked(rows: NewRows, positive: int) -> tuple[NewRows, np.ndarray, np.ndarray, np.ndarray]:
    """Ranks the scores of all cases together, for AUROC.

    Returns:
      The rows, sampled if there are too many; their distinct scores, highest first; each case's index into
      those; and each case's weight.
    """
    num_labels = rows.probs.shape[1]
    rows = rows.take(sampled_rows(len(rows), _MAX_RANKED // num_labels))
    # A score is the positive class's probability, or else the confidence. Negation sorts the highest first.
    negated_scores, ranks = np.unique(-tracked_scores(rows.probs, positive).ravel(), return_inverse=True)
    weights = np.ones(len(rows)) if rows.weights is None else rows.weights
    case_weights = weights.repeat(num_labels) / num_labels  # A row's labels share its weight.
    return rows, -negated_scores.astype(np.float64), ranks, case_weights


def _estimated_auroc(rows: NewRows, positive: int, effective_rows: float) -> Estimate | None:
    """Estimates AUROC by counting a case of score p as p of a hit and 1 - p of a miss."""
    # The distinct scores, highest first, and each case's index into them and weight.
    _, scores, ranks, weights = _ranked(rows, positive)
    shares = np.bincount(ranks, weights / weights.sum())  # The share of the cases at each score.
    hits, misses = shares * scores, shares * (1 - scores)
    if not hits.any() or not misses.any():
        return None
    value = float(ThresholdCounts(hits, misses).auroc())
    # The shares of all hits and of all misses that rank above each score. Ties count half.
    hits_above, misses_above = ((mass.cumsum() - mass / 2) / mass.sum() for mass in (hits, misses))
    # The delta method. AUROC is the share of (hit, miss) pairs in which the hit ranks higher. A case that
    # turns from a miss into a hit gains its pairs with the misses, and loses its pairs with the hits.
    effect_as_hit = (1 - misses_above - value) / hits.sum()  # It beats the misses that are not above it.
    effect_as_miss = (hits_above - value) / misses.sum()  # The hits above it beat it.
    return _with_interval(
        value,
        # Each outcome has variance p (1 - p).
        variance=float((shares * scores * (1 - scores)) @ (effect_as_hit - effect_as_miss) ** 2),
        effective_rows=effective_rows,
        limits=(0.0, 1.0),
    )


def estimated(rows: NewRows, rule: Rule | None, positive: int, reference_rows: float) -> dict[str, Estimate]:
    """Estimates the metrics without labels. It assumes that the probabilities are still calibrated.

    The intervals allow for chance in these rows' labels, and in the labels that the calibrator was fitted on.
    """
    effective = 1 / (1 / rows.effective + 1 / reference_rows)  # The variances of the two samples add.
    metrics = {
        name: _estimated_ratio(ratio, rows, rows.probs, effective)
        for name, ratio in _ratios(rows, rule).items()
    }
    metrics["auroc"] = _estimated_auroc(rows, positive, effective)
    return {name: estimate for name, estimate in metrics.items() if estimate is not None}


def expected_given(truth: np.ndarray, rows: NewRows, rule: Rule | None) -> dict[str, float]:
    """Returns the metrics of the rows' decisions if the `[N, L, K]` probabilities `truth` are right."""
    # The decisions stay those of `rows.probs`. The intervals are not used, so any sample size will do.
    metrics = {
        name: _estimated_ratio(ratio, rows, truth, effective_rows=1)
        for name, ratio in _ratios(rows, rule).items()
    }
    return {name: estimate.value for name, estimate in metrics.items() if estimate is not None}


def events(rows: NewRows, positive: int) -> np.ndarray:
    """Returns `[N, L]`: whether the true class is the positive one or, of over two, the most probable."""
    return np.asarray(rows.labels) == (positive if rows.probs.shape[-1] == 2 else rows.probs.argmax(-1))


def observed(rows: NewRows, rule: Rule | None, positive: int) -> dict[str, float]:
    """Computes the metrics of `estimated` from labelled rows. One that is undefined on them is left out."""
    metrics = {}
    for name, ratio in _ratios(rows, rule).items():
        # Each table says what a case adds to the sum, by its decision and its true class.
        numerator = _weighted_mean(ratio.numerator[ratio.decisions, rows.labels], rows)
        denominator = _weighted_mean(ratio.denominator[ratio.decisions, rows.labels], rows)
        if denominator:
            metrics[name] = numerator / denominator
    # AUROC uses a random sample of a large period. `ranks` is 0 for the highest score, and equal for ties.
    sample, _, ranks, weights = _ranked(rows, positive)
    # A hit is a case of the positive class or, with over two classes, one whose top class is right.
    is_hit = events(sample, positive).ravel()
    if is_hit.any() and not is_hit.all():
        # The weight of the hits and of the misses at each distinct score, highest first.
        hits, misses = np.bincount(ranks, weights * is_hit), np.bincount(ranks, weights * ~is_hit)
        metrics["auroc"] = float(ThresholdCounts(hits, misses).auroc())
    return metrics
