"""Noise floors: the null distribution of a calibration error for a perfectly calibrated model."""

from functools import partial
from typing import Unpack

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from adacal_jax.metrics.arguments import Options, checked_inputs
from adacal_jax.metrics.bins import BINNED, BinSums, bin_edges, sum_by_bin
from adacal_jax.metrics.classwise import as_probabilities, class_hits, class_mass, classwise_error
from adacal_jax.metrics.inputs import Inputs, TopPredictions
from adacal_jax.metrics.measure import run_metric
from adacal_jax.metrics.noise import NoiseFloor, null_residual_scale, summarise_null
from adacal_jax.metrics.resampling import encode_groups, resampling_options
from adacal_jax.metrics.smoothing import residuals_on_grid, smooth_ece_from_grid

FLOOR_METRICS = (*(name for name in BINNED if name != "confidence_balance"), "smooth_ece", "classwise_ece")


def _classwise_errors(
    inputs: Inputs, top: TopPredictions, keys: jax.Array, groups: jax.Array | None, num_bins: int
) -> tuple[jax.Array, jax.Array]:
    """Returns the observed classwise ECE, and one draw from its null distribution per key.

    Each draw samples new labels from the model's own probabilities, under which it is perfectly calibrated.

    Sample weights are taken to undo down-sampling by class, which each draw repeats. If negatives weigh 10,
    it draws a negative with 1/10 of the odds, and gives it weight 10.

    `groups` holds each row's group index, below N. The rows of a group share one uniform random number, which
    is the strongest dependence they could have. `top` supplies the rows' mask and sample weights.
    """
    inputs = as_probabilities(inputs, top)
    probs, labels = jnp.clip(inputs.rows.astype(jnp.float32), 0, 1), inputs.targets  # `[N, K]` and `[N]`.
    class_weight = jnp.ones(probs.shape[1], jnp.float32)
    if top.weights is not None:
        weight_sums = jnp.zeros_like(class_weight).at[labels].add(top.weights)
        counts = jnp.zeros_like(class_weight).at[labels].add(top.mask.astype(jnp.float32))
        # Each class's mean weight. A class with no examples gets the mean over all rows.
        class_weight = jnp.where(counts > 0, weight_sums / counts, top.total_weight / top.num_unmasked)
    # Each row's unnormalised CDF over the labels, as they would appear after down-sampling.
    cumulative_probs = jnp.cumsum(probs / class_weight[None], axis=1)
    mass = class_mass(inputs, top, num_bins)  # `[K, M]` summed probabilities, by class and bin.

    def error_with_labels(drawn_labels: jax.Array) -> jax.Array:
        # The error compares each class's summed probability in a bin with its count of labels (hits) there.
        if top.weights is None:
            return classwise_error(mass - class_hits(probs, drawn_labels, top, num_bins), top.num_unmasked)
        # A row whose label changes swaps its old class's mean weight for that of its new class.
        reweighted = top._replace(
            weights=jnp.where(top.mask, top.weights * class_weight[drawn_labels] / class_weight[labels], 0)
        )
        reweighted_mass = class_mass(inputs, reweighted, num_bins)
        hits = class_hits(probs, drawn_labels, reweighted, num_bins)
        return classwise_error(reweighted_mass - hits, reweighted.total_weight)

    def redraw(key: jax.Array) -> jax.Array:
        # Inverse-CDF sampling. `1 - uniform` is never 0, so a class of probability 0 is never drawn.
        uniform = jax.random.uniform(key, top.mask.shape)
        # With weights a row's CDF does not end at 1, so scale the draw to where it does.
        cdf_value = (1 - (uniform if groups is None else uniform[groups])) * cumulative_probs[:, -1]
        return error_with_labels(jax.vmap(jnp.searchsorted)(cumulative_probs, cdf_value))

    return error_with_labels(labels), lax.map(redraw, keys)


