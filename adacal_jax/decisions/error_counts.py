"""Weighted error rates at a series of thresholds, and their effective sample sizes for binomial tests."""

from typing import NamedTuple

import numpy as np
from scipy import special

from adacal_jax.metrics import Interval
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


def _sum_by_threshold(starts: np.ndarray, values: np.ndarray, num_thresholds: int) -> np.ndarray:
    """Returns `values[starts <= t].sum()` for each t in `range(num_thresholds)`."""
    return np.bincount(starts, values, num_thresholds + 1)[:num_thresholds].cumsum()


def _group_moments(
    first_counted: np.ndarray,
    first_error: np.ndarray,
    weights: np.ndarray,
    groups: np.ndarray,
    num_thresholds: int,
) -> list[np.ndarray]:
    """Returns sum(E²), sum(E W), sum(W²) and sum(E > 0) over the groups, at each threshold.

    Each row counts from the threshold with index `first_counted` on, and is an error from `first_error` on.
    So a group's total weight W and error weight E at the threshold with index t are

        W[g, t] = weights[(groups == g) & (first_counted <= t)].sum()
        E[g, t] = weights[(groups == g) & (first_error <= t)].sum()

    Those tables can be too large to build, so this visits only the cells (g, t) where W or E changes.
    """
    # 1. List those cells by their flat index, which sorts them by g and then by t.
    width = num_thresholds + 1  # The extra t means "never".
    w_changes, e_changes = groups * width + first_counted, groups * width + first_error
    cells, cell_of_change = np.unique(np.concatenate([w_changes, e_changes]), return_inverse=True)
    group, t = np.divmod(cells, width)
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
        _sum_by_threshold(t, np.where(starts_group, moment, np.diff(moment, prepend=0)), num_thresholds)
        for moment in (e**2, e * w, w**2, (e > 0).astype(float))
    ]


def _sample_size(
    sum_w: np.ndarray, error_sum_w: np.ndarray, sum_w2: np.ndarray, error_sum_w2: np.ndarray, limit: float
) -> np.ndarray:
    """Returns the effective sample size of independent, weighted rows, for testing an error rate of `limit`.

    Each array has one entry per threshold. `sum_w` and `sum_w2` are sum(w) and sum(w²) over the rows that
    count, and the `error_` ones are the same over the errors.
    """
    kish_size = _ratio(sum_w**2, sum_w2)  # Kish's formula, which assumes that errors have typical weights.
    # They may not, as with downsampled negatives. So make a second estimate, from the typical weight,
    # sum(w²) / sum(w), of the correct rows and of the errors.
    correct_weight = _ratio(sum_w2 - error_sum_w2, sum_w - error_sum_w)
    error_weight = _ratio(error_sum_w2, error_sum_w)
    # A strict threshold has too few errors to tell, so assume at least the weight at the loosest threshold.
    error_weight = np.maximum(error_weight, error_weight[-1])
    # At a true rate p = `limit`, an error's residual is 1 - p and a correct row's is -p, so Var(rate) is
    #   p (1 - p) * ((1 - p) * error_weight + p * correct_weight) / sum_w.
    # The sample size is the n at which the binomial variance, p (1 - p) / n, equals that.
    size_at_limit = _ratio(sum_w, (1 - limit) * error_weight + limit * correct_weight)
    # Take the more cautious of the two. `_ratio` gives 0 where the second is undefined.
    return np.where(size_at_limit > 0, np.minimum(kish_size, size_at_limit), kish_size)


