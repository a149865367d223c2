"""Thresholds with a guarantee, by fixed-sequence testing (Learn then Test; Angelopoulos et al., 2021).

Thresholds are tested from strict to loose with exact binomial tests, up to the first that fails. That needs
no correction for their number. With weights or groups the tests use an effective number of rows, so the
guarantee is approximate.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from adacal_jax._io.thresholds import printable_threshold
from adacal_jax.decisions.error_counts import ErrorCounts, error_counts

_GRID = 100
_GROWTH = np.geomspace(1.05, 10_000, 200)  # The multiples of the data to try, if no threshold passes.


class Search(NamedTuple):
    """The result of a search for a threshold.

    Attributes:
      threshold: the loosest threshold that passed, or None.
      estimate: the loosest threshold whose observed error rate is within the limit, or None.
      starting_rate: the observed error rate where the test began.
      growth: if none passed, about how many times the data it would take. Infinite if more would not help.
    """

    threshold: float | None
    estimate: float | None
    starting_rate: float
    growth: float


def _p_values(rows: np.ndarray, rate: np.ndarray, limit: float) -> np.ndarray:
    """Returns the binomial chance of so few errors if their true rate were `limit`."""
    correct = rows * (1 - rate)
    # The binomial CDF, as an incomplete beta function, since effective counts are not whole numbers.
    return np.where(correct > 0, special.betaincc(rows * rate + 1, np.maximum(correct, 1e-9), limit), 1.0)


def _candidates(scores: np.ndarray) -> np.ndarray:
    """Returns up to 200 of the scores, in the order given: evenly spaced in rank, and denser at the start."""
    count = len(scores)
    ranks = np.concatenate([np.linspace(1, count, _GRID), np.geomspace(1, count, _GRID)]).round().astype(int)
    return scores[np.unique(ranks) - 1]


def _growth_needed(counts: ErrorCounts, start: int, limit: float, certainty: float) -> float:
    """Returns how many times the data it would take for some threshold to pass, at today's error rates."""
    # A rate in a handful of rows says little, so a threshold needs a quarter of the weight at `start`.
    is_eligible = counts.weight >= counts.weight[start] / 4
    rows, rate = counts.effective_rows[is_eligible], counts.rate[is_eligible]
    for growth in _GROWTH.tolist():
        if (_p_values(growth * rows, rate, limit) <= 1 - certainty).any():
            return growth
    return math.inf


def _test_in_sequence(
    thresholds: np.ndarray,
    counts: ErrorCounts,
    start: int,
    scores: np.ndarray,
    limit: float,
    certainty: float,
) -> Search:
    """Tests `thresholds`, which run from strict to loose, from index `start` up to the first that fails.

    One passes if its `counts` show an error rate of at most `limit`, with this `certainty`. The rows'
    `scores` serve only to round the result.
    """
    passed = _p_values(counts.effective_rows, counts.rate, limit)[start:] <= 1 - certainty
    num_passed = len(passed) if passed.all() else int(passed.argmin())  # `argmin` finds the first failure.
    # The estimate, with no guarantee, is the loosest threshold whose observed rate is within the limit.
    within_limit = np.flatnonzero(counts.rate <= limit)
    estimate = printable_threshold(float(thresholds[within_limit[-1]]), scores) if len(within_limit) else None
    threshold = printable_threshold(float(thresholds[start + num_passed - 1]), scores) if num_passed else None
    growth = 1.0 if num_passed else _growth_needed(counts, start, limit, certainty)
    return Search(threshold, estimate, starting_rate=float(counts.rate[start]), growth=growth)


def selective_threshold(
    scores: np.ndarray,
    correct: np.ndarray,
    weights: np.ndarray,
    groups: np.ndarray | None,
    limit: float,
    certainty: float,
) -> Search:
    """Finds a threshold such that the error rate of the rows that reach it is at most `limit`.

    The tests begin where the scores, taken as calibrated, promise the tightest bound.

    Args:
      scores: `[N]` the predicted probability that each row is correct.
      correct: `[N]` whether it is.
      weights: `[N]` positive sample weights.
      groups: `[N]` group indices, or None if the rows are independent.
      limit: the highest acceptable error rate.
      certainty: the confidence level of the guarantee.
    """
    # Up to 200 distinct scores, from highest (strict) to lowest (loose).
    thresholds = np.unique(_candidates(np.sort(scores)[::-1]))[::-1]
    count = len(thresholds)
    # The index of the first threshold that each row reaches. `searchsorted` needs them in rising order.
    counts_from = np.searchsorted(-thresholds, -scores)
    errs_from = np.where(correct, count, counts_from)  # From which it is an error. `count` means never.
    counts = error_counts(counts_from, errs_from, weights, groups, count, limit)
    # At each threshold, the mean of 1 - score over the rows that reach it: their error rate if calibrated.
    expected_rate = np.clip(
        np.bincount(counts_from, weights * (1 - scores), count).cumsum() / counts.weight, 0, 1 - 1e-9
    )
    rows = counts.planned_rows  # The effective sample size at each threshold.
    # Start at the lowest Clopper-Pearson upper bound on that error rate.
    start = int(special.betaincinv(rows * expected_rate + 1, rows * (1 - expected_rate), certainty).argmin())
    return _test_in_sequence(thresholds, counts, start, scores, limit, certainty)


def recall_threshold(
    scores: np.ndarray,
    is_positive: np.ndarray,
    weights: np.ndarray,
    groups: np.ndarray | None,
    limit: float,
    certainty: float,
) -> Search:
    """Finds a threshold below which at most a share `limit` of the positives fall."""
    if not is_positive.any():
        return Search(threshold=None, estimate=None, starting_rate=math.nan, growth=math.inf)
    positives = scores[is_positive]
    thresholds = np.unique(positives)  # In rising order: for recall, the lowest is the safest.
    counts = error_counts(  # Every positive counts, and is an error at the thresholds above its score.
        counts_from=np.zeros(len(positives), np.intp),
        errs_from=np.searchsorted(thresholds, positives, side="right"),
        weights=weights[is_positive],
        groups=None if groups is None else groups[is_positive],
        count=len(thresholds),
        limit=limit,
    )
    within_limit = counts.rate <= limit  # No other threshold can pass.
    counts = ErrorCounts(*(field[within_limit] for field in counts))
    return _test_in_sequence(
        thresholds[within_limit], counts, start=0, scores=scores, limit=limit, certainty=certainty
    )
