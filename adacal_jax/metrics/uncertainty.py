"""How much of a figure is sampling noise. Everything here assumes independent rows."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from adacal_jax.errors import UserError, unknown
from adacal_jax.metrics.bins import Z95, BinSums, sum_by_bin, wilson_interval
from adacal_jax.metrics.classwise import class_hits, class_mass, classwise_error
from adacal_jax.metrics.inputs import Inputs, TopLabel, measure, positive_int, prepare
from adacal_jax.metrics.scores import NEED_ALL_CLASSES, SCORES
from adacal_jax.metrics.smoothing import smooth_error
from adacal_jax.metrics.top_label import BINNED, bin_edges

# The errors that add up one term a bin, and that term as a function of the bin's signed gap.
_TERMS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "ece": jnp.abs,
    "equal_mass_ece": jnp.abs,
    "overconfidence_error": lambda gap: jnp.maximum(gap, 0),
    "underconfidence_error": lambda gap: jnp.maximum(-gap, 0),
}
HAVE_FLOORS = (*_TERMS, "mce", "debiased_ece", "smooth_ece", "classwise_ece")
HAVE_INTERVALS = (*_TERMS, *SCORES)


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


class Interval(NamedTuple):
    """A metric's value, and a 95% interval for what it would be on unlimited data."""

    value: jax.Array
    low: jax.Array
    high: jax.Array


def _rounding(top: TopLabel) -> jax.Array:
    """How far float32 sums can move an error. It scales with their terms, however well those cancel."""
    return 4e-6 * top.mean(jnp.abs(top.confidence - top.correct))


def _floor_of(observed: jax.Array, simulated: jax.Array, rounding: jax.Array) -> NoiseFloor:
    # A draw that ties with the observation, up to rounding, counts as reaching it.
    reached = (simulated >= observed * (1 - 1e-4) - rounding).sum()
    low, high = jnp.quantile(simulated, jnp.array([0.05, 0.95]))
    return NoiseFloor(simulated.mean(), low, high, (1 + reached) / (1 + simulated.size))


def _classwise_floor(inputs: Inputs, top: TopLabel, keys: jax.Array, num_bins: int) -> NoiseFloor:
    probs = inputs.probabilities(inputs.rows)
    mass = class_mass(Inputs(probs, inputs.targets, None, "probs"), top, num_bins)
    cumulative = jnp.cumsum(probs, axis=1)

    def error(labels: jax.Array) -> jax.Array:
        return classwise_error(mass - class_hits(probs, labels, top, num_bins), top.count)

    def redraw(key: jax.Array) -> jax.Array:
        point = (1 - jax.random.uniform(key, top.mask.shape)) * cumulative[:, -1]
        return error(jax.vmap(jnp.searchsorted)(cumulative, point))

    return _floor_of(error(inputs.targets), lax.map(redraw, keys), _rounding(top) / probs.shape[1])


def floors(
    inputs: Inputs, top: TopLabel, key: jax.Array, *, names: tuple[str, ...], num_bins: int, num_draws: int
) -> dict[str, NoiseFloor]:
    """The floors of several metrics, from the same draws. Classwise ECE must come alone."""
    keys = jax.random.split(key, num_draws)
    if names == ("classwise_ece",):
        return {"classwise_ece": _classwise_floor(inputs, top, keys, num_bins)}
    edges = {BINNED[name][1]: bin_edges(top, num_bins, BINNED[name][1]) for name in names if name in BINNED}

    def errors(drawn: TopLabel) -> dict[str, jax.Array]:
        sums = {kind: BinSums.of(drawn, at) for kind, at in edges.items()}
        return {n: BINNED[n][0](sums[BINNED[n][1]]) if n in BINNED else smooth_error(drawn) for n in names}

    def redraw(key: jax.Array) -> dict[str, jax.Array]:
        return errors(top._replace(correct=jax.random.bernoulli(key, top.confidence)))

    observed, simulated = errors(top), lax.map(redraw, keys)
    return {name: _floor_of(observed[name], simulated[name], _rounding(top)) for name in names}