def _top_label_errors(
    top: TopPredictions, keys: jax.Array, groups: jax.Array | None, name: str, num_bins: int
) -> tuple[jax.Array, jax.Array]:
    """Returns the observed value of the metric `name`, and one draw from its null distribution per key.

    A row's residual is its weighted `confidence - correct`, and each draw simulates new residuals. Without
    weights or groups, it redraws the outcomes. With them it uses a wild bootstrap, which multiplies the
    observed residuals by standard normal noise. `groups` holds each row's group index, below N.
    """
    # SmoothECE itself is not binned, but the wild bootstrap needs bins to scale the residuals in.
    edges = bin_edges(top, num_bins, equal_mass=name == "smooth_ece" or BINNED[name].equal_mass)
    bin_sums = BinSums.of(top, edges)  # Each bin's observed size, hits and sum of residuals.
    observed_residuals = top.weighted(top.confidence - top.correct)

    def error_with_residuals(residuals: jax.Array) -> jax.Array:
        if name == "smooth_ece":
            return smooth_ece_from_grid(residuals_on_grid(top, residuals))
        (residual_sums,) = sum_by_bin(top, edges, residuals)
        return BINNED[name].read(bin_sums.with_simulated_outcomes(residual_sums))

    def error_with_new_outcomes(key: jax.Array) -> jax.Array:
        return error_with_residuals(top.confidence - jax.random.bernoulli(key, top.confidence))

    if top.weights is None and groups is None:
        return error_with_residuals(observed_residuals), lax.map(error_with_new_outcomes, keys)

    # New outcomes would ignore that weights may depend on the label, and that a group's rows correlate.
    # So keep the residuals, scale them to a calibrated model's variance in each bin, and multiply by noise.
    scale_by_bin = null_residual_scale(
        partial(sum_by_bin, top, edges), top.confidence, top.correct, top.row_weights
    )
    scaled = observed_residuals * scale_by_bin[jnp.searchsorted(edges[1:-1], top.confidence)]

    def error_with_noise(key: jax.Array) -> jax.Array:
        noise = jax.random.normal(key, scaled.shape)  # The rows of a group share one value.
        return error_with_residuals(scaled * (noise if groups is None else noise[groups]))

    return error_with_residuals(observed_residuals), lax.map(error_with_noise, keys)


def _floor(
    inputs: Inputs,
    top: TopPredictions,
    key: jax.Array,
    groups: jax.Array | None,
    *,
    name: str,
    num_bins: int,
    num_draws: int,
) -> NoiseFloor:
    """Simulates the metric `name` for a calibrated model, and compares its observed value with the draws."""
    keys = jax.random.split(key, num_draws)
    top = top.with_counts()  # Rescales the weights, so that their sums can be read as numbers of examples.
    groups = None if groups is None else groups.ravel()
    # In the p-value, errors that differ only by rounding are ties. Rounding grows with the terms summed.
    tie_tolerance_scale = top.mean(jnp.abs(top.confidence - top.correct))
    if name == "classwise_ece":
        observed, simulated = _classwise_errors(inputs, top, keys, groups, num_bins)
        num_classes = 2 if inputs.is_binary else inputs.rows.shape[1]
        tie_tolerance_scale /= num_classes  # Classwise ECE is a mean over the classes.
    else:
        observed, simulated = _top_label_errors(top, keys, groups, name, num_bins)
    return summarise_null(observed, simulated, tie_tolerance_scale)


def noise_floor(
    key: jax.Array,
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    metric: str = "ece",
    num_bins: int | None = None,
    num_draws: int = 1000,
    groups: ArrayLike | None = None,
    **options: Unpack[Options],
) -> NoiseFloor:
    """Estimates the calibration error that a perfectly calibrated model would show from sampling noise.

    The null distribution of `metric` is simulated by redrawing each outcome from the model's own
    probabilities. A small p-value is evidence of miscalibration.

    With `weights` or `groups`, the top-label metrics use a wild bootstrap instead: the residuals of each
    group, or of each example, are rescaled to a calibrated model's variance and multiplied by a standard
    normal draw. This stays valid for weights that depend on the label, such as those that undo down-sampling.

    Args:
      key: a JAX random key.
      probs: `[..., K]` class probabilities, or `[...]` with `top_label` or `binary`.
      labels: `[...]` integer class labels, or 0 or 1 with `top_label` or `binary`.
      metric: `ece`, `overconfidence_error`, `underconfidence_error`, `mce`, `equal_mass_ece`, `debiased_ece`,
        `smooth_ece` or `classwise_ece`, as a string.
      num_bins: the number of bins. The default is 15, or 100 for `classwise_ece`.
      num_draws: the number of calibrated data sets to simulate.
      groups: `[...]` group ids or names, for examples that are not independent, such as one patient's scans.
      **options: the keywords that all metrics share, such as `mask` and `from_logits`.

    Returns:
      A `NoiseFloor` of scalars: the mean and percentiles of the null distribution, and the p-value.
    """
    inputs = checked_inputs(probs, labels, **options)
    static_options = resampling_options(metric, FLOOR_METRICS, num_bins, num_draws)
    return run_metric(_floor, inputs, key, encode_groups(groups, inputs), **static_options)
