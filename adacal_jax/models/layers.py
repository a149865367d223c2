"""The layers that the backbones share, with PyTorch's default initialisers and batch-norm settings."""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from adacal_jax.models import cpu, portable

KERNEL_INIT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")  # Uniform in ±1 / sqrt(fan-in).
_MOMENTUM = 0.9
_EPSILON = 1e-5


def dense(
    x: jax.Array, features: int, name: str, dtype: DTypeLike, precision: str | None = None
) -> jax.Array:
    """Applies a new `nn.Dense` layer with PyTorch's initialisation to `x`. Call it in a compact module."""
    bound = x.shape[-1] ** -0.5  # The bias is uniform in ±1 / sqrt(fan-in), like the kernel.

    def bias_init(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32) -> jax.Array:
        return jax.random.uniform(key, shape, dtype, -bound, bound)

    return nn.Dense(
        features, dtype=dtype, precision=precision, kernel_init=KERNEL_INIT, bias_init=bias_init, name=name
    )(x)


class ConvNorm(nn.Module):
    """A convolution without bias, batch norm with float32 statistics, and an optional max-pool.

    Attributes:
      conv_ops: the module that implements the operations, `portable` or `cpu`.
      features: the number of output channels.
      kernel_size: the kernel's height and width.
      stride: the convolution's stride.
      pool: whether to end with a max-pool of stride 2. It is skipped if the height or width is 1.
      pool_window: the max-pool's window size, 2 or 3.
      initial_norm_scale: the initial value of batch norm's scale.
    """

    conv_ops: ModuleType
    features: int
    kernel_size: int = 3
    stride: int = 1
    pool: bool = False
    pool_window: int = 2
    initial_norm_scale: float = 1.0

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        shape = (self.features,)
        kernel = self.param(
            "kernel",
            KERNEL_INIT,
            (self.kernel_size, self.kernel_size, x.shape[-1], self.features),
            jnp.float32,
        )
        scale = self.param("scale", nn.initializers.constant(self.initial_norm_scale), shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, shape, jnp.float32)
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        running_var = self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)

        x = self.conv_ops.conv(x, kernel.astype(x.dtype), self.stride)
        mean, var = running_mean.value, running_var.value
        if train and not self.is_initializing():
            x32 = x.astype(jnp.float32)
            count = x.size // self.features  # The values in each channel.
            mean = x32.mean((0, 1, 2))
            # E[x²] - E[x]² can round below 0.
            var = jnp.maximum((x32 * x32).mean((0, 1, 2)) - mean * mean, 0)
            running_mean.value += (1 - _MOMENTUM) * (mean - running_mean.value)
            # As in PyTorch, the running variance is the unbiased one (Bessel's correction).
            running_var.value += (1 - _MOMENTUM) * (var * (count / max(count - 1, 1)) - running_var.value)
        # Batch norm, `(x - mean) / std * scale + bias`, folded into one scale and one shift per channel.
        scale = scale * lax.rsqrt(var + _EPSILON)
        shift = bias - mean * scale
        if self.pool and min(x.shape[1:3]) >= 2:
            return self.conv_ops.affine_pool(x, scale, shift, self.pool_window)  # Also max-pools.
        return portable.affine(x, scale, shift)  # `x * scale + shift`, the same on every platform.


class Hidden(nn.Module):
    """An identity layer that marks where a regulariser's `on_hidden` hook is applied."""

    def __call__(self, x: jax.Array) -> jax.Array:
        return x


def at_hidden_layers(
    key: jax.Array, change: Callable[[jax.Array, jax.Array], jax.Array]
) -> AbstractContextManager:
    """Returns a context manager in which every `Hidden` layer outputs `change(layer_key, x)` instead of `x`.

    Each layer gets a different key, derived from `key`.
    """
    layer_index = itertools.count()

    # Flax calls this in place of every method of every module.
    def intercept(call: Callable, args: tuple, kwargs: dict, context: nn.module.InterceptorContext) -> object:
        result = call(*args, **kwargs)
        is_hidden = isinstance(context.module, Hidden) and context.method_name == "__call__"
        return change(jax.random.fold_in(key, next(layer_index)), result) if is_hidden else result

    return nn.intercept_methods(intercept)


class Backbone(nn.Module):
    """The base class of the built-in backbones.

    Attributes:
      width: the number of channels (or units) in the first layer.
      dtype: the dtype of the activations. Weights are always float32.
      cpu_forms: whether to use the CPU-optimised convolutions and pooling, which take the same parameters.
    """

    width: int = 64
    dtype: DTypeLike = jnp.float32
    cpu_forms: bool = False

    @property
    def conv_ops(self) -> ModuleType:
        """The module that implements convolution and pooling, `cpu` or `portable`."""
        return cpu if self.cpu_forms else portable

    def as_nhwc(self, images: jax.Array) -> jax.Array:
        """Returns the images as `[N, H, W, C]` in `dtype`, adding a channel axis to `[N, H, W]`."""
        return (images if images.ndim == 4 else images[..., None]).astype(self.dtype)
