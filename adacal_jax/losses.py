"""Per-example losses, mixup and dropout. Every strength may be traced.

A loss takes `logits` `[..., K]` and integer `labels` `[...]`, and returns float32 `[...]`. Its
strength is a scalar or has the labels' shape. A label out of range gives NaN. A class whose logit is -inf is
masked: it gets no smoothing, no penalty and no gradient.
"""

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

__all__ = [
    "adafocal",
    "cross_entropy",
    "dropout",
    "dual_focal",
    "flsd",
    "focal",
    "inverse_focal",
    "label_smoothing",
    "logit_l1",
    "mbls",
    "mixup",
    "signed_focal",
]

_MASKED = -1e30  # Masks are -inf, or the lowest number of a float type.
_TINY = 1e-12  # The floor of 1 - p, whose power has no finite gradient at 0.


def _float32(logits: ArrayLike) -> jax.Array:
    return jnp.asarray(logits, jnp.float32)


def _wide(labels: ArrayLike) -> jax.Array:
    """In 8 or 16 bits, the number of classes may itself not fit."""
    labels = jnp.asarray(labels)
    return labels.astype(jnp.int32) if labels.dtype.itemsize < 4 and labels.dtype.kind in "biu" else labels


def _mean_of_possible(values: jax.Array, logits: jax.Array) -> jax.Array:
    """The mean over the classes that are not masked."""
    possible = logits > _MASKED
    return jnp.where(possible, values, 0).sum(-1) / possible.sum(-1)


def _per_example(strength: ArrayLike, loss: jax.Array) -> jax.Array:
    strength = _float32(strength)
    if strength.shape not in ((), loss.shape):
        raise ValueError(
            f"The strength has shape {strength.shape}, but must be a scalar or {loss.shape}, like the "
            "labels. Index a per-class strength by label: strength[labels]."
        )
    return strength


def cross_entropy(logits: ArrayLike, labels: ArrayLike) -> jax.Array:
    """`-log p`, where p is the true class's probability (equation 2.1)."""
    log_probs = jax.nn.log_softmax(_float32(logits))
    labels = _wide(labels)
    chex.assert_shape(labels, log_probs.shape[:-1])
    picked = jnp.take_along_axis(log_probs, labels[..., None], axis=-1, mode="clip")[..., 0]
    return jnp.where((labels >= 0) & (labels < log_probs.shape[-1]), -picked, jnp.nan)


def label_smoothing(logits: ArrayLike, labels: ArrayLike, alpha: ArrayLike = 0.05) -> jax.Array:
    """Cross-entropy against `(1 - alpha) * one_hot + alpha / K` (equations 2.2 and 4.12).

    >>> print(f"{label_smoothing(jnp.array([2.0, 0.0, 0.0]), 0, alpha=0.3):.5f}")
    0.63954
    """
    logits, loss = _float32(logits), cross_entropy(logits, labels)
    own = jnp.take_along_axis(logits, _wide(labels)[..., None], axis=-1, mode="clip")[..., 0]
    alpha = _per_example(alpha, loss)
    # The uniform target's loss exceeds the hard target's by the true logit less the mean logit.
    return loss + jnp.where(alpha == 0, 0, alpha * (own - _mean_of_possible(logits, logits)))


def focal(logits: ArrayLike, labels: ArrayLike, gamma: ArrayLike = 3.0) -> jax.Array:
    """`-(1 - p)^gamma * log p`."""
    loss = cross_entropy(logits, labels)
    return jnp.maximum(-jnp.expm1(-loss), _TINY) ** _per_example(gamma, loss) * loss


def inverse_focal(logits: ArrayLike, labels: ArrayLike, gamma: ArrayLike = 2.0) -> jax.Array:
    """`-(1 + p)^gamma * log p` (Wang et al., 2021)."""
    loss = cross_entropy(logits, labels)
    return (1 + jnp.exp(-loss)) ** _per_example(gamma, loss) * loss


def signed_focal(logits: ArrayLike, labels: ArrayLike, gamma: ArrayLike = 1.0) -> jax.Array:
    """Focal loss where gamma is positive, inverse focal loss with `|gamma|` where it is negative."""
    size = jnp.abs(gamma)
    return jnp.where(_float32(gamma) >= 0, focal(logits, labels, size), inverse_focal(logits, labels, size))


