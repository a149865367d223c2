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
    """Returns `[count]` running totals: entry t is the sum of the `values` whose step is at most t."""
    return np.bincount(steps, values, count + 1)[:count].cumsum()


def _group_moments(
    counts_from: np.ndarray, errs_from: np.ndarray, weights: np.ndarray, groups: np.ndarray, count: int
) -> list[np.ndarray]:
    """Returns four `[count]` arrays: at each step, the sums over the groups of E², E W, W² and [E > 0].

    A step is a threshold's index. At a step, W is the weight of a group's rows that count, and E that of its
    errors. Row i counts from step `counts_from[i]` on, and is an error from `errs_from[i]` on. A step of
    `count` means never.
    """
    # To avoid a `[groups, steps]` table, keep only its cells where E or W changes. Each (group, step) is
    # packed into one integer, so that the cells are sorted by group, then by step. `keys` is `[2 N]`: where
    # each row starts to count, and then where each becomes an error.
    keys = np.concatenate([groups * (count + 1) + steps for steps in (counts_from, errs_from)])
    cells, cell_of_key = np.unique(keys, return_inverse=True)
    group, step = np.divmod(cells, count + 1)
    group_start = np.searchsorted(group, group)  # For each cell, the first cell of its group.

    def total_in_group(cell_of_row: np.ndarray) -> np.ndarray:
        # A running total of the weight over all cells, less its value before the cell's group began.
        cumulative = np.append(0, np.bincount(cell_of_row, weights, len(cells)).cumsum())
        return cumulative[1:] - cumulative[group_start]

    counted, errors = map(total_in_group, np.split(cell_of_key, 2))  # W and E, up to and including each cell.
    moments = (errors**2, errors * counted, counted**2, (errors > 0).astype(float))
    # From its step on, a cell adds its change from the group's previous cell, which `roll` lines up with it.
    is_first = group_start == np.arange(len(cells))
    return [_running(step, moment - np.where(is_first, 0, np.roll(moment, 1)), count) for moment in moments]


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
    # At each threshold, the total weight of the counted rows and of the errors. Then the same for weight².
    weight, errors = (_running(steps, weights, count) for steps in (counts_from, errs_from))
    squares, error_squares = (_running(steps, weights**2, count) for steps in (counts_from, errs_from))
    rate = np.clip(_ratio(errors, weight), 0, 1)
    kish_rows = _ratio(weight**2, squares)  # Kish's effective sample size.

    # The typical weight, sum(w²) / sum(w), of an error and of a correct row. They may differ, as with
    # downsampled negatives. A strict threshold may show no errors, so their typical weight is taken to be at
    # least that at the last threshold, which has them all.
    error_weight = _ratio(error_squares, errors)
    error_weight = np.maximum(error_weight, error_weight[-1])
    correct_weight = _ratio(squares - error_squares, weight - errors)
    # The effective sample size if the error rate were `limit`, given those two typical weights.
    rows_at_limit = _ratio(weight, (1 - limit) * error_weight + limit * correct_weight)
    rows = np.where(rows_at_limit > 0, np.minimum(kish_rows, rows_at_limit), kish_rows)
    if groups is None:
        return ErrorCounts(weight, rate, effective_rows=rows, planned_rows=rows)

    # Sums over the groups of E², E W and W², where E is the weight of a group's errors and W of its rows.
    sum_ee, sum_ew, sum_ww, groups_with_errors = _group_moments(
        counts_from, errs_from, weights, groups, count
    )
    # The variance of the weight of errors, from squared residuals: each group's E - rate * W, or each row's.
    clustered_variance = sum_ee - 2 * rate * sum_ew + rate**2 * sum_ww
    independent_variance = error_squares * (1 - 2 * rate) + rate**2 * squares
    # The correlation within groups is estimated at the threshold where the errors vary most. It is the excess
    # variance, as a share of what perfectly correlated rows would add.
    step = np.argmax(weight * rate * (1 - rate))
    observed_correlation = _ratio(
        clustered_variance - independent_variance, rate * (1 - rate) * (sum_ww - squares)
    )[step]
    # Add a margin for its uncertainty. With no errors at all it is 1, so each group counts as one row.
    correlation = min(max(observed_correlation, 0) + 1 / (1 + groups_with_errors[step]), 1)
    # Kish's design effect, 1 + correlation * (group size - 1), or the observed one if that is larger.
    modelled_effect = 1 + correlation * np.maximum(_ratio(sum_ww, squares) - 1, 0)
    design_effect = np.maximum(modelled_effect, _ratio(clustered_variance, independent_variance))
    return ErrorCounts(weight, rate, effective_rows=rows / design_effect, planned_rows=rows / modelled_effect)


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
    events = events[counted]
    counts = error_counts(  # At a single threshold, where every row counts and the events are the errors.
        counts_from=np.zeros(len(events), np.intp),
        errs_from=1 - events.astype(np.intp),  # An event is an error from threshold 0 on. 1 means never.
        weights=np.ones(len(events)) if rows.weights is None else rows.weights[counted],
        groups=None if rows.groups is None else rows.groups[counted],
        count=1,
        limit=events.mean(),  # The error rate at which the effective number of rows is computed.
    )
    share, effective_rows = float(counts.rate[0]), counts.effective_rows[0]
    low = special.betaincinv(effective_rows * share, effective_rows * (1 - share) + 1, tail) if share else 0
    high = (
        special.betaincinv(effective_rows * share + 1, effective_rows * (1 - share), 1 - tail)
        if share < 1
        else 1
    )
    return Rate(share, float(low), float(high))
