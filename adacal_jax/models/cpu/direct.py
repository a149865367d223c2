"""Convolutions with few input channels or with stride 2, rearranged so that XLA runs them faster."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from adacal_jax.models import portable

_LAYOUT = ("NHWC", "HWIO", "NHWC")


@jax.custom_vjp
def first_conv(maps: jax.Array, kernel: jax.Array) -> jax.Array:
    """A 3×3 convolution for an input layer with few channels, as one fused sum of shifted copies."""
    _, height, width, channels = maps.shape
    # The barriers stop XLA from fusing the sum with the padding before it, or with the operations after it.
    padded = lax.optimization_barrier(jnp.pad(maps, [(0, 0), (1, 1), (1, 1), (0, 0)]))
    # Each term is one shifted channel [N, H, W, 1] times its weights [1, 1, 1, output channels].
    terms = [
        padded[:, row : row + height, column : column + width, channel, None]
        * kernel[None, None, None, row, column, channel]
        for row, column, channel in np.ndindex(3, 3, channels)
    ]
    return lax.optimization_barrier(functools.reduce(jnp.add, terms))


first_conv.defvjp(  # The gradient is that of the standard convolution.
    lambda maps, kernel: (first_conv(maps, kernel), (maps, kernel)),
    lambda saved, grad: jax.vjp(functools.partial(portable.conv, stride=1), *saved)[1](grad),
)


@jax.custom_vjp
def paired_conv(maps: jax.Array, kernel: jax.Array) -> jax.Array:
    """A 3×3 convolution that computes two adjacent columns at once, because XLA is slow with few channels.

    It runs at stride 2 along the width, with twice the D output channels: D for each column of a pair.
    """
    # Two adjacent outputs read four input columns. So the kernel is padded with zeros to 3×4: on the right
    # for the even output, and on the left for the odd one.
    shifted = [jnp.pad(kernel, [(0, 0), (shift, 1 - shift), (0, 0), (0, 0)]) for shift in (0, 1)]
    pairs = lax.conv_general_dilated(
        maps,
        jnp.concatenate(shifted, -1),
        window_strides=(1, 2),
        padding=[(1, 1), (1, 1)],
        dimension_numbers=_LAYOUT,
    )
    return pairs.reshape(*maps.shape[:3], -1)  # From [N, H, W / 2, 2 * D] to [N, H, W, D].


def _kernel_grad(maps: jax.Array, kernel: jax.Array, grad: jax.Array, stride: int) -> jax.Array:
    _, kernel_vjp = jax.vjp(functools.partial(portable.conv, maps, stride=stride), kernel)
    return kernel_vjp(grad)[0]


def _paired_backward(saved: tuple[jax.Array, jax.Array], grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the gradients of `paired_conv`, a 3×3 convolution, for its `maps` and its `kernel`."""
    maps, kernel = saved
    # The input's gradient convolves `grad` with the flipped kernel, its input and output channels swapped.
    return paired_conv(grad, kernel[::-1, ::-1].swapaxes(2, 3)), _kernel_grad(maps, kernel, grad, stride=1)


paired_conv.defvjp(lambda maps, kernel: (paired_conv(maps, kernel), (maps, kernel)), _paired_backward)


def _space_to_depth(maps: jax.Array) -> jax.Array:
    """Space-to-depth: rearranges `[N, H, W, C]` into `[N, H / 2, W / 2, 4 * C]`."""
    batch, height, width, channels = maps.shape
    blocks = maps.reshape(batch, height // 2, 2, width // 2, 2, channels).swapaxes(2, 3)
    return blocks.reshape(batch, height // 2, width // 2, 4 * channels)


def stem_conv(maps: jax.Array, kernel: jax.Array) -> jax.Array:
    """A 7×7 stride-2 convolution of an image, computed as a 4×4 stride-1 convolution on 16 channels."""
    _, height, width, channels = maps.shape
    # `_space_to_depth` turns each 2×2 block of pixels into one pixel with four times the channels. For that,
    # pad the image (beyond the convolution's 3) to even sides, the kernel to 8×8, and both to 4 channels.
    maps = jnp.pad(maps, [(0, 0), (3, 3 + height % 2), (3, 3 + width % 2), (0, 4 - channels)])
    # With its output channels first, the kernel is a batch of images, and is rearranged like `maps`.
    filters = jnp.pad(jnp.moveaxis(kernel, 3, 0), [(0, 0), (0, 1), (0, 1), (0, 4 - channels)])
    kernel = jnp.moveaxis(_space_to_depth(filters), 0, 3)
    return lax.conv_general_dilated(_space_to_depth(maps), kernel, (1, 1), "VALID", dimension_numbers=_LAYOUT)


@jax.custom_vjp
def strided_conv(maps: jax.Array, kernel: jax.Array) -> jax.Array:
    """A 3×3 stride-2 convolution with a custom gradient. Autodiff's would spend 3/4 of its work on zeros."""
    return portable.conv(maps, kernel, stride=2)


def _strided_backward(saved: tuple[jax.Array, jax.Array], grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the gradients of a 3×3 stride-2 convolution, for its `maps` and its `kernel`.

    That of `maps` is computed separately for even and odd rows and columns. Along one axis, the convolution
    is `y[i] = w[0] x[2i - 1] + w[1] x[2i] + w[2] x[2i + 1]`, so the gradients are:

        even positions:  dx[2i]     = w[1] dy[i]
        odd positions:   dx[2i + 1] = w[2] dy[i] + w[0] dy[i + 1]
    """
    maps, kernel = saved
    flipped = kernel[::-1, ::-1].swapaxes(2, 3)  # Taps in the order w[2], w[1], w[0], and channels out to in.

    def grad_for_parity(row_parity: int, column_parity: int) -> jax.Array:
        # The gradient of `maps[:, row_parity::2, column_parity::2]`, which is [N, H / 2, W / 2, C].
        # Along an axis, `[1::2]` gives even positions w[1], and `[0::2]` gives odd ones w[2] and w[0].
        sub_kernel = flipped[1 - row_parity :: 2, 1 - column_parity :: 2]
        padding = [(0, row_parity), (0, column_parity)]  # Odd positions read dy[i + 1], one past the end.
        return lax.conv_general_dilated(grad, sub_kernel, (1, 1), padding, dimension_numbers=_LAYOUT)

    # Interleave the four, like `maps_grad[:, r::2, c::2] = grad_for_parity(r, c)` but without a scatter.
    even_rows = jnp.concatenate([grad_for_parity(0, 0), grad_for_parity(0, 1)], axis=-1)
    odd_rows = jnp.concatenate([grad_for_parity(1, 0), grad_for_parity(1, 1)], axis=-1)
    # Stacking gives [N, H / 2, row parity, W / 2, column parity * C], which reshapes to [N, H, W, C].
    maps_grad = jnp.stack([even_rows, odd_rows], axis=2).reshape(
        len(grad), 2 * grad.shape[1], 2 * grad.shape[2], -1
    )
    # Cropped, if a side is odd.
    return maps_grad[:, : maps.shape[1], : maps.shape[2]], _kernel_grad(maps, kernel, grad, stride=2)


strided_conv.defvjp(lambda maps, kernel: (strided_conv(maps, kernel), (maps, kernel)), _strided_backward)