def _design_effects(
    group_moments: list[np.ndarray],
    rate: np.ndarray,
    sum_w: np.ndarray,
    sum_w2: np.ndarray,
    error_sum_w2: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns two estimates of the design effect: the factor by which groups raise an error rate's variance.

    The first is Kish's, 1 + correlation * (group size - 1). The second is the observed ratio of variances.

    Args:
      group_moments: sum(E²), sum(E W), sum(W²) and sum(E > 0), for a group's error weight E and weight W.
      rate: the weighted error rate. Like the other arrays, it has one entry per threshold.
      sum_w: sum(w) over the rows.
      sum_w2: sum(w²) over the rows.
      error_sum_w2: sum(w²) over the errors.
    """
    sum_ee, sum_ew, sum_ww, groups_with_errors = group_moments
    clustered_variance = sum_ee - 2 * rate * sum_ew + rate**2 * sum_ww  # sum((E - rate W)²)
    independent_variance = error_sum_w2 * (1 - 2 * rate) + rate**2 * sum_w2  # sum((w is_error - rate w)²)
    # Their difference is the sum of w_i w_j Cov(i, j) over the pairs of different rows in a group, where
    # Cov = correlation * rate * (1 - rate). Solve that for the correlation.
    excess_if_fully_correlated = rate * (1 - rate) * (sum_ww - sum_w2)  # The last factor is sum(w_i w_j).
    noisiest = np.argmax(sum_w * rate * (1 - rate))  # Estimate it at the threshold where errors vary most.
    observed_correlation = _ratio(clustered_variance - independent_variance, excess_if_fully_correlated)
    # Few groups with errors make that unreliable, so add a margin: 1 if there are none, 0.01 if there are 99.
    correlation = min(max(observed_correlation[noisiest], 0) + 1 / (1 + groups_with_errors[noisiest]), 1)
    group_size = _ratio(sum_ww, sum_w2)  # For a group of m rows of weight w, (m w)² / (m w²) = m.
    kish_effect = 1 + correlation * np.maximum(group_size - 1, 0)
    return kish_effect, _ratio(clustered_variance, independent_variance)


def error_counts(
    first_counted: np.ndarray,
    first_error: np.ndarray,
    weights: np.ndarray,
    groups: np.ndarray | None,
    num_thresholds: int,
    limit: float,
) -> ErrorCounts:
    """Returns the weighted error rate and its effective sample size at each threshold.

    At the threshold with index t, the rate is `weights[first_error <= t].sum()` divided by
    `weights[first_counted <= t].sum()`.

    Args:
      first_counted: `[N]` the index of the first threshold where a row counts. Past the last means never.
      first_error: `[N]` the same for the row being an error.
      weights: `[N]` positive sample weights.
      groups: `[N]` group indices, or None if the rows are independent.
      num_thresholds: the number of thresholds.
      limit: the error rate that will be tested.

    Returns:
      Arrays by threshold. `effective_rows` is the sample size, discounted for unequal weights and for groups.
      `planned_rows` is for choosing where to start testing, so it leaves out the observed design effect.
    """
    # At each threshold, the total weight of the counted rows and of the errors. Then the same for weight².
    sum_w, error_sum_w = (
        _sum_by_threshold(first, weights, num_thresholds) for first in (first_counted, first_error)
    )
    sum_w2, error_sum_w2 = (
        _sum_by_threshold(first, weights**2, num_thresholds) for first in (first_counted, first_error)
    )
    rate = np.clip(_ratio(error_sum_w, sum_w), 0, 1)
    rows = _sample_size(sum_w, error_sum_w, sum_w2, error_sum_w2, limit)  # Discounted for unequal weights.
    if groups is None:
        return ErrorCounts(weight=sum_w, rate=rate, effective_rows=rows, planned_rows=rows)
    # Rows of one group are correlated, so divide by the more cautious estimate of the design effect.
    kish_effect, observed_effect = _design_effects(
        _group_moments(first_counted, first_error, weights, groups, num_thresholds),
        rate,
        sum_w,
        sum_w2,
        error_sum_w2,
    )
    return ErrorCounts(
        weight=sum_w,
        rate=rate,
        effective_rows=rows / np.maximum(kish_effect, observed_effect),
        planned_rows=rows / kish_effect,
    )


def rate_of(events: np.ndarray, counted: np.ndarray, rows: Rows, tail: float = 0.025) -> Interval | None:
    """Returns the weighted mean of `events[counted]` with a confidence interval, or None if that is empty.

    `events` and `counted` are `[N]` masks of `rows`. The interval is Clopper-Pearson, on the sample size
    after discounting for weights and groups. `tail` is the probability left out on each side.
    """
    if not counted.any():
        return None
    events = events[counted]
    weights = np.ones(len(events)) if rows.weights is None else rows.weights[counted]
    # Treat the events as the errors at a single threshold, to get their rate and effective sample size.
    summary = error_counts(
        first_counted=np.zeros(len(events), np.intp),  # Every row counts at threshold 0.
        first_error=np.where(events, 0, 1),  # An event is an error at threshold 0. There is no threshold 1.
        weights=weights,
        groups=None if rows.groups is None else rows.groups[counted],
        num_thresholds=1,
        limit=np.average(events, weights=weights),  # The effective sample size depends on the rate.
    )
    share, effective_rows = float(summary.rate[0]), summary.effective_rows[0]
    num_events, num_others = effective_rows * share, effective_rows * (1 - share)
    low = special.betaincinv(num_events, num_others + 1, tail) if share else 0
    high = special.betaincinv(num_events + 1, num_others, 1 - tail) if share < 1 else 1
    return Interval(share, float(low), float(high))
