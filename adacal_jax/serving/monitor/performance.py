"""A period's metrics: estimated from the calibrated probabilities alone, and observed from its labels.
`rows.probs` is `[N, L, K]`: rows, labels and classes. L is 1 unless the scores are multi-label, and then K
is 2. A case is one of the N * L (row, label) pairs, so usually just a row.

The estimates sum the probabilities into an expected confusion matrix, as NannyML's CBPE does.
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
      numerator_table, denominator_table: `[D, K]` what a case adds to each sum, by decision and true class.
      table_row_of_case: `[N, L]` the row of the tables that stands for each case's decision.
      limits: the metric's lowest and highest possible values.
    """

    numerator_table: np.ndarray
    denominator_table: np.ndarray
    table_row_of_case: np.ndarray
    limits: tuple[float, float] = (0.0, 1.0)


def _table_layout(decision_of_case: np.ndarray, num_classes: int) -> tuple[np.ndarray, ...]:
    """Returns each table row's decision as `[D, 1]`, each case's table row, and a `[D, K]` table of ones.

    Only decisions that occur get a row, so that memory does not grow with classes squared.
    """
    occurring = np.flatnonzero(np.bincount(decision_of_case.ravel()))  # As `np.unique`, without a sort.
    return (
        occurring[:, None],
        np.searchsorted(occurring, decision_of_case),
        np.ones((len(occurring), num_classes), np.float32),
    )


def _ratios(rows: NewRows, rule: Rule | None) -> dict[str, _Ratio]:
    """Defines, by name, the accuracy of the top class and the metrics of the rule if there is one.

    A metric is `sum(numerator * confusion) / sum(denominator * confusion)`, where all three are `[D, K]`
    tables by decision and true class. For precision, the numerator is 1 in the cell of the true positives,
    and the denominator is 1 in those of the true and false positives.
    """
    num_classes = rows.probs.shape[-1]
    true_class = np.arange(num_classes)  # Comparing it with `[D, 1]` decisions gives a `[D, K]` table.

    top_class, row_of_case, every_cell = _table_layout(rows.probs.argmax(-1), num_classes)
    ratios = {"accuracy": _Ratio(every_cell * (top_class == true_class), every_cell, row_of_case)}
    if rule is None or rows.decisions is None:
        return ratios

    decision, row_of_case, every_cell = _table_layout(rows.decisions, num_classes)

    def rate(event: np.ndarray, among: np.ndarray | bool = True) -> _Ratio:  # P(event | among).
        return _Ratio(every_cell * (event & among), every_cell * among, row_of_case)

    is_decided = decision < num_classes  # The decision `num_classes` is "refer".
    ratios["referred"] = rate(~is_decided)
    ratios["error"] = rate(decision != true_class, among=is_decided)
    if num_classes == 2:
        ratios["precision"] = rate(true_class == rule.positive, among=decision == rule.positive)
        ratios["recall"] = rate(decision == rule.positive, among=is_decided & (true_class == rule.positive))
    if rule.costs is not None:
        # `rule.costs` is `[true class, decision]`. Transpose it, and add a row for the cost of referring.
        costs = np.vstack([rule.costs.T, np.full(num_classes, rule.referral or 0)])
        ratios["cost"] = _Ratio(
            numerator_table=costs[decision, true_class],
            denominator_table=every_cell,
            table_row_of_case=row_of_case,
            limits=(float(costs.min()), float(costs.max())),
        )
    return ratios


def _weighted_mean(values: np.ndarray, rows: NewRows) -> float:
    return float(np.average(values.mean(1, dtype=np.float64), weights=rows.weights))


def _with_interval(
    value: float, variance: float, sample_size: float, limits: tuple[float, float]
) -> Estimate:
    margin = _Z * math.sqrt(variance / sample_size)
    return Estimate(value, max(value - margin, limits[0]), min(value + margin, limits[1]))


def _estimated_ratio(
    ratio: _Ratio, rows: NewRows, true_probs: np.ndarray, sample_size: float
) -> Estimate | None:
    """Estimates a metric as E[numerator] / E[denominator], with a 95% interval. None if that divides by 0.

    The expectations are over labels drawn from the `[N, L, K]` probabilities `true_probs`.
    """

    def expected(table: np.ndarray) -> np.ndarray:
        """Returns `[N, L]`: for each case, the sum over classes k of `P(k) * table[its decision, k]`."""
        table = table.astype(np.float32)
        return np.concatenate(
            [
                np.einsum("nlk,nlk->nl", table[ratio.table_row_of_case[row_slice]], true_probs[row_slice])
                for row_slice in row_slices(true_probs)  # A part at a time, to save memory.
            ]
        )

    if not (denominator := _weighted_mean(expected(ratio.denominator_table), rows)):
        return None
    value = _weighted_mean(expected(ratio.numerator_table), rows) / denominator
    # The delta method: to first order, a case moves the ratio in proportion to its entry in this table.
    influence = (ratio.numerator_table - value * ratio.denominator_table) / denominator
    # Its standard deviation over the case's unknown label, by Var(x) = E[x^2] - E[x]^2.
    case_std = np.sqrt(np.maximum(expected(influence**2) - expected(influence) ** 2, 0))  # `[N, L]`
    # A row's L labels may be correlated. Assume the worst, so that their standard deviations add.
    variance = _weighted_mean(case_std.mean(1, keepdims=True) ** 2, rows)
    return _with_interval(value, variance, sample_size, ratio.limits)


