"""Weighted error rates at a series of thresholds, and their effective sample sizes for binomial tests."""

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


def _running_total(starts: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """Returns `values[starts <= t].sum()` for each t in `range(count)`."""
    return np.bincount(starts, values, count + 1)[:count].cumsum()


def _group_moments(
    counts_from: np.ndarray, errs_from: np.ndarray, weights: np.ndarray, groups: np.ndarray, count: int
) -> list[np.ndarray]:
    """Returns sum(E²), sum(E W), sum(W²) and sum(E > 0) over the groups, at each of `count` thresholds.

    A group's total weight W and error weight E at the threshold with index t are

        W[g, t] = weights[(groups == g) & (counts_from <= t)].sum()
        E[g, t] = weights[(groups == g) & (errs_from <= t)].sum()

    Those tables can be too large to build, so this visits only the cells (g, t) where W or E changes.
    """
    # 1. List those cells by their flat index, which sorts them by g and then by t. t = `count` means never.
    w_changes, e_changes = groups * (count + 1) + counts_from, groups * (count + 1) + errs_from
    cells, cell_of_change = np.unique(np.concatenate([w_changes, e_changes]), return_inverse=True)
    group, t = np.divmod(cells, count + 1)
    group_start = np.searchsorted(group, group)  # Where each cell's group starts: [4, 4, 7] gives [0, 0, 2].

    # 2. W and E at each cell are cumulative sums of the rows' weights, which restart with each group.
    def cumsum_in_group(cell_of_row: np.ndarray) -> np.ndarray:
        up_to_cell = np.bincount(cell_of_row, weights, minlength=len(cells)).cumsum()
        return up_to_cell - np.where(group_start > 0, up_to_cell[group_start - 1], 0)  # Less earlier groups.

    w, e = cumsum_in_group(cell_of_change[: len(groups)]), cumsum_in_group(cell_of_change[len(groups) :])

    # 3. Sum over the groups by adding up their increments. A group whose W² is 1, 9 and 16 at t = 0, 2 and 5
    # adds 1, 8 and 7 to the running total there.
    starts_group = group_start == np.arange(len(cells))
    return [
        _running_total(t, np.where(starts_group, moment, np.diff(moment, prepend=0)), count)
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
    # They may not, as with downsampled negatives. So make a second estimate, from the typical weight,
    # sum(w²) / sum(w), of the correct rows and of the errors.
    correct_weight = _ratio(squares - error_squares, total - errors)
    error_weight = _ratio(error_squares, errors)
    # A strict threshold may have no errors. The last has them all, so its `error_weight` is the lower bound.
    error_weight = np.maximum(error_weight, error_weight[-1])
    # At a true rate p = `limit`, an error's residual is 1 - p and a correct row's is -p, so Var(rate) is
    #   p (1 - p) * ((1 - p) * error_weight + p * correct_weight) / total.
    # The sample size is the n at which the binomial variance, p (1 - p) / n, equals that.
    size_at_limit = _ratio(total, (1 - limit) * error_weight + limit * correct_weight)
    # Take the more cautious of the two. `_ratio` gives 0 where the second is undefined.
    return np.where(size_at_limit > 0, np.minimum(kish_size, size_at_limit), kish_size)


def _design_effects(
    group_moments: list[np.ndarray],
    rate: np.ndarray,
    total: np.ndarray,
    squares: np.ndarray,
    error_squares: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns two estimates of the design effect: the factor by which groups raise an error rate's variance.

    The first is Kish's, 1 + correlation * (group size - 1). The second is the observed ratio of variances.

    Args:
      group_moments: sum(E²), sum(E W), sum(W²) and sum(E > 0), for a group's error weight E and weight W.
      rate: the weighted error rate. Like the other arrays, it has one entry per threshold.
      total: sum(w) over the rows.
      squares: sum(w²) over the rows.
      error_squares: sum(w²) over the errors.
    """
    sum_ee, sum_ew, sum_ww, groups_with_errors = group_moments
    clustered_variance = sum_ee - 2 * rate * sum_ew + rate**2 * sum_ww  # sum((E - rate W)²)
    independent_variance = error_squares * (1 - 2 * rate) + rate**2 * squares  # sum((w is_error - rate w)²)
    # The correlation within groups is the excess variance, divided by the excess at a correlation of 1.
    largest_excess = rate * (1 - rate) * (sum_ww - squares)
    noisiest = np.argmax(total * rate * (1 - rate))  # Estimate it at the threshold where errors vary most.
    observed_correlation = _ratio(clustered_variance - independent_variance, largest_excess)[noisiest]
    # Few groups with errors make that unreliable, so add a margin: 1 if there are none, 0.01 if there are 99.
    correlation = min(max(observed_correlation, 0) + 1 / (1 + groups_with_errors[noisiest]), 1)
    kish_effect = 1 + correlation * np.maximum(_ratio(sum_ww, squares) - 1, 0)  # The ratio is the group size.
    return kish_effect, _ratio(clustered_variance, independent_variance)


def error_counts(
    counts_from: np.ndarray,
    errs_from: np.ndarray,
    weights: np.ndarray,
    groups: np.ndarray | None,
    count: int,
    limit: float,
) -> ErrorCounts:
    """Returns the weighted error rate and its effective sample size at each of `count` thresholds.

    At the threshold with index t, the rate is `weights[errs_from <= t].sum()` divided by
    `weights[counts_from <= t].sum()`.

    Args:
      counts_from: `[N]` the index of the first threshold at which each row counts, or `count` for never.
      errs_from: `[N]` the same for the row being an error.
      weights: `[N]` positive sample weights.
      groups: `[N]` group indices, or None if the rows are independent.
      count: the number of thresholds.
      limit: the error rate that will be tested.

    Returns:
      `[count]` arrays. `effective_rows` is the sample size, discounted for unequal weights and for groups.
      `planned_rows` is for choosing where to start testing, so it leaves out the observed design effect.
    """
    # At each threshold, the total weight of the counted rows and of the errors. Then the same for weight².
    total, errors = (_running_total(start, weights, count) for start in (counts_from, errs_from))
    squares, error_squares = (_running_total(start, weights**2, count) for start in (counts_from, errs_from))
    rate = np.clip(_ratio(errors, total), 0, 1)
    rows = _sample_size(total, errors, squares, error_squares, limit)  # Discounted for unequal weights.
    if groups is None:
        return ErrorCounts(weight=total, rate=rate, effective_rows=rows, planned_rows=rows)
    # Rows of one group are correlated, so divide by the more cautious estimate of the design effect.
    kish_effect, observed_effect = _design_effects(
        _group_moments(counts_from, errs_from, weights, groups, count), rate, total, squares, error_squares
    )
    return ErrorCounts(
        weight=total,
        rate=rate,
        effective_rows=rows / np.maximum(kish_effect, observed_effect),
        planned_rows=rows / kish_effect,
    )


class Rate(NamedTuple):
    """A share of some cases, with its confidence interval."""

    value: float
    low: float
    high: float


def rate_of(events: np.ndarray, counted: np.ndarray, rows: Rows, tail: float = 0.025) -> Rate | None:
    """Returns the weighted mean of `events[counted]` with a confidence interval, or None if that is empty.

    `events` and `counted` are `[N]` masks of `rows`. The interval is Clopper-Pearson, on the sample size
    after discounting for weights and groups. `tail` is the probability left out on each side.
    """
    if not counted.any():
        return None
    events = events[counted]
    # Treat the events as the errors at a single threshold, to get their rate and effective sample size.
    summary = error_counts(
        counts_from=np.zeros(len(events), np.intp),  # Every row counts at threshold 0.
        errs_from=np.where(events, 0, 1),  # An event is an error at threshold 0. There is no threshold 1.
        weights=np.ones(len(events)) if rows.weights is None else rows.weights[counted],
        groups=None if rows.groups is None else rows.groups[counted],
        count=1,  # The number of thresholds.
        limit=events.mean(),  # The error rate at which the effective number of rows is computed.
    )
    share, effective_rows = float(summary.rate[0]), summary.effective_rows[0]
    num_events, num_others = effective_rows * share, effective_rows * (1 - share)
    low = special.betaincinv(num_events, num_others + 1, tail) if share else 0
    high = special.betaincinv(num_events + 1, num_others, 1 - tail) if share < 1 else 1
    return Rate(share, float(low), float(high))
