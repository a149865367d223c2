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
_GROWTH = np.geomspace(1.05, 10_000, 200)


class Search(NamedTuple):
    """The result of a search for a threshold.

    Attributes:
      threshold: the loosest threshold that passed, or None.
      estimate: the loosest threshold whose observed error rate is within the limit, or None.
      lowest_rate: the observed error rate where the test began.
      growth: if none passed, about how many times the data it would take. Infinite if more would not help.
    """

    threshold: float | None
    estimate: float | None
    lowest_rate: float
    growth: float


def _p_values(rows: np.ndarray, rate: np.ndarray, limit: float) -> np.ndarray:
    """Returns the binomial chance of so few errors if their true rate were `limit`."""
    correct = rows * (1 - rate)
    return np.where(correct > 0, special.betaincc(rows * rate + 1, np.maximum(correct, 1e-9), limit), 1.0)


def _candidates(scores: np.ndarray) -> np.ndarray:
    """Returns up to 200 of the scores, in the order given: evenly spaced in rank, and denser at the start."""
    count = len(scores)
    ranks = np.concatenate([np.linspace(1, count, _GRID), np.geomspace(1, count, _GRID)]).round().astype(int)
    return scores[np.unique(ranks) - 1]


def _search(
    thresholds: np.ndarray,
    counts: ErrorCounts,
    start: int,
    scores: np.ndarray,
    limit: float,
    certainty: float,
) -> Search:
    passed = _p_values(counts.effective_rows, counts.rate, limit)[start:] <= 1 - certainty
    run = len(passed) if passed.all() else int(passed.argmin())
    within = np.flatnonzero(counts.rate <= limit)
    estimate = printable_threshold(float(thresholds[within[-1]]), scores) if len(within) else None
    if run:
        threshold = printable_threshold(float(thresholds[start + run - 1]), scores)
        return Search(threshold, estimate, float(counts.rate[start]), 1.0)
    passes = _p_values(_GROWTH[:, None] * counts.effective_rows, counts.rate, limit) <= 1 - certainty
    # A rate observed in a handful of rows says little about what more rows would show.
    enough = np.any(passes[:, counts.weight >= counts.weight[start] / 4], axis=1)
    growth = float(_GROWTH[enough.argmax()]) if enough.any() else math.inf
    return Search(None, estimate, float(counts.rate[start]), growth)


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
    thresholds = np.unique(_candidates(np.sort(scores)[::-1]))[::-1]
    count = len(thresholds)
    steps = np.searchsorted(-thresholds, -scores)
    counts = error_counts(steps, np.where(correct, count, steps), weights, groups, count, limit)
    promised = np.clip(
        np.bincount(steps, weights * (1 - scores), count).cumsum() / counts.weight, 0, 1 - 1e-9
    )
    rows = counts.planned_rows
    start = int(special.betaincinv(rows * promised + 1, rows * (1 - promised), certainty).argmin())
    return _search(thresholds, counts, start, scores, limit, certainty)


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
        return Search(None, None, math.nan, math.inf)
    positives = scores[is_positive]
    thresholds = np.unique(positives)
    counts = error_counts(
        np.zeros(len(positives), np.intp),
        np.searchsorted(thresholds, positives, side="right"),
        weights[is_positive],
        None if groups is None else groups[is_positive],
        len(thresholds),
        limit,
    )
    near = counts.rate <= limit  # No other threshold can pass.
    return _search(thresholds[near], ErrorCounts(*(x[near] for x in counts)), 0, scores, limit, certainty)
