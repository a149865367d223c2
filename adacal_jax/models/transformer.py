"""One transformer encoder, for images (ViT, DINOv2) and for text (BERT and its relatives)."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from adacal_jax.models.layers import Hidden


class Encoder(NamedTuple):
    """The shape of a transformer, as its checkpoint describes it.

    Attributes:
      positions: the number of position embeddings.
      patch_size: the side of an image patch, or 0 for text.
      pooling: "first" (the class token), "mean", or "first_and_mean" (the class token and the mean patch).
      layer_scale: whether each residual branch has a learned scale, as in DINOv2.
      unit_length: whether the pooled features are L2-normalised.
    """

    width: int
    depth: int
    heads: int
    mlp_width: int
    epsilon: float
    positions: int
    pooling: str
    patch_size: int = 0
    layer_scale: bool = False
    unit_length: bool = False
    dropout: float = 0.0


def _gelu(x: jax.Array) -> jax.Array:
    """The exact GELU. `jax.nn.gelu` uses erfc, which is slower on a CPU."""
    return x * (0.5 + 0.5 * jax.lax.erf(x * 0.5**0.5))


class Block(nn.Module):
    """Self-attention and an MLP. Image models normalise before each of them, and text models after."""

    encoder: Encoder
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array | None, train: bool) -> jax.Array:
        """Transforms tokens `[B, L, width]`. `mask` `[B, L]` is 0 for padding, and None for images."""
        encoder = self.encoder
        batch, length, width = x.shape
        is_pre_norm = encoder.patch_size > 0  # Only image models have patches.

        def dense(name: str, features: int, x: jax.Array) -> jax.Array:
            return nn.Dense(features, dtype=self.dtype, name=name)(x)

        def attention(x: jax.Array) -> jax.Array:
            # `x` has a row for each token, `[B * L, width]`, and so has the result.
            projected = dense("query_key_value", 3 * width, x).reshape(batch, length, 3, encoder.heads, -1)
            query, key, value = projected.transpose(2, 0, 3, 1, 4)  # Each is [B, heads, L, head width].
            # Scaled dot-product attention, with the softmax in float32.
            scores = jnp.einsum("bhqd,bhkd->bhqk", query * query.shape[-1] ** -0.5, key).astype(jnp.float32)
            if mask is not None:
                scores += jnp.log(mask)[:, None, None]  # Weights each key by its mask: padding gets -inf.
            attended = jnp.einsum("bhqk,bhkd->bhqd", jax.nn.softmax(scores).astype(x.dtype), value)
            return dense("attention_output", width, attended.transpose(0, 2, 1, 3).reshape(-1, width))

        def mlp(x: jax.Array) -> jax.Array:
            return dense("mlp_output", width, _gelu(dense("mlp_input", encoder.mlp_width, x)))

        x = x.reshape(-1, width)  # One row for each token.
        for name, branch in (("attention", attention), ("mlp", mlp)):
            norm = nn.LayerNorm(encoder.epsilon, self.dtype, use_fast_variance=False, name=f"{name}_norm")
            update = branch(norm(x) if is_pre_norm else x)
            if encoder.layer_scale:
                update *= self.param(f"{name}_scale", nn.initializers.ones, (width,)).astype(self.dtype)[None]
            x += nn.Dropout(encoder.dropout, deterministic=not train)(update)
            x = x if is_pre_norm else norm(x)
        return x.reshape(batch, length, width)


def bicubic_matrix(old: int, new: int) -> np.ndarray:
    """Returns the `[new, old]` matrix that resizes `old` pixels to `new` by PyTorch's bicubic interpolation.

    `jax.image.resize` uses a different cubic kernel, so its result would not match.
    """
    centres = (np.arange(new) + 0.5) * old / new - 0.5  # Of the new pixels, in the old pixels' coordinates.
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)  # The four old pixels around each.
    distance = np.abs(taps - centres[:, None])
    a = -0.75  # Keys' cubic convolution kernel, with PyTorch's parameter.
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    weights = np.where(distance <= 1, near, far)
    one_hot_taps = np.eye(old)[taps.clip(0, old - 1).astype(int)]  # Taps beyond the edge repeat its pixel.
    # `[new, 4]` weights and `[new, 4, old]` one-hot taps: add each weight to the column of its old pixel.
    return np.einsum("nt,nto->no", weights, one_hot_taps).astype(np.float32)


class Transformer(nn.Module):
    """Maps a batch to pooled features.

    Images are `[B, H, W, 3]`, and are resized to `image_size`. Texts are `[B, L * (width + 1)]`: each token's
    word embedding, and then its weight, which is 0 for padding (see `data.images.augment.standardize`).
    """

    encoder: Encoder
    image_size: int = 0
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        config = self.encoder
        is_image = config.patch_size > 0
        position_embeddings = self.param("positions", nn.initializers.zeros, (config.positions, config.width))
        # Text is normalised before the blocks, and images after them.
        norm = nn.LayerNorm(config.epsilon, self.dtype, use_fast_variance=False, name="norm")
        if is_image:
            x, mask = self._patches(x, position_embeddings).astype(self.dtype), None
        else:
            # Text arrives already embedded. Each token is its embedding, followed by its mask (0 if padding).
            x = x.reshape(x.shape[0], -1, config.width + 1)
            embeddings, mask = x[..., :-1], x[..., -1]
            # Mixup may blend a token with padding, which shrinks its embedding and its mask by one factor.
            embeddings = embeddings / jnp.maximum(mask, 1e-9)[..., None]
            x = norm(embeddings + position_embeddings[None, : x.shape[1]])
        for layer in range(config.depth):
            # `Hidden` is an identity layer, at which a regulariser may change the activations.
            x = Block(config, self.dtype, name=f"block{layer}")(Hidden()(x) if layer > 0 else x, mask, train)
        return self._pooled((norm(x) if is_image else x).astype(jnp.float32), mask)

    @nn.nowrap
    def _patches(self, images: jax.Array, positions: jax.Array) -> jax.Array:
        """Returns the class token and the embedded patches, with position embeddings for this image size."""
        batch, width = images.shape[0], self.encoder.width
        image_size, patch_size = self.image_size, self.encoder.patch_size
        if images.shape[1:3] != (image_size, image_size):
            images = jax.image.resize(images, (batch, image_size, image_size, 3), "bicubic")
        # Cut the image into a grid of `side` by `side` flattened patches. Leftover pixels are dropped.
        side = image_size // patch_size
        cropped = images[:, : side * patch_size, : side * patch_size]
        # The axes are [batch, patch's row, row in it, patch's column, that row's pixels and channels].
        patches = cropped.reshape(batch, side, patch_size, side, patch_size * 3)
        patches = patches.transpose(0, 1, 3, 2, 4).reshape(batch, side * side, -1)
        # Position 0 is the class token's. The others form the grid of pretraining, which is resized to ours.
        trained_side = round((len(positions) - 1) ** 0.5)
        resize = bicubic_matrix(trained_side, side)  # `[side, trained_side]`, for the rows and the columns.
        trained_grid = positions[1:].reshape(trained_side, trained_side, width)
        grid = jnp.einsum("ya,xb,abd->yxd", resize, resize, trained_grid, precision="highest")
        tokens = nn.Dense(width, dtype=self.dtype, name="patches")(patches) + grid.reshape(1, -1, width)
        class_token = self.param("class_token", nn.initializers.zeros, (width,)) + positions[0]
        return jnp.concatenate([jnp.broadcast_to(class_token, (batch, 1, width)), tokens], 1)

    @nn.nowrap
    def _pooled(self, tokens: jax.Array, mask: jax.Array | None) -> jax.Array:
        """Reduces tokens `[B, L, width]` to one feature vector per example, as `encoder.pooling` says."""
        if self.encoder.pooling == "first":
            features = tokens[:, 0]
        elif mask is None:  # "first_and_mean", for images.
            features = jnp.concatenate([tokens[:, 0], tokens[:, 1:].mean(1)], 1)
        else:  # "mean", over a text's tokens without the padding.
            features = (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)
        if self.encoder.unit_length:
            features /= jnp.linalg.norm(features, axis=1, keepdims=True)
        return features
