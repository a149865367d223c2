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


def _cumsum_by_step(steps: np.ndarray, values: np.ndarray, num_steps: int) -> np.ndarray:
    """Returns `[num_steps]` running totals: entry t is the sum of the `values` whose step is at most t."""
    return np.bincount(steps, values, num_steps + 1)[:num_steps].cumsum()


def _group_moments(
    counts_from: np.ndarray, errs_from: np.ndarray, weights: np.ndarray, groups: np.ndarray, num_steps: int
) -> list[np.ndarray]:
    """Returns four `[num_steps]` arrays: at each step, the sums over the groups of E², E W, W² and [E > 0].

    A step is a threshold's index. At a step, W is the weight of a group's rows that count, and E that of its
    errors. Row i counts from step `counts_from[i]` on, and is an error from `errs_from[i]` on. A step of
    `num_steps` means never.
    """
    # 1. Think of a `[groups, num_steps + 1]` table. A row adds its weight to W in one cell, and to E in one.
    # The table is too large to build, so list only those cells, sorted by group and then by step.
    count_keys, error_keys = groups * (num_steps + 1) + counts_from, groups * (num_steps + 1) + errs_from
    cells, cell_of_key = np.unique(np.concatenate([count_keys, error_keys]), return_inverse=True)
    group, step = np.divmod(cells, num_steps + 1)
    group_start = np.searchsorted(group, group)  # Each cell's group's first cell: [4, 4, 7] gives [0, 0, 2].

    # 2. W and E at each cell are running totals of the rows' weights, which restart with each group.
    def cumsum_in_group(cell_of_row: np.ndarray) -> np.ndarray:
        up_to_cell = np.bincount(cell_of_row, weights, minlength=len(cells)).cumsum()
        return up_to_cell - np.where(group_start > 0, up_to_cell[group_start - 1], 0)  # Less earlier groups.

    w, e = cumsum_in_group(cell_of_key[: len(groups)]), cumsum_in_group(cell_of_key[len(groups) :])

    # 3. Turn each moment into changes, which can be added up across groups. A group whose W² is 1, 9 and 16
    # at steps 0, 2 and 5 adds 1, 8 and 7 to the sum at those steps.
    is_first = group_start == np.arange(len(cells))
    return [
        _cumsum_by_step(step, np.where(is_first, moment, np.diff(moment, prepend=0)), num_steps)
        for moment in (e**2, e * w, w**2, (e > 0).astype(float))
    ]


def _sample_size(
    total: np.ndarray, errors: np.ndarray, squares: np.ndarray, error_squares: np.ndarray, limit: float
) -> np.ndarray:
    """Returns the effective sample size of independent, weighted rows, for testing an error rate of `limit`.

    Each array has one entry per threshold. `total` and `squares` are sum(w) and sum(w²) over the rows that
    count, and `errors` and `error_squares` are the same over the errors.
    """
    kish_size = _ratio(total**2, squares)  # Kish's formula, which assumes that errors have typical weights.
    # They may not, as with downsampled negatives. So find the typical weight, sum(w²) / sum(w), of each kind.
    correct_weight = _ratio(squares - error_squares, total - errors)
    error_weight = _ratio(error_squares, errors)
    # A strict threshold may show no errors, so use at least the value at the last one, which has them all.
    error_weight = np.maximum(error_weight, error_weight[-1])
    # At a true rate p = `limit`, an error's residual is 1 - p and a correct row's is -p, so Var(rate) is
    #   p (1 - p) * ((1 - p) * error_weight + p * correct_weight) / total.
    # The sample size is the n at which the binomial variance, p (1 - p) / n, equals that.
    size_at_limit = _ratio(total, (1 - limit) * error_weight + limit * correct_weight)
    # Take the more cautious of the two. `_ratio` gives 0 where the second is undefined.
    return np.where(size_at_limit > 0, np.minimum(kish_size, size_at_limit), kish_size)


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

    Returns:
      `[count]` arrays. `effective_rows` is the sample size, discounted for unequal weights and for groups.
      `planned_rows` is the same, but leaves out how each threshold's own errors cluster in groups.
    """
    # At each threshold, the total weight of the counted rows and of the errors. Then the same for weight².
    total, errors = (_cumsum_by_step(start, weights, count) for start in (counts_from, errs_from))
    squares, error_squares = (_cumsum_by_step(start, weights**2, count) for start in (counts_from, errs_from))
    rate = np.clip(_ratio(errors, total), 0, 1)
    rows = _sample_size(total, errors, squares, error_squares, limit)  # Discounted for unequal weights.
    if groups is None:
        return ErrorCounts(weight=total, rate=rate, effective_rows=rows, planned_rows=rows)

    # Discount for groups by the design effect: the factor by which they raise the variance of `errors`.
    # It needs the sums over the groups of E², E W and W², for a group's error weight E and total weight W.
    sum_ee, sum_ew, sum_ww, groups_with_errors = _group_moments(
        counts_from, errs_from, weights, groups, count
    )
    # Two estimates of the variance of `errors`, each a sum of squared residuals, multiplied out:
    # (E - rate * W)² over the groups, and (w * is_error - rate * w)² over the rows.
    clustered_variance = sum_ee - 2 * rate * sum_ew + rate**2 * sum_ww
    independent_variance = error_squares * (1 - 2 * rate) + rate**2 * squares
    # The correlation within groups is the excess variance, as a share of the excess at a correlation of 1.
    # That is rate * (1 - rate) times the sum of w_i w_j over pairs in one group, which is `sum_ww - squares`.
    noisiest = np.argmax(total * rate * (1 - rate))  # Estimate it at the threshold where errors vary most.
    observed_correlation = _ratio(
        clustered_variance - independent_variance, rate * (1 - rate) * (sum_ww - squares)
    )[noisiest]
    # Few groups with errors make that unreliable, so add a margin: 1 if there are none, 0.01 if there are 99.
    correlation = min(max(observed_correlation, 0) + 1 / (1 + groups_with_errors[noisiest]), 1)
    # Kish's design effect, 1 + correlation * (group size - 1), or the observed one if that is larger.
    modelled_effect = 1 + correlation * np.maximum(_ratio(sum_ww, squares) - 1, 0)
    design_effect = np.maximum(modelled_effect, _ratio(clustered_variance, independent_variance))
    return ErrorCounts(
        weight=total, rate=rate, effective_rows=rows / design_effect, planned_rows=rows / modelled_effect
    )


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
    # `error_counts` gives the rate and effective sample size at a series of thresholds. It takes the index of
    # the threshold from which each row is included, or is an error. With only threshold 0, 1 means never.
    summary = error_counts(
        counts_from=np.zeros(len(events), np.intp),  # Every row is included.
        errs_from=np.where(events, 0, 1),  # The events are the errors.
        weights=np.ones(len(events)) if rows.weights is None else rows.weights[counted],
        groups=None if rows.groups is None else rows.groups[counted],
        count=1,  # The number of thresholds.
        limit=events.mean(),  # The error rate at which the effective number of rows is computed.
    )
    share, effective_rows = float(summary.rate[0]), summary.effective_rows[0]
    low = special.betaincinv(effective_rows * share, effective_rows * (1 - share) + 1, tail) if share else 0
    high = (
        special.betaincinv(effective_rows * share + 1, effective_rows * (1 - share), 1 - tail)
        if share < 1
        else 1
    )
    return Rate(share, float(low), float(high))