def _ranked(rows: NewRows, positive: int) -> tuple[NewRows, np.ndarray, np.ndarray, np.ndarray]:
    """Ranks the scores of all cases together, for AUROC.

    The scores [0.2, 0.9, 0.2] have the distinct scores [0.9, 0.2], and the ranks [1, 0, 1].

    Returns:
      sample: the rows, or a sample of N of them if there are too many.
      distinct_scores: highest first.
      rank_of_case: `[N * L]` indices into `distinct_scores`.
      weight_of_case: `[N * L]`.
    """
    num_labels = rows.probs.shape[1]
    rows = rows.take(sample_indices(len(rows), _MAX_RANKED // num_labels))
    negated_scores, rank_of_case = np.unique(  # It sorts upwards, so negate to put the highest first.
        -positive_or_top_prob(rows.probs, positive).ravel(), return_inverse=True
    )
    weights = np.ones(len(rows)) if rows.weights is None else rows.weights
    weight_of_case = weights.repeat(num_labels) / num_labels  # A row's labels share its weight.
    return rows, -negated_scores.astype(np.float64), rank_of_case, weight_of_case


def _estimated_auroc(rows: NewRows, positive: int, sample_size: float) -> Estimate | None:
    """Estimates AUROC without labels, with a 95% interval. None if only one outcome is possible.

    A case with score p counts as a positive of weight p, and as a negative of weight 1 - p.
    """
    _, scores, rank_of_case, weight_of_case = _ranked(rows, positive)
    # `scores` are the distinct scores, highest first. Every array below has one entry for each of them.
    share_of_cases = np.bincount(rank_of_case, weight_of_case / weight_of_case.sum())
    positives, negatives = share_of_cases * scores, share_of_cases * (1 - scores)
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
        variance=float((positives * (1 - scores)) @ (effect_if_positive - effect_if_negative) ** 2),
        sample_size=sample_size,
        limits=(0.0, 1.0),
    )


def estimated(rows: NewRows, rule: Rule | None, positive: int, reference_size: float) -> dict[str, Estimate]:
    """Estimates the metrics without labels. It assumes that the probabilities are still calibrated.

    The intervals allow for chance in these rows' labels, and in the labels that the calibrator was fitted on.
    """
    # The variances of the two samples add.
    sample_size = 1 / (1 / rows.effective_sample_size + 1 / reference_size)
    metrics = {
        name: _estimated_ratio(ratio, rows, rows.probs, sample_size)
        for name, ratio in _ratios(rows, rule).items()
    }
    metrics["auroc"] = _estimated_auroc(rows, positive, sample_size)
    return {name: estimate for name, estimate in metrics.items() if estimate is not None}


def expected_metrics(true_probs: np.ndarray, rows: NewRows, rule: Rule | None) -> dict[str, float]:
    """Returns the metrics of the rows' decisions if the `[N, L, K]` probabilities `true_probs` are right."""
    # The decisions stay those of `rows.probs`. The intervals are not used, so any sample size will do.
    metrics = {
        name: _estimated_ratio(ratio, rows, true_probs, sample_size=1)
        for name, ratio in _ratios(rows, rule).items()
    }
    return {name: estimate.value for name, estimate in metrics.items() if estimate is not None}


def scored_class_is_true(rows: NewRows, positive: int) -> np.ndarray:
    """Returns `[N, L]`: whether the true class is the positive one or, of over two, the most probable."""
    return np.asarray(rows.labels) == (positive if rows.probs.shape[-1] == 2 else rows.probs.argmax(-1))


def observed(rows: NewRows, rule: Rule | None, positive: int) -> dict[str, float]:
    """Returns the accuracy, the AUROC and any rule's metrics, from labelled rows. Omits undefined ones."""
    metrics = {}
    for name, ratio in _ratios(rows, rule).items():
        # Look up each case's cell in the tables, by its decision and its true class.
        numerator = _weighted_mean(ratio.numerator_table[ratio.table_row_of_case, rows.labels], rows)
        denominator = _weighted_mean(ratio.denominator_table[ratio.table_row_of_case, rows.labels], rows)
        if denominator:
            metrics[name] = numerator / denominator
    # AUROC samples a large period, and flattens its cases to `[N * L]`. Rank 0 is the highest distinct score.
    sample, _, rank_of_case, weight_of_case = _ranked(rows, positive)
    is_hit = scored_class_is_true(sample, positive).ravel()
    if is_hit.any() and not is_hit.all():
        counts_by_rank = ThresholdCounts(
            hits=np.bincount(rank_of_case, weight_of_case * is_hit),
            misses=np.bincount(rank_of_case, weight_of_case * ~is_hit),
        )
        metrics["auroc"] = float(counts_by_rank.auroc())
    return metrics
