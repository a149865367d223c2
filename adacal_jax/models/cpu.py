"""The operations of `portable`, in forms that XLA runs fast on a CPU. Same parameters, same values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from adacal_jax.models import portable

_WINOGRAD_SIZE = 8  # On larger maps the dense transforms cost more than they save.
_WINOGRAD_CHANNELS = 64  # The same with fewer channels, but for maps up to 4×4, where XLA's own is slow.
_FEW = 3  # Channels: those of an image.
_NARROW = 16  # With no more channels than this, XLA's own convolution runs at half its speed.
_POINTS = (0.0, 1.0, -1.0, 0.5, -2.0)

_OPTIONS: dict[str, str | int] = {
    # The library's reductions are faster than XLA's, and its convolutions and products slower.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE",
    "xla_cpu_prefer_vector_width": 512,
}


@functools.cache
def compiler_options() -> dict[str, str | int]:
    """Those of `_OPTIONS` that this version of XLA knows, for `jax.jit`."""

    def known(name: str) -> bool:
        try:
            jax.jit(jnp.negative).lower(1.0).compile({name: _OPTIONS[name]})  # type: ignore[dict-item]
        except jax.errors.JaxRuntimeError:
            return False
        return True

    return {name: value for name, value in _OPTIONS.items() if known(name)}


def _transforms(length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Winograd's matrices for a 3-tap filter along an axis, zero padding and tiling included.

    Returns those of the input `[point, tile, length]`, the filter `[point, 3]` and the output
    `[length, point, tile]`. The filter's output is `out @ ((taps @ w) * (into @ x))`.
    """
    if length == 1:
        return np.ones((1, 1, 1)), np.array([[0.0, 1, 0]]), np.ones((1, 1, 1))
    if length == 2:  # A 2×2 Toeplitz product needs three multiplications.
        into = [[1, 1], [0, 1], [1, 0]]
        taps = [[0, 1, 0], [0, -1, 1], [1, -1, 0]]
        out = [[1, 1, 0], [1, 0, 1]]
        return np.array(into)[:, None], np.array(taps), np.array(out)[:, :, None]
    span = min(length, 4)
    points, tiles = span + 2, -(-length // span)

    def evaluate(terms: int) -> np.ndarray:
        """A polynomial's values at the finite points and at infinity."""
        return np.vstack([np.vander(_POINTS[: points - 1], terms, increasing=True), np.eye(terms)[-1:]])

    inputs = np.zeros((points, tiles, tiles * span + 2))
    outputs = np.zeros((tiles * span, points, tiles))
    for tile, first in enumerate(range(0, length, span)):
        inputs[:, tile, first : first + points] = np.linalg.inv(evaluate(points)).T
        outputs[first : first + span, :, tile] = evaluate(span).T
    return inputs[:, :, 1 : length + 1], evaluate(3), outputs[:length]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mix(matrix: np.ndarray, x: jax.Array) -> jax.Array:
    """`matrix @ x` along the first axis. Autodiff's own gradient would transpose all of `x` twice."""
    return jnp.tensordot(matrix.astype(np.float32), x, 1)


_mix.defvjp(lambda matrix, x: (_mix(matrix, x), None), lambda matrix, _, grad: (_mix(matrix.T, grad),))


@jax.custom_vjp
def _products(tiles: jax.Array, filters: jax.Array) -> jax.Array:
    """`[P, T, N, C]` by `[P, C, D]`, with gradients that come out in the layout of their inputs."""
    return jnp.einsum("ptnc,pcd->ptnd", tiles, filters)


def _products_backward(saved: tuple[jax.Array, jax.Array], grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    tiles, filters = saved
    rows = lax.dot_general(grad, filters, (((3,), (2,)), ((0,), (0,))))
    return rows, lax.dot_general(tiles, grad, (((1, 2), (1, 2)), ((0,), (0,))))


_products.defvjp(lambda tiles, filters: (_products(tiles, filters), (tiles, filters)), _products_backward)


def _winograd(maps: jax.Array, kernel: jax.Array) -> jax.Array:
    """A 3×3 convolution as matrix products, with a quarter of the multiplications (Lavin and Gray, 2016)."""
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


@jax.custom_vjp
def _first_conv(maps: jax.Array, kernel: jax.Array) -> jax.Array:
    """A 3×3 convolution of an image's few channels, as one fused sum of shifted copies."""
    _, height, width, channels = maps.shape
    padded = lax.optimization_barrier(jnp.pad(maps, [(0, 0), (1, 1), (1, 1), (0, 0)]))
    terms = [
        padded[:, row : row + height, column : column + width, channel, None]
        * kernel[None, None, None, row, column, channel]
        for row, column, channel in np.ndindex(3, 3, channels)
    ]
    return lax.optimization_barrier(functools.reduce(jnp.add, terms))


_first_conv.defvjp(
    lambda maps, kernel: (_first_conv(maps, kernel), (maps, kernel)),
    lambda saved, grad: jax.vjp(functools.partial(portable.conv, stride=1), *saved)[1](grad),
)


@jax.custom_vjp
def _paired_conv(maps: jax.Array, kernel: jax.Array) -> jax.Array:
    """A 3×3 convolution that makes two neighbouring columns at once, as twice the output channels."""
    both = jnp.concatenate([jnp.pad(kernel, [(0, 0), (i, 1 - i), (0, 0), (0, 0)]) for i in (0, 1)], -1)
    pairs = lax.conv_general_dilated(
        maps, both, (1, 2), [(1, 1), (1, 1)], dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    return pairs.reshape(*maps.shape[:3], -1)


def _paired_backward(saved: tuple[jax.Array, jax.Array], grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    maps, kernel = saved
    (kernel_grad,) = jax.vjp(functools.partial(portable.conv, maps, stride=1), kernel)[1](grad)
    return _paired_conv(grad, kernel[::-1, ::-1].swapaxes(2, 3)), kernel_grad


_paired_conv.defvjp(lambda maps, kernel: (_paired_conv(maps, kernel), (maps, kernel)), _paired_backward)


def conv(maps: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    dtype = maps.dtype
    longest = max(maps.shape[1:3])
    channels = maps.shape[3]
    maps, kernel = maps.astype(jnp.float32), kernel.astype(jnp.float32)  # Winograd's sums need the digits.
    if kernel.shape[0] == 1:
        maps = maps[:, ::stride, ::stride]
        result = (maps.reshape(-1, channels) @ kernel[0, 0]).reshape(*maps.shape[:3], -1)
    elif kernel.shape[0] != 3:
        result = portable.conv(maps, kernel, stride)
    elif longest <= 4 or (stride == 1 and longest <= _WINOGRAD_SIZE and channels >= _WINOGRAD_CHANNELS):
        result = _winograd(maps, kernel)[:, ::stride, ::stride]
    elif stride == 1 and channels <= _FEW:
        result = _first_conv(maps, kernel)
    elif stride == 1 and channels <= _NARROW and maps.shape[2] % 2 == 0:
        result = _paired_conv(maps, kernel)
    else:
        result = portable.conv(maps, kernel, stride)
    return result.astype(dtype)


def _pool_forward(maps: jax.Array) -> tuple[jax.Array, jax.Array]:
    windows = maps.reshape(len(maps), maps.shape[1] // 2, 2, maps.shape[2] // 2, 2, -1)
    a, b, c, d = (windows[:, :, row, :, column] for row in (0, 1) for column in (0, 1))
    best = jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d))
    return best, jnp.where(a == best, 0, jnp.where(b == best, 1, jnp.where(c == best, 2, 3))).astype(jnp.int8)


def _pool_backward(winner: jax.Array, grad: jax.Array) -> tuple[jax.Array]:
    # Without the barrier XLA recomputes both for each of the window's four positions.
    winner, grad = lax.optimization_barrier((winner, grad))
    corner = np.arange(4, dtype=np.int8).reshape(1, 1, 2, 1, 2, 1)
    spread = jnp.where(winner[:, :, None, :, None] == corner, grad[:, :, None, :, None], 0)
    return (spread.reshape(len(grad), 2 * grad.shape[1], 2 * grad.shape[2], -1),)


@jax.custom_vjp
def _pool(maps: jax.Array) -> jax.Array:
    return _pool_forward(maps)[0]


_pool.defvjp(_pool_forward, _pool_backward)


def affine_pool(maps: jax.Array, scale: jax.Array, shift: jax.Array) -> jax.Array:
    """Pools first, so that batch norm and its gradient run on a quarter of the values."""
    height, width = maps.shape[1:3]
    sign = jnp.where(scale < 0, -1, 1).astype(maps.dtype)
    return portable.affine(
        _pool(maps[:, : height // 2 * 2, : width // 2 * 2] * sign[None, None, None]), scale * sign, shift
    )


stem_pool = portable.stem_pool
