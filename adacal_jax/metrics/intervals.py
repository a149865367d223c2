"""Bootstrap confidence intervals, which resample examples or whole groups of examples."""

from collections.abc import Callable
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from adacal_jax.metrics.arguments import Options, checked_inputs
from adacal_jax.metrics.bins import BINNED, bin_edges, sum_by_bin
from adacal_jax.metrics.inputs import EitherArray, Inputs, TopPredictions
from adacal_jax.metrics.measure import run_metric
from adacal_jax.metrics.noise import GAP_SIGNS, bias_corrected_interval, proportion_interval, wilson_interval
from adacal_jax.metrics.resampling import encode_groups, resampling_options
from adacal_jax.metrics.scores import SCORES

INTERVAL_METRICS = (*GAP_SIGNS, *SCORES)


class Interval(NamedTuple):
    """A metric's estimate, with a 95% confidence interval for its population value.

    Attributes:
      value: the metric on the given data.
      low, high: the bounds of the confidence interval.
    """

    value: EitherArray
    low: EitherArray
    high: EitherArray


def _bootstrap(
    statistic: Callable[[jax.Array], jax.Array],
    keys: jax.Array,
    unit_of_row: jax.Array,
    unit_has_weight: jax.Array,
) -> jax.Array:
    """Returns `statistic(repeats)` for one resample per key, in which row i occurs `repeats[i]` times.

    A resample picks units (rows, or whole groups) with replacement, as many as there are.

    Args:
      statistic: a function of the `[N]` repeats.
      keys: one random key per resample.
      unit_of_row: `[N]` each row's unit id, below N.
      unit_has_weight: `[N]`, indexed by unit id. False for an id that is unused, or whose rows are masked.
    """
    # `jit` needs static shapes, so everything is sized for the most units there could be: one per row.
    max_units = unit_of_row.size
    num_units = unit_has_weight.sum()
    pickable_units = jnp.argsort(~unit_has_weight, stable=True)  # Only the first `num_units` have weight.
    is_real_pick = (jnp.arange(max_units) < num_units).astype(jnp.float32)  # The other picks are padding.

    def resample(key: jax.Array) -> jax.Array:
        picked_units = pickable_units[jax.random.randint(key, (max_units,), 0, num_units)]
        picks_per_unit = jnp.zeros(max_units, jnp.float32).at[picked_units].add(is_real_pick)
        return statistic(picks_per_unit[unit_of_row])

    return lax.map(resample, keys)


def _resampled(top: TopPredictions, repeats: jax.Array) -> TopPredictions:
    """Returns `top` as if row i occurred `repeats[i]` times, by multiplying its sample weight by that."""
    return top._replace(weights=top.weighted(repeats * top.mask), mask=top.mask & (repeats > 0))


def _interval(
    inputs: Inputs,
    top: TopPredictions,
    key: jax.Array,
    groups: jax.Array | None,
    *,
    name: str,
    num_bins: int,
    num_draws: int,
) -> Interval:
    """Returns the metric `name` with its 95% interval, by resampling units: rows, or whole groups.

    A resample is an `[N]` array `repeats`, which says how often each row was drawn. Binned errors get a
    bias-corrected interval, accuracy a Wilson interval, and NLL and the Brier scores a percentile interval.
    """
    unit_of_row = jnp.arange(top.mask.size) if groups is None else groups.ravel()
    # Each unit's total weight. There is room for N units, so those that are unused or fully masked have 0.
    unit_weights = jnp.bincount(unit_of_row, top.row_weights, length=unit_of_row.size)
    effective_size = 1 / jnp.square(unit_weights / top.total_weight).sum()  # Kish's formula.
    keys = jax.random.split(key, num_draws)
    each_row_once = jnp.ones_like(top.row_weights)

    if name in BINNED:
        edges = bin_edges(top, num_bins, equal_mass=BINNED[name].equal_mass)

        def bin_gaps(repeats: jax.Array) -> jax.Array:
            """Returns each bin's `confidence - accuracy` in a resample, times its share of that resample."""
            resample = _resampled(top, repeats)
            (residual_sums,) = sum_by_bin(top, edges, resample.weighted(top.confidence - top.correct))
            return residual_sums / resample.total_weight

        return Interval(
            *bias_corrected_interval(
                name,
                gaps=bin_gaps(each_row_once),
                resampled=_bootstrap(bin_gaps, keys, unit_of_row, unit_has_weight=unit_weights > 0),
                sample_size=effective_size,
            )
        )

    # Accuracy, NLL and the Brier scores are means of `[N]` per-row scores.
    row_scores = SCORES[name](inputs, top)
    value = _resampled(top, each_row_once).mean(row_scores)
    if name == "accuracy" and groups is None and top.weights is None:  # A plain binomial proportion.
        return Interval(value, *wilson_interval(value, top.num_unmasked))
    means = _bootstrap(
        lambda repeats: _resampled(top, repeats).mean(row_scores),
        keys,
        unit_of_row,
        unit_has_weight=unit_weights > 0,
    )
    if name == "accuracy":
        return Interval(value, *proportion_interval(value, means, effective_size))
    return Interval(value, *jnp.quantile(means, jnp.array([0.025, 0.975]), method="nearest"))


def bootstrap_interval(
    key: jax.Array,
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    metric: str = "ece",
    num_bins: int | None = None,
    num_draws: int = 1000,
    groups: ArrayLike | None = None,
    **options: Unpack[Options],
) -> Interval:
    """Computes a metric and a 95% bootstrap confidence interval for it.

    Sampling noise biases the binned calibration errors upwards, so their interval is bias-corrected and is
    not centred on the value. Accuracy gets a Wilson interval. NLL and the Brier scores get a percentile
    interval.

    Args:
      key: a JAX random key.
      probs: `[..., K]` class probabilities, or `[...]` with `top_label` or `binary`.
      labels: `[...]` integer class labels, or 0 or 1 with `top_label` or `binary`.
      metric: `ece`, `overconfidence_error`, `underconfidence_error`, `equal_mass_ece`, `accuracy`, `nll`,
        `brier` or `top_label_brier`, as a string.
      num_bins: the number of bins for a binned metric. The default is 15.
      num_draws: the number of bootstrap resamples.
      groups: `[...]` group ids or names, for examples that are not independent. Whole groups are resampled.
      **options: the keywords that all metrics share, such as `mask` and `from_logits`.

    Returns:
      An `Interval` of scalars: the metric's value and the two bounds.
    """
    inputs = checked_inputs(probs, labels, **options)
    static_options = resampling_options(metric, INTERVAL_METRICS, num_bins, num_draws)
    return run_metric(_interval, inputs, key, encode_groups(groups, inputs), **static_options)
