"""The temperature that minimises the NLL. It is both a calibrator's parameter and a controller's signal."""

import jax
import jax.numpy as jnp
from jax import lax

from adacal_jax.metrics.inputs import EitherArray, Inputs, TopPredictions
from adacal_jax.metrics.scores import PROBABILITY_FLOOR

TEMPERATURE_BOUNDS = (0.01, 100.0)
MASKED_LOGIT = -1e9  # Acts like -inf in a softmax, but multiplying it by 0 gives 0 rather than NaN.
MASK_THRESHOLD = MASKED_LOGIT / 2  # The margin allows for normalising.


def is_masked(logs: EitherArray) -> EitherArray:
    """Whether a class was ruled out, by a logit of -inf or -1e9."""
    return logs <= MASK_THRESHOLD


def temperature_derivatives(
    logits: EitherArray, target: EitherArray, inverse: float | EitherArray
) -> tuple[EitherArray, EitherArray]:
    """Returns each row's first and second derivative of the NLL with respect to 1 / T.

    Args:
      logits: `[N, K]` finite logits, with a maximum of 0 in each row.
      target: `[N]` the logit of the true class.
      inverse: 1 / T.
    """
    xp = logits.__array_namespace__()
    # Under p = softmax(logits / T), the first is E[logit] - target, and the second is Var[logit].
    exponentials = xp.exp(inverse * logits)  # p is `exponentials / total`.
    total, weighted_logits = exponentials.sum(1), exponentials * logits
    mean = weighted_logits.sum(1) / total
    variance = xp.einsum("nk,nk->n", weighted_logits, logits) / total - mean**2
    return mean - target, variance


def solve_temperature(inputs: Inputs, top: TopPredictions) -> tuple[jax.Array, jax.Array]:
    """Returns the best temperature, by bisection under `jit`, and whether it is inside the bounds."""
    logits, _ = usable_logits(inputs, top)  # The logits of unusable rows are 0, and add nothing to the slope.
    logits = jnp.maximum(logits - logits.max(1, keepdims=True), MASKED_LOGIT)  # Makes -inf finite.
    true_logit = inputs.at_label(logits)

    def slope(log_t: jax.Array) -> jax.Array:
        """d NLL / d (1 / T). The NLL is convex in 1 / T, so this falls as T rises."""
        row_slopes, _ = temperature_derivatives(logits, true_logit, inverse=jnp.exp(-log_t))
        return top.weighted(row_slopes).sum()

    def halve(_: int, bracket: jax.Array) -> jax.Array:
        """Halves the bracket `[low, high]` on log T. A positive slope means that the best T is higher."""
        middle = bracket.mean()
        return bracket.at[jnp.where(slope(middle) > 0, 0, 1)].set(middle)  # Raise low, or else lower high.

    bounds = jnp.array(TEMPERATURE_BOUNDS, jnp.float32)
    # Whether the best temperature is above the lower bound, and whether it is below the upper one.
    above_min = slope(jnp.log(bounds[0])) > 0
    below_max = slope(jnp.log(bounds[1])) < 0
    # 26 halvings narrow the bracket to float32's precision.
    root = jnp.exp(lax.fori_loop(0, 26, halve, jnp.log(bounds)).mean())
    converged = above_min & below_max
    # Outside the bounds, return the nearer one. If the NLL is flat, return 1.
    return jnp.select([converged, above_min, below_max], [root, bounds[1], bounds[0]], 1.0), converged


def usable_logits(inputs: Inputs, top: TopPredictions) -> tuple[jax.Array, jax.Array]:
    """Returns `[N, K]` logits, and an `[N]` mask of the rows to fit on. The other rows' logits are 0.

    A row is left out if it is masked, or if its true class `is_masked`, which no scaling can fix.
    """
    logits = inputs.rows.astype(jnp.float32)
    if inputs.form != "logits":
        logits = jnp.log(jnp.maximum(logits, PROBABILITY_FLOOR))
    true_logit = inputs.at_label(logits) - logits.max(1)
    usable = top.mask & jnp.isfinite(true_logit) & ~is_masked(true_logit)
    return jnp.where(usable[:, None], logits, 0), usable
