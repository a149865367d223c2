"""Any backbone under our own head, and the table of the built-in ones."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from adacal_jax.models.backbones import MLP, VGG11, ImageNetResNet, ResNet, SmallCNN
from adacal_jax.models.layers import Backbone, dense
from adacal_jax.models.pretrained import ARCHITECTURES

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
        features = self.backbone(x, train=train).reshape(x.shape[0], -1).astype(jnp.float32)
        # Without "highest", a float32 product runs in bfloat16 on a TPU and in TF32 on a GPU.
        return dense(on_features(features), self.num_classes, "head", jnp.float32, "highest")


def build_backbone(name: str, width: int, precision: str, platform: str) -> Backbone:
    """A built-in backbone for `platform`, which gets the CPU forms only if it is "cpu"."""
    return MODELS[name](width=width, dtype=jnp.dtype(precision), cpu_forms=platform == "cpu")


def build_pretrained(architecture: str, image_size: int, precision: str, platform: str) -> Backbone:
    depths, bottleneck = ARCHITECTURES[architecture]
    return ImageNetResNet(
        dtype=jnp.dtype(precision),
        cpu_forms=platform == "cpu",
        depths=depths,
        bottleneck=bottleneck,
        image_size=image_size,
    )
