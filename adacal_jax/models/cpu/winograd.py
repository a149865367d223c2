"""Winograd 3×3 convolutions: matmuls with as few as 1/4 of the multiplications (Lavin and Gray, 2016).

The map is cut into overlapping tiles. Each tile and the filter are transformed linearly to their values at
some interpolation points, where a convolution is a product. An output transform maps the products back.
`_transform(matrix, x)` is `matrix @ x` along the first axis, and `_products` multiplies at each point.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_POINTS = (0.0, 1.0, -1.0, 0.5, -2.0)  # The interpolation points. Infinity is always one more.


def _tile_transforms(span: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns Winograd's input, filter and output transforms for `span` outputs of a 3-tap filter.

    Their shapes are `[P, P]`, `[P, 3]` and `[span, P]`, with `P = span + 2` points (the Toom-Cook method).
    """

    def evaluation_matrix(num_coefficients: int) -> np.ndarray:
        """Returns the matrix that evaluates a polynomial at the interpolation points and at infinity."""
        # At infinity, the value is the leading coefficient.
        return np.vstack(
            [np.vander(_POINTS[: span + 1], num_coefficients, increasing=True), np.eye(num_coefficients)[-1:]]
        )

    # Multiplying polynomials is: evaluate both, multiply, interpolate (the inverse). Filtering is the
    # transpose of that, so interpolation becomes the input transform, and one evaluation the output's.
    return np.linalg.inv(evaluation_matrix(span + 2)).T, evaluation_matrix(3), evaluation_matrix(span).T


