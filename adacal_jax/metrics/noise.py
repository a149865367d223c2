"""The statistics behind noise floors and confidence intervals.

These functions accept JAX arrays, from the metrics, and NumPy arrays, from the reports.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

A = TypeVar("A", jax.Array, np.ndarray)
# Sums each of its `[N]` arguments within M bins, and returns one `[M]` array for each.
SumByBin = Callable[..., tuple[A, ...]]

Z95 = 1.959963984540054  # The standard normal's 97.5th percentile.
_MIN_EVENTS = 10
# The metrics that are a sum of per-bin gaps, and whether each includes (positive gaps, negative gaps).
GAP_SIGNS = {
    "ece": (1, 1),
    "equal_mass_ece": (1, 1),
    "overconfidence_error": (1, 0),
    "underconfidence_error": (0, 1),
}


class NoiseFloor(NamedTuple):
    """The null distribution of a metric, for a perfectly calibrated model with the same confidences.

    Attributes:
      mean: the mean of the null distribution.
      low, high: its 5th and 95th percentiles. A value above `high` is significant at the 5% level.
      p_value: the estimated probability that a calibrated model's error is at least the observed one.
    """

    mean: Any  # All four are JAX scalars from the metrics, and NumPy's float64 in a report.
    low: Any
    high: Any
    p_value: Any


def effective_size(weights: np.ndarray) -> float:
    """Returns Kish's effective sample size, `sum(w)^2 / sum(w^2)`, or 0 if there is no weight."""
    return float(weights.sum() ** 2 / (weights @ weights)) if weights.any() else 0.0


def wilson_interval(share: A, count: A) -> tuple[A, A]:
    """Returns the 95% Wilson interval `(low, high)` for a proportion `share` of `count` trials."""
    xp = share.__array_namespace__()
    centre = (share * count + Z95**2 / 2) / (count + Z95**2)
    half_width = Z95 * xp.sqrt(xp.maximum(share * (1 - share), 0) * count + Z95**2 / 4) / (count + Z95**2)
    # The clips keep `share` inside the interval despite rounding.
    return xp.clip(centre - half_width, 0, share), xp.clip(centre + half_width, share, 1)


def proportion_interval(share: A, resampled: A, num_units: A) -> tuple[A, A]:
    """Computes a 95% Wilson interval for a proportion of weighted or grouped examples.

    It uses the effective sample size at which the binomial variance equals the bootstrap variance.

    Args:
      share: the observed proportion.
      resampled: `[draws]` the proportion in each bootstrap resample.
      num_units: the number of independent units. It caps the sample size if the rarer outcome has so few
        events that the resamples cannot show how they cluster.

    Returns:
      The lower and upper bounds.
    """
    xp = share.__array_namespace__()
    variance = resampled.var(0)
    varies = (variance > 1e-14) & (share > 0) & (share < 1)  # A smaller variance is only rounding error.
    # Solve `variance = share * (1 - share) / n` for n. The inner `where` avoids dividing by 0.
    sample_size = xp.where(varies, share * (1 - share) / xp.where(varies, variance, 1), num_units)
    has_few_events = sample_size * xp.minimum(share, 1 - share) < _MIN_EVENTS
    return wilson_interval(share, xp.where(has_few_events, xp.minimum(sample_size, num_units), sample_size))


def summarise_null(observed: A | float, simulated: A, tie_tolerance_scale: A | float) -> NoiseFloor:
    """Compares an observed error with draws from its null distribution.

    A draw that ties with the observed error counts towards the p-value. Ties are detected with a tolerance,
    so that rounding does not decide them.

    Args:
      observed: the observed error.
      simulated: `[draws]` errors simulated under the null hypothesis.
      tie_tolerance_scale: the mean magnitude of the terms that were summed to get the error. Rounding error
        grows with the terms even when they cancel.
    """
    xp = simulated.__array_namespace__()
    # The tolerance has a part that is relative to the observed error, and a part relative to the terms.
    num_as_large = (simulated >= observed * (1 - 1e-4) - 4e-6 * tie_tolerance_scale).sum()
    low, high = xp.quantile(simulated, xp.asarray([0.05, 0.95]))
    # The usual Monte Carlo p-value, which counts the observed error as one more draw.
    return NoiseFloor(simulated.mean(), low, high, p_value=(1 + num_as_large) / (1 + simulated.size))


def hit_and_miss_weights(sum_by_bin: SumByBin[A], is_hit: A, weights: A) -> tuple[A, A]:
    """Estimates each bin's typical sample weight of a hit (outcome 1) and of a miss (outcome 0).

    The typical weight is the weighted mean of the weights, `sum(w * w) / sum(w)`. Each bin is smoothed
    towards its value over all bins, so that a bin with no hits, or no misses, still has an estimate.

    Args:
      sum_by_bin: sums columns within the bins.
      is_hit: `[N]` outcomes.
      weights: `[N]` sample weights.

    Returns:
      The `[M]` typical weights of a hit, and those of a miss.
    """
    xp = weights.__array_namespace__()
    hit_weights, miss_weights = weights * is_hit, weights * (1 - is_hit)
    hit_sums, hit_squares, miss_sums, miss_squares = sum_by_bin(
        hit_weights, hit_weights**2, miss_weights, miss_weights**2
    )
    of_all_rows = (hit_squares.sum() + miss_squares.sum()) / (hit_sums.sum() + miss_sums.sum())

    def typical(weight_sums: A, square_sums: A) -> A:
        # The prior is this outcome's typical weight over all bins, or that of all rows if it never occurs.
        occurs = weight_sums.sum() > 0
        prior = xp.where(occurs, square_sums.sum() / xp.where(occurs, weight_sums.sum(), 1), of_all_rows)
        return (square_sums + prior**2) / (weight_sums + prior)  # Adds one example of that weight per bin.

    return typical(hit_sums, hit_squares), typical(miss_sums, miss_squares)


