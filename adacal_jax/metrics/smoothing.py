"""SmoothECE (Błasiok and Nakkiran, 2023), computed on a grid with an FFT convolution."""

import jax
import jax.numpy as jnp
from jax import lax

from adacal_jax.metrics.inputs import EitherArray, TopPredictions

CELLS = 2048
_BLOCK = 4096  # Rows per partial sum.


def residuals_on_grid(top: TopPredictions, residual: jax.Array) -> jax.Array:
    """Returns the `[N]` residuals summed on a `[CELLS + 1]` confidence grid, divided by the total weight.

    Each residual is split linearly between the two grid points nearest to its example's confidence.
    """
    position = top.confidence * CELLS
    left = jnp.minimum(position.astype(jnp.int32), CELLS - 1)
    right_share = position - left
    # One long float32 sum would accumulate rounding error, so each block of rows is summed on its own grid.
    block = jnp.arange(left.size) // _BLOCK
    grids = jnp.zeros(((left.size + _BLOCK - 1) // _BLOCK, CELLS + 1), jnp.float32)
    grids = grids.at[block, left].add(residual * (1 - right_share))
    grids = grids.at[block, left + 1].add(residual * right_share)
    return grids.sum(0) / top.total_weight


def smooth_ece_from_grid(grid: EitherArray, halvings: int = 20) -> jax.Array:
    """Computes SmoothECE from gridded residuals.

    `smoothed_error(bandwidth)` blurs the residuals with a Gaussian, by FFT, and sums their absolute values.
    SmoothECE is its fixed point, `smoothed_error(bandwidth) == bandwidth`, which is found by bisection.

    Args:
      grid: `[..., points]` residuals on an even grid over [0, 1], as a JAX or NumPy array.
      halvings: the number of bisection steps.

    Returns:
      `[...]` the smoothed error at that bandwidth.
    """
    xp = grid.__array_namespace__()
    # A kernel reflected at 0 and 1 is a circular convolution over the grid joined to its mirror image.
    # The end points are their own mirror images, so `[a, b, c, d]` becomes `[2a, b, c, 2d, c, b]`.
    circle = xp.concat([2 * grid[..., :1], grid[..., 1:-1], 2 * grid[..., -1:], grid[..., -2:0:-1]], axis=-1)
    spectrum = xp.fft.rfft(circle)
    # The circle has length 2, so the angular frequency of its k-th Fourier coefficient is pi * k.
    frequency = xp.broadcast_to(xp.pi * xp.arange(grid.shape[-1], dtype=grid.dtype), grid.shape)

    def smoothed_error(bandwidth: jax.Array) -> jax.Array:
        kernel = xp.exp(-0.5 * (bandwidth[..., None] * frequency) ** 2)  # A Gaussian's Fourier transform.
        return abs(xp.fft.irfft(spectrum * kernel)).sum(-1) / 2  # The circle holds the grid twice.

    def bisect(_: int, bracket: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bracket
        middle = (low + high) / 2
        too_narrow = smoothed_error(middle) > middle
        return xp.where(too_narrow, middle, low), xp.where(too_narrow, high, middle)

    unsmoothed = abs(grid).sum(-1)  # An upper bound on the error at any bandwidth.
    bracket = (0 * unsmoothed, unsmoothed)
    if isinstance(grid, jax.Array):
        bracket = lax.fori_loop(0, halvings, bisect, bracket)
    else:
        for step in range(halvings):
            bracket = bisect(step, bracket)
    return smoothed_error(bracket[1])
