"""CPU-optimised versions of the operations in `portable`, with the same parameters and results."""

import functools

import jax
import jax.numpy as jnp

from adacal_jax.models import portable
from adacal_jax.models.cpu import direct, winograd
from adacal_jax.models.cpu.pooling import affine_pool as affine_pool

_MAX_SMALL_SIDE = 8  # On larger maps the dense transforms of `small_conv` cost more than they save.
_MIN_SMALL_CHANNELS = 64  # Likewise with fewer channels, except on maps up to 4×4.
_MAX_SMALL_VALUES = 2**21  # Likewise in larger batches, whose transforms are far from fitting in the cache.
_MIN_TILED_CHANNELS = 64  # With fewer channels, copying a larger map into tiles costs more than it saves.
_MAX_IMAGE_CHANNELS = 3  # Up to this many channels, the input is treated as a raw image.
_MAX_NARROW_CHANNELS = 16  # Up to this many channels, XLA's convolution runs at half its usual speed.

_OPTIONS: dict[str, str | int] = {
    # Use YNNPACK only for reductions: they are faster than XLA's, but its convs and matmuls are slower.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE",
    "xla_cpu_prefer_vector_width": 512,
}


@functools.cache
def compiler_options() -> dict[str, str | int]:
    """Returns the entries of `_OPTIONS` that the installed XLA supports, to pass to `jax.jit`."""

    def is_supported(name: str) -> bool:
        try:  # Compile a trivial function with only this option.
            jax.jit(jnp.negative).lower(1.0).compile({name: _OPTIONS[name]})  # type: ignore[dict-item]
        except jax.errors.JaxRuntimeError:
            return False
        return True

    return {name: value for name, value in _OPTIONS.items() if is_supported(name)}


def conv(maps: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """Computes `portable.conv` in float32, with the fastest CPU implementation for these shapes.

    Every branch computes the same convolution. The limits on sizes and channels say where each is fastest.
    """
    dtype = maps.dtype
    _, height, width, channels = maps.shape
    maps, kernel = maps.astype(jnp.float32), kernel.astype(jnp.float32)  # Winograd needs the precision.
    is_small_map = max(height, width) <= _MAX_SMALL_SIDE and maps.size <= _MAX_SMALL_VALUES
    if kernel.shape[0] == 1:  # A 1×1 convolution is a matmul over the channels.
        maps = maps[:, ::stride, ::stride]
        result = (maps.reshape(-1, channels) @ kernel[0, 0]).reshape(*maps.shape[:3], -1)
    elif kernel.shape[0] == 7 and stride == 2 and channels <= _MAX_IMAGE_CHANNELS:
        result = direct.stem_conv(maps, kernel)
    elif kernel.shape[0] != 3:  # All the remaining special cases are 3×3.
        result = portable.conv(maps, kernel, stride)
    elif max(height, width) <= 4:  # XLA's convolution is so slow here that even discarding outputs pays.
        result = winograd.small_conv(maps, kernel)[:, ::stride, ::stride]
    elif stride == 1 and is_small_map and channels >= _MIN_SMALL_CHANNELS:
        result = winograd.small_conv(maps, kernel)
    elif stride == 1 and channels >= _MIN_TILED_CHANNELS:
        result = winograd.tiled_conv(maps, kernel)
    elif stride == 1 and channels <= _MAX_IMAGE_CHANNELS:
        result = direct.first_conv(maps, kernel)  # A network's first layer, on a raw image.
    elif stride == 1 and channels <= _MAX_NARROW_CHANNELS and width % 2 == 0:
        result = direct.paired_conv(maps, kernel)  # It computes the columns in pairs, hence the even width.
    elif stride == 2:
        result = direct.strided_conv(maps, kernel)
    else:
        result = portable.conv(maps, kernel, stride)
    return result.astype(dtype)