def _corrected_interval(name: str, gaps: jax.Array, redrawn: jax.Array, count: jax.Array) -> Interval:
    """An interval for a sum of terms, one a bin, that allows for noise inflating each term.

    Args:
      name: a key of `_TERMS`.
      gaps: `[M]` signed gaps, each weighted by its bin's share.
      redrawn: `[draws, M]` the same on each resample.
      count: the number of examples.
    """
    term = _TERMS[name]
    value, noise = term(gaps).sum(), redrawn - gaps
    spread = noise.std(0)
    # What no resample shows: a kind of error that these rows happen not to contain.
    unseen = Z95**2 / (count + Z95**2)

    # Below: shrink the gaps until noise on top of them reaches the value only 2.5% of the time.
    def candidate(shrinkage: jax.Array) -> tuple[jax.Array, jax.Array]:
        truth = jnp.sign(gaps) * jnp.maximum(jnp.abs(gaps) - shrinkage * spread, 0)
        return term(truth).sum(), jnp.quantile(term(truth + noise).sum(1), 0.975)

    truths, reaches = lax.map(candidate, jnp.linspace(0, 6, 121))
    low = jnp.where(reaches <= value, truths, 0).max()

    # Above: noise only inflates the value, so the error of the sum with the signs held is enough.
    signs = jnp.where(gaps < 0, -1.0, 1.0)  # A gap of exactly 0 is as noisy as one that rounding left.
    slopes = term(signs) * signs
    error = jnp.maximum(
        (noise * slopes[None]).sum(1).std(), jnp.where(name in ("ece", "equal_mass_ece"), 0, spread.max())
    )
    high = value + jnp.hypot(Z95 * error, unseen)
    return Interval(value, jnp.maximum(value - jnp.hypot(value - low, unseen), 0), jnp.minimum(high, 1))


def intervals(
    inputs: Inputs, top: TopLabel, key: jax.Array, *, names: tuple[str, ...], num_bins: int, num_draws: int
) -> dict[str, Interval]:
    """The intervals of several metrics, from the same resamples."""
    edges = {BINNED[name][1]: bin_edges(top, num_bins, BINNED[name][1]) for name in names if name in _TERMS}
    scores = {name: SCORES[name](inputs, top) for name in names if name in SCORES}
    kept = jnp.argsort(~top.mask, stable=True)  # The rows that count come first.
    drawing = (jnp.arange(kept.size) < top.count).astype(jnp.float32)

    def statistics(weights: jax.Array) -> tuple[dict[bool, jax.Array], dict[str, jax.Array]]:
        excess = weights * (top.confidence - top.correct)
        gaps = {kind: sum_by_bin(top, at, excess)[0] / top.count for kind, at in edges.items()}
        return gaps, {name: top.mean(jnp.where(weights > 0, weights * x, 0)) for name, x in scores.items()}

    def resample(key: jax.Array) -> tuple[dict[bool, jax.Array], dict[str, jax.Array]]:
        rows = kept[jax.random.randint(key, kept.shape, 0, top.count)]
        return statistics(jnp.zeros_like(drawing).at[rows].add(drawing))

    gaps, means = statistics(jnp.ones_like(drawing))
    redrawn_gaps, redrawn_means = lax.map(resample, jax.random.split(key, num_draws))

    def interval(name: str) -> Interval:
        if name == "accuracy":  # The bootstrap has no width where all are right.
            return Interval(means[name], *wilson_interval(top.correct.sum(), top.count))
        if name in scores:
            low, high = jnp.quantile(redrawn_means[name], jnp.array([0.025, 0.975]), method="nearest")
            return Interval(means[name], low, high)
        kind = BINNED[name][1]
        return _corrected_interval(name, gaps[kind], redrawn_gaps[kind], top.count)

    return {name: interval(name) for name in names}


def _options(metric: str, valid: Iterable[str], inputs: Inputs, num_bins: int | None, draws: int) -> dict:
    if metric not in valid:
        raise unknown("metric", metric, valid)
    if inputs.form == "top_label" and metric in NEED_ALL_CLASSES:
        raise UserError(f"{metric} needs every class's probability, which top-1-only data lacks.")
    if num_bins is None:
        num_bins = 100 if metric == "classwise_ece" else 15
    return {
        "names": (metric,),
        "num_bins": positive_int(num_bins, "num_bins"),
        "num_draws": positive_int(draws, "num_draws"),
    }


def noise_floor(
    key: jax.Array,
    probs: Any,
    labels: Any,
    *,
    metric: str = "ece",
    num_bins: int | None = None,
    num_draws: int = 1000,
    mask: Any = None,
    from_logits: bool = False,
    top_label: bool = False,
) -> NoiseFloor:
    """What `metric` would be by chance: outcomes are redrawn from the model's own probabilities.

    `metric` names any of the calibration errors. `num_bins` defaults to that metric's own.
    """
    inputs = prepare(probs, labels, mask, from_logits, top_label)
    return measure(floors, inputs, key, **_options(metric, HAVE_FLOORS, inputs, num_bins, num_draws))[metric]


def bootstrap_interval(
    key: jax.Array,
    probs: Any,
    labels: Any,
    *,
    metric: str = "ece",
    num_bins: int | None = None,
    num_draws: int = 1000,
    mask: Any = None,
    from_logits: bool = False,
    top_label: bool = False,
) -> Interval:
    """A 95% interval for `metric`: ECE, either of its parts, equal-mass ECE, or a mean score.

    Binned errors are biased upwards, so their interval is corrected and is not centred on the value.
    """
    inputs = prepare(probs, labels, mask, from_logits, top_label)
    options = _options(metric, HAVE_INTERVALS, inputs, num_bins, num_draws)
    return measure(intervals, inputs, key, **options)[metric]
