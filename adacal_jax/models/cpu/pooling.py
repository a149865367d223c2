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
    scatter, the input is cut into 2×2 blocks. Window (i, j) is block (i, j), plus the row above it and the
    column to its left. So block (i, j) overlaps the four windows (i + down, j + right), for offsets of 0
    or 1. `argmax` numbers a window's pixels from 0 to 8, row by row.
    """
    batch, out_height, out_width, channels = grad.shape
    # Append a row and a column of windows with zero gradient, so that i + 1 and j + 1 always exist.
    padding = [(0, 0), (0, 1), (0, 1), (0, 0)]
    # The barrier makes XLA compute these two once, instead of fusing them into each use.
    argmax, grad = lax.optimization_barrier((jnp.pad(argmax, padding), jnp.pad(grad, padding)))
    terms = []  # Their axes are [batch, i, row in the block, j, column in the block, channel].
    in_block_axes = (2, 4)
    for down, right in np.ndindex(2, 2):
        # A block is rows 1 and 2 of its own window, and so rows -1 and 0 of the next. Likewise for columns.
        rows, columns = np.array([[1], [2]]) - 2 * down, np.array([[1, 2]]) - 2 * right
        pixel_numbers = np.where((rows >= 0) & (columns >= 0), 3 * rows + columns, -1)  # -1 is outside.
        windows = np.s_[:, down : down + out_height, right : right + out_width]  # One for each block.
        window_argmax = jnp.expand_dims(argmax[windows], in_block_axes)
        is_maximum = window_argmax == pixel_numbers.astype(np.int8).reshape(1, 1, 2, 1, 2, 1)
        terms.append(jnp.where(is_maximum, jnp.expand_dims(grad[windows], in_block_axes), 0))
    return (functools.reduce(jnp.add, terms).reshape(batch, 2 * out_height, 2 * out_width, channels),)


@jax.custom_vjp
def _overlapping_pool(maps: jax.Array) -> jax.Array:
    return _overlapping_forward(maps)[0]  # The maxima, without their positions.


_overlapping_pool.defvjp(_overlapping_forward, _overlapping_backward)


def affine_pool(maps: jax.Array, scale: jax.Array, shift: jax.Array, window: int = 2) -> jax.Array:
    """Computes `max_pool(maps * scale + shift)` by pooling first, so that a quarter of the values are scaled.

    The pool has stride 2, and `window` must be 2 (unpadded) or 3 (padded by 1). A negative scale would turn
    the maximum into a minimum, so such channels are negated before pooling, and scaled by `abs(scale)`.
    """
    height, width = maps.shape[1:3]
    sign = jnp.where(scale < 0, -1, 1).astype(maps.dtype)
    if window == 2:  # An odd last row or column is in no window.
        pooled = _pool(maps[:, : height // 2 * 2, : width // 2 * 2] * sign[None, None, None])
    else:  # `_overlapping_pool` is the 3×3 pool. It takes only even sides, so odd ones are padded with -inf.
        to_even = [(0, 0), (0, height % 2), (0, width % 2), (0, 0)]
        pooled = _overlapping_pool(jnp.pad(maps * sign[None, None, None], to_even, constant_values=-jnp.inf))
    return portable.affine(pooled, scale * sign, shift)
