"""Max-pools that save each window's argmax, so that the backward pass does not have to search for it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from adacal_jax.models import portable


def _pool_forward(maps: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the maximum of each 2×2 window, and its first position there (0 to 3, row by row)."""
    # The axes are [batch, window's row, row in it, window's column, column in it, channel].
    windows = maps.reshape(len(maps), maps.shape[1] // 2, 2, maps.shape[2] // 2, 2, -1)
    corners = [windows[:, :, row, :, column] for row, column in np.ndindex(2, 2)]
    best = jnp.maximum(jnp.maximum(corners[0], corners[1]), jnp.maximum(corners[2], corners[3]))
    argmax = jnp.where(
        corners[0] == best, 0, jnp.where(corners[1] == best, 1, jnp.where(corners[2] == best, 2, 3))
    )
    return best, argmax.astype(jnp.int8)


def _pool_backward(argmax: jax.Array, grad: jax.Array) -> tuple[jax.Array]:
    """Routes each 2×2 window's gradient to its argmax. The other three positions get 0."""
    # Without the barrier, XLA recomputes the argmax and `grad` for each of the window's four positions.
    argmax, grad = lax.optimization_barrier((argmax, grad))
    # The axes are [batch, window's row, row in it, window's column, column in it, channel].
    corner = np.arange(4, dtype=np.int8).reshape(1, 1, 2, 1, 2, 1)
    spread = jnp.where(argmax[:, :, None, :, None] == corner, grad[:, :, None, :, None], 0)
    return (spread.reshape(len(grad), 2 * grad.shape[1], 2 * grad.shape[2], -1),)


@jax.custom_vjp
def _pool(maps: jax.Array) -> jax.Array:
    return _pool_forward(maps)[0]  # The maxima, without their positions.


_pool.defvjp(_pool_forward, _pool_backward)


def _overlapping_forward(maps: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the maximum of each 3×3 window of stride 2, and its position there (0 to 8, row by row)."""
    height, width = maps.shape[1:3]
    # The sides are even, so no window reaches past the bottom or the right edge.
    padded = jnp.pad(maps, [(0, 0), (1, 0), (1, 0), (0, 0)], constant_values=-jnp.inf)
    # Each of these nine arrays holds one position of all the windows.
    candidates = [
        padded[:, row : row + height - 1 : 2, column : column + width - 1 : 2]
        for row, column in np.ndindex(3, 3)
    ]
    best = functools.reduce(jnp.maximum, candidates)
    argmax = jnp.zeros(best.shape, jnp.int8)
    for index in reversed(range(9)):  # In reverse, so that the first of tied positions wins.
        argmax = jnp.where(candidates[index] == best, index, argmax)
    return best, argmax


def _overlapping_backward(argmax: jax.Array, grad: jax.Array) -> tuple[jax.Array]:
    """Routes each window's gradient to its argmax, for 3×3 windows of stride 2.

    The windows overlap, so a pixel sums the gradients of all the windows whose maximum it is. To avoid a
    scatter, the input is cut into 2×2 blocks, and each looks up the four windows that overlap it.
    `argmax` numbers a window's pixels like this, where the brackets mark the window's own block:

        0  1  2
        3 [4  5]
        6 [7  8]
    """
    batch, out_height, out_width, channels = grad.shape
    bottom_and_right = [(0, 0), (0, 1), (0, 1), (0, 0)]  # Gives the last blocks next windows, of gradient 0.
    # The barrier makes XLA compute these two once, instead of fusing them into each use.
    argmax, grad = lax.optimization_barrier(
        (jnp.pad(argmax, bottom_and_right), jnp.pad(grad, bottom_and_right))
    )
    # The block's pixels as numbered by each window that it overlaps. -1 is outside, and matches no argmax.
    positions_by_offset = {
        (0, 0): [[4, 5], [7, 8]],  # Its own window.
        (0, 1): [[-1, 3], [-1, 6]],  # The window to the right.
        (1, 0): [[-1, -1], [1, 2]],  # The window below.
        (1, 1): [[-1, -1], [-1, 0]],  # The window below and to the right.
    }
    terms = []  # Their axes are [batch, block's row, row in it, block's column, column in it, channel].
    for (down, right), positions in positions_by_offset.items():
        # Each block's window at this offset, broadcast over the block's 2×2 pixels.
        window = np.s_[:, down : down + out_height, np.newaxis, right : right + out_width, np.newaxis, :]
        is_maximum = argmax[window] == np.array(positions, np.int8).reshape(1, 1, 2, 1, 2, 1)
        terms.append(jnp.where(is_maximum, grad[window], 0))
    return (functools.reduce(jnp.add, terms).reshape(batch, 2 * out_height, 2 * out_width, channels),)


@jax.custom_vjp
def _overlapping_pool(maps: jax.Array) -> jax.Array:
    return _overlapping_forward(maps)[0]  # The maxima, without their positions.


_overlapping_pool.defvjp(_overlapping_forward, _overlapping_backward)


def affine_pool(maps: jax.Array, scale: jax.Array, shift: jax.Array, window: int = 2) -> jax.Array:
    """Computes `max_pool(maps * scale + shift)` by pooling first, so that a quarter of the values are scaled.

    The order matters only where `scale` is negative. Those channels use `x * scale = (-x) * (-scale)`.
    """
    height, width = maps.shape[1:3]
    sign = jnp.where(scale < 0, -1, 1).astype(maps.dtype)
    if window == 2:  # An odd last row or column is in no window.
        pooled = _pool(maps[:, : height // 2 * 2, : width // 2 * 2] * sign[None, None, None])
    else:  # The 3×3 pool needs even sides. Padding of -inf is never a window's maximum.
        to_even = [(0, 0), (0, height % 2), (0, width % 2), (0, 0)]
        pooled = _overlapping_pool(jnp.pad(maps * sign[None, None, None], to_even, constant_values=-jnp.inf))
    return portable.affine(pooled, scale * sign, shift)
