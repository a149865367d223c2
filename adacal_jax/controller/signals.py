"""The validation signals that controllers take. Positive means overconfident, and NaN means no data."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from adacal_jax.errors import UserError, unknown
from adacal_jax.metrics.arguments import checked_inputs, positive_int
from adacal_jax.metrics.bins import equal_width_edges
from adacal_jax.metrics.classwise import class_excess
from adacal_jax.metrics.inputs import Inputs, TopPredictions
from adacal_jax.metrics.measure import run_metric
from adacal_jax.metrics.temperature import solve_temperature

CLASS_SIGNALS = ("predicted", "top_r", "threshold", "classwise")
_CLASSWISE_BINS = 100


class ClassGaps(NamedTuple):
    """Per-class confidence gaps, as `class_gaps` returns them.

    Attributes:
      gap: each class's confidence gap, `[K]`. Positive means overconfident, and NaN means no examples.
      support: the (weighted) number of validation examples that each gap was estimated from, `[K]`.
    """

    gap: jax.Array
    support: jax.Array


def _mean_gap(_: Inputs, top: TopPredictions) -> jax.Array:
    return top.mean(top.confidence - top.correct)


def _classwise_gaps(
    excess_by_bin: jax.Array, probs: jax.Array, one_hot: jax.Array, weights: jax.Array
) -> ClassGaps:
    """Returns each class's one-vs-rest overconfidence, from -1 to 1: a signed form of classwise ECE.

    Args:
      excess_by_bin: `[K, bins]`, the weighted sum of `probs - one_hot` in equal-width probability bins.
      probs: `[N, K]` predicted probabilities.
      one_hot: `[N, K]` labels. A class that is never the label gets a NaN gap.
      weights: `[N]` sample weights.
    """
    # An overconfident model says 0.9 where 80% have the label, and 0.1 where 20% do. Negate the bins below
    # 0.5, so that both count as positive.
    bin_signs = jnp.where(equal_width_edges(_CLASSWISE_BINS)[1:] > 0.5, 1, -1)
    overconfidence = (excess_by_bin * bin_signs[None]).sum(1)
    # `|probs - one_hot|` is at most `probs + one_hot`, so dividing by this keeps the gap within [-1, 1].
    upper_bound = (weights[:, None] * (one_hot + probs)).sum(0)
    return ClassGaps(
        gap=jnp.where(one_hot.any(0), overconfidence / upper_bound, jnp.nan),
        support=upper_bound / 2,  # The mean of a class's label count and its total probability.
    )


def _class_gaps(
    inputs: Inputs, weighting: TopPredictions, *, signal: str, max_rank: int, threshold: float
) -> ClassGaps:
    """Returns each class's confidence gap: its mean `probability - is_label` over some chosen examples.

    Args:
      inputs: the predictions and labels.
      weighting: supplies the examples' mask and sample weights.
      signal: how the examples for class k are chosen. "classwise" has a formula of its own instead.
      max_rank: "top_r" and "predicted" choose the examples with k among this many most probable classes.
      threshold: "threshold" chooses the examples whose probability of k is above this.
    """
    weighting = weighting.with_counts()  # Rescales the sample weights, so that their sum counts examples.
    weights = weighting.row_weights  # `[N]`, and 0 for a masked example.
    # `inputs.rows` is the `[N, K]` logits or probabilities, as they were given.
    probs = jnp.where(weighting.mask[:, None], inputs.probabilities(inputs.rows), 0)
    classes = jnp.arange(probs.shape[1])
    one_hot = (inputs.targets[:, None] == classes[None]) & weighting.mask[:, None]
    if signal == "classwise":
        return _classwise_gaps(class_excess(inputs, weighting, _CLASSWISE_BINS), probs, one_hot, weights)
    if signal == "threshold":
        chosen = probs > threshold
    else:  # "top_r" or "predicted".
        # `[N, max_rank]`. Logits and probabilities rank the classes alike.
        _, best_classes = jax.lax.top_k(inputs.rows.astype(jnp.float32), min(max_rank, classes.size))
        chosen = (best_classes[:, :, None] == classes[None, None]).any(1)  # `[N, K]`: is k among the best?

    def gap_of_class(class_probs: jax.Array, is_label: jax.Array, selected: jax.Array) -> ClassGaps:
        support = (weights * selected).sum()
        return ClassGaps(gap=(weights * selected * (class_probs - is_label)).sum() / support, support=support)

    return jax.vmap(gap_of_class, in_axes=1)(probs, one_hot, chosen & weighting.mask[:, None])


def class_gaps(
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    signal: str = "predicted",
    top_r: int = 3,
    threshold: float = 0.1,
    mask: ArrayLike | None = None,
    from_logits: bool = False,
    weights: ArrayLike | None = None,
) -> ClassGaps:
    """Computes each class's confidence gap, and the number of examples that it is based on.

    For three of the signals, class k's gap is the mean of `probs[:, k] - (labels == k)` over some examples:

    - `"predicted"`: those predicted as k (equation 4.11 of Pearce, "Adaptive confidence calibration", 2021).
    - `"top_r"`: those with k among their `top_r` most probable classes.
    - `"threshold"`: those whose probability of k is above `threshold`.

    The fourth, `"classwise"`, is a signed form of classwise ECE, and uses all examples. It is positive if the
    probabilities of k are too close to 0 or 1. With `p = probs[:, k]` and `y = (labels == k)`:

        gap = sum(where(p > 0.5, p - y, y - p)) / sum(p + y)
        support = sum(p + y) / 2

    Args:
      probs: predicted probabilities, `[..., K]`, or logits if `from_logits` is set.
      labels: integer class indices, `[...]`.
      signal: which examples count towards a class's gap, as listed above.
      top_r: the number of top classes, for `signal="top_r"`.
      threshold: the probability to exceed, in [0, 1), for `signal="threshold"`.
      mask: `[...]`, false for examples to ignore, such as padding.
      from_logits: whether `probs` holds logits.
      weights: per-example weights, `[...]`.

    Returns:
      A `ClassGaps` of two `[K]` arrays. A class with no examples gets a NaN gap.
    """
    if signal not in CLASS_SIGNALS:
        raise unknown("class signal", signal, CLASS_SIGNALS)
    if not 0 <= threshold < 1:
        raise UserError(f"threshold must be in [0, 1), not {threshold}.")
    rank = positive_int(top_r, "top_r") if signal == "top_r" else 1  # "predicted" is the top 1.
    inputs = checked_inputs(probs, labels, mask, from_logits, weights=weights)
    return run_metric(_class_gaps, inputs, signal=signal, max_rank=rank, threshold=threshold)


def confidence_gap(
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    per_class: bool = False,
    mask: ArrayLike | None = None,
    from_logits: bool = False,
    weights: ArrayLike | None = None,
) -> jax.Array:
    """Computes mean confidence minus accuracy, which is positive for an overconfident model.

    This equals `ECEOC - ECEUC` in equation 4.4 (the overconfident minus the underconfident part of ECE) for
    any binning, so there is no `num_bins` argument.

    Args:
      probs: predicted probabilities, `[..., K]`, or logits if `from_logits` is set.
      labels: integer class indices, `[...]`.
      per_class: compute one gap per predicted class (equation 4.11).
      mask: `[...]`, false for examples to ignore, such as padding.
      from_logits: whether `probs` holds logits.
      weights: per-example weights, `[...]`.

    Returns:
      A scalar, or `[K]` with `per_class`, where a class that is never predicted gets NaN.
    """
    if per_class:
        return class_gaps(probs, labels, mask=mask, from_logits=from_logits, weights=weights).gap
    return run_metric(_mean_gap, checked_inputs(probs, labels, mask, from_logits, weights=weights))


def log_temperature(
    logits: ArrayLike, labels: ArrayLike, *, mask: ArrayLike | None = None, weights: ArrayLike | None = None
) -> jax.Array:
    """Computes the log of the temperature that minimises the NLL. It grows as a network overfits.

    Args:
      logits: validation logits, `[..., K]`.
      labels: integer class indices, `[...]`.
      mask: `[...]`, false for examples to ignore, such as padding.
      weights: per-example weights, `[...]`.

    Returns:
      A scalar: 0 if the logits need no scaling, and positive if they are too large.
    """
    temperature, _is_within_bounds = run_metric(
        solve_temperature, checked_inputs(logits, labels, mask, from_logits=True, weights=weights)
    )
    return jnp.log(temperature)
