"""A period's metrics: estimated from the calibrated probabilities alone, and observed from its labels.
`rows.probs` is `[N, L, K]`: rows, labels and classes. L is 1 unless the scores are multi-label, and then K
is 2. A case is one of the N * L (row, label) pairs, so usually just a row.

The estimates sum the probabilities into an expected confusion matrix, as NannyML's CBPE does.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from adacal_jax.decisions.rule import Rule
from adacal_jax.metrics import Interval
from adacal_jax.metrics.log_space import row_slices
from adacal_jax.metrics.noise import Z95
from adacal_jax.metrics.offline.outcomes import Outcomes
from adacal_jax.metrics.offline.rows import distinct_indices
from adacal_jax.metrics.ranking import ThresholdCounts
from adacal_jax.posthoc.reference import positive_or_top_prob, sample_indices
from adacal_jax.serving.rows import NewRows

_MAX_RANKED = 2_000_000  # AUROC is computed on a sample of this many scores.


class _Metric(NamedTuple):
    """A metric as `sum(numerator * confusion) / sum(denominator * confusion)`, for a confusion matrix.

    All three are `[D, K]`, by decision and true class. For precision, the numerator is 1 in the cell of the
    true positives, and the denominator is 1 in those of the true and false positives. `limits` are the
    metric's lowest and highest possible values.
    """

    numerator: np.ndarray
    denominator: np.ndarray
    limits: tuple[float, float] = (0.0, 1.0)

    def value(self, confusion: np.ndarray) -> float:
        return float((self.numerator * confusion).sum() / (self.denominator * confusion).sum())


class _Decisions:
    """One decision for each case, and the metrics that judge them.

    Only the D decisions that occur get a row in a confusion matrix, so that memory does not grow with the
    square of the classes.

    Args:
      rows: the cases.
      decisions: `[N, L]` class indices, with K for "refer".
      rule: the rule that made them, or None if they are the top classes.
    """

    def __init__(self, rows: NewRows, decisions: np.ndarray, rule: Rule | None):
        occurring, self._matrix_row_of_case = distinct_indices(decisions)
        _, num_labels, num_classes = rows.probs.shape
        self._shape = (len(occurring), num_classes)
        self._row_weights = rows.weights
        self._case_weights = None if rows.weights is None else rows.weights.repeat(num_labels)
        self._metrics = _metrics(occurring[:, None], num_classes, rule)

    def observed_confusion(self, labels: np.ndarray) -> np.ndarray:
        """Returns the `[D, K]` weighted counts of the cases, given their `[N, L]` true classes."""
        cell_of_case = np.ravel_multi_index((self._matrix_row_of_case, labels), self._shape).ravel()
        return np.bincount(cell_of_case, self._case_weights, math.prod(self._shape)).reshape(self._shape)

    def expected_confusion(self, probs: np.ndarray) -> np.ndarray:
        """Returns the `[D, K]` counts to expect if the true classes follow the `[N, L, K]` probabilities."""
        weights = 1 if self._case_weights is None else self._case_weights
        by_class = probs.reshape(-1, probs.shape[-1]).T  # `[K, N * L]`
        return np.column_stack([np.bincount(self._matrix_row_of_case.ravel(), weights * p) for p in by_class])

    def values(self, confusion: np.ndarray) -> dict[str, float]:
        """Returns each metric of a confusion matrix, apart from those that would divide by 0."""
        return {
            name: metric.value(confusion)
            for name, metric in self._metrics.items()
            if (metric.denominator * confusion).any()
        }

    def _variance(self, effects: np.ndarray, probs: np.ndarray) -> float:
        """Returns the mean variance of a row's effect, over its unknown true classes.

        A case has the effect `effects[its decision, k]` with the probability `probs[case, k]`.
        """
        effects, row_variances = effects.astype(np.float32), np.empty(len(probs), np.float32)
        for block in row_slices(probs):  # A part at a time, to save memory.
            case_effects = effects.take(self._matrix_row_of_case[block], axis=0)  # `[rows, L, K]`
            mean = np.einsum("nlk,nlk->nl", probs[block], case_effects)
            mean_square = np.einsum("nlk,nlk->nl", probs[block], case_effects**2)
            case_stds = np.sqrt(np.maximum(mean_square - mean**2, 0))
            # A row's L labels may be correlated. Assume the worst, so that their standard deviations add.
            row_variances[block] = case_stds.mean(1) ** 2
        return float(np.average(row_variances, weights=self._row_weights))

    def estimates(self, probs: np.ndarray, sample_size: float) -> dict[str, Interval]:
        """Returns the metrics of the expected confusion matrix, with 95% intervals by the delta method."""
        confusion = self.expected_confusion(probs)
        estimates = {}
        for name, value in self.values(confusion).items():
            numerator, denominator, limits = self._metrics[name]
            # The derivative of the ratio by each cell's share of the cases.
            effects = (numerator - value * denominator) / np.average(denominator, weights=confusion)
            estimates[name] = _with_interval(value, self._variance(effects, probs), sample_size, limits)
        return estimates


def _metrics(decision: np.ndarray, num_classes: int, rule: Rule | None) -> dict[str, _Metric]:
    """Defines the metrics of a rule or, without one, the accuracy. `decision` is `[D, 1]`, by matrix row."""
    true_class = np.arange(num_classes)  # Comparing it with `decision` gives a `[D, K]` table.
    every_cell = np.ones((len(decision), num_classes), bool)

    def rate(event: np.ndarray, among: np.ndarray = every_cell) -> _Metric:  # P(event | among).
        return _Metric(numerator=every_cell & event & among, denominator=every_cell & among)

    if rule is None:
        return {"accuracy": rate(decision == true_class)}
    is_decided = decision < num_classes  # The decision `num_classes` is "refer".
    metrics = {"referred": rate(~is_decided), "error": rate(decision != true_class, among=is_decided)}
    if num_classes == 2:
        metrics["precision"] = rate(true_class == rule.positive, among=decision == rule.positive)
        metrics["recall"] = rate(decision == rule.positive, among=is_decided & (true_class == rule.positive))
    if rule.costs is not None:
        # `rule.costs` is `[true class, decision]`. Transpose it, and add a row for the cost of referring.
        costs = np.vstack([rule.costs.T, np.full(num_classes, rule.referral or 0)])
        limits = (float(costs.min()), float(costs.max()))
        metrics["cost"] = _Metric(costs[decision, true_class], denominator=every_cell, limits=limits)
    return metrics


def _top_class_and_rule(rows: NewRows, rule: Rule | None) -> Iterator[_Decisions]:
    """Yields the decisions to score: the top classes, and then those of the rule if there is one."""
    yield _Decisions(rows, rows.probs.argmax(-1), rule=None)
    if rows.decisions is not None:
        yield _Decisions(rows, rows.decisions, rule)


def _with_interval(
    value: float, variance: float, sample_size: float, limits: tuple[float, float]
) -> Interval:
    margin = Z95 * math.sqrt(variance / sample_size)
    return Interval(value, max(value - margin, limits[0]), min(value + margin, limits[1]))


def _estimated_auroc(
    row_scores: np.ndarray, weights: np.ndarray | None, sample_size: float
) -> Interval | None:
    """Estimates the AUROC of `[N]` calibrated scores without labels. None if only one outcome is possible.

    A row with score p counts as a positive of weight p, and as a negative of weight 1 - p.
    """
    negated_scores, ranks = np.unique(-row_scores, return_inverse=True)  # It sorts upwards, so negate.
    scores = -negated_scores.astype(np.float64)
    # `scores` are the distinct scores, highest first. Every array below has one entry for each of them.
    totals = np.bincount(ranks, weights)
    shares = totals / totals.sum()
    expected = ThresholdCounts(hits=shares * scores, misses=shares * (1 - scores))
    if not expected.hits.any() or not expected.misses.any():
        return None
    # A row changes AUROC by one amount with probability p, and otherwise by the other. The variance of that
    # is p (1 - p) times their squared difference.
    if_positive, if_negative = expected.auroc_influences()
    variance = shares @ (scores * (1 - scores) * (if_positive - if_negative) ** 2)
    return _with_interval(float(expected.auroc()), variance, sample_size, limits=(0.0, 1.0))


def _observed_auroc(scores: np.ndarray, is_hit: np.ndarray, weights: np.ndarray | None) -> float:
    counts, _ = Outcomes(scores, is_hit, num_bins=1, weights=weights).counts_by_threshold(scores)  # Unbinned.
    return float(counts.auroc())


def _sample_to_rank(rows: NewRows) -> NewRows:
    return rows.take(sample_indices(len(rows), _MAX_RANKED // rows.probs.shape[1]))


def estimated(rows: NewRows, rule: Rule | None, positive: int, reference_size: float) -> dict[str, Interval]:
    """Estimates the metrics without labels. It assumes that the probabilities are still calibrated.

    The 95% intervals are for what the period's labels will show. They allow for chance in those labels, and
    in the labels that the calibrator was fitted on.
    """
    sample_size = 1 / (1 / rows.effective_sample_size + 1 / reference_size)  # The two variances add.
    metrics: dict[str, Interval] = {}
    for decisions in _top_class_and_rule(rows, rule):
        metrics |= decisions.estimates(rows.probs, sample_size)
    sample = _sample_to_rank(rows)
    aurocs = [  # One for each label. As in a report, they are averaged.
        auroc
        for scores in positive_or_top_prob(sample.probs, positive).T
        if (auroc := _estimated_auroc(scores, sample.weights, sample_size))
    ]
    return metrics | {"auroc": Interval(*np.mean(aurocs, axis=0).tolist())} if aurocs else metrics


def expected_metrics(true_probs: np.ndarray, rows: NewRows, rule: Rule | None) -> dict[str, float]:
    """Returns the metrics of the rows' decisions if the `[N, L, K]` probabilities `true_probs` are right."""
    metrics: dict[str, float] = {}
    for decisions in _top_class_and_rule(rows, rule):
        metrics |= decisions.values(decisions.expected_confusion(true_probs))
    return metrics


def scored_class_is_true(rows: NewRows, positive: int) -> np.ndarray:
    """Returns `[N, L]`: whether the true class is the positive one or, of over two, the most probable."""
    return np.asarray(rows.labels) == (positive if rows.probs.shape[-1] == 2 else rows.probs.argmax(-1))


def observed(rows: NewRows, rule: Rule | None, positive: int) -> dict[str, float]:
    """Returns the accuracy, the AUROC and any rule's metrics, from labelled rows. Omits undefined ones."""
    metrics: dict[str, float] = {}
    for decisions in _top_class_and_rule(rows, rule):
        metrics |= decisions.values(decisions.observed_confusion(np.asarray(rows.labels)))
    sample = _sample_to_rank(rows)
    scores, hits = positive_or_top_prob(sample.probs, positive), scored_class_is_true(sample, positive)
    aurocs = [  # One for each label that has both outcomes. As in a report, they are averaged.
        _observed_auroc(label_scores, is_hit, sample.weights)
        for label_scores, is_hit in zip(scores.T, hits.T, strict=True)
        if is_hit.any() and not is_hit.all()
    ]
    return metrics | {"auroc": float(np.mean(aurocs))} if aurocs else metrics
