"""Winograd 3×3 convolutions: matmuls with as few as 1/4 of the multiplications (Lavin and Gray, 2016)."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_POINTS = (0.0, 1.0, -1.0, 0.5, -2.0)


def _tile_transforms(span: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns Winograd's input, filter and output transforms for `span` outputs of a 3-tap filter."""

    def evaluate(terms: int) -> np.ndarray:
        """Returns the matrix that evaluates a polynomial at the interpolation points and at infinity."""
        return np.vstack([np.vander(_POINTS[: span + 1], terms, increasing=True), np.eye(terms)[-1:]])

    return np.linalg.inv(evaluate(span + 2)).T, evaluate(3), evaluate(span).T


def _transforms(length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Builds Winograd's transforms for a 3-tap filter along one axis, including zero padding and tiling.

    Returns `(into, taps, out)`: the transforms of the input `[point, tile, length]`, the filter `[point, 3]`
    and the output `[length, point, tile]`. Convolving x with w gives `out @ ((taps @ w) * (into @ x))`.
    """
    if length == 1:
        return np.ones((1, 1, 1)), np.array([[0.0, 1, 0]]), np.ones((1, 1, 1))
    if length == 2:  # A 2×2 Toeplitz product needs three multiplications.
        into = np.array([[1, 1], [0, 1], [1, 0]])
        taps = np.array([[0, 1, 0], [0, -1, 1], [1, -1, 0]])
        out = np.array([[1, 1, 0], [1, 0, 1]])
        return into[:, None], taps, out[:, :, None]
    span = min(length, 4)
    points, tiles = span + 2, -(-length // span)
    into, taps, out = _tile_transforms(span)
    inputs = np.zeros((points, tiles, tiles * span + 2))
    outputs = np.zeros((tiles * span, points, tiles))
    for tile, first in enumerate(range(0, length, span)):
        inputs[:, tile, first : first + points] = into
        outputs[first : first + span, :, tile] = out
    return inputs[:, :, 1 : length + 1], taps, outputs[:length]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mix(matrix: np.ndarray, x: jax.Array) -> jax.Array:
    """`matrix @ x` along the first axis. Autodiff's own gradient would transpose all of `x` twice."""
    return jnp.tensordot(matrix.astype(np.float32), x, 1)


_mix.defvjp(lambda matrix, x: (_mix(matrix, x), None), lambda matrix, _, grad: (_mix(matrix.T, grad),))


@jax.custom_vjp
def _products(tiles: jax.Array, filters: jax.Array) -> jax.Array:
    """Multiplies `[P, T, N, C]` by `[P, C, D]` per point P. The custom gradients keep the inputs' layouts."""
    return jnp.einsum("ptnc,pcd->ptnd", tiles, filters)


def _products_backward(saved: tuple[jax.Array, jax.Array], grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    tiles, filters = saved
    rows = lax.dot_general(grad, filters, (((3,), (2,)), ((0,), (0,))))
    return rows, lax.dot_general(tiles, grad, (((1, 2), (1, 2)), ((0,), (0,))))


_products.defvjp(lambda tiles, filters: (_products(tiles, filters), (tiles, filters)), _products_backward)


def small_conv(maps: jax.Array, kernel: jax.Array) -> jax.Array:
    """A 3×3 convolution that transforms a whole map with one dense matrix. It pays off up to 8×8."""
    batch, height, width, channels = maps.shape
    (into_h, taps_h, out_h) = _transforms(height)
    (into_w, taps_w, out_w) = _transforms(width)
    into = np.einsum("ath,bsw->abtshw", into_h, into_w).reshape(-1, height * width)
    out = np.einsum("hat,wbs->hwabts", out_h, out_w).reshape(height * width, -1)
    taps = np.kron(taps_h, taps_w)
    # Positions go first, and the batch keeps an axis of its own, so that it can be sharded.
    tiles = _mix(into, maps.reshape(batch, -1, channels).swapaxes(0, 1)).reshape(
        len(taps), -1, batch, channels
    )
    products = _products(tiles, _mix(taps, kernel.reshape(9, channels, -1)))
    return _mix(out, products.reshape(len(into), batch, -1)).swapaxes(0, 1).reshape(batch, height, width, -1)


_INTO, _TAPS, _OUT = (np.kron(matrix, matrix) for matrix in _tile_transforms(4))


def _tiled_forward(maps: jax.Array, kernel: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    batch, height, width, channels = maps.shape
    down, across = -(-height // 4), -(-width // 4)
    padded = jnp.pad(maps, [(0, 0), (1, 4 * down + 1 - height), (1, 4 * across + 1 - width), (0, 0)])
    patches = [padded[:, i::4, j::4][:, :down, :across] for i, j in np.ndindex(6, 6)]
    tiles = _mix(_INTO, jnp.stack(patches).reshape(36, batch, -1, channels))
    outputs = _mix(_OUT, _products(tiles, _mix(_TAPS, kernel.reshape(9, channels, -1))))
    outputs = outputs.reshape(4, 4, batch, down, across, -1).transpose(2, 3, 0, 4, 1, 5)
    return outputs.reshape(batch, 4 * down, 4 * across, -1)[:, :height, :width], (tiles, kernel)


@jax.custom_vjp
def tiled_conv(maps: jax.Array, kernel: jax.Array) -> jax.Array:
    """A 3×3 convolution by 6×6 tiles of 4×4 outputs. The copying pays off only with many channels."""
    return _tiled_forward(maps, kernel)[0]


def _tiled_backward(saved: tuple[jax.Array, jax.Array], grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Computes the input's gradient as another convolution. Autodiff would sum 36 overlapping patches."""
    tiles, kernel = saved
    batch, height, width, channels = grad.shape
    padded = jnp.pad(grad, [(0, 0), (0, -height % 4), (0, -width % 4), (0, 0)])
    by_place = padded.reshape(batch, -(-height // 4), 4, -1, 4, channels).transpose(2, 4, 0, 1, 3, 5)
    by_point = _mix(_OUT.T, by_place.reshape(16, batch, -1, channels))
    by_filter = lax.dot_general(tiles, by_point, (((1, 2), (1, 2)), ((0,), (0,))))
    return tiled_conv(grad, kernel[::-1, ::-1].swapaxes(2, 3)), _mix(_TAPS.T, by_filter).reshape(kernel.shape)


tiled_conv.defvjp(_tiled_forward, _tiled_backward)
