"""The image operations as JAX has them, on `[N, H, W, C]`. GPUs and TPUs run these."""

import flax.linen as nn
import jax
from jax import lax


def conv(maps: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    padding = [(kernel.shape[0] // 2,) * 2] * 2  # Explicit, as "SAME" pads unevenly at stride 2.
    return lax.conv_general_dilated(
        maps, kernel, (stride,) * 2, padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def affine(maps: jax.Array, scale: jax.Array, shift: jax.Array) -> jax.Array:
    return (maps * scale[None, None, None] + shift[None, None, None]).astype(maps.dtype)


def affine_pool(maps: jax.Array, scale: jax.Array, shift: jax.Array, window: int = 2) -> jax.Array:
    """`affine`, then a max-pool of stride 2, over a window of 2×2 or 3×3."""
    return nn.max_pool(affine(maps, scale, shift), (window, window), (2, 2), [(window - 2,) * 2] * 2)
