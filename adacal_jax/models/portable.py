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


def affine_pool(maps: jax.Array, scale: jax.Array, shift: jax.Array) -> jax.Array:
    """`affine`, then a 2×2 max-pool."""
    return nn.max_pool(affine(maps, scale, shift), (2, 2), (2, 2))


def stem_pool(maps: jax.Array) -> jax.Array:
    """A 3×3 max-pool of stride 2."""
    return nn.max_pool(maps, (3, 3), (2, 2), [(1, 1), (1, 1)])
