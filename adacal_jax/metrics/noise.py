"""The arithmetic of floors and intervals, on JAX's arrays for the metrics and on NumPy's for the reports."""

from typing import TypeVar

import jax
import numpy as np

A = TypeVar("A", jax.Array, np.ndarray)

Z95 = 1.959963984540054
# The errors that add up one term a bin, and whether a positive and a negative gap count in it.
COUNTED_SIGNS = {
    "ece": (1, 1),
    "equal_mass_ece": (1, 1),
    "overconfidence_error": (1, 0),
    "underconfidence_error": (0, 1),
}


def wilson_interval(share: A, count: A) -> tuple[A, A]:
    """Wilson's 95% interval for a proportion."""
    xp = share.__array_namespace__()
    centre = (share * count + Z95**2 / 2) / (count + Z95**2)
    half = Z95 * xp.sqrt(xp.maximum(share * (1 - share), 0) * count + Z95**2 / 4) / (count + Z95**2)
    return xp.clip(centre - half, 0, share), xp.clip(centre + half, share, 1)


def proportion_interval(share: A, redrawn: A, effective: A) -> tuple[A, A]:
    """Wilson's interval, for as many independent rows as vary like `redrawn`, or else `effective`."""
    xp, variance = share.__array_namespace__(), redrawn.var(0)
    varies = (variance > 1e-14) & (share > 0) & (share < 1)
    return wilson_interval(
        share, xp.where(varies, share * (1 - share) / xp.where(varies, variance, 1), effective)
    )


def compare_with_draws(observed: A, simulated: A, terms: A) -> tuple[A, A, A, A]:
    """The draws' mean, 5th and 95th percentiles, and the p-value of the observed error.

    A draw that ties with the observation counts as reaching it. Rounding must not decide that, and it scales
    with the mean size of the `terms` that were summed, however well they cancel.
    """
    xp = simulated.__array_namespace__()
    reached = (simulated >= observed * (1 - 1e-4) - 4e-6 * terms).sum()
    low, high = xp.quantile(simulated, xp.asarray([0.05, 0.95]))
    return simulated.mean(), low, high, (1 + reached) / (1 + simulated.size)


def outcome_weights(hits: A, hit_squares: A, misses: A, miss_squares: A) -> tuple[A, A]:
    """The weight of a hit and of a miss of the population in each bin, from summed weights and squares.

    Each bin borrows one row's worth from the whole, so that one without any hit still has a figure.
    """
    xp = hits.__array_namespace__()
    overall = (hit_squares.sum() + miss_squares.sum()) / (hits.sum() + misses.sum())

    def typical(sums: A, squares: A) -> A:
        pooled = xp.where(sums.sum() > 0, squares.sum() / (sums.sum() + (sums.sum() == 0)), overall)
        return (squares + pooled**2) / (sums + pooled)

    return typical(hits, hit_squares), typical(misses, miss_squares)


def null_scale(hit_weight: A, miss_weight: A, hit_spread: A, miss_spread: A, squares: A) -> A:
    """What brings a bin's summed squared residuals to their expectation under calibration, as a root.

    That expectation is the sum of `w p (1 - p) ((1 - p) hit_weight + p miss_weight)`, whose two sums are the
    spreads. The observed squares alone would be far too small in a bin that happens to have no rare outcome.
    """
    return ((hit_weight * hit_spread + miss_weight * miss_spread) / (squares + (squares == 0))) ** 0.5


def corrected_interval(name: str, gaps: A, redrawn: A, count: A) -> tuple[A, A, A]:
    """The value and interval of a sum of terms, one a bin, allowing for noise that inflates each term.

    Args:
      name: a key of `COUNTED_SIGNS`.
      gaps: `[M]` signed gaps, each weighted by its bin's share.
      redrawn: `[draws, M]` the same on each resample.
      count: the effective number of examples.
    """
    xp, (above, below) = gaps.__array_namespace__(), COUNTED_SIGNS[name]

    def error(gaps: A) -> A:
        return (above * xp.maximum(gaps, 0) + below * xp.maximum(-gaps, 0)).sum(-1)

    value, noise = error(gaps), redrawn - gaps[None]
    spread = noise.std(0)
    unseen = Z95**2 / (count + Z95**2)  # A kind of error that these rows happen not to contain.

    # Below: shrink the gaps until noise on top of them reaches the value only 2.5% of the time.
    shrinkage = xp.linspace(0, 6, 61)[:, None] * spread[None]
    truths = xp.sign(gaps)[None] * xp.maximum(abs(gaps)[None] - shrinkage, 0)
    reaches = xp.quantile(error(truths[:, None] + noise[None]), 0.975, axis=1)
    low = xp.where(reaches <= value, error(truths), 0).max()

    # Above: noise only inflates the value, so the error of the sum with the signs held is enough.
    slopes = xp.where(gaps < 0, -below, above)
    deviation = (noise * slopes[None]).sum(1).std()
    if above != below:
        deviation = xp.maximum(deviation, spread.max())
    high = value + xp.hypot(Z95 * deviation, unseen)
    return value, xp.maximum(value - xp.hypot(value - low, unseen), 0), xp.minimum(high, 1)
