"""The built-in backbones. Each is called as `backbone(x, train=...)` and returns features. `ConvNorm` is a
convolution, batch norm and an optional max-pool, implemented by the platform's `conv_ops`. `Hidden()` is an
identity layer that marks where a regulariser, such as dropout, may change the activations.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from adacal_jax.models.layers import Backbone, ConvNorm, Hidden, dense


class SmallCNN(Backbone):
    """Three blocks of convolution, batch norm, ReLU and pooling."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = self.as_nhwc(x)
        for i in range(3):
            layer = ConvNorm(self.conv_ops, features=self.width * 2**i, pool=True, name=f"conv{i}")
            x = nn.relu(layer(Hidden()(x) if i > 0 else x, train))  # Regularisers act between the blocks.
        return x.reshape(x.shape[0], -1)


class VGG11(Backbone):
    """VGG11 with batch norm. Global average pooling at the end handles images larger than 32×32."""

    @property
    def feature_scale(self) -> float:
        """The initial scale of the last batch norm. Wide networks start smaller, to keep training stable.

        The more non-negative features the head reads, the sharper its loss. With 512 of them at scale 1, a
        learning rate of 0.1 makes the loss spike to 10, and the network takes epochs to recover.
        """
        return min(1.0, 16 / self.width)

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = self.as_nhwc(x)
        for i, width_multiple in enumerate((1, 2, 4, 4, 8, 8, 8, 8)):
            if i in (2, 4, 6):  # The first layers of the last three stages.
                x = Hidden()(x)  # An identity layer that marks where training may apply dropout or the like.
            layer = ConvNorm(
                self.conv_ops,
                features=self.width * width_multiple,
                pool=i in (0, 1, 3, 5, 7),  # The last layers of VGG's five stages.
                # The last layer feeds the classifier head, whose loss spikes if its inputs start too large.
                initial_norm_scale=self.feature_scale if i == 7 else 1.0,
                name=f"conv{i}",
            )
            x = nn.relu(layer(x, train))
        return x.mean((1, 2), dtype=jnp.float32)


class ResNet(Backbone):
    """A ResNet for small images: a 3×3 stem and no max-pool."""

    depths: tuple[int, ...] = (2, 2, 2, 2)
    bottleneck: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = self._stem(self.as_nhwc(x), train)
        for stage, depth in enumerate(self.depths):
            x = Hidden()(x) if stage > 0 else x  # Regularisers act between the stages.
            for i in range(depth):
                # Each stage after the first doubles the channels, and its first block halves the resolution.
                stride = 2 if stage > 0 and i == 0 else 1
                x = self._block(
                    x, train, width=self.width * 2**stage, stride=stride, name=f"block{stage}_{i}"
                )
        return x.mean((1, 2), dtype=jnp.float32)

    @nn.nowrap
    def _stem(self, x: jax.Array, train: bool) -> jax.Array:
        return nn.relu(ConvNorm(self.conv_ops, self.width, name="stem")(x, train))

    @nn.nowrap
    def _block(self, x: jax.Array, train: bool, width: int, stride: int, name: str) -> jax.Array:
        """A residual block: two 3×3 convolutions, or a bottleneck of 1×1, 3×3 and 1×1."""
        layers = [(width, 3, stride), (width, 3, 1)]  # Output channels, kernel size and stride.
        if self.bottleneck:
            layers = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        branch = x
        for i, (features, kernel_size, layer_stride) in enumerate(layers):
            layer = ConvNorm(self.conv_ops, features, kernel_size, layer_stride, name=f"{name}_conv{i}")
            branch = layer(nn.relu(branch) if i > 0 else branch, train)
        if stride > 1 or x.shape != branch.shape:  # Project the shortcut to the branch's shape.
            x = ConvNorm(
                self.conv_ops, branch.shape[-1], kernel_size=1, stride=stride, name=f"{name}_shortcut"
            )(x, train)
        return nn.relu(x + branch)


class ImageNetResNet(ResNet):
    """timm's ResNet, with a 7×7 stride-2 stem and a max-pool. It resizes inputs to `image_size`."""

    image_size: int = 224

    @nn.nowrap
    def _stem(self, x: jax.Array, train: bool) -> jax.Array:
        if x.shape[1:3] != (self.image_size,) * 2:
            x = jax.image.resize(x, (x.shape[0], self.image_size, self.image_size, x.shape[3]), "bilinear")
        stem = ConvNorm(
            self.conv_ops, self.width, kernel_size=7, stride=2, pool=True, pool_window=3, name="stem"
        )
        return nn.relu(stem(x, train))


class Features(nn.Module):
    """The identity. It replaces a frozen backbone when the inputs are its precomputed features."""

    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        return x


class MLP(Backbone):
    """Two dense layers with ReLU, for tabular data."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = x.reshape(x.shape[0], -1)
        x = nn.relu(dense(x, self.width, "dense0", self.dtype))
        return nn.relu(dense(Hidden()(x), self.width, "dense1", self.dtype))
