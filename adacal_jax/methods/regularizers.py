"""The regularisers: hooks that change the batch, the activations or the loss, given a strength."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from chex import ArrayTree

from adacal_jax import losses, mixing
from adacal_jax.controller.lag_model import LINEAR, Scale, linear_scale
from adacal_jax.metrics.bins import equal_width_edges

ADAFOCAL_BINS = 15


class Batch(NamedTuple):
    """A training batch in which each example has J weighted labels. J is 1, and each mixing step doubles it.

    Attributes:
      inputs: the standardised inputs, `[B, ...]`.
      labels: integer class indices, `[J, B]`.
      weights: the weight of each label's loss, `[J, B]`.
    """

    inputs: jax.Array
    labels: jax.Array
    weights: jax.Array


def _unchanged(key: jax.Array, value: ArrayTree, strength: ArrayTree) -> ArrayTree:
    return value


@dataclasses.dataclass(frozen=True)
class Regularizer:
    """A regulariser that lowers confidence, with an adjustable strength. Set only the hooks that it needs.

    Attributes:
      name: identifies the kind of regulariser. Two with the same name cannot be combined.
      default: the default initial strength, or None if it has no strength.
      bounds: the allowed `(low, high)` range of the strength.
      per_class: whether to keep one strength per class. The hooks then get `strength[labels]`, `[B]`.
      on_batch: `(key, Batch, strength) -> Batch`, applied before the forward pass.
      on_features: `(key, features [B, F], strength) -> features`, applied before the last layer.
      loss: `(logits [B, K], labels [B], strength) -> [B]`, used in place of cross-entropy.
      adapt_rate: the default step size of equation 4.4, in this strength's units.
      scale: how the strength affects confidence, for the `auto` and `forecast` controllers.
      expand: `(initial strength, num_classes) -> pytree`, for a strength that consists of several arrays.
      on_hidden: `(key, activations, strength) -> activations`, applied between a built-in backbone's stages.
      shifts_images: whether it shifts images itself, so that `augment=crop_flip` only needs to flip them.
      needs_images: whether it works only on images, and not on tabular data.
    """

    name: str
    default: float | None = None
    bounds: tuple[float, float] = (0.0, math.inf)
    per_class: bool = False
    on_batch: Callable[[jax.Array, Batch, ArrayTree], Batch] = _unchanged
    on_features: Callable[[jax.Array, jax.Array, ArrayTree], jax.Array] = _unchanged
    loss: Callable[[jax.Array, jax.Array, ArrayTree], jax.Array] = lambda z, y, strength: (
        losses.cross_entropy(z, y)
    )
    adapt_rate: float = 0.5
    scale: Scale = LINEAR
    expand: Callable[[float, int], ArrayTree] | None = None
    on_hidden: Callable[[jax.Array, jax.Array, ArrayTree], jax.Array] = _unchanged
    needs_images: bool = False
    shifts_images: bool = False

    def init(self, value: float | None, num_classes: int) -> ArrayTree:
        """Builds the initial strength.

        Args:
          value: the initial value, or None to use `default` (0 if that is None too).
          num_classes: the number of classes, K.

        Returns:
          A float32 scalar, or `[K]` with `per_class`, or the pytree that `expand` builds.
        """
        value = (self.default or 0.0) if value is None else value
        if self.expand is not None:
            return jax.tree.map(lambda x: jnp.array(x, jnp.float32), self.expand(value, num_classes))
        return jnp.full((num_classes,) if self.per_class else (), value, jnp.float32)

    def for_examples(self, strength: ArrayTree, labels: jax.Array) -> ArrayTree:
        """Selects the strength that the hooks get for a batch.

        Args:
          strength: the current strength, with the structure that `init` returns.
          labels: the batch's training labels, `[B]`.

        Returns:
          `strength[labels]` with `per_class` (equation 4.12), and otherwise `strength` itself.
        """
        return strength[labels] if self.per_class else strength

    def by_class(self) -> "Regularizer":
        """Returns a copy of this regulariser that keeps one strength per class."""
        return dataclasses.replace(self, per_class=True)


def _mixed(mixer: Callable, key: jax.Array, batch: Batch, strength: jax.Array) -> Batch:
    """Mixes the inputs with `mixer`, and appends the partners' labels with weight `1 - lam`.

    Each of the B examples has J weighted labels, so labels and weights go from `[J, B]` to `[2 J, B]`.
    """
    # Example i keeps a share `lam` of itself, and takes the rest from example `partners[i]`.
    inputs, partners, lam = mixer(key, batch.inputs, strength)
    lam = jnp.broadcast_to(lam, batch.weights.shape)
    return Batch(
        inputs=inputs,
        labels=jnp.concatenate([batch.labels, batch.labels[:, partners]]),
        weights=jnp.concatenate([lam * batch.weights, (1 - lam) * batch.weights[:, partners]]),
    )


def _augmix(key: jax.Array, batch: Batch, share: jax.Array) -> Batch:
    return batch._replace(inputs=mixing.augmix(key, batch.inputs, share))


def _log_scale(slope: float, unit: float) -> Scale:
    """Returns the `Scale` with `natural = slope * log(1 + strength / unit)`."""
    return Scale(lambda s: slope * jnp.log1p(s / unit), lambda natural: unit * jnp.expm1(natural / slope))


NONE = Regularizer("none")
LABEL_SMOOTHING = Regularizer("ls", 0.05, (0.0, 1.0), loss=losses.label_smoothing)
MIXUP = Regularizer(
    "mixup", 0.2, on_batch=functools.partial(_mixed, losses.mixup), scale=_log_scale(0.25, 0.5)
)
DROPOUT = Regularizer("dropout", 0.2, (0.0, 0.995), on_features=losses.dropout, scale=_log_scale(-0.05, -1.0))
CUTMIX = dataclasses.replace(
    MIXUP, name="cutmix", on_batch=functools.partial(_mixed, mixing.cutmix), needs_images=True
)
MIX = Regularizer(
    "mix", 0.12, (0.0, 0.4), on_batch=functools.partial(_mixed, mixing.mix), scale=linear_scale(0.7)
)
TRIVIAL_MIX = Regularizer(
    "trivial_mix", 0.5, (0.0, 1.5), on_batch=functools.partial(_mixed, mixing.trivial_mix), shifts_images=True
)
AUGMIX = Regularizer(
    "augmix", 0.5, (0.0, 1.0), on_batch=_augmix, adapt_rate=2.0, scale=linear_scale(0.1), needs_images=True
)
DEEP_DROPOUT = Regularizer(
    "deep_dropout",
    0.1,
    (0.0, 0.7),
    on_features=losses.dropout,
    on_hidden=losses.dropout,
    scale=linear_scale(0.7),
)
# The strength is label smoothing's alpha. Dropout, fixed at its default rate, does part of the regularising.
SMOOTHING_OVER_DROPOUT = dataclasses.replace(
    LABEL_SMOOTHING, on_features=lambda key, features, _: losses.dropout(key, features, 0.2)
)
LOGIT_L1 = Regularizer("logit_l1", 0.05, loss=losses.logit_l1)
MBLS = Regularizer("mbls", 10.0, loss=losses.mbls)

FOCAL = Regularizer("focal", 3.0, loss=losses.focal, adapt_rate=10.0, scale=linear_scale(0.04))
SIGNED_FOCAL = dataclasses.replace(FOCAL, default=1.0, bounds=(-2.0, 20.0), loss=losses.signed_focal)
DUAL_FOCAL = dataclasses.replace(FOCAL, default=5.0, loss=losses.dual_focal)
INVERSE_FOCAL = Regularizer("focal", 2.0, loss=losses.inverse_focal)
FLSD = Regularizer("focal", loss=lambda logits, labels, _: losses.flsd(logits, labels))
ADAFOCAL = dataclasses.replace(
    SIGNED_FOCAL,
    loss=lambda logits, labels, s: losses.adafocal(logits, labels, s["gamma"], s["edges"]),
    expand=lambda gamma, _: {
        "gamma": jnp.full(ADAFOCAL_BINS, gamma),
        "edges": equal_width_edges(ADAFOCAL_BINS),
    },
)
