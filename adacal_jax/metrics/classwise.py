"""Classwise ECE, which measures the calibration of every class's probability, not only the largest."""

from functools import partial
from typing import Unpack

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from adacal_jax.metrics.arguments import Options, checked_inputs, positive_int
from adacal_jax.metrics.bins import equal_width_index
from adacal_jax.metrics.inputs import Inputs, TopPredictions
from adacal_jax.metrics.measure import run_metric

_BLOCK = 1024


def class_mass(inputs: Inputs, top: TopPredictions, num_bins: int) -> jax.Array:
    """Returns the `[K, M]` weighted sums of each class's predicted probability within each of M bins.

    `top` supplies only the rows' mask and sample weights. Rows are processed in blocks, so memory does not
    grow with N. The blocks are added by Kahan summation, so rounding error does not accumulate.
    """
    probs_or_logits = inputs.rows
    num_rows, num_classes = probs_or_logits.shape
    block_size = min(_BLOCK, num_rows)
    # The sums are kept flat: that of class k and bin m is at index `k * M + m`.
    class_offsets = jnp.arange(num_classes, dtype=jnp.int32)[None] * num_bins
    usable = top.mask & ~top.invalid

    def block_mass(first_row: jax.Array) -> jax.Array:
        """Returns the flat `[K * M]` sums of the block of rows that begins at `first_row`."""
        # All blocks must have one size, so the last may overlap the one before. With 10 rows in blocks of 4,
        # `first_row` 8 reads rows 6 to 9, of which only 8 and 9 are new.
        start = jnp.minimum(first_row, num_rows - block_size)
        is_new = start + jnp.arange(block_size) >= first_row
        in_block = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=block_size)
        keep = in_block(usable) & is_new
        probs = jnp.where(keep[:, None], inputs.probabilities(in_block(probs_or_logits)), 0)
        mass = probs if top.weights is None else probs * in_block(top.weights)[:, None]
        # Each probability is added at the flat index of its class and bin.
        flat_index = (equal_width_index(probs, num_bins) + class_offsets).ravel()
        sums = jnp.zeros(num_classes * num_bins, jnp.float32)
        return sums.at[flat_index].add(mass.ravel(), mode="promise_in_bounds")

    def kahan_step(
        carry: tuple[jax.Array, jax.Array], first_row: jax.Array
    ) -> tuple[tuple[jax.Array, jax.Array], None]:
        total, compensation = carry  # The compensation is the rounding error of the last addition.
        term = block_mass(first_row) - compensation
        new_total = total + term
        return (new_total, (new_total - total) - term), None

    # The scan starts from the first block's sums. Plain `jnp.zeros` would fail under `shard_map`, where the
    # carry must be marked as varying across devices from the start.
    total = block_mass(jnp.int32(0))
    if num_rows > block_size:  # Add the other blocks, by scanning over the row at which each begins.
        (total, _), _ = lax.scan(
            kahan_step, init=(total, jnp.zeros_like(total)), xs=jnp.arange(block_size, num_rows, block_size)
        )
    return total.reshape(num_classes, num_bins)


def class_hits(probs: jax.Array, labels: jax.Array, top: TopPredictions, num_bins: int) -> jax.Array:
    """Returns the `[K, M]` weighted counts of examples, by true class and by the bin of its probability.

    `top` supplies only the rows' mask and sample weights.
    """
    true_prob = jnp.take_along_axis(probs, labels[:, None], axis=1, mode="clip")[:, 0].astype(jnp.float32)
    row_weights = top.weighted((top.mask & ~top.invalid).astype(jnp.int32))  # 0 if masked or invalid.
    hits = jnp.zeros((probs.shape[1], num_bins), row_weights.dtype)
    return hits.at[labels, equal_width_index(true_prob, num_bins)].add(row_weights)


def as_probabilities(inputs: Inputs, top: TopPredictions) -> Inputs:
    """Returns `inputs` with logits or binary scores converted to `[N, K]` probabilities.

    The softmax is computed once and shared. Two computations of it could round differently, and put the same
    probability in different bins.

    Take the mask and the sample weights from `top`: converted inputs do not carry them.
    """
    if inputs.is_binary:
        p_positive = top.confidence  # For a binary score, this field holds P(positive), even if below 0.5.
        probs = jnp.stack([1 - p_positive, p_positive], 1)
    elif inputs.form == "logits":
        probs = inputs.probabilities(inputs.rows)
    else:
        return inputs
    return Inputs(probs, inputs.targets, mask=None, form="probs")


def class_excess(inputs: Inputs, top: TopPredictions, num_bins: int) -> jax.Array:
    """Returns `|B_km| * (conf(B_km) - acc(B_km))` for each class and bin, as `[K, M]` (equation 2.12)."""
    inputs = as_probabilities(inputs, top)
    return class_mass(inputs, top, num_bins) - class_hits(inputs.rows, inputs.targets, top, num_bins)


def classwise_error(residual_sums: jax.Array, total_weight: jax.Array) -> jax.Array:
    """Returns classwise ECE (equation 2.13), from the `[classes, bins]` sums of `probability - outcome`."""
    return (jnp.abs(residual_sums).sum(1) / total_weight).mean()


def _classwise_ece(inputs: Inputs, top: TopPredictions, *, num_bins: int) -> jax.Array:
    return classwise_error(class_excess(inputs, top, num_bins), top.total_weight)


def classwise_ece(
    probs: ArrayLike, labels: ArrayLike, *, num_bins: int = 100, **options: Unpack[Options]
) -> jax.Array:
    """Classwise expected calibration error: the mean over all K classes of each class's ECE.

    `1 / K * sum_k sum_m |B_km| / N * |acc(B_km) - conf(B_km)|` (equation 2.13). `B_km` holds the examples
    whose probability for class k falls in bin m, `conf` is their mean probability for class k, and `acc` is
    the fraction of them with label k. Every class uses all N examples.

    Args:
      probs: `[..., K]` class probabilities, or `[...]` with `binary`.
      labels: `[...]` integer class labels, or 0 or 1 with `binary`.
      num_bins: the number of equal-width probability bins per class, M.
      **options: the keywords that all metrics share, such as `mask` and `from_logits`.

    Returns:
      A scalar in [0, 1]. Lower is better.
    """
    inputs = checked_inputs(probs, labels, **options)
    return run_metric(_classwise_ece, inputs, num_bins=positive_int(num_bins, "num_bins"))
