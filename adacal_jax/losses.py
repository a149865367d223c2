"""Per-example losses, mixup and dropout. Every strength (alpha, gamma, ...) may be traced under `jit`.

A loss takes `logits` `[..., K]` and integer `labels` `[...]`, and returns float32 `[...]`. Its strength is a
scalar or has the labels' shape. An out-of-range label gives NaN. A class whose logit is -inf is masked: it
gets no smoothing, no penalty and no gradient.

In the formulas, z is the logits, K the number of classes, and p the softmax probability of the true class.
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

_MASKED = -1e30  # Logits at or below this are masked: users mask with -inf or with the dtype's minimum.
_TINY = 1e-12  # Lower bound on 1 - p, because (1 - p) ** gamma has no finite gradient at 0 for gamma < 1.


def _float32(logits: ArrayLike) -> jax.Array:
    return jnp.asarray(logits, jnp.float32)


def _at_least_int32(labels: ArrayLike) -> jax.Array:
    """Casts 8- and 16-bit labels to int32, since the number of classes may overflow their dtype."""
    labels = jnp.asarray(labels)
    return labels.astype(jnp.int32) if labels.dtype.itemsize < 4 and labels.dtype.kind in "biu" else labels


def _checked_strength(strength: ArrayLike, batch_shape: tuple[int, ...]) -> jax.Array:
    """Returns the strength as float32, after checking that it is a scalar or has one value per example."""
    strength = _float32(strength)
    if strength.shape not in ((), batch_shape):
        raise ValueError(
            f"The strength has shape {strength.shape}, but must be a scalar or {batch_shape}, like the "
            "labels. Index a per-class strength by label: strength[labels]."
        )
    return strength


def cross_entropy(logits: ArrayLike, labels: ArrayLike) -> jax.Array:
    """Softmax cross-entropy with integer labels, `-log p` (equation 2.1).

    Args:
      logits: unnormalised log probabilities, `[..., K]`.
      labels: integer class indices, `[...]`.

    Returns:
      The loss of each example, float32 `[...]`.
    """
    log_probs = jax.nn.log_softmax(_float32(logits))
    labels = _at_least_int32(labels)
    chex.assert_shape(labels, log_probs.shape[:-1])
    true_log_prob = jnp.take_along_axis(log_probs, labels[..., None], axis=-1, mode="clip")[..., 0]
    return jnp.where((labels >= 0) & (labels < log_probs.shape[-1]), -true_log_prob, jnp.nan)


def label_smoothing(logits: ArrayLike, labels: ArrayLike, alpha: ArrayLike = 0.05) -> jax.Array:
    """Cross-entropy against the smoothed target `(1 - alpha) * one_hot + alpha / K`.

    A class whose logit is -inf is masked: it gets no share of `alpha`, and does not count towards K.
    See equations 2.2 and 4.12 of Pearce's thesis.

    >>> print(f"{label_smoothing(jnp.array([2.0, 0.0, 0.0]), 0, alpha=0.3):.5f}")
    0.63954

    Args:
      logits: unnormalised log probabilities, `[..., K]`.
      labels: integer class indices, `[...]`.
      alpha: the smoothing factor in [0, 1], a scalar or `[...]`. For per-class factors, pass `alpha[labels]`.

    Returns:
      The loss of each example, float32 `[...]`.
    """
    logits = _float32(logits)
    loss = cross_entropy(logits, labels)
    true_logit = jnp.take_along_axis(logits, _at_least_int32(labels)[..., None], axis=-1, mode="clip")[..., 0]
    alpha = _checked_strength(alpha, loss.shape)
    # Cross-entropy is logsumexp(logits) minus the target's average logit. Smoothing moves a share `alpha` of
    # that average from the true logit to the mean logit, and so adds `alpha` times their difference.
    mean_logit = logits.mean(-1, where=logits > _MASKED)
    # The `where` avoids 0 * inf = NaN when alpha is 0 and the true logit is -inf.
    return loss + jnp.where(alpha == 0, 0, alpha * (true_logit - mean_logit))


def focal(logits: ArrayLike, labels: ArrayLike, gamma: ArrayLike = 3.0) -> jax.Array:
    """Focal loss, `-(1 - p)^gamma * log p`, which down-weights easy examples and so lowers confidence.

    Args:
      logits: unnormalised log probabilities, `[..., K]`.
      labels: integer class indices, `[...]`.
      gamma: the focusing exponent, a scalar or `[...]`. 0 gives cross-entropy.

    Returns:
      The loss of each example, float32 `[...]`.
    """
    loss = cross_entropy(logits, labels)
    # p = exp(-loss), so `-expm1(-loss)` is 1 - p, and stays accurate when p is near 1.
    return jnp.maximum(-jnp.expm1(-loss), _TINY) ** _checked_strength(gamma, loss.shape) * loss


def inverse_focal(logits: ArrayLike, labels: ArrayLike, gamma: ArrayLike = 2.0) -> jax.Array:
    """Inverse focal loss, `-(1 + p)^gamma * log p`, which up-weights easy examples (Wang et al., 2021).

    Args:
      logits: unnormalised log probabilities, `[..., K]`.
      labels: integer class indices, `[...]`.
      gamma: the exponent, a scalar or `[...]`. 0 gives cross-entropy.

    Returns:
      The loss of each example, float32 `[...]`.
    """
    loss = cross_entropy(logits, labels)
    return (1 + jnp.exp(-loss)) ** _checked_strength(gamma, loss.shape) * loss  # p = exp(-loss).


def signed_focal(logits: ArrayLike, labels: ArrayLike, gamma: ArrayLike = 1.0) -> jax.Array:
    """Focal loss where `gamma >= 0`, and inverse focal loss with exponent `|gamma|` where `gamma < 0`.

    A controller that tunes this gamma can correct both overconfidence and underconfidence.

    Args:
      logits: unnormalised log probabilities, `[..., K]`.
      labels: integer class indices, `[...]`.
      gamma: the signed exponent, a scalar or `[...]`. 0 gives cross-entropy.

    Returns:
      The loss of each example, float32 `[...]`.
    """
    exponent = jnp.abs(gamma)
    return jnp.where(
        _float32(gamma) >= 0, focal(logits, labels, exponent), inverse_focal(logits, labels, exponent)
    )


def flsd(logits: ArrayLike, labels: ArrayLike) -> jax.Array:
    """Sample-dependent focal loss (FLSD-53): gamma is 5 where p < 0.2, else 3 (Mukhoti et al., 2020).

    Args:
      logits: unnormalised log probabilities, `[..., K]`.
      labels: integer class indices, `[...]`.

    Returns:
      The loss of each example, float32 `[...]`.
    """
    true_prob = jnp.exp(-cross_entropy(logits, labels))
    return focal(logits, labels, gamma=jnp.where(true_prob < 0.2, 5.0, 3.0))


def dual_focal(logits: ArrayLike, labels: ArrayLike, gamma: ArrayLike = 5.0) -> jax.Array:
    """Dual focal loss, `-(1 - p + q)^gamma * log p` (Tao et al., 2023).

    q is the largest class probability strictly below p, or 0 if there is none.

    Args:
      logits: unnormalised log probabilities, `[..., K]`.
      labels: integer class indices, `[...]`.
      gamma: the focusing exponent, a scalar or `[...]`. 0 gives cross-entropy.

    Returns:
      The loss of each example, float32 `[...]`.
    """
    loss = cross_entropy(logits, labels)
    log_probs = jax.nn.log_softmax(_float32(logits))
    q = jnp.where(log_probs < -loss[..., None], jnp.exp(log_probs), 0).max(-1)  # `-loss` is log p.
    one_minus_p = -jnp.expm1(-loss)  # Accurate when p is near 1.
    return jnp.maximum(one_minus_p + q, _TINY) ** _checked_strength(gamma, loss.shape) * loss


def adafocal(logits: ArrayLike, labels: ArrayLike, gammas: ArrayLike, edges: ArrayLike) -> jax.Array:
    """AdaFocal's loss: `signed_focal` with the gamma of the confidence bin of p (Ghosh et al., 2022).

    `controller.adafocal` updates `gammas` and `edges` after each epoch.

    Args:
      logits: unnormalised log probabilities, `[..., K]`.
      labels: integer class indices, `[...]`.
      gammas: the signed exponent of each of the M bins, `[M]`.
      edges: the bin edges in ascending order, `[M + 1]`. A bin includes its upper edge.

    Returns:
      The loss of each example, float32 `[...]`.
    """
    gammas, edges = _float32(gammas), _float32(edges)
    chex.assert_shape(edges, (gammas.size + 1,))
    true_prob = jnp.exp(-cross_entropy(logits, labels))
    # Counting the inner edges below p gives its bin, from 0 to M - 1.
    bins = jnp.searchsorted(edges[1:-1], true_prob, method="compare_all")
    return signed_focal(logits, labels, gammas[bins])


def logit_l1(logits: ArrayLike, labels: ArrayLike, weight: ArrayLike = 0.05) -> jax.Array:
    """Cross-entropy with an L1 penalty on the logits, `-log p + weight * mean_k |z_k|`.

    Args:
      logits: unnormalised log probabilities, `[..., K]`.
      labels: integer class indices, `[...]`.
      weight: the penalty's coefficient, a scalar or `[...]`.

    Returns:
      The loss of each example, float32 `[...]`.
    """
    logits = _float32(logits)
    loss = cross_entropy(logits, labels)
    return loss + _checked_strength(weight, loss.shape) * jnp.abs(logits).mean(-1, where=logits > _MASKED)


def mbls(logits: ArrayLike, labels: ArrayLike, margin: ArrayLike = 10.0, weight: float = 0.1) -> jax.Array:
    """Margin-based label smoothing, `-log p + weight * mean_k relu(max z - z_k - margin)` (Liu et al., 2022).

    Args:
      logits: unnormalised log probabilities, `[..., K]`.
      labels: integer class indices, `[...]`.
      margin: how far a logit may lie below the largest one without penalty, a scalar or `[...]`.
      weight: the penalty's coefficient.

    Returns:
      The loss of each example, float32 `[...]`.
    """
    logits = _float32(logits)
    loss = cross_entropy(logits, labels)
    penalised_below = logits.max(-1) - _checked_strength(margin, loss.shape)
    return loss + weight * jax.nn.relu(penalised_below[..., None] - logits).mean(-1, where=logits > _MASKED)


def along_batch(values: jax.Array, like: jax.Array) -> jax.Array:
    """Appends axes of size 1 to `values`, such as `[B]`, so that they broadcast against `like` `[B, ...]`."""
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))


def mixup(key: jax.Array, inputs: jax.Array, epsilon: ArrayLike) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Mixup: blends each input with a random partner from the same batch (equation 2.3).

    `mixed = lam * inputs + (1 - lam) * inputs[partners]`, where `lam ~ Beta(epsilon, epsilon)`.

    A scalar epsilon draws one lam for the whole batch. A per-example epsilon draws one lam per example and
    uses `max(lam, 1 - lam)`, so that each mixed input is dominated by the example whose class set the
    strength.

    Args:
      key: a PRNG key.
      inputs: the batch, `[B, ...]`.
      epsilon: the Beta distribution's parameter, a scalar or `[B]`. 0 or less leaves the inputs unchanged.

    Returns:
      `(mixed, partners, lam)`: the mixed inputs `[B, ...]`, each partner's index `[B]`, and the weight of the
      original example, shaped like `epsilon`. Train on
      `lam * loss(labels) + (1 - lam) * loss(labels[partners])`.
    """
    epsilon = _float32(epsilon)
    lam_key, partner_key = jax.random.split(key)
    concentration = jnp.maximum(epsilon, 1e-8)  # Beta needs a positive parameter.
    lam = jax.random.beta(lam_key, concentration, concentration, dtype=jnp.float32)
    if epsilon.ndim > 0:  # One for each example.
        lam = jnp.maximum(lam, 1 - lam)
    lam = jnp.where(epsilon <= 0, 1, lam)
    partners = jax.random.permutation(partner_key, len(inputs))
    input_weight = along_batch(lam, inputs)
    mixed = input_weight * inputs + (1 - input_weight) * inputs[partners]
    if jnp.issubdtype(inputs.dtype, jnp.floating):  # A blend of integers stays a float.
        mixed = mixed.astype(inputs.dtype)
    return mixed, partners, lam


def dropout(key: jax.Array, features: jax.Array, rate: ArrayLike) -> jax.Array:
    """Inverted dropout: zeroes features at random, and scales the rest by `1 / (1 - rate)` (equation 2.8).

    Args:
      key: a PRNG key.
      features: the activations, `[B, ...]`.
      rate: the probability of dropping a feature (equation 2.8 is written with the probability of keeping
        it), a scalar or `[B]`. A rate outside [0, 1] gives NaN.

    Returns:
      The features after dropout, with the same shape and dtype.
    """
    rate = along_batch(_float32(rate), features)
    kept = jax.random.uniform(key, features.shape, jnp.float32) >= rate
    scale = jnp.where(kept, 1 / jnp.maximum(1 - rate, _TINY), 0)
    return features * jnp.where((rate >= 0) & (rate <= 1), scale, jnp.nan).astype(features.dtype)
