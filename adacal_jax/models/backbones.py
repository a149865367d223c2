"""The built-in backbones. Each is called as `backbone(x, train=...)` and returns features."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from adacal_jax.models.layers import Backbone, ConvNorm, Hidden, dense


class SmallCNN(Backbone):
    """Three blocks of convolution, batch norm, ReLU and pooling."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = self.as_maps(x)
        for i in range(3):
            x = nn.relu(
                ConvNorm(self.forms, self.width << i, pool=True, name=f"conv{i}")(
                    Hidden()(x) if i else x, train
                )
            )
        return x.reshape(x.shape[0], -1)


class VGG11(Backbone):
    """VGG11 with batch norm. Global average pooling at the end handles images larger than 32×32."""

    @property
    def feature_scale(self) -> float:
        """The initial scale of the last batch norm.

        The features are all non-negative, so the curvature of the loss in the head's weights grows with their
        number. With 512 features at scale 1, a learning rate of 0.1 makes the loss spike to 10, and the
        network takes epochs to recover.
        """
        return min(1.0, 16 / self.width)

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = self.as_maps(x)
        for i, multiple in enumerate((1, 2, 4, 4, 8, 8, 8, 8)):
            pool = i in (0, 1, 3, 5, 7)
            scale = self.feature_scale if i == 7 else 1.0
            layer = ConvNorm(self.forms, self.width * multiple, pool=pool, first_scale=scale, name=f"conv{i}")
            x = nn.relu(layer(Hidden()(x) if i in (2, 4, 6) else x, train))
        return x.mean((1, 2), dtype=jnp.float32)


class ResNet(Backbone):
    """A ResNet for small images: a 3×3 stem and no max-pool."""

    depths: tuple[int, ...] = (2, 2, 2, 2)
    bottleneck: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = self._stem(self.as_maps(x), train)
        for stage, depth in enumerate(self.depths):
            x = Hidden()(x) if stage else x
            for i in range(depth):
                x = self._block(
                    x, train, self.width << stage, 2 if stage and not i else 1, f"block{stage}_{i}"
                )
        return x.mean((1, 2), dtype=jnp.float32)

    @nn.nowrap
    def _stem(self, x: jax.Array, train: bool) -> jax.Array:
        return nn.relu(ConvNorm(self.forms, self.width, name="stem")(x, train))

    @nn.nowrap
    def _block(self, x: jax.Array, train: bool, width: int, stride: int, name: str) -> jax.Array:
        layers = [(width, 3, stride), (width, 3, 1)]
        if self.bottleneck:
            layers = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        y = x
        for i, layer in enumerate(layers):
            y = ConvNorm(self.forms, *layer, name=f"{name}_conv{i}")(nn.relu(y) if i else y, train)
        if stride > 1 or x.shape != y.shape:
            x = ConvNorm(self.forms, y.shape[-1], 1, stride, name=f"{name}_shortcut")(x, train)
        return nn.relu(x + y)


class ImageNetResNet(ResNet):
    """timm's ResNet, with a 7×7 stride-2 stem and a max-pool. It resizes inputs to `image_size`."""

    image_size: int = 224

    @nn.nowrap
    def _stem(self, x: jax.Array, train: bool) -> jax.Array:
        if x.shape[1:3] != (self.image_size,) * 2:
            x = jax.image.resize(x, (x.shape[0], self.image_size, self.image_size, x.shape[3]), "bilinear")
        return nn.relu(ConvNorm(self.forms, self.width, 7, 2, pool=True, window=3, name="stem")(x, train))


class Features(nn.Module):
    """The identity. It replaces a frozen backbone when the inputs are its precomputed features."""

    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        return x


class MLP(Backbone):
    """Two dense layers with ReLU, for tabular data."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = x.reshape(x.shape[0], -1)
        for i in range(2):
            x = nn.relu(dense(Hidden()(x) if i else x, self.width, f"dense{i}", self.dtype))
        return x
