"""What a perfectly calibrated model would score by chance."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from adacal_jax.metrics.arguments import prepare
from adacal_jax.metrics.bins import BINNED, BinSums, bin_edges, outcome_weights_by_bin, sum_by_bin
from adacal_jax.metrics.classwise import as_probabilities, class_hits, class_mass, classwise_error
from adacal_jax.metrics.inputs import Inputs, TopLabel
from adacal_jax.metrics.measure import measure
from adacal_jax.metrics.noise import compare_with_draws, null_scale
from adacal_jax.metrics.resampling import draw_options, group_numbers
from adacal_jax.metrics.smoothing import error_of_grid, residuals_on_grid

HAVE_FLOORS = (*(name for name in BINNED if name != "confidence_balance"), "smooth_ece", "classwise_ece")


class NoiseFloor(NamedTuple):
    """What a perfectly calibrated model with the same confidences would score.

    Attributes:
      mean: its mean score.
      low, high: its 5th and 95th percentiles, so that a score above `high` is flagged at the 5% level.
      p_value: how often it scores at least what was observed.
    """

    mean: jax.Array
    low: jax.Array
    high: jax.Array
    p_value: jax.Array


def _classwise_errors(
    inputs: Inputs, top: TopLabel, keys: jax.Array, groups: jax.Array | None, num_bins: int
) -> tuple[jax.Array, jax.Array]:
    """Labels are redrawn as they would be sampled, had each class been thinned by its mean weight.

    The rows of a group share their random number, which is the most that they could depend on each other.
    """
    inputs = as_probabilities(inputs, top)
    probs, labels = inputs.probabilities(inputs.rows), inputs.targets
    thinning = jnp.ones(probs.shape[1], jnp.float32)
    if top.weights is not None:
        sums, counts = ((0 * thinning).at[labels].add(x) for x in (top.weights, top.mask.astype(jnp.float32)))
        thinning = jnp.where(counts > 0, sums / counts, top.total / top.count)
    cumulative = jnp.cumsum(probs / thinning[None], axis=1)
    mass = class_mass(inputs, top, num_bins)

    def error(drawn: jax.Array) -> jax.Array:
        if top.weights is None:
            return classwise_error(mass - class_hits(probs, drawn, top, num_bins), top.count)
        sampled = top._replace(
            weights=jnp.where(top.mask, top.weights * thinning[drawn] / thinning[labels], 0)
        )
        excess = class_mass(inputs, sampled, num_bins) - class_hits(probs, drawn, sampled, num_bins)
        return classwise_error(excess, sampled.total)

    def redraw(key: jax.Array) -> jax.Array:
        uniform = jax.random.uniform(key, top.mask.shape)
        point = (1 - (uniform if groups is None else uniform[groups])) * cumulative[:, -1]
        return error(jax.vmap(jnp.searchsorted)(cumulative, point))

    return error(labels), lax.map(redraw, keys)


def _null_residuals(top: TopLabel, edges: jax.Array) -> jax.Array:
    """The rows' residuals, rescaled to the variance that a calibrated model's would have in their bin."""
    p = top.confidence
    residuals = top.weighted(top.confidence - top.correct)
    spread = top.weighted(p * (1 - p))
    sums = sum_by_bin(top, edges, spread * (1 - p), spread * p, residuals**2)
    return (
        residuals * null_scale(*outcome_weights_by_bin(top, edges), *sums)[jnp.searchsorted(edges[1:-1], p)]
    )


def _errors(
    top: TopLabel, keys: jax.Array, groups: jax.Array | None, name: str, num_bins: int
) -> tuple[jax.Array, jax.Array]:
    edges = bin_edges(top, num_bins, name not in BINNED or BINNED[name].equal_mass)
    sums = BinSums.of(top, edges)

    def error(residuals: jax.Array) -> jax.Array:
        if name == "smooth_ece":
            return error_of_grid(residuals_on_grid(top, residuals))
        (excess,) = sum_by_bin(top, edges, residuals)
        hits = jnp.clip(sums.hits + sums.excess - excess, 0, sums.size)
        return BINNED[name].read(BinSums(sums.size, hits, excess))

    if top.weights is None and groups is None:

        def redraw(key: jax.Array) -> jax.Array:
            return error(top.confidence - jax.random.bernoulli(key, top.confidence))

    else:  # Redrawn outcomes would keep weights that belong to the real ones, and would be independent.
        residuals = _null_residuals(top, edges)

        def redraw(key: jax.Array) -> jax.Array:
            factors = jax.random.normal(key, residuals.shape)
            return error(residuals * (factors if groups is None else factors[groups]))

    return error(top.weighted(top.confidence - top.correct)), lax.map(redraw, keys)


def _floor(
    inputs: Inputs,
    top: TopLabel,
    key: jax.Array,
    groups: jax.Array | None,
    *,
    name: str,
    num_bins: int,
    num_draws: int,
) -> NoiseFloor:
    keys, top = jax.random.split(key, num_draws), top.with_counts()
    groups = None if groups is None else groups.ravel()
    terms = top.mean(jnp.abs(top.confidence - top.correct))
    if name == "classwise_ece":
        classes = 2 if inputs.is_binary else inputs.rows.shape[1]
        return NoiseFloor(
            *compare_with_draws(*_classwise_errors(inputs, top, keys, groups, num_bins), terms / classes)
        )
    return NoiseFloor(*compare_with_draws(*_errors(top, keys, groups, name, num_bins), terms))


def noise_floor(
    key: jax.Array,
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    metric: str = "ece",
    num_bins: int | None = None,
    num_draws: int = 1000,
    groups: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    from_logits: bool = False,
    top_label: bool = False,
    weights: ArrayLike | None = None,
    binary: bool = False,
    ignore_label: int | None = None,
    axis: int = -1,
) -> NoiseFloor:
    """What `metric` would be by chance: outcomes are redrawn from the model's own probabilities.

    With weights or groups, each group's residuals are multiplied by a normal draw instead. That allows for
    weights that depend on the label, as those that undo down-sampling do.

    Args:
      key: a JAX random key.
      metric: the name of any of the calibration errors.
      num_bins: by default that metric's own.
      num_draws: how many calibrated data sets to simulate.
      groups: numbers or names, of the labels' shape. Rows of one group may depend on each other.
    """
    inputs = prepare(probs, labels, mask, from_logits, top_label, weights, binary, ignore_label, axis)
    options = draw_options(metric, HAVE_FLOORS, inputs, num_bins, num_draws)
    return measure(_floor, inputs, key, group_numbers(groups, inputs), **options)
