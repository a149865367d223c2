"""A period's metrics: estimated from the calibrated probabilities alone, and observed from its labels.

The estimates sum the probabilities into an expected confusion matrix, as NannyML's CBPE does.

`rows.probs` is `[N, L, K]`: rows, labels and classes. L is 1 unless the scores are multi-label, and then K
is 2. A case is one label of one row.
"""

import math
from typing import NamedTuple

import numpy as np

from adacal_jax.decisions.rule import Rule
from adacal_jax.metrics.log_space import row_slices
from adacal_jax.metrics.ranking import ThresholdCounts
from adacal_jax.posthoc.reference import positive_or_top_prob, sample_indices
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
    """Defines, by name, the accuracy of the top class and the metrics of the rule if there is one.

    A metric is `sum(numerator * confusion) / sum(denominator * confusion)`, where all three are `[D, K]`
    tables by decision and true class. For precision, the numerator is 1 in the cell of the true positives,
    and the denominator is 1 in those of the true and false positives.
    """
    num_classes = rows.probs.shape[-1]
    true_class = np.arange(num_classes)  # `[K]`, which broadcasts against `[D, 1]` decisions.

    def table_layout(decisions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the `[D, 1]` distinct decisions, each case's index into them, and a `[D, K]` table of ones.

        Only decisions that occur get a row, so that memory does not grow with classes squared.
        """
        used = np.flatnonzero(np.bincount(decisions.ravel()))  # The distinct decisions, sorted.
        return used[:, None], np.searchsorted(used, decisions), np.ones((len(used), num_classes), np.float32)

    top_class, top_index, top_ones = table_layout(rows.probs.argmax(-1))
    ratios = {"accuracy": _Ratio(top_ones * (top_class == true_class), top_ones, decisions=top_index)}
    if rule is None or rows.decisions is None:
        return ratios

    decision, index, ones = table_layout(rows.decisions)

    def rate(event: np.ndarray, among: np.ndarray | bool = True) -> _Ratio:  # P(event | among).
        return _Ratio(numerator=ones * (event & among), denominator=ones * among, decisions=index)

    is_decided = decision < num_classes  # The decision `num_classes` is "refer".
    ratios["referred"] = rate(~is_decided)
    ratios["error"] = rate(decision != true_class, among=is_decided)
    if num_classes == 2:
        ratios["precision"] = rate(true_class == rule.positive, among=decision == rule.positive)
        ratios["recall"] = rate(decision == rule.positive, among=is_decided & (true_class == rule.positive))
    if rule.costs is not None:
        # `[K + 1, K]` by decision and true class. The last row is the cost of referring, `rule.referral`.
        costs = np.vstack([rule.costs.T, np.full(num_classes, rule.referral or 0)])
        ratios["cost"] = _Ratio(
            numerator=costs[decision, true_class],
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
    """Estimates a metric as E[numerator] / E[denominator], with a 95% interval. None if that divides by 0.

    The expectations are over labels drawn from the `[N, L, K]` probabilities `truth`.
    """

    def expected(table: np.ndarray) -> np.ndarray:
        """Returns `[N, L]`: each case's `table[decision, true class]`, averaged over its probabilities."""
        table = table.astype(np.float32)
        return np.concatenate(
            [
                np.einsum("nlk,nlk->nl", table[ratio.decisions[block]], truth[block])
                for block in row_slices(truth)
            ]
        )

    if not (denominator := _weighted_mean(expected(ratio.denominator), rows)):
        return None
    value = _weighted_mean(expected(ratio.numerator), rows) / denominator
    # The delta method: to first order, a case moves the ratio in proportion to its entry in this table.
    influence = (ratio.numerator - value * ratio.denominator) / denominator
    # Its standard deviation over the case's unknown label, by Var(x) = E[x^2] - E[x]^2.
    case_std = np.sqrt(np.maximum(expected(influence**2) - expected(influence) ** 2, 0))  # `[N, L]`
    # A row's L labels may be correlated. Assume the worst, so that their standard deviations add.
    variance = _weighted_mean(case_std.mean(1, keepdims=True) ** 2, rows)
    return _with_interval(value, variance, effective_rows, ratio.limits)


def _ranked(rows: NewRows, positive: int) -> tuple[NewRows, np.ndarray, np.ndarray, np.ndarray]:
    """Ranks the scores of all cases together, for AUROC.

    Returns:
      The rows, sampled if there are too many; their distinct scores, highest first; each case's index into
      those; and each case's weight.
    """
    num_labels = rows.probs.shape[1]
    rows = rows.take(sample_indices(len(rows), _MAX_RANKED // num_labels))
    # A score is the positive class's probability, or else the confidence. Negation sorts the highest first.
    negated_scores, ranks = np.unique(
        -positive_or_top_prob(rows.probs, positive).ravel(), return_inverse=True
    )
    weights = np.ones(len(rows)) if rows.weights is None else rows.weights
    case_weights = weights.repeat(num_labels) / num_labels  # A row's labels share its weight.
    return rows, -negated_scores.astype(np.float64), ranks, case_weights


def _estimated_auroc(rows: NewRows, positive: int, effective_rows: float) -> Estimate | None:
    """Estimates AUROC without labels, with a 95% interval. None if only one outcome is possible.

    A case with score p counts as a positive of weight p, and as a negative of weight 1 - p.
    """
    _, scores, score_index_of_case, weight_of_case = _ranked(rows, positive)
    # `scores` are the distinct scores, highest first. Every array below has one entry for each of them.
    shares = np.bincount(score_index_of_case, weight_of_case / weight_of_case.sum())
    positives, negatives = shares * scores, shares * (1 - scores)
    if not positives.any() or not negatives.any():
        return None
    auroc = float(ThresholdCounts(hits=positives, misses=negatives).auroc())

    # The rest is the variance, by the delta method (as in DeLong's test).
    # The fraction of all negatives below each score, and of all positives above it. Ties count half.
    negatives_below = 1 - (negatives.cumsum() - negatives / 2) / negatives.sum()
    positives_above = (positives.cumsum() - positives / 2) / positives.sum()
    # AUROC is the mean of `negatives_below` over the positives, and of `positives_above` over the negatives.
    # A new value x moves a mean by (x - mean) / total weight, which gives one case's effect on AUROC.
    effect_if_positive = (negatives_below - auroc) / positives.sum()
    effect_if_negative = (positives_above - auroc) / negatives.sum()
    return _with_interval(
        auroc,
        # A case has one effect or the other, so its variance is p (1 - p) times their squared difference.
        variance=float((shares * scores * (1 - scores)) @ (effect_if_positive - effect_if_negative) ** 2),
        effective_rows=effective_rows,
        limits=(0.0, 1.0),
    )


def estimated(rows: NewRows, rule: Rule | None, positive: int, reference_rows: float) -> dict[str, Estimate]:
    """Estimates the metrics without labels. It assumes that the probabilities are still calibrated.

    The intervals allow for chance in these rows' labels, and in the labels that the calibrator was fitted on.
    """
    effective = 1 / (
        1 / rows.effective_sample_size + 1 / reference_rows
    )  # The variances of the two samples add.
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


def is_event(rows: NewRows, positive: int) -> np.ndarray:
    """Returns `[N, L]`: whether the true class is the positive one or, of over two, the most probable."""
    return np.asarray(rows.labels) == (positive if rows.probs.shape[-1] == 2 else rows.probs.argmax(-1))


def observed(rows: NewRows, rule: Rule | None, positive: int) -> dict[str, float]:
    """Returns the accuracy, the AUROC and any rule's metrics, from labelled rows. Omits undefined ones."""
    metrics = {}
    for name, ratio in _ratios(rows, rule).items():
        # `ratio.numerator[d, k]` is what a case with decision d and true class k adds to the numerator.
        # `ratio.decisions` and `rows.labels` are the `[N, L]` cases' d and k.
        numerator = _weighted_mean(ratio.numerator[ratio.decisions, rows.labels], rows)
        denominator = _weighted_mean(ratio.denominator[ratio.decisions, rows.labels], rows)
        if denominator:
            metrics[name] = numerator / denominator
    # AUROC samples a large period, and flattens its cases to `[N * L]`. Rank 0 is the highest distinct score.
    sample, _, rank_of_case, weight_of_case = _ranked(rows, positive)
    # A hit is a case of the positive class or, with over two classes, one whose top class is right.
    is_hit = is_event(sample, positive).ravel()
    if is_hit.any() and not is_hit.all():
        counts_by_rank = ThresholdCounts(
            hits=np.bincount(rank_of_case, weight_of_case * is_hit),
            misses=np.bincount(rank_of_case, weight_of_case * ~is_hit),
        )
        metrics["auroc"] = float(counts_by_rank.auroc())
    return metrics