def flsd(logits: ArrayLike, labels: ArrayLike) -> jax.Array:
    """Focal loss with gamma 5 where p < 0.2, else 3 (Mukhoti et al., 2020)."""
    return focal(logits, labels, jnp.where(jnp.exp(-cross_entropy(logits, labels)) < 0.2, 5.0, 3.0))


def dual_focal(logits: ArrayLike, labels: ArrayLike, gamma: ArrayLike = 5.0) -> jax.Array:
    """`-(1 - p + q)^gamma * log p`, q the largest probability strictly below p (Tao et al., 2023)."""
    loss = cross_entropy(logits, labels)
    log_probs = jax.nn.log_softmax(_float32(logits))
    runner_up = jnp.where(log_probs < -loss[..., None], jnp.exp(log_probs), 0).max(-1)
    return jnp.maximum(runner_up - jnp.expm1(-loss), _TINY) ** _per_example(gamma, loss) * loss


def adafocal(logits: ArrayLike, labels: ArrayLike, gammas: ArrayLike, edges: ArrayLike) -> jax.Array:
    """Signed focal loss with the gamma of p's bin (Ghosh et al., 2022): `gammas` `[M]`, `edges` `[M + 1]`."""
    gammas, edges = _float32(gammas), _float32(edges)
    chex.assert_shape(edges, (gammas.size + 1,))
    bins = jnp.searchsorted(edges[1:-1], jnp.exp(-cross_entropy(logits, labels)), method="compare_all")
    return signed_focal(logits, labels, gammas[bins])


def logit_l1(logits: ArrayLike, labels: ArrayLike, weight: ArrayLike = 0.05) -> jax.Array:
    """Cross-entropy plus `weight` times the mean absolute logit."""
    logits, loss = _float32(logits), cross_entropy(logits, labels)
    return loss + _per_example(weight, loss) * _mean_of_possible(jnp.abs(logits), logits)


def mbls(logits: ArrayLike, labels: ArrayLike, margin: ArrayLike = 10.0, weight: float = 0.1) -> jax.Array:
    """Cross-entropy plus `weight * mean_k relu(max z - z_k - margin)` (Liu et al., 2022)."""
    logits, loss = _float32(logits), cross_entropy(logits, labels)
    limit = logits.max(-1) - _per_example(margin, loss)
    return loss + weight * _mean_of_possible(jax.nn.relu(limit[..., None] - logits), logits)


def _along_batch(values: jax.Array, like: jax.Array) -> jax.Array:
    """A scalar or `[B]` array, shaped to multiply `like`'s examples."""
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))


def mixup(key: jax.Array, inputs: jax.Array, epsilon: ArrayLike) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Mixes each input with a random partner, by `lam ~ Beta(epsilon, epsilon)` (equation 2.3).

    A scalar epsilon draws one lam for the batch. With one epsilon an example, each draws its own and
    keeps the larger share, so that the strength stays with its class. Epsilon 0 changes nothing.

    Returns:
      `(mixed, partners, lam)`. Train on `lam * loss(labels) + (1 - lam) * loss(labels[partners])`.
    """
    epsilon = _float32(epsilon)
    lam_key, partner_key = jax.random.split(key)
    safe = jnp.maximum(epsilon, 1e-8)
    lam = jax.random.beta(lam_key, safe, safe, dtype=jnp.float32)
    if epsilon.ndim:
        lam = jnp.maximum(lam, 1 - lam)
    lam = jnp.where(epsilon >= 0, jnp.where(epsilon == 0, 1, lam), jnp.nan)
    partners = jax.random.permutation(partner_key, len(inputs))
    share = _along_batch(lam, inputs)
    mixed = share * inputs + (1 - share) * inputs[partners]
    return mixed.astype(inputs.dtype) if jnp.issubdtype(inputs.dtype, jnp.floating) else mixed, partners, lam


def dropout(key: jax.Array, features: jax.Array, rate: ArrayLike) -> jax.Array:
    """Drops features at `rate`, a scalar or one an example, and scales up the rest (equation 2.8)."""
    rate = _along_batch(_float32(rate), features)
    kept = jax.random.uniform(key, features.shape, jnp.float32) >= rate
    scale = jnp.where(kept, 1 / jnp.maximum(1 - rate, _TINY), 0)
    return features * jnp.where((rate >= 0) & (rate <= 1), scale, jnp.nan).astype(features.dtype)
