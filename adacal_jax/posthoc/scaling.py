"""Temperature, Platt and vector scaling, with fits that run under `jit`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from adacal_jax._io.errors import UserError
from adacal_jax.metrics.arguments import as_array, prepare
from adacal_jax.metrics.inputs import Inputs, TopPredictions
from adacal_jax.metrics.measure import measure
from adacal_jax.metrics.scores import PROBABILITY_FLOOR
from adacal_jax.posthoc.binary import classes_overlap, logistic_loss, newton_step
from adacal_jax.posthoc.multiclass import TEMPERATURE_BOUNDS, scale_classes, temperature_derivatives
from adacal_jax.posthoc.sample import MASKED_LOGIT
from adacal_jax.tasks.arrays import checked_form
from adacal_jax.tasks.values import in_unit_range


def as_logits(values: ArrayLike, from_logits: bool) -> jax.Array:
    """Float32 logits. Probabilities are floored as `metrics.nll` floors them, and what is none gives NaN."""
    values = jnp.asarray(values, jnp.float32)
    if from_logits:
        return values
    valid = in_unit_range(values, values.shape[-1] if values.ndim else 1)
    return jnp.where(valid, jnp.log(jnp.maximum(values, PROBABILITY_FLOOR)), jnp.nan)


def as_log_odds(scores: ArrayLike, from_logits: bool) -> jax.Array:
    """Float32 log-odds of binary scores. Probabilities of 0 and 1 are pulled in to stay finite."""
    if isinstance(scores, np.ndarray) and scores.dtype == np.float64 and not from_logits:
        near_one = (scores > 0.5) & (scores < 1)  # Float32 would lose most of what these lack of 1.
        lacking = np.where(near_one, 1 - scores, 0.5)
        exact = np.float32(np.log1p(-lacking) - np.log(lacking))
        return jnp.where(near_one, exact, as_log_odds(scores.astype(np.float32), False))
    scores = jnp.asarray(scores, jnp.float32)
    return scores if from_logits else as_logits(scores, False) - jnp.log1p(-jnp.minimum(scores, 1 - 2.0**-24))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Temperature:
    """A fitted temperature. `converged` is false where the NLL has no minimum inside [0.01, 100]."""

    temperature: jax.Array
    converged: jax.Array
    from_logits: bool = dataclasses.field(metadata={"static": True})

    def apply(self, values: ArrayLike) -> jax.Array:
        """Calibrated logits, from values of the form that was fitted on."""
        return as_logits(checked_form(values, self.from_logits), self.from_logits) / self.temperature


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Platt:
    """A logistic regression on the log-odds. Slope 1 and intercept 0 leave scores as they are."""

    slope: jax.Array
    intercept: jax.Array
    converged: jax.Array
    from_logits: bool = dataclasses.field(metadata={"static": True})

    def apply(self, scores: ArrayLike) -> jax.Array:
        """Calibrated log-odds, from scores of the form that was fitted on."""
        return self.slope * as_log_odds(scores, self.from_logits) + self.intercept


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class VectorScaling:
    """A scale and a bias for each class's log-probability."""

    scale: jax.Array
    bias: jax.Array
    converged: jax.Array
    from_logits: bool = dataclasses.field(metadata={"static": True})

    def apply(self, values: ArrayLike) -> jax.Array:
        """Calibrated logits, from values of the form that was fitted on."""
        logits = as_logits(checked_form(values, self.from_logits), self.from_logits)
        return _rescale(jax.nn.log_softmax(logits), self.scale, self.bias)


def _usable_logits(inputs: Inputs, top: TopPredictions) -> tuple[jax.Array, jax.Array]:
    """Logits, and the rows to fit on. No scaling can help a row whose true class is at -inf."""
    logits = as_logits(inputs.rows, inputs.form == "logits")
    usable = top.mask & jnp.isfinite(inputs.at_label(logits))
    return jnp.where(usable[:, None], logits, 0), usable


def _fit_temperature(inputs: Inputs, top: TopPredictions) -> Temperature:
    logits, _ = _usable_logits(inputs, top)
    logits = jnp.maximum(logits - logits.max(1, keepdims=True), MASKED_LOGIT)
    target = inputs.at_label(logits)

    def slope(log_t: jax.Array) -> jax.Array:
        """d NLL / d (1 / T). The NLL is convex in 1 / T, so this falls as T rises."""
        return temperature_derivatives(logits, target, jnp.exp(-log_t))[0].sum()

    def halve(_: int, bracket: jax.Array) -> jax.Array:
        middle = bracket.mean()
        return bracket.at[jnp.where(slope(middle) > 0, 0, 1)].set(middle)

    bounds = jnp.array(TEMPERATURE_BOUNDS, jnp.float32)
    too_cold = slope(jnp.log(bounds[0])) > 0
    too_hot = slope(jnp.log(bounds[1])) < 0
    root = jnp.exp(lax.fori_loop(0, 26, halve, jnp.log(bounds)).mean())
    return Temperature(
        jnp.select([too_cold & too_hot, too_cold, too_hot], [root, bounds[1], bounds[0]], 1.0),
        too_cold & too_hot,
        inputs.form == "logits",
    )


