"""The error rate at each of a series of thresholds, and how many independent rows it is worth."""

from typing import NamedTuple

import numpy as np
from scipy import special

from adacal_jax.metrics.offline.rows import Rows


class ErrorCounts(NamedTuple):
    """Arrays with one entry per threshold.

    Attributes:
      weight: the total weight of the rows that count at this threshold.
      rate: the weighted share of them that are errors.
      effective_rows: the number of independent, equally weighted rows that would give as much evidence.
      planned_rows: the same, leaving out how this threshold's own errors cluster in groups.
    """

    weight: np.ndarray
    rate: np.ndarray
    effective_rows: np.ndarray
    planned_rows: np.ndarray


def _ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.zeros(len(numerator)), where=denominator > 0)


def _running(steps: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """Returns, for each of `count` steps, the sum of the values that have entered by then."""
    return np.bincount(steps, values, count + 1)[:count].cumsum()


def _group_moments(
    counts_from: np.ndarray, errs_from: np.ndarray, weights: np.ndarray, groups: np.ndarray, count: int
) -> list[np.ndarray]:
    """Returns sums over the groups at each step: of E², E W, W² and [E > 0].

    E is the weight of a group's errors, and W that of all its counted rows.
    """
    keys = np.concatenate([groups * (count + 1) + steps for steps in (counts_from, errs_from)])
    cells, cell_of = np.unique(keys, return_inverse=True)  # A cell is one group at one step.
    group, step = np.divmod(cells, count + 1)
    first = np.searchsorted(group, group)
    after = []
    for half in np.split(cell_of, 2):
        cumulative = np.append(0, np.bincount(half, weights, len(cells)).cumsum())
        after.append(cumulative[1:] - cumulative[first])
    size, errors = after
    is_first = first == np.arange(len(cells))
    moments = (errors**2, errors * size, size**2, 1.0 * (errors > 0))
    return [_running(step, x - np.where(is_first, 0, np.roll(x, 1)), count) for x in moments]


def error_counts(
    counts_from: np.ndarray,
    errs_from: np.ndarray,
    weights: np.ndarray,
    groups: np.ndarray | None,
    count: int,
    limit: float,
) -> ErrorCounts:
    """Counts rows and errors at each of `count` thresholds.

    Args:
      counts_from: `[N]` the index of the first threshold at which each row counts, or `count` for never.
      errs_from: `[N]` the same for the row being an error.
      weights: `[N]` positive sample weights.
      groups: `[N]` group indices, or None if the rows are independent.
      count: the number of thresholds.
      limit: the error rate that will be tested.
    """
    weight, errors = (_running(steps, weights, count) for steps in (counts_from, errs_from))
    squares, error_squares = (_running(steps, weights**2, count) for steps in (counts_from, errs_from))
    rate = np.clip(_ratio(errors, weight), 0, 1)
    kish = _ratio(weight**2, squares)

    # Errors may be heavier than other rows, as with downsampled negatives. A strict threshold may show none,
    # so their weight is at least that of all errors.
    error_weight = _ratio(error_squares, errors)
    error_weight = np.maximum(error_weight, error_weight[-1])
    correct_weight = _ratio(squares - error_squares, weight - errors)
    at_limit = _ratio(weight, (1 - limit) * error_weight + limit * correct_weight)
    rows = np.where(at_limit > 0, np.minimum(kish, at_limit), kish)
    if groups is None:
        return ErrorCounts(weight, rate, rows, rows)

    ee, ew, ww, groups_with_errors = _group_moments(counts_from, errs_from, weights, groups, count)
    clustered = ee - 2 * rate * ew + rate**2 * ww
    independent = error_squares * (1 - 2 * rate) + rate**2 * squares
    # The correlation within groups is estimated where errors are most plentiful. The margin allows for its
    # uncertainty: with no errors at all, each group counts as one row.
    step = np.argmax(weight * rate * (1 - rate))
    estimate = _ratio(clustered - independent, rate * (1 - rate) * (ww - squares))[step]
    correlation = min(max(estimate, 0) + 1 / (1 + groups_with_errors[step]), 1)
    modelled = 1 + correlation * np.maximum(_ratio(ww, squares) - 1, 0)
    design_effect = np.maximum(modelled, _ratio(clustered, independent))
    return ErrorCounts(weight, rate, rows / design_effect, rows / modelled)


class Rate(NamedTuple):
    """A share of some cases, with its confidence interval."""

    value: float
    low: float
    high: float


def rate_of(events: np.ndarray, counted: np.ndarray, rows: Rows, tail: float = 0.025) -> Rate | None:
    """Returns the share of the `counted` rows that are `events`, or None if no row counts.

    The interval is Clopper and Pearson's, on the effective number of rows, with `tail` on each side.
    """
    if not counted.any():
        return None
    rows, events = Rows(events, events, rows.weights, rows.groups).take(counted), events[counted]
    weights = np.ones(len(rows)) if rows.weights is None else rows.weights
    starts = np.zeros(len(rows), np.intp)
    counts = error_counts(starts, 1 - events.astype(np.intp), weights, rows.groups, 1, events.mean())
    share, size = float(counts.rate[0]), counts.effective_rows[0]
    low = special.betaincinv(size * share, size * (1 - share) + 1, tail) if share else 0
    high = special.betaincinv(size * share + 1, size * (1 - share), 1 - tail) if share < 1 else 1
    return Rate(share, float(low), float(high))
