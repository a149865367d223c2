"""Convolution and pooling of `[N, H, W, C]` feature maps with JAX's standard ops, used on GPUs and TPUs."""

import flax.linen as nn
import jax
from jax import lax


def conv(maps: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """Convolves `maps` with a square `kernel` `[k, k, C, D]`, padding every side with `k // 2` zeros."""
    padding = [(kernel.shape[0] // 2,) * 2] * 2  # Explicit, as "SAME" pads unevenly at stride 2.
    return lax.conv_general_dilated(
        maps, kernel, (stride,) * 2, padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def affine(maps: jax.Array, scale: jax.Array, shift: jax.Array) -> jax.Array:
    """Returns `maps * scale + shift` in the dtype of `maps`, for per-channel `scale` and `shift` `[C]`."""
    return (maps * scale[None, None, None] + shift[None, None, None]).astype(maps.dtype)


def affine_pool(maps: jax.Array, scale: jax.Array, shift: jax.Array, window: int = 2) -> jax.Array:
    """Applies `affine`, then a max-pool of stride 2 whose `window` is 2 (unpadded) or 3 (padded by 1)."""
    pad = window - 2
    return nn.max_pool(affine(maps, scale, shift), (window, window), strides=(2, 2), padding=[(pad, pad)] * 2)