def effective_bin_size(size: A, hit_rate: A, hit_weight: A, miss_weight: A) -> A:
    """Returns how many unweighted examples would estimate each bin's hit rate as precisely as its own do.

    `size` is the bin's total weight. `hit_weight` and `miss_weight` come from `hit_and_miss_weights`. A hit
    deviates from the rate r by 1 - r, and a miss by r. So the result is the n that equates these variances:

        r * (1 - r) / n  =  (r * (1 - r)^2 * hit_weight + (1 - r) * r^2 * miss_weight) / size
    """
    return size / ((1 - hit_rate) * hit_weight + hit_rate * miss_weight)


def null_residual_scale(sum_by_bin: SumByBin[A], p: A, is_hit: A, weights: A) -> A:
    """Computes the per-bin factor that rescales residuals to their variance under perfect calibration.

    A row's residual is `weight * (p - outcome)`. Without rescaling, their variance would be far too small in
    a bin where the rarer outcome happens not to occur.

    Args:
      sum_by_bin: sums columns within the bins.
      p: `[N]` confidences.
      is_hit: `[N]` outcomes.
      weights: `[N]` sample weights.

    Returns:
      `[M]` factors, `sqrt(expected / observed)` for each bin's sum of squared residuals.
    """
    xp = weights.__array_namespace__()  # NumPy or `jax.numpy`.
    # A calibrated row of weight w is a hit with probability p, so its expected squared residual is
    #     w * p * (1 - p) * ((1 - p) * hit_weight + p * miss_weight),
    # where `hit_weight` and `miss_weight` are the typical weights of a hit and of a miss in its bin.
    residuals, variances = weights * (p - is_hit), weights * (p * (1 - p))
    hit_part, miss_part, observed = sum_by_bin(variances * (1 - p), variances * p, residuals**2)
    hit_weight, miss_weight = hit_and_miss_weights(sum_by_bin, is_hit, weights)
    expected = hit_weight * hit_part + miss_weight * miss_part
    return (expected / xp.where(observed == 0, 1, observed)) ** 0.5


def bias_corrected_interval(name: str, gaps: A, resampled: A, sample_size: A) -> tuple[A, A, A]:
    """Computes a binned calibration error and its bias-corrected 95% bootstrap confidence interval.

    A bin's gap is its `confidence - accuracy`, and the error sums the absolute gaps. Sampling noise inflates
    each of them, so a plain percentile interval would be too high.

    Args:
      name: the metric, a key of `GAP_SIGNS`.
      gaps: `[M]` signed gaps, each multiplied by its bin's fraction of the examples.
      resampled: `[draws, M]` the same gaps in each bootstrap resample.
      sample_size: the effective sample size.

    Returns:
      The error, and the lower and upper bounds.
    """
    xp = gaps.__array_namespace__()
    positive_weight, negative_weight = GAP_SIGNS[name]  # 1 if the metric counts gaps of that sign, else 0.

    def calibration_error(gaps: A) -> A:
        return (positive_weight * xp.maximum(gaps, 0) + negative_weight * xp.maximum(-gaps, 0)).sum(-1)

    value = calibration_error(gaps)
    noise = resampled - gaps[None]
    gap_std = noise.std(0)

    # Lower bound: the largest true error that is ruled out, because with noise it still stays below `value`.
    # Try 61 candidates for the true gaps, `[61, M]`: ours, shrunk by 0, 0.1, ..., 6 standard deviations.
    shrinkage = xp.linspace(0, 6, 61)[:, None] * gap_std[None]
    candidates = xp.sign(gaps)[None] * xp.maximum(abs(gaps)[None] - shrinkage, 0)
    # `[61, draws]`: the errors that would be measured if a candidate were the truth.
    noisy_errors = calibration_error(candidates[:, None] + noise[None])
    is_ruled_out = xp.quantile(noisy_errors, 0.975, axis=1) <= value
    low = xp.where(is_ruled_out, calibration_error(candidates), 0).max()

    # Upper bound: the bias is upwards, so no correction is needed. Use the standard error of the sum,
    # with each gap's sign held fixed.
    slopes = xp.where(gaps < 0, -negative_weight, positive_weight)  # The error's derivative by each gap.
    standard_error = (noise * slopes[None]).sum(1).std()
    # A metric that counts only one sign has a standard error of 0 if no gap has that sign, so set a minimum.
    if positive_weight != negative_weight:
        standard_error = xp.maximum(standard_error, gap_std.max())

    # The bootstrap cannot see an outcome that never occurs in the sample. Its rate could be up to Wilson's
    # bound for 0 events, so widen both sides by that, as an independent error (a root sum of squares).
    unseen_margin = Z95**2 / (sample_size + Z95**2)
    low = value - xp.hypot(value - low, unseen_margin)
    high = value + xp.hypot(Z95 * standard_error, unseen_margin)
    return value, xp.maximum(low, 0), xp.minimum(high, 1)
