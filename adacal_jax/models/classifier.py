"""Any backbone under our own head, and the table of the built-in ones."""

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
    """A backbone and one float32 linear layer. `on_features` acts between them."""

    backbone: nn.Module
    num_classes: int

    @nn.compact
    def __call__(
        self, x: jax.Array, train: bool, on_features: Callable[[jax.Array], jax.Array] = lambda f: f
    ) -> jax.Array:
        features = self.backbone(x, train=train).reshape(len(x), -1).astype(jnp.float32)
        return dense(on_features(features), self.num_classes, "head")


def build_backbone(name: str, width: int, precision: str, platform: str) -> Backbone:
    """A built-in backbone for `platform`, which gets the CPU forms only if it is "cpu"."""
    return MODELS[name](width=width, dtype=jnp.dtype(precision), cpu_forms=platform == "cpu")
