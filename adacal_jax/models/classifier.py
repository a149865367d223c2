"""The classifier (a backbone and a linear head), and the registry of built-in backbones."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from adacal_jax.models.backbones import MLP, VGG11, ResNet, SmallCNN
from adacal_jax.models.layers import Backbone, dense

MODELS: dict[str, Callable[..., Backbone]] = {
    "vgg11": VGG11,
    "resnet50": functools.partial(ResNet, depths=(3, 4, 6, 3), bottleneck=True),
    "resnet18": ResNet,
    "small_cnn": SmallCNN,
    "mlp": MLP,
}


class Classifier(nn.Module):
    """A backbone followed by a float32 linear head. `on_features` transforms the features in between."""

    backbone: nn.Module
    num_classes: int

    @nn.compact
    def __call__(
        self, x: jax.Array, train: bool, on_features: Callable[[jax.Array], jax.Array] = lambda f: f
    ) -> jax.Array:
        features = self.backbone(x, train=train).reshape(x.shape[0], -1).astype(jnp.float32)
        # Without "highest", a float32 product runs in bfloat16 on a TPU and in TF32 on a GPU.
        return dense(on_features(features), self.num_classes, "head", jnp.float32, precision="highest")


def build_backbone(name: str, width: int, precision: str, platform: str) -> Backbone:
    """Builds a built-in backbone, without weights.

    Args:
      name: a key of `MODELS`.
      width: the number of channels in the first layer.
      precision: the dtype of the activations, "float32" or "bfloat16".
      platform: a JAX platform name. "cpu" selects convolutions that are faster on a CPU.

    Returns:
      A Flax module that maps inputs to features.
    """
    return MODELS[name](width=width, dtype=jnp.dtype(precision), cpu_forms=platform == "cpu")
