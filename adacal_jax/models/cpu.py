"""The operations of `plain`, in forms that XLA runs fast on a CPU. Same parameters, same values.

Maps are kept as `[H, W, N, C]`. Whatever mixes positions then works on long contiguous rows, and a
convolution on a small map becomes three matrix products.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from adacal_jax.models.plain import affine

_WINOGRAD_SIZE = 8  # On larger maps the dense transforms cost more than they save.
_WINOGRAD_CHANNELS = 32  # The same with fewer channels, but for maps up to 4×4, where XLA's own is slow.
_POINTS = (0.0, 1.0, -1.0, 0.5, -2.0)

_OPTIONS = {
    # The library's reductions are faster than XLA's, and its convolutions and products slower.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE",
    "xla_cpu_prefer_vector_width": 512,
}


@functools.cache
def compiler_options() -> dict[str, Any]:
    """Those of `_OPTIONS` that this version of XLA knows, for `jax.jit`."""

    def known(name: str) -> bool:
        try:
            jax.jit(jnp.negative).lower(1.0).compile({name: _OPTIONS[name]})
        except jax.errors.JaxRuntimeError:
            return False
        return True

    return {name: value for name, value in _OPTIONS.items() if known(name)}


def enter(images: jax.Array) -> jax.Array:
    return images.transpose(1, 2, 0, 3)


def leave(maps: jax.Array) -> jax.Array:
    return maps.transpose(2, 0, 1, 3)


def size(maps: jax.Array) -> tuple[int, int]:
    return maps.shape[0], maps.shape[1]


def _transforms(length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Winograd's matrices for a 3-tap filter along an axis, zero padding and tiling included.

    Returns those of the input `[point, tile, length]`, the filter `[point, 3]` and the output
    `[length, point, tile]`. The filter's output is `out @ ((taps @ w) * (into @ x))`.
    """
    if length == 1:
        return np.ones((1, 1, 1)), np.array([[0.0, 1, 0]]), np.ones((1, 1, 1))
    if length == 2:  # A 2×2 Toeplitz product needs three multiplications.
        into, taps, out = [[1, 1], [0, 1], [1, 0]], [[0, 1, 0], [0, -1, 1], [1, -1, 0]], [[1, 1, 0], [1, 0, 1]]
        return np.array(into)[:, None], np.array(taps), np.array(out)[:, :, None]
    span = min(length, 4)
    points, tiles = span + 2, -(-length // span)

    def evaluate(terms: int) -> np.ndarray:
        """A polynomial's values at the finite points and at infinity."""
        return np.vstack([np.vander(_POINTS[: points - 1], terms, increasing=True), np.eye(terms)[-1:]])

    inputs, outputs = np.zeros((points, tiles, tiles * span + 2)), np.zeros((tiles * span, points, tiles))
    for tile, first in enumerate(range(0, length, span)):
        inputs[:, tile, first : first + points] = np.linalg.inv(evaluate(points)).T
        outputs[first : first + span, :, tile] = evaluate(span).T
    return inputs[:, :, 1 : length + 1], evaluate(3), outputs[:length]


def _winograd(maps: jax.Array, kernel: jax.Array) -> jax.Array:
    """A 3×3 convolution with a quarter of the multiplications (Lavin and Gray, 2016)."""
    height, width, batch, channels = maps.shape
    (into_h, taps_h, out_h), (into_w, taps_w, out_w) = _transforms(height), _transforms(width)
    into = np.einsum("ath,bsw->abtshw", into_h, into_w).reshape(-1, height * width).astype(np.float32)
    out = np.einsum("hat,wbs->hwabts", out_h, out_w).reshape(height * width, -1).astype(np.float32)
    taps = np.kron(taps_h, taps_w).astype(np.float32)
    # The batch keeps an axis of its own throughout, so that it can be sharded.
    tiles = jnp.tensordot(into, maps.reshape(-1, batch, channels), 1).reshape(len(taps), -1, batch, channels)
    filters = jnp.tensordot(taps, kernel.reshape(9, channels, -1), 1)
    products = jnp.einsum("ptnc,pcd->ptnd", tiles, filters)
    return jnp.tensordot(out, products.reshape(len(into), batch, -1), 1).reshape(height, width, batch, -1)


def conv(maps: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    dtype, longest = maps.dtype, max(size(maps))
    maps, kernel = maps.astype(jnp.float32), kernel.astype(jnp.float32)  # Winograd's sums need the digits.
    if kernel.shape[0] == 1:
        result = jnp.tensordot(maps[::stride, ::stride], kernel[0, 0], 1)
    elif longest <= 4 or (stride == 1 and longest <= _WINOGRAD_SIZE and maps.shape[3] >= _WINOGRAD_CHANNELS):
        result = _winograd(maps, kernel)[::stride, ::stride]
    else:
        layout = ("HWNC", "HWIO", "HWNC")
        result = lax.conv_general_dilated(maps, kernel, (stride,) * 2, [(1, 1)] * 2, dimension_numbers=layout)
    return result.astype(dtype)


def _pool_forward(maps: jax.Array) -> tuple[jax.Array, jax.Array]:
    windows = maps.reshape(maps.shape[0] // 2, 2, maps.shape[1] // 2, 2, *maps.shape[2:])
    a, b, c, d = (windows[:, row, :, column] for row in (0, 1) for column in (0, 1))
    best = jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d))
    return best, jnp.where(a == best, 0, jnp.where(b == best, 1, jnp.where(c == best, 2, 3))).astype(jnp.int8)


def _pool_backward(winner: jax.Array, grad: jax.Array) -> tuple[jax.Array]:
    # Without the barrier XLA recomputes both for each of the window's four positions.
    winner, grad = lax.optimization_barrier((winner, grad))
    corner = np.arange(4, dtype=np.int8).reshape(1, 2, 1, 2, 1, 1)
    spread = jnp.where(winner[:, None, :, None] == corner, grad[:, None, :, None], 0)
    return (spread.reshape(2 * grad.shape[0], 2 * grad.shape[1], *grad.shape[2:]),)


@jax.custom_vjp
def _pool(maps: jax.Array) -> jax.Array:
    return _pool_forward(maps)[0]


_pool.defvjp(_pool_forward, _pool_backward)


def affine_pool(maps: jax.Array, scale: jax.Array, shift: jax.Array) -> jax.Array:
    """Pools first, so that batch norm and its gradient run on a quarter of the values."""
    height, width = size(maps)
    sign = jnp.where(scale < 0, -1, 1).astype(maps.dtype)
    return affine(_pool(maps[: height // 2 * 2, : width // 2 * 2] * sign[None, None, None]), scale * sign, shift)
