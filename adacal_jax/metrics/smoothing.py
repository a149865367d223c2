"""SmoothECE (Błasiok and Nakkiran, 2023), on a grid and in the Fourier domain."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from adacal_jax.metrics.inputs import EitherArray, TopLabel

CELLS = 2048
_BLOCK = 4096


def residuals_on_grid(top: TopLabel, residual: jax.Array) -> jax.Array:
    """Shares each row's residual between its two nearest grid points."""
    position = top.confidence * CELLS
    left = jnp.minimum(position.astype(jnp.int32), CELLS - 1)
    share = position - left
    block = jnp.arange(left.size) // _BLOCK
    grid = jnp.zeros((-(-left.size // _BLOCK), CELLS + 1), jnp.float32)
    grid = grid.at[block, left].add(residual * (1 - share)).at[block, left + 1].add(residual * share)
    return grid.sum(0) / top.total


def error_of_grid(grid: EitherArray, repeat: Callable = lax.fori_loop, halvings: int = 20) -> jax.Array:
    """The smoothed error at the bandwidth that equals it, found by bisection, along the last axis.

    `grid` may be NumPy's, with a plain loop for `repeat`.
    """
    xp = grid.__array_namespace__()
    # Reflection at 0 and 1 is convolution on a circle that holds the grid and its mirror image.
    circle = xp.concat([2 * grid[..., :1], grid[..., 1:-1], 2 * grid[..., -1:], grid[..., -2:0:-1]], axis=-1)
    spectrum = xp.fft.rfft(circle)
    frequency = xp.broadcast_to(xp.pi * xp.arange(grid.shape[-1], dtype=grid.dtype), grid.shape)

    def error(bandwidth: jax.Array) -> jax.Array:
        kernel = xp.exp(-0.5 * (bandwidth[..., None] * frequency) ** 2)
        return abs(xp.fft.irfft(spectrum * kernel)).sum(-1) / 2

    def halve(_: int, bracket: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bracket
        middle = (low + high) / 2
        above = error(middle) > middle
        return xp.where(above, middle, low), xp.where(above, high, middle)

    unsmoothed = abs(grid).sum(-1)  # No bandwidth gives more.
    return error(repeat(0, halvings, halve, (0 * unsmoothed, unsmoothed))[1])


def smooth_error(top: TopLabel) -> jax.Array:
    return error_of_grid(residuals_on_grid(top, top.weighted(top.confidence - top.correct)))
