"""Winograd 3×3 convolutions: matmuls with as few as 1/4 of the multiplications (Lavin and Gray, 2016). As
with an FFT, each tile of the map and the filter are transformed linearly, multiplied, and transformed back.
The transforms evaluate polynomials, so the "points" of evaluation play the role of an FFT's frequencies.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_FINITE_POINTS = (0.0, 1.0, -1.0, 0.5, -2.0)  # Infinity is always one more point.


def _tile_transforms(span: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns Winograd's input, filter and output transforms for `span` outputs of a 3-tap filter.

    They filter `span + 2` inputs x with the taps w in only `span + 2` multiplications (the Toom-Cook method):

        y = for_output @ ((for_input @ x) * (for_filter @ w))
    """

    def evaluation_matrix(num_coefficients: int) -> np.ndarray:
        """Returns the matrix that maps a polynomial's coefficients to its values at `span + 2` points."""
        return np.vstack(
            [
                np.vander(_FINITE_POINTS[: span + 1], num_coefficients, increasing=True),  # 1, p, p^2, ...
                np.eye(num_coefficients)[-1:],  # The last point, "infinity", picks the leading coefficient.
            ]
        )

    # Convolving w with g multiplies polynomials: `inv(E) @ ((E @ w) * (E @ g))`, for evaluation matrices E.
    # Filtering by w is the transpose of that linear map of g, so its first and last steps swap and transpose.
    return (
        np.linalg.inv(evaluation_matrix(span + 2)).T,  # for_input, [span + 2, span + 2]
        evaluation_matrix(3),  # for_filter, [span + 2, 3]
        evaluation_matrix(span).T,  # for_output, [span, span + 2]
    )