def _axis_transforms(length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Builds Winograd's transforms for a 3-tap filter along one axis, including zero padding and tiling.

    Returns the transforms of the input `[point, tile, length]`, the filter `[point, 3]` and the output
    `[length, point, tile]`. Convolving x with w gives `for_output @ ((for_filter @ w) * (for_input @ x))`.
    """
    if length == 1:  # Only the middle tap sees anything but padding.
        return np.ones((1, 1, 1)), np.array([[0.0, 1, 0]]), np.ones((1, 1, 1))
    if length == 2:
        # Three products suffice: m0 = w1 (x0 + x1), m1 = (w2 - w1) x1 and m2 = (w0 - w1) x0.
        # The outputs are m0 + m1 and m0 + m2.
        for_input = np.array([[1, 1], [0, 1], [1, 0]])
        for_filter = np.array([[0, 1, 0], [0, -1, 1], [1, -1, 0]])
        for_output = np.array([[1, 1, 0], [1, 0, 1]])
        return for_input[:, None], for_filter, for_output[:, :, None]
    span = min(length, 4)  # The outputs in each tile.
    num_points, num_tiles = span + 2, math.ceil(length / span)
    for_tile_input, for_filter, for_tile_output = _tile_transforms(span)
    # Place a copy of the tile's transforms at each tile's offset along the padded axis.
    for_input = np.zeros((num_points, num_tiles, num_tiles * span + 2))
    for_output = np.zeros((num_tiles * span, num_points, num_tiles))
    for tile, start in enumerate(range(0, length, span)):
        for_input[:, tile, start : start + num_points] = for_tile_input
        for_output[start : start + span, :, tile] = for_tile_output
    # Drop the positions of the zero padding, and the last tile's outputs beyond the end.
    return for_input[:, :, 1 : length + 1], for_filter, for_output[:length]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _transform(matrix: np.ndarray, x: jax.Array) -> jax.Array:
    """`matrix @ x` along the first axis. Autodiff's own gradient would transpose all of `x` twice."""
    return jnp.tensordot(matrix.astype(np.float32), x, 1)


_transform.defvjp(
    lambda matrix, x: (_transform(matrix, x), None), lambda matrix, _, grad: (_transform(matrix.T, grad),)
)


@jax.custom_vjp
def _products(tiles: jax.Array, filters: jax.Array) -> jax.Array:
    """Multiplies `[P, T, N, C]` by `[P, C, D]` per point P. The custom gradients keep the inputs' layouts."""
    return jnp.einsum("ptnc,pcd->ptnd", tiles, filters)


def _products_backward(saved: tuple[jax.Array, jax.Array], grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    tiles, filters = saved
    tiles_grad = lax.dot_general(grad, filters, (((3,), (2,)), ((0,), (0,))))  # ptnd,pcd->ptnc
    filters_grad = lax.dot_general(tiles, grad, (((1, 2), (1, 2)), ((0,), (0,))))  # ptnc,ptnd->pcd
    return tiles_grad, filters_grad


_products.defvjp(lambda tiles, filters: (_products(tiles, filters), (tiles, filters)), _products_backward)


def small_conv(maps: jax.Array, kernel: jax.Array) -> jax.Array:
    """A 3×3 convolution that transforms a whole map with one dense matrix. It pays off up to 8×8."""
    batch, height, width, channels = maps.shape
    # For each axis: input [point, tile, position], filter [point, 3] and output [position, point, tile].
    input_h, filter_h, output_h = _axis_transforms(height)
    input_w, filter_w, output_w = _axis_transforms(width)
    # The 2-D transforms are outer products of the two axes': a and b are points, and t and s are tiles.
    for_input = np.einsum("ath,bsw->abtshw", input_h, input_w).reshape(-1, height * width)
    for_output = np.einsum("hat,wbs->hwabts", output_h, output_w).reshape(height * width, -1)
    for_filter = np.kron(filter_h, filter_w)
    # Positions go first, and the batch keeps an axis of its own, so that it can be sharded.
    pixels = maps.reshape(batch, -1, channels).swapaxes(0, 1)  # [H * W, N, C]
    # `tiles` is [points, tiles, N, C], and `products` is [points, tiles, N, output channels].
    tiles = _transform(for_input, pixels).reshape(len(for_filter), -1, batch, channels)
    products = _products(tiles, _transform(for_filter, kernel.reshape(9, channels, -1)))
    outputs = _transform(for_output, products.reshape(len(for_input), batch, -1))
    return outputs.swapaxes(0, 1).reshape(batch, height, width, -1)


# The 2-D transforms of a 6×6 tile [36, 36], a 3×3 filter [36, 9] and a tile's 4×4 outputs [16, 36].
_FOR_INPUT, _FOR_FILTER, _FOR_OUTPUT = (np.kron(matrix, matrix) for matrix in _tile_transforms(4))


def _tiled_forward(maps: jax.Array, kernel: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """Returns the convolution, and what its gradient needs: the transformed tiles and the kernel."""
    batch, height, width, channels = maps.shape
    tiles_down, tiles_across = math.ceil(height / 4), math.ceil(width / 4)
    # One pixel of zeros on every side, and more at the bottom and right to fill whole tiles of 4×4 outputs.
    padded = jnp.pad(
        maps, [(0, 0), (1, 4 * tiles_down + 1 - height), (1, 4 * tiles_across + 1 - width), (0, 0)]
    )
    # The 6×6 tiles start every 4 pixels. Each of these 36 arrays holds one position of all the tiles.
    patches = [
        padded[:, row::4, column::4][:, :tiles_down, :tiles_across] for row, column in np.ndindex(6, 6)
    ]
    # `tiles` is [36 points, N, tiles, C], and `outputs` is [16 positions, N, tiles, output channels].
    tiles = _transform(_FOR_INPUT, jnp.stack(patches).reshape(36, batch, -1, channels))
    outputs = _transform(
        _FOR_OUTPUT, _products(tiles, _transform(_FOR_FILTER, kernel.reshape(9, channels, -1)))
    )
    # To [batch, tile's row, row in it, tile's column, column in it, channel].
    outputs = outputs.reshape(4, 4, batch, tiles_down, tiles_across, -1).transpose(2, 3, 0, 4, 1, 5)
    return outputs.reshape(batch, 4 * tiles_down, 4 * tiles_across, -1)[:, :height, :width], (tiles, kernel)


@jax.custom_vjp
def tiled_conv(maps: jax.Array, kernel: jax.Array) -> jax.Array:
    """A 3×3 convolution by 6×6 tiles of 4×4 outputs. The copying pays off only with many channels."""
    return _tiled_forward(maps, kernel)[0]


def _tiled_backward(saved: tuple[jax.Array, jax.Array], grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the gradients of `tiled_conv` (6×6 tiles of 4×4 outputs), for its `maps` and its `kernel`.

    That of `maps` is computed as another convolution, where autodiff would sum 36 overlapping patches.
    """
    tiles, kernel = saved  # `tiles` is the transformed input, [36 points, N, tiles, C].
    batch, height, width, channels = grad.shape
    # For the kernel's gradient, pad `grad` to whole tiles, and go back through the output transform, the
    # products and the filter transform.
    padded = jnp.pad(grad, [(0, 0), (0, -height % 4), (0, -width % 4), (0, 0)])
    # To [row in the tile, column in the tile, batch, tile's row, tile's column, channel].
    outputs_grad = padded.reshape(batch, math.ceil(height / 4), 4, -1, 4, channels).transpose(
        2, 4, 0, 1, 3, 5
    )
    products_grad = _transform(_FOR_OUTPUT.T, outputs_grad.reshape(16, batch, -1, channels))
    filters_grad = lax.dot_general(tiles, products_grad, (((1, 2), (1, 2)), ((0,), (0,))))  # pntc,pntd->pcd
    maps_grad = tiled_conv(grad, kernel[::-1, ::-1].swapaxes(2, 3))  # Flipped, with its channels swapped.
    return maps_grad, _transform(_FOR_FILTER.T, filters_grad).reshape(kernel.shape)


tiled_conv.defvjp(_tiled_forward, _tiled_backward)
