"""Intervals by resampling rows, or groups of rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from adacal_jax.metrics.arguments import prepare
from adacal_jax.metrics.bins import BINNED, bin_edges, sum_by_bin
from adacal_jax.metrics.inputs import Inputs, TopLabel
from adacal_jax.metrics.measure import measure
from adacal_jax.metrics.noise import COUNTED_SIGNS, corrected_interval, proportion_interval, wilson_interval
from adacal_jax.metrics.resampling import draw_options, group_numbers
from adacal_jax.metrics.scores import SCORES

HAVE_INTERVALS = (*COUNTED_SIGNS, *SCORES)


class Interval(NamedTuple):
    """A metric's value, and a 95% interval for what it would be on unlimited data."""

    value: jax.Array
    low: jax.Array
    high: jax.Array


def _interval(
    inputs: Inputs,
    top: TopLabel,
    key: jax.Array,
    groups: jax.Array | None,
    *,
    name: str,
    num_bins: int,
    num_draws: int,
) -> Interval:
    units = jnp.arange(top.mask.size) if groups is None else groups.ravel()
    unit_weights = (
        jnp.zeros(units.size, jnp.float32).at[units].add(top.weighted(top.mask.astype(jnp.float32)))
    )
    present = jnp.argsort(unit_weights == 0, stable=True)
    count = (unit_weights > 0).sum()
    drawing = (jnp.arange(units.size) < count).astype(jnp.float32)
    effective = 1 / jnp.square(unit_weights / top.total).sum()
    edges = bin_edges(top, num_bins, name in BINNED and BINNED[name].equal_mass)
    scores = SCORES[name](inputs, top) if name in SCORES else None

    def statistic(times: jax.Array) -> jax.Array:
        """The mean score, or the bins' weighted gaps, with each row drawn so many times."""
        drawn = top._replace(weights=top.weighted(times * top.mask), mask=top.mask & (times > 0))
        if scores is not None:
            return drawn.mean(scores)
        return sum_by_bin(top, edges, drawn.weighted(top.confidence - top.correct))[0] / drawn.total

    def resample(key: jax.Array) -> jax.Array:
        picked = present[jax.random.randint(key, units.shape, 0, count)]
        return statistic(jnp.zeros_like(drawing).at[picked].add(drawing)[units])

    value = statistic(jnp.ones_like(drawing))
    if name == "accuracy" and groups is None and top.weights is None:
        return Interval(value, *wilson_interval(value, count))
    redrawn = lax.map(resample, jax.random.split(key, num_draws))
    if name == "accuracy":
        return Interval(value, *proportion_interval(value, redrawn, effective))
    if name in SCORES:
        return Interval(value, *jnp.quantile(redrawn, jnp.array([0.025, 0.975]), method="nearest"))
    return Interval(*corrected_interval(name, value, redrawn, effective))


def bootstrap_interval(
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
) -> Interval:
    """A 95% interval for `metric`: ECE, either of its parts, equal-mass ECE, or a mean score.

    Binned errors are biased upwards, so their interval is corrected and is not centred on the value.
    The arguments are those of `noise_floor`; whole `groups` are resampled.
    """
    inputs = prepare(probs, labels, mask, from_logits, top_label, weights, binary, ignore_label, axis)
    options = draw_options(metric, HAVE_INTERVALS, inputs, num_bins, num_draws)
    return measure(_interval, inputs, key, group_numbers(groups, inputs), **options)