def fit_temperature(
    val_logits: ArrayLike, val_labels: ArrayLike, *, mask: ArrayLike | None = None, from_logits: bool = True
) -> Temperature:
    """The temperature that minimises the NLL, to float32 precision.

    >>> print(f"{fit_temperature([[4.0, 0.0]] * 4, [0, 0, 0, 1]).temperature:.4f}")
    3.6410
    """
    return measure(
        _fit_temperature, prepare(checked_form(val_logits, from_logits), val_labels, mask, from_logits)
    )


def _fit_platt(_: Inputs, top: TopPredictions, log_odds: jax.Array, *, from_logits: bool) -> Platt:
    odds = jnp.where(top.mask, log_odds.ravel(), 0)
    centre = top.mean(odds)
    width = jnp.maximum(jnp.sqrt(top.mean((odds - centre) ** 2)), 1e-6)
    design = jnp.stack([(odds - centre) / width, jnp.ones_like(odds)], 1)
    data = design, top.correct.astype(jnp.float32), top.mask / top.count.astype(jnp.float32)

    def improve(_: int, fit: jax.Array) -> jax.Array:
        """Takes the longest fraction of the Newton step that does not raise the loss."""
        tries = fit[None] - 0.25 ** jnp.arange(6)[:, None] * jnp.nan_to_num(newton_step(fit, *data))[None]
        is_better = jax.vmap(lambda x: logistic_loss(x, *data))(tries) <= logistic_loss(fit, *data) * (
            1 + 1e-6
        )
        return jnp.where(is_better.any(), tries[is_better.argmax()], fit)

    with jax.default_matmul_precision("highest"):
        fit = lax.fori_loop(0, 30, improve, jnp.zeros(2, jnp.float32))
        converged = jnp.abs(newton_step(fit, *data)).max() < 1e-3
    converged &= classes_overlap(odds, top.correct, top.mask & ~top.correct)
    slope = fit[0] / width
    return Platt(slope, fit[1] - slope * centre, converged, from_logits)


def fit_platt(
    val_scores: ArrayLike, val_labels: ArrayLike, *, mask: ArrayLike | None = None, from_logits: bool = False
) -> Platt:
    """Platt scaling of binary scores by maximum likelihood.

    Args:
      val_scores: P(positive), or with `from_logits` any finite real score, of the labels' shape.
      val_labels: 0 or 1.
      mask: which examples count.
      from_logits: the scores are log-odds or margins.
    """
    scores = as_array(val_scores, "val_scores")
    checked = (
        jnp.where(jnp.isfinite(scores), jax.nn.sigmoid(1.0 * scores), jnp.nan) if from_logits else scores
    )
    inputs = prepare(checked, val_labels, mask, top_label=True)
    return measure(_fit_platt, inputs, as_log_odds(scores, from_logits), from_logits=from_logits)


def _rescale(log_probs: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    impossible = log_probs == -jnp.inf
    return jnp.where(impossible, -jnp.inf, scale_classes(jnp.where(impossible, 0, log_probs), scale, bias))


def _fit_vector_scaling(inputs: Inputs, top: TopPredictions, *, l2: float) -> VectorScaling:
    logits, usable = _usable_logits(inputs, top)
    log_probs = jax.nn.log_softmax(logits)
    inverse = 1 / _fit_temperature(inputs, top).temperature

    def loss(offsets: jax.Array) -> jax.Array:
        scaled = _rescale(log_probs, inverse * jnp.exp(offsets[0]), offsets[1])
        nll = jnp.where(usable, -inputs.at_label(jax.nn.log_softmax(scaled)), 0)
        return (nll.sum() + l2 / 2 * jnp.square(offsets).sum()) / top.count

    import optax  # Slow to import, and reports do without it.

    solver = optax.lbfgs()

    def step(carry: tuple) -> tuple:
        offsets, state, count, _ = carry
        value, grad = optax.value_and_grad_from_state(loss)(offsets, state=state)
        update, state = solver.update(grad, state, offsets, value=value, grad=grad, value_fn=loss)
        return offsets + update, state, count + 1, jnp.abs(grad).max()

    start = jnp.zeros((2, logits.shape[1]), jnp.float32)
    carry = (start, solver.init(start), 0, jnp.float32(jnp.inf))
    offsets = lax.while_loop(lambda c: (c[2] < 200) & (c[3] > 1e-4), step, carry)[0]
    converged = jnp.abs(jax.grad(loss)(offsets)).max() < 1e-3
    return VectorScaling(inverse * jnp.exp(offsets[0]), offsets[1], converged, inputs.form == "logits")


def fit_vector_scaling(
    val_logits: ArrayLike,
    val_labels: ArrayLike,
    *,
    l2: float = 25.0,
    mask: ArrayLike | None = None,
    from_logits: bool = True,
) -> VectorScaling:
    """A scale and a bias a class, shrunk towards temperature scaling. It can change the top class.

    Minimises the summed NLL plus `l2 / 2` times the squared biases and squared log-ratios of the scales
    to `1 / T`: a Gaussian prior of deviation `l2 ** -0.5`, which more data outweighs.
    """
    if not l2 >= 0:
        raise UserError(f"l2 must be 0 or more, not {l2}.")
    inputs = prepare(checked_form(val_logits, from_logits), val_labels, mask, from_logits)
    return measure(_fit_vector_scaling, inputs, l2=l2)
