"""Calibration of every class's probability, not only the top one."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from adacal_jax.metrics.arguments import positive_int, prepare
from adacal_jax.metrics.bins import equal_width_index
from adacal_jax.metrics.inputs import Inputs, TopLabel
from adacal_jax.metrics.measure import measure

_BLOCK = 1024


def class_mass(inputs: Inputs, top: TopLabel, num_bins: int) -> jax.Array:
    """`[K, M]` sums of each class's probability within its bins.

    It goes through the rows a block at a time, so memory does not grow with N, and carries the
    rounding error along (Kahan), so the sums do not drift.
    """
    rows = inputs.rows
    count, num_classes = rows.shape
    size = min(_BLOCK, count)
    offsets = jnp.arange(num_classes, dtype=jnp.int32)[None] * num_bins
    usable = top.mask & ~top.invalid

    def block_mass(first: jax.Array) -> jax.Array:
        start = jnp.minimum(first, count - size)  # The last block overlaps the one before it.
        keep = lax.dynamic_slice_in_dim(usable, start, size) & (start + jnp.arange(size) >= first)
        probs = jnp.where(keep[:, None], inputs.probabilities(lax.dynamic_slice_in_dim(rows, start, size)), 0)
        mass = (
            probs
            if top.weights is None
            else probs * lax.dynamic_slice_in_dim(top.weights, start, size)[:, None]
        )
        cells = (equal_width_index(probs, num_bins) + offsets).ravel()
        return (
            jnp.zeros(num_classes * num_bins, jnp.float32)
            .at[cells]
            .add(mass.ravel(), mode="promise_in_bounds")
        )

    def add(carry: tuple[jax.Array, jax.Array], first: jax.Array) -> tuple[tuple[jax.Array, jax.Array], None]:
        total, lost = carry
        term = block_mass(first) - lost
        grown = total + term
        return (grown, (grown - total) - term), None

    total = block_mass(jnp.int32(0))
    if count > size:
        (total, _), _ = lax.scan(add, (total, jnp.zeros_like(total)), jnp.arange(size, count, size))
    return total.reshape(num_classes, num_bins)


def class_hits(probs: jax.Array, labels: jax.Array, top: TopLabel, num_bins: int) -> jax.Array:
    """`[K, M]` counts of the examples of each class, by the bin of their own class's probability."""
    own = jnp.take_along_axis(probs, labels[:, None], axis=1, mode="clip")[:, 0].astype(jnp.float32)
    counts = top.weighted((top.mask & ~top.invalid).astype(jnp.int32))
    hits = jnp.zeros((probs.shape[1], num_bins), counts.dtype)
    return hits.at[labels, equal_width_index(own, num_bins)].add(counts)


def as_probabilities(inputs: Inputs, top: TopLabel) -> Inputs:
    """One softmax for all sums, or they might disagree about a bin."""
    if inputs.is_binary:
        return Inputs(jnp.stack([1 - top.confidence, top.confidence], 1), inputs.targets, None, "probs")
    if inputs.form == "logits":
        return Inputs(inputs.probabilities(inputs.rows), inputs.targets, None, "probs")
    return inputs


def class_excess(inputs: Inputs, top: TopLabel, num_bins: int) -> jax.Array:
    """`|B_km| * (conf(B_km) - acc(B_km))` of equation 2.12, as `[K, M]`."""
    inputs = as_probabilities(inputs, top)
    return class_mass(inputs, top, num_bins) - class_hits(inputs.rows, inputs.targets, top, num_bins)


def classwise_error(excess: jax.Array, count: jax.Array) -> jax.Array:
    """Equation 2.13."""
    return jax.vmap(lambda one_class: jnp.abs(one_class).sum() / count)(excess).mean()


def _classwise_ece(inputs: Inputs, top: TopLabel, *, num_bins: int) -> jax.Array:
    return classwise_error(class_excess(inputs, top, num_bins), top.total)


def classwise_ece(
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    num_bins: int = 100,
    mask: ArrayLike | None = None,
    from_logits: bool = False,
    weights: ArrayLike | None = None,
    binary: bool = False,
    ignore_label: int | None = None,
    axis: int = -1,
) -> jax.Array:
    """The mean over all K classes of the ECE of that class's probability (equation 2.13)."""
    inputs = prepare(probs, labels, mask, from_logits, False, weights, binary, ignore_label, axis)
    return measure(_classwise_ece, inputs, num_bins=positive_int(num_bins, "num_bins"))
