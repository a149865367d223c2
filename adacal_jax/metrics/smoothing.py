"""SmoothECE (Błasiok and Nakkiran, 2023), on a grid and in the Fourier domain."""

import jax
import jax.numpy as jnp
from jax import lax

from adacal_jax.metrics.inputs import TopLabel

_CELLS = 2048
_BLOCK = 4096


def _residuals_on_grid(top: TopLabel) -> jax.Array:
    """Shares each confidence - correct between its two nearest grid points."""
    position = top.confidence * _CELLS
    left = jnp.minimum(position.astype(jnp.int32), _CELLS - 1)
    share = position - left
    residual = top.confidence - top.correct
    block = jnp.arange(left.size) // _BLOCK
    grid = jnp.zeros((-(-left.size // _BLOCK), _CELLS + 1), jnp.float32)
    grid = grid.at[block, left].add(residual * (1 - share)).at[block, left + 1].add(residual * share)
    return grid.sum(0) / top.count


def smooth_error(top: TopLabel) -> jax.Array:
    """The smoothed error at the bandwidth that equals it, found by bisection."""
    grid = _residuals_on_grid(top)
    # Reflection at 0 and 1 is convolution on a circle that holds the grid and its mirror image.
    circle = jnp.concatenate([2 * grid[:1], grid[1:-1], 2 * grid[-1:], grid[-2:0:-1]])
    spectrum = jnp.fft.rfft(circle)
    frequency = jnp.pi * jnp.arange(_CELLS + 1, dtype=jnp.float32)

    def error(bandwidth: jax.Array) -> jax.Array:
        return jnp.abs(jnp.fft.irfft(spectrum * jnp.exp(-0.5 * (bandwidth * frequency) ** 2))).sum() / 2

    def halve(_: int, bracket: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bracket
        middle = (low + high) / 2
        above = error(middle) > middle
        return jnp.where(above, middle, low), jnp.where(above, high, middle)

    zero = jnp.zeros_like(grid[0])
    return error(lax.fori_loop(0, 20, halve, (zero, zero + 1))[1])
