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


def _p_values(num_rows: np.ndarray, error_rate: np.ndarray, limit: float) -> np.ndarray:
    """Returns the chance of at most the observed `error_rate` in `num_rows`, if the true rate is `limit`."""
    num_errors, num_correct = num_rows * error_rate, num_rows * (1 - error_rate)
    # This is `binom.cdf(num_errors, num_rows, limit)`, extended to counts that are not whole numbers.
    binomial_cdf = special.betaincc(num_errors + 1, np.maximum(num_correct, 1e-9), limit)  # Needs both > 0.
    return np.where(num_correct > 0, binomial_cdf, 1.0)  # If every row is an error, the chance is exactly 1.


def _candidates(scores: np.ndarray) -> np.ndarray:
    """Subsamples sorted `scores` as thresholds to test, in the same order.

    It takes `_GRID` evenly spaced ranks, and as many log-spaced ones, which cover the first scores finely.
    """
    count = len(scores)
    ranks = np.concatenate([np.linspace(1, count, _GRID), np.geomspace(1, count, _GRID)]).round().astype(int)
    return scores[np.unique(ranks) - 1]


def _growth_needed(counts: ErrorCounts, start: int, limit: float, certainty: float) -> float:
    """Returns how many times the data it would take to show that some threshold's error rate is <= `limit`.

    It repeats the binomial tests with the same observed error rates and ever larger sample sizes.

    `counts` has one entry per threshold, from strict to loose. `start` is the index of the one that was
    tested and failed. Stricter ones were skipped for covering too few rows, but could pass with more data.
    """
    # Ignore thresholds that cover far less of the data than the tested one: their rates are too noisy.
    is_eligible = counts.weight >= counts.weight[start] / 4
    sample_sizes, error_rates = counts.effective_rows[is_eligible], counts.rate[is_eligible]
    for growth in _GROWTH.tolist():
        if (_p_values(growth * sample_sizes, error_rates, limit) <= 1 - certainty).any():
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
    """Tests the thresholds in order from index `start`, and returns the last one before the first failure.

    `thresholds` run from strict to loose. One passes if a binomial test of its `counts` shows, with this
    `certainty`, that its error rate is at most `limit`. The rows' `scores` serve only to round the result.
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

    A threshold passes if a binomial test shows this with the given `certainty`. Thresholds are tested from
    high to low until one fails. The very highest accept too few rows to pass, so the tests start further
    down, at the threshold that is likeliest to pass if the scores are calibrated.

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
    num_thresholds = len(thresholds)
    # Per row, the index of the first threshold that it reaches. Negating gives `searchsorted` a rising order.
    first_accepted = np.searchsorted(-thresholds, -scores)
    # A wrong row is an error as soon as it is accepted. A correct row never is: its index is past the end.
    first_error = np.where(correct, num_thresholds, first_accepted)
    counts = error_counts(first_accepted, first_error, weights, groups, num_thresholds, limit)

    # If calibrated, a row is wrong with probability 1 - score. Sum that over each threshold's accepted rows.
    expected_errors = np.bincount(first_accepted, weights * (1 - scores), minlength=num_thresholds).cumsum()
    expected_rate = np.clip(expected_errors / counts.weight, 0, 1 - 1e-9)
    # Each threshold's effective sample size, before seeing how its own errors cluster in groups.
    sample_size = counts.planned_rows
    # Start at the lowest Clopper-Pearson upper bound on the expected error rate.
    upper_bounds = special.betaincinv(
        sample_size * expected_rate + 1, sample_size * (1 - expected_rate), certainty
    )
    return _test_in_sequence(
        thresholds, counts, start=int(upper_bounds.argmin()), scores=scores, limit=limit, certainty=certainty
    )


def recall_threshold(
    scores: np.ndarray,
    is_positive: np.ndarray,
    weights: np.ndarray,
    groups: np.ndarray | None,
    limit: float,
    certainty: float,
) -> Search:
    """Finds a threshold on `[N]` `scores` that guarantees, with `certainty`, a recall of `1 - limit`."""
    if not is_positive.any():
        # There is no miss rate to report (NaN), and no multiple of this data would be enough (infinity).
        return Search(threshold=None, estimate=None, starting_rate=math.nan, growth=math.inf)
    positives = scores[is_positive]
    thresholds = np.unique(positives)  # In rising order: for recall, the lowest is the safest.
    # The error rate to test is the miss rate: the share of the positives that score below the threshold.
    counts = error_counts(
        first_counted=np.zeros(len(positives), np.intp),  # Every positive counts at every threshold.
        # A positive is missed from the first threshold above its score on.
        first_error=np.searchsorted(thresholds, positives, side="right"),
        weights=weights[is_positive],
        groups=None if groups is None else groups[is_positive],
        num_thresholds=len(thresholds),
        limit=limit,
    )
    within_limit = counts.rate <= limit  # No other threshold can pass.
    counts = ErrorCounts(*(field[within_limit] for field in counts))
    return _test_in_sequence(
        thresholds[within_limit], counts, start=0, scores=scores, limit=limit, certainty=certainty
    )