def _axis_transforms(length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Builds Winograd's transforms for a 3-tap filter along one axis, including zero padding and tiling.

    It returns three arrays, which convolve a signal x `[length]` with a filter w `[3]` like this:

        tiles = for_input @ x                         # [points, tiles, length] gives [points, tiles].
        products = tiles * (for_filter @ w)[:, None]  # [points, 3] gives one factor for each point.
        y = np.tensordot(for_output, products, 2)     # [length, points, tiles] gives [length].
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
    span = min(length, 4)  # The outputs in each tile. A tile needs `span + 2` points, and there are six.
    num_points, num_tiles = span + 2, math.ceil(length / span)
    for_tile_input, for_filter, for_tile_output = _tile_transforms(span)
    for_input = np.zeros((num_points, num_tiles, num_tiles * span + 2))  # The last axis is the padded x.
    for_output = np.zeros((num_tiles * span, num_points, num_tiles))  # The first axis is y, in whole tiles.
    # With a span of 4, tile 0 reads padded x[0:6] and writes y[0:4]. Tile 1 reads x[4:10] and writes y[4:8].
    for tile, start in enumerate(range(0, length, span)):
        for_input[:, tile, start : start + num_points] = for_tile_input  # [points, inputs of the tile]
        for_output[start : start + span, :, tile] = for_tile_output  # [outputs of the tile, points]
    # Drop the zero padding (one position before x, and all after it), and the outputs beyond the end.
    return for_input[:, :, 1 : length + 1], for_filter, for_output[:length]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _left_multiply(matrix: np.ndarray, x: jax.Array) -> jax.Array:
    """`matrix @ x` along the first axis. Autodiff's own gradient would transpose all of `x` twice."""
    return jnp.tensordot(matrix.astype(np.float32), x, 1)


_left_multiply.defvjp(
    lambda matrix, x: (_left_multiply(matrix, x), None),
    lambda matrix, _, grad: (_left_multiply(matrix.T, grad),),
)


@jax.custom_vjp
def _matmul_per_point(tiles: jax.Array, filters: jax.Array) -> jax.Array:
    """Multiplies `[P, T, N, C]` by `[P, C, D]` per point P. The custom gradients keep the inputs' layouts."""
    return jnp.einsum("ptnc,pcd->ptnd", tiles, filters)


def _matmul_per_point_backward(
    saved: tuple[jax.Array, jax.Array], grad: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the gradients of `tiles @ filters` at each point, for `tiles` and for `filters`.

    `tiles` is `[points, tiles, N, in channels]`, `filters` is `[points, in channels, out channels]`, and
    `grad` is `[points, tiles, N, out channels]`.
    """
    tiles, filters = saved
    tiles_grad = lax.dot_general(grad, filters, (((3,), (2,)), ((0,), (0,))))  # einsum "ptno,pio->ptni"
    filters_grad = lax.dot_general(tiles, grad, (((1, 2), (1, 2)), ((0,), (0,))))  # "ptni,ptno->pio"
    return tiles_grad, filters_grad


_matmul_per_point.defvjp(
    lambda tiles, filters: (_matmul_per_point(tiles, filters), (tiles, filters)), _matmul_per_point_backward
)


def small_conv(maps: jax.Array, kernel: jax.Array) -> jax.Array:
    """A 3×3 Winograd convolution for small maps `[N, H, W, C]`. It pays off up to 8×8.

    It computes `for_output @ ((for_input @ pixels) * (for_filter @ kernel))`, where `*` also sums over the
    input channels. The map is so small that these constant matrices can include the padding and the tiling.
    """
    batch, height, width, channels = maps.shape
    # For each axis: input [point, tile, position], filter [point, 3] and output [position, point, tile].
    input_h, filter_h, output_h = _axis_transforms(height)
    input_w, filter_w, output_w = _axis_transforms(width)
    # `np.kron` combines a vertical and a horizontal transform into a 2-D one: each axis's sizes multiply.
    for_input = np.kron(input_h, input_w).reshape(-1, height * width)  # [points * tiles, H * W]
    for_filter = np.kron(filter_h, filter_w)  # [points, 9]
    for_output = np.kron(output_h, output_w).reshape(height * width, -1)  # [H * W, points * tiles]
    num_points = len(for_filter)
    # Positions go first, and the batch keeps an axis of its own, so that it can be sharded.
    pixels = maps.reshape(batch, -1, channels).swapaxes(0, 1)  # [H * W, N, C]
    # [points, tiles, N, C]
    tiles = _left_multiply(for_input, pixels).reshape(num_points, -1, batch, channels)
    filters = _left_multiply(for_filter, kernel.reshape(9, channels, -1))  # [points, C, out channels]
    products = _matmul_per_point(tiles, filters)  # [points, tiles, N, out channels]
    outputs = _left_multiply(for_output, lax.collapse(products, 0, 2))  # Points and tiles become one axis.
    return outputs.swapaxes(0, 1).reshape(batch, height, width, -1)


# The 2-D transforms of a 6×6 tile [36, 36], a 3×3 filter [36, 9] and a tile's 4×4 outputs [16, 36].
_INPUT_TRANSFORM, _FILTER_TRANSFORM, _OUTPUT_TRANSFORM = (
    np.kron(matrix, matrix) for matrix in _tile_transforms(4)
)


def _tiled_forward(maps: jax.Array, kernel: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """Returns a 3×3 convolution of `maps`, and what its gradient needs: the transformed tiles and the kernel.

    It cuts the map into overlapping 6×6 tiles, transforms them and the kernel to 36 values each, multiplies
    those, and transforms each product back to 4×4 outputs.
    """
    batch, height, width, channels = maps.shape
    tiles_down, tiles_across = math.ceil(height / 4), math.ceil(width / 4)
    # The zeros that round the map up to whole tiles, on top of the convolution's own border of 1.
    extra_rows, extra_columns = 4 * tiles_down - height, 4 * tiles_across - width
    padded = jnp.pad(maps, [(0, 0), (1, 1 + extra_rows), (1, 1 + extra_columns), (0, 0)])
    # A tile reads 6×6 pixels to give 4×4 outputs, so tiles start every 4 pixels. Row 1 of every tile is thus
    # rows 1, 5, 9, ... of `padded`. Each of these 36 arrays holds the same pixel of every tile.
    tile_pixels = [
        padded[:, row::4, column::4][:, :tiles_down, :tiles_across] for row, column in np.ndindex(6, 6)
    ]
    # The transform turns each tile's 36 pixels into its values at 36 points, [36, N, tiles, C].
    tiles = _left_multiply(_INPUT_TRANSFORM, jnp.stack(tile_pixels).reshape(36, batch, -1, channels))
    filters = _left_multiply(_FILTER_TRANSFORM, kernel.reshape(9, channels, -1))  # [36, C, out channels]
    # [4 * 4, N, tiles, out channels]
    outputs = _left_multiply(_OUTPUT_TRANSFORM, _matmul_per_point(tiles, filters))
    # Lay the tiles side by side, as [N, tiles_down, 4 rows, tiles_across, 4 columns, out channels].
    outputs = outputs.reshape(4, 4, batch, tiles_down, tiles_across, -1).transpose(2, 3, 0, 4, 1, 5)
    return outputs.reshape(batch, 4 * tiles_down, 4 * tiles_across, -1)[:, :height, :width], (tiles, kernel)


@jax.custom_vjp
def tiled_conv(maps: jax.Array, kernel: jax.Array) -> jax.Array:
    """A 3×3 convolution by 6×6 tiles of 4×4 outputs. The copying pays off only with many channels."""
    return _tiled_forward(maps, kernel)[0]


def _tiled_backward(saved: tuple[jax.Array, jax.Array], grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the gradients of `tiled_conv` (6×6 tiles of 4×4 outputs), for its `maps` and its `kernel`.

    The forward pass is `_OUTPUT_TRANSFORM @ (input_at_points * (_FILTER_TRANSFORM @ kernel))`, and the
    gradient of `kernel` applies the transposes in reverse. That of `maps` is `grad` convolved with the
    flipped kernel, whereas autodiff would sum 36 overlapping patches.
    """
    input_at_points, kernel = saved  # The transformed input, [36 points, N, tiles, in channels].
    batch, height, width, channels = grad.shape
    # Cut `grad` into whole 4×4 tiles.
    tiles_down, tiles_across = math.ceil(height / 4), math.ceil(width / 4)
    padded = jnp.pad(grad, [(0, 0), (0, 4 * tiles_down - height), (0, 4 * tiles_across - width), (0, 0)])
    outputs_grad = jnp.moveaxis(  # [4, 4, N, tiles_down, tiles_across, out channels]
        padded.reshape(batch, tiles_down, 4, tiles_across, 4, channels), source=(2, 4), destination=(0, 1)
    )
    # The gradient at each of the 36 points, [36, N, tiles, out channels].
    products_grad = _left_multiply(_OUTPUT_TRANSFORM.T, outputs_grad.reshape(16, batch, -1, channels))
    # The transformed kernel's gradient, [36, in, out channels]. This is `einsum("pnti,pnto->pio")`.
    filters_grad = lax.dot_general(input_at_points, products_grad, (((1, 2), (1, 2)), ((0,), (0,))))
    maps_grad = tiled_conv(grad, kernel[::-1, ::-1].swapaxes(2, 3))  # Flipped, with its channels swapped.
    return maps_grad, _left_multiply(_FILTER_TRANSFORM.T, filters_grad).reshape(kernel.shape)


tiled_conv.defvjp(_tiled_forward, _tiled_backward)
