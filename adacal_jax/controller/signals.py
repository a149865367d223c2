"""What validation tells a controller. Positive means overconfident, and NaN means no news."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from adacal_jax._io.errors import UserError, unknown
from adacal_jax.metrics.arguments import positive_int, prepare
from adacal_jax.metrics.bins import equal_width_edges
from adacal_jax.metrics.classwise import class_excess
from adacal_jax.metrics.inputs import Inputs, TopLabel
from adacal_jax.metrics.measure import measure

CLASS_SIGNALS = ("predicted", "top_r", "threshold", "classwise")
_CLASSWISE_BINS = 100


class ClassGaps(NamedTuple):
    """Each class's gap, and how many validation examples stand behind it, as `[K]` arrays."""

    gap: jax.Array
    support: jax.Array


def _mean_gap(_: Inputs, top: TopLabel) -> jax.Array:
    return top.mean(top.confidence - top.correct)


def _class_gaps(inputs: Inputs, top: TopLabel, *, signal: str, top_r: int, threshold: float) -> ClassGaps:
    top = top.with_counts()
    weights = top.weighted(top.mask.astype(jnp.float32))
    probs = jnp.where(top.mask[:, None], inputs.probabilities(inputs.rows), 0)
    classes = jnp.arange(probs.shape[1])
    truth = (inputs.targets[:, None] == classes[None]) & top.mask[:, None]
    if signal == "classwise":
        # Too high above one half, or too low below it: either way the probability is too extreme.
        side = jnp.where(equal_width_edges(_CLASSWISE_BINS)[1:] > 0.5, 1, -1)
        excess = (class_excess(inputs, top, _CLASSWISE_BINS) * side[None]).sum(1)
        support = (weights[:, None] * (truth + probs)).sum(0) / 2
        return ClassGaps(jnp.where(truth.any(0), excess / (2 * support), jnp.nan), support)
    if signal == "threshold":
        chosen = probs > threshold
    else:
        ranked = jax.lax.top_k(inputs.rows.astype(jnp.float32), min(top_r, classes.size))[1]
        chosen = (ranked[:, :, None] == classes[None, None]).any(1)

    def one_class(p: jax.Array, is_label: jax.Array, counts: jax.Array) -> ClassGaps:
        support = (weights * counts).sum()
        return ClassGaps((weights * counts * (p - is_label)).sum() / support, support)

    return jax.vmap(one_class, in_axes=1)(probs, truth, chosen & top.mask[:, None])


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
    """The gap of each class, with its support. A class with no examples gets NaN.

    Args:
      probs, labels, mask, from_logits, weights: as for the metrics.
      signal: which of class k's probabilities are averaged against its frequency. `predicted`: those
        of the examples predicted as k (equation 4.11). `top_r`: those among an example's `top_r`
        largest. `threshold`: those above `threshold`. `classwise`: all, as the over- less the
        underconfident bins of k's classwise ECE, per example of k.
    """
    if signal not in CLASS_SIGNALS:
        raise unknown("class signal", signal, CLASS_SIGNALS)
    if not 0 <= threshold < 1:
        raise UserError(f"threshold must be in [0, 1), not {threshold}.")
    rank = positive_int(top_r, "top_r") if signal == "top_r" else 1
    inputs = prepare(probs, labels, mask, from_logits, weights=weights)
    return measure(_class_gaps, inputs, signal=signal, top_r=rank, threshold=threshold)


def confidence_gap(
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    per_class: bool = False,
    mask: ArrayLike | None = None,
    from_logits: bool = False,
    weights: ArrayLike | None = None,
) -> jax.Array:
    """`ECEOC - ECEUC` of equation 4.4, which is mean confidence less accuracy whatever the bins.

    With `per_class`, `[K]` gaps by predicted class (equation 4.11), NaN for a class never predicted.
    """
    if per_class:
        return class_gaps(probs, labels, mask=mask, from_logits=from_logits, weights=weights).gap
    return measure(_mean_gap, prepare(probs, labels, mask, from_logits, weights=weights))
