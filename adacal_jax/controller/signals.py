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
    inputs: Inputs, examples: TopPredictions, probs: jax.Array, one_hot: jax.Array
) -> ClassGaps:
    """Returns each class's one-vs-rest overconfidence, from -1 to 1: a signed form of classwise ECE.

        gap = sum(sign * (probability - is_label)) / sum(probability + is_label)

    The sums are over the examples, with their weights. The sign is +1 in bins above 0.5 and -1 below: an
    overconfident model says 0.9 where 80% have the label, and 0.1 where 20% do. A class that is never the
    label gets NaN.

    `probs` and `one_hot` are the predictions and labels of `inputs` as `[N, K]`, with 0 in masked rows.
    """
    bin_signs = jnp.where(equal_width_edges(_CLASSWISE_BINS)[1:] > 0.5, 1, -1)
    # `class_excess` is `[K, bins]`: the sum of `probability - is_label` over the examples in each bin.
    numerator = (class_excess(inputs, examples, _CLASSWISE_BINS) * bin_signs[None]).sum(1)
    denominator = (examples.row_weights[:, None] * (one_hot + probs)).sum(0)
    return ClassGaps(
        gap=jnp.where(one_hot.any(0), numerator / denominator, jnp.nan),
        support=denominator / 2,  # The mean of a class's label count and its total probability.
    )


def _class_gaps(
    inputs: Inputs, examples: TopPredictions, *, signal: str, max_rank: int, threshold: float
) -> ClassGaps:
    """Returns each class's confidence gap. Of `examples`, only the mask and sample weights are used.

    The "classwise" signal has its own formula. For the others, the gap is the mean of
    `probability - is_label` over the examples that give the class:

    - "threshold": a probability above `threshold`.
    - "top_r" and "predicted": one of their `max_rank` highest probabilities. For "predicted" that is 1.
    """
    examples = examples.with_counts()  # Rescales the sample weights, so that their sum counts examples.
    weights = examples.row_weights  # `[N]`, and 0 for a masked example.
    # `inputs.rows` is the `[N, K]` logits or probabilities, as they were given.
    probs = jnp.where(examples.mask[:, None], inputs.probabilities(inputs.rows), 0)
    classes = jnp.arange(probs.shape[1])
    one_hot = (inputs.targets[:, None] == classes[None]) & examples.mask[:, None]
    if signal == "classwise":
        return _classwise_gaps(inputs, examples, probs, one_hot)
    if signal == "threshold":
        chosen = probs > threshold
    else:  # "top_r" or "predicted".
        # `[N, max_rank]`. Logits and probabilities rank the classes alike.
        _, best_classes = jax.lax.top_k(inputs.rows.astype(jnp.float32), min(max_rank, classes.size))
        chosen = (best_classes[:, :, None] == classes[None, None]).any(1)  # `[N, K]`: is k among the best?

    def gap_of_class(class_probs: jax.Array, is_label: jax.Array, selected: jax.Array) -> ClassGaps:
        support = (weights * selected).sum()
        return ClassGaps(gap=(weights * selected * (class_probs - is_label)).sum() / support, support=support)

    return jax.vmap(gap_of_class, in_axes=1)(probs, one_hot, chosen & examples.mask[:, None])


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

    Class k's gap is the mean of `probs[:, k] - (labels == k)` over the examples that `signal` selects:

    - `"predicted"`: those predicted as k (equation 4.11).
    - `"top_r"`: those with k among their `top_r` most probable classes.
    - `"threshold"`: those whose probability of k is above `threshold`.
    - `"classwise"`: all examples, binned as for classwise ECE. Differences in bins below 0.5 are negated, so
      that probabilities that are too extreme count as overconfident on both sides. The sum is divided by
      `2 * support`, where the support is the mean of class k's label count and its total probability.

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
