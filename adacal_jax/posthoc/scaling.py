"""Temperature, Platt and vector scaling, with fits that run under `jit`.

They share their formulas with the NumPy fits of `calibrate`, but cannot call those: with large arrays and
one CPU core, `jax.pure_callback` hangs.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from adacal_jax.errors import UserError
from adacal_jax.metrics.arguments import as_array, checked_inputs
from adacal_jax.metrics.inputs import Inputs, TopPredictions
from adacal_jax.metrics.measure import run_metric
from adacal_jax.metrics.scores import PROBABILITY_FLOOR
from adacal_jax.metrics.temperature import solve_temperature, usable_logits
from adacal_jax.posthoc.binary import classes_overlap, logistic_loss, newton_step
from adacal_jax.posthoc.multiclass import scale_classes
from adacal_jax.predictions.checked import checked_form
from adacal_jax.predictions.values import in_unit_range


def as_logits(values: ArrayLike, from_logits: bool) -> jax.Array:
    """Returns float32 logits. Probabilities are floored as in `metrics.nll`, and invalid ones give NaN."""
    values = jnp.asarray(values, jnp.float32)
    if from_logits:
        return values
    # Rounding may leave a probability slightly above 1. The tolerance depends on the number of columns.
    valid = in_unit_range(values, num_columns=values.shape[-1] if values.ndim else 1)
    return jnp.where(valid, jnp.log(jnp.maximum(values, PROBABILITY_FLOOR)), jnp.nan)


def as_log_odds(scores: ArrayLike, from_logits: bool) -> jax.Array:
    """Returns the float32 log-odds of binary scores. Probabilities of 0 and 1 are clipped to stay finite."""
    if isinstance(scores, np.ndarray) and scores.dtype == np.float64 and not from_logits:
        near_one = (scores > 0.5) & (scores < 1)  # For these, float32 would lose most digits of 1 - p.
        complement = np.where(near_one, 1 - scores, 0.5)  # The 0.5 is a placeholder that is safe in a log.
        exact = np.float32(np.log1p(-complement) - np.log(complement))
        return jnp.where(near_one, exact, as_log_odds(scores.astype(np.float32), from_logits=False))
    scores = jnp.asarray(scores, jnp.float32)
    if from_logits:
        return scores
    log_p = as_logits(scores[..., None], from_logits=False)[..., 0]  # Each score is a row of one column.
    return log_p - jnp.log1p(-jnp.minimum(scores, 1 - 2.0**-24))  # The largest float32 below 1.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Temperature:
    """Fitted temperature scaling, as returned by `fit_temperature`. It is a pytree.

    Attributes:
      temperature: the scalar T that divides the logits.
      converged: false if the NLL has no minimum inside [0.01, 100].
      from_logits: whether it was fitted on logits rather than probabilities.
    """

    temperature: jax.Array
    converged: jax.Array
    from_logits: bool = dataclasses.field(metadata={"static": True})

    def apply(self, values: ArrayLike) -> jax.Array:
        """Divides the logits by the temperature.

        Args:
          values: `[..., K]` logits, or probabilities if it was fitted on probabilities.

        Returns:
          Calibrated logits, float32 `[..., K]`.
        """
        return as_logits(checked_form(values, self.from_logits), self.from_logits) / self.temperature


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Platt:
    """Fitted Platt scaling, a logistic regression on the log-odds, as returned by `fit_platt`.

    Attributes:
      slope: multiplies the log-odds. Slope 1 with intercept 0 leaves the scores unchanged.
      intercept: is added to the scaled log-odds.
      converged: false if Newton's method did not converge, or the classes are separable.
      from_logits: whether it was fitted on log-odds or margins rather than probabilities.
    """

    slope: jax.Array
    intercept: jax.Array
    converged: jax.Array
    from_logits: bool = dataclasses.field(metadata={"static": True})

    def apply(self, scores: ArrayLike) -> jax.Array:
        """Computes `slope * log_odds + intercept`.

        Args:
          scores: `[...]` probabilities of the positive class, or log-odds if it was fitted on log-odds.

        Returns:
          Calibrated log-odds, float32 `[...]`.
        """
        return self.slope * as_log_odds(scores, self.from_logits) + self.intercept


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class VectorScaling:
    """Fitted vector scaling, as returned by `fit_vector_scaling`. It is a pytree.

    Attributes:
      scale: `[K]`, multiplies each class's log-probability.
      bias: `[K]`, is added to each scaled log-probability.
      converged: whether the gradient is close to zero at the result.
      from_logits: whether it was fitted on logits rather than probabilities.
    """

    scale: jax.Array
    bias: jax.Array
    converged: jax.Array
    from_logits: bool = dataclasses.field(metadata={"static": True})

    def apply(self, values: ArrayLike) -> jax.Array:
        """Computes `scale * log_softmax(logits) + bias`.

        Args:
          values: `[..., K]` logits, or probabilities if it was fitted on probabilities.

        Returns:
          Calibrated logits, float32 `[..., K]`.
        """
        logits = as_logits(checked_form(values, self.from_logits), self.from_logits)
        return _apply_vector_scaling(jax.nn.log_softmax(logits), self.scale, self.bias)


def _fit_temperature(inputs: Inputs, top: TopPredictions) -> Temperature:
    return Temperature(*solve_temperature(inputs, top), from_logits=inputs.form == "logits")


def fit_temperature(
    val_logits: ArrayLike, val_labels: ArrayLike, *, mask: ArrayLike | None = None, from_logits: bool = True
) -> Temperature:
    """Fits the temperature T that minimises the NLL of `softmax(logits / T)`, to float32 precision.

    >>> print(f"{fit_temperature([[4.0, 0.0]] * 4, [0, 0, 0, 1]).temperature:.4f}")
    3.6410

    Args:
      val_logits: validation logits, `[..., K]`.
      val_labels: integer class indices, `[...]`.
      mask: which examples to include, `[...]`. By default, all.
      from_logits: set to False if `val_logits` holds probabilities.

    Returns:
      The fitted `Temperature`, with T in [0.01, 100].
    """
    # `checked_form` refuses probabilities given as logits. `run_metric` checks the rows, and jits the fit.
    return run_metric(
        _fit_temperature, checked_inputs(checked_form(val_logits, from_logits), val_labels, mask, from_logits)
    )


def _fit_platt(_: Inputs, rows: TopPredictions, log_odds: jax.Array, *, from_logits: bool) -> Platt:
    """Fits a logistic regression on the standardised log-odds, by 30 Newton steps.

    The number of steps is fixed so that it runs under `jit`. `rows.correct` holds the 0/1 labels, and
    `rows.mask` the rows that `rows.mean` includes. `run_metric` passes the first argument, which is unused.
    """
    odds = jnp.where(rows.mask, log_odds.ravel(), 0)
    mean = rows.mean(odds)
    std = jnp.maximum(jnp.sqrt(rows.mean((odds - mean) ** 2)), 1e-6)
    design = jnp.stack([(odds - mean) / std, jnp.ones_like(odds)], 1)
    targets, weights = rows.correct.astype(jnp.float32), rows.mask / rows.num_unmasked.astype(jnp.float32)

    def newton_update(_: int, coefficients: jax.Array) -> jax.Array:
        """Line search: tries 1, 1/4, 1/16, ... of the Newton step, and takes the first that is no worse."""
        step = jnp.nan_to_num(newton_step(coefficients, design, targets, weights))
        trials = coefficients[None] - 0.25 ** jnp.arange(6)[:, None] * step[None]  # `[6, 2]`
        trial_losses = jax.vmap(lambda trial: logistic_loss(trial, design, targets, weights))(trials)
        # The slack of 1e-6 keeps float32 rounding from rejecting a step near the optimum.
        is_better = trial_losses <= logistic_loss(coefficients, design, targets, weights) * (1 + 1e-6)
        return jnp.where(is_better.any(), trials[is_better.argmax()], coefficients)  # The first such trial.

    with jax.default_matmul_precision("highest"):
        coefficients = lax.fori_loop(0, 30, newton_update, jnp.zeros(2, jnp.float32))
        converged = jnp.abs(newton_step(coefficients, design, targets, weights)).max() < 1e-3
    # If a threshold separates the classes, the best slope is infinite, so the fit cannot have converged.
    converged &= classes_overlap(odds, positive=rows.correct, negative=rows.mask & ~rows.correct)
    slope = coefficients[0] / std  # Undo the standardisation.
    return Platt(slope, coefficients[1] - slope * mean, converged, from_logits)


def fit_platt(
    val_scores: ArrayLike, val_labels: ArrayLike, *, mask: ArrayLike | None = None, from_logits: bool = False
) -> Platt:
    """Fits Platt scaling, `sigmoid(slope * log_odds + intercept)`, by maximum likelihood.

    Args:
      val_scores: `[...]` probabilities of the positive class, or with `from_logits` any finite scores.
      val_labels: 0 or 1, `[...]`.
      mask: which examples to include, `[...]`. By default, all.
      from_logits: whether the scores are log-odds or margins.

    Returns:
      The fitted `Platt`.
    """
    scores = as_array(val_scores, "val_scores")
    # The shared input checks expect probabilities, so log-odds go through a sigmoid (`1.0 *` makes them
    # floats). An infinite score becomes NaN, so that the checks still reject it.
    probs_to_check = (
        jnp.where(jnp.isfinite(scores), jax.nn.sigmoid(1.0 * scores), jnp.nan) if from_logits else scores
    )
    # `top_label=True` means one probability and one 0/1 outcome per row.
    inputs = checked_inputs(probs_to_check, val_labels, mask, top_label=True)
    # `run_metric` validates `inputs`, and runs `_fit_platt` under `jit` on their labels and these log-odds.
    return run_metric(_fit_platt, inputs, as_log_odds(scores, from_logits), from_logits=from_logits)


def _apply_vector_scaling(log_probs: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    """Applies vector scaling, keeping masked classes at -inf without producing NaN gradients."""
    masked = log_probs == -jnp.inf
    return jnp.where(masked, -jnp.inf, scale_classes(jnp.where(masked, 0, log_probs), scale, bias))


def _fit_vector_scaling(inputs: Inputs, rows: TopPredictions, *, l2: float) -> VectorScaling:
    """Fits `scale * log_probs + bias` by L-BFGS, with an L2 penalty that pulls it to temperature scaling.

    `offsets` is `[2, K]`: `log(scale * T)` for the fitted temperature T, and then the bias. `rows` holds the
    mask of the rows to include.
    """
    logits, usable = usable_logits(inputs, rows)  # A usable row is unmasked, and its true logit is finite.
    log_probs = jax.nn.log_softmax(logits)
    inverse_temperature = 1 / _fit_temperature(inputs, rows).temperature

    def loss(offsets: jax.Array) -> jax.Array:
        scaled = _apply_vector_scaling(log_probs, inverse_temperature * jnp.exp(offsets[0]), offsets[1])
        nll = jnp.where(usable, -inputs.at_label(jax.nn.log_softmax(scaled)), 0)  # Of the true class.
        return (nll.sum() + l2 / 2 * jnp.square(offsets).sum()) / rows.num_unmasked

    import optax  # Imported here because it is slow to import and reports do not need it.

    solver = optax.lbfgs()

    def step(carry: tuple) -> tuple:
        offsets, state, steps, _ = carry
        value, grad = optax.value_and_grad_from_state(loss)(offsets, state=state)
        update, state = solver.update(grad, state, offsets, value=value, grad=grad, value_fn=loss)
        return offsets + update, state, steps + 1, jnp.abs(grad).max()

    def is_unfinished(carry: tuple) -> jax.Array:
        _, _, steps, largest_gradient = carry
        return (steps < 200) & (largest_gradient > 1e-4)

    start = jnp.zeros((2, logits.shape[1]), jnp.float32)
    carry = (start, solver.init(start), 0, jnp.float32(jnp.inf))  # Offsets, state, steps, largest gradient.
    offsets, *_ = lax.while_loop(is_unfinished, step, carry)
    return VectorScaling(
        scale=inverse_temperature * jnp.exp(offsets[0]),
        bias=offsets[1],
        converged=jnp.abs(jax.grad(loss)(offsets)).max() < 1e-3,
        from_logits=inputs.form == "logits",
    )


def fit_vector_scaling(
    val_logits: ArrayLike,
    val_labels: ArrayLike,
    *,
    l2: float = 25.0,
    mask: ArrayLike | None = None,
    from_logits: bool = True,
) -> VectorScaling:
    """Fits a per-class scale and bias, shrunk towards temperature scaling. It can change the top class.

    Minimises the summed NLL plus `l2 / 2 * sum(bias ** 2 + log(scale * T) ** 2)`, where T is the fitted
    temperature. The penalty is a Gaussian prior with standard deviation `l2 ** -0.5`, so it matters less with
    more data.

    Args:
      val_logits: validation logits, `[..., K]`.
      val_labels: integer class indices, `[...]`.
      l2: the strength of the penalty, 0 or more.
      mask: which examples to include, `[...]`. By default, all.
      from_logits: set to False if `val_logits` holds probabilities.

    Returns:
      The fitted `VectorScaling`.
    """
    if not l2 >= 0:
        raise UserError(f"l2 must be 0 or more, not {l2}.")
    # `checked_form` refuses probabilities given as logits. `run_metric` checks the rows, and jits the fit.
    inputs = checked_inputs(checked_form(val_logits, from_logits), val_labels, mask, from_logits)
    return run_metric(_fit_vector_scaling, inputs, l2=l2)
