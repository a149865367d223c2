"""CutMix, a gentler mix, and AugMix, of images `[B, H, W, C]` or `[B, H, W]`, at a traced strength."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

__all__ = ["augmix", "cutmix", "mix"]

_CHAINS = 3


def _per_example(values: jax.Array, inputs: jax.Array) -> jax.Array:
    return values.reshape(values.shape + (1,) * (inputs.ndim - values.ndim))


def _boxes(key: jax.Array, areas: jax.Array, height: int, width: int) -> jax.Array:
    """`[B, H, W]` masks of boxes that lie inside the image, and cover about these shares of it."""
    inside = []
    for length, axis_key in zip((height, width), jax.random.split(key), strict=True):
        side = jnp.round(jnp.sqrt(areas) * length)[:, None]
        start = jnp.floor(jax.random.uniform(axis_key, side.shape) * (length - side + 1))
        places = jnp.arange(length)[None]
        inside.append((places >= start) & (places < start + side))
    return inside[0][:, :, None] & inside[1][:, None, :]


def _blend(key: jax.Array, inputs: jax.Array, taken: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`taken` is the partner's share, `[B]` or `[B, H, W]`."""
    partners = jax.random.permutation(key, len(inputs))
    share = _per_example(taken, inputs)
    mixed = (1 - share) * inputs + share * inputs[partners]
    mixed = mixed.astype(inputs.dtype) if jnp.issubdtype(inputs.dtype, jnp.floating) else mixed
    return mixed, partners, 1 - taken.reshape(len(inputs), -1).mean(1)


def cutmix(key: jax.Array, images: jax.Array, epsilon: ArrayLike) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Pastes into each image a box of a random partner, of area `Beta(epsilon, epsilon)` (Yun et al., 2019).

    Returns `(mixed, partners, lam)` as `losses.mixup` does, with one `lam` an image: the share that is still
    its own.
    """
    area_key, box_key, partner_key = jax.random.split(key, 3)
    safe = jnp.maximum(jnp.asarray(epsilon, jnp.float32), 1e-8)
    area = jnp.where(jnp.asarray(epsilon) > 0, jax.random.beta(area_key, safe, safe, dtype=jnp.float32), 0)
    boxes = _boxes(box_key, jnp.broadcast_to(area, images.shape[:1]), *images.shape[1:3])
    return _blend(partner_key, images, boxes.astype(jnp.float32))


def mix(key: jax.Array, inputs: jax.Array, share: ArrayLike) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Mixup or CutMix, by a coin for each image; for rows of a table `[B, F]`, mixup alone.

    `share` is the partner's mean share, below 0.5, and lowers confidence by 0.7 times as much. Each example
    draws its own as `u ** (0.5 / share - 1) / 2` for a uniform u. Returns what `cutmix` does.
    """
    share_key, coin_key, box_key, partner_key = jax.random.split(key, 4)
    exponent = 0.5 / jnp.maximum(jnp.asarray(share, jnp.float32), 1e-12) - 1
    taken = jax.random.uniform(share_key, inputs.shape[:1]) ** exponent / 2
    if inputs.ndim > 2:
        cuts = jax.random.bernoulli(coin_key, shape=(len(inputs), 1, 1))
        taken = jnp.where(cuts, _boxes(box_key, taken, *inputs.shape[1:3]), taken[:, None, None])
    return _blend(partner_key, inputs, taken)


def _chain(key: jax.Array, image: jax.Array) -> jax.Array:
    """Some of AugMix's operations on an image in [0, 1]. The geometric ones are joined into one warp."""
    chosen_key, level_key = jax.random.split(key)
    levels = jax.random.uniform(level_key, (8,), minval=-1) * jax.random.bernoulli(chosen_key, 0.25, (8,))
    angle, shear_x, shear_y, right, down, posterize, solarize, stretch = levels
    height, width, channels = image.shape
    y = jnp.arange(height)[:, None] - (height - 1) / 2
    x = jnp.arange(width)[None] - (width - 1) / 2
    cos, sin = jnp.cos(0.16 * angle), jnp.sin(0.16 * angle)
    rows = jnp.round(cos * y + (sin + 0.09 * shear_y) * x + (0.1 * down + 0.5) * height - 0.5).clip(
        0, height - 1
    )
    columns = jnp.round(cos * x - (sin + 0.09 * shear_x) * y + (0.1 * right + 0.5) * width - 0.5).clip(
        0, width - 1
    )
    low = image.min((0, 1), keepdims=True)
    high = image.max((0, 1), keepdims=True)
    image = image.reshape(-1, channels)[(rows * width + columns).astype(jnp.int32)]
    image = jnp.where(stretch != 0, (image - low) / jnp.maximum(high - low, 1e-3), image)
    shades = jnp.where(jnp.abs(posterize) > 0.8, 8, 16)
    image = jnp.where(posterize != 0, jnp.floor(image * (shades - 1e-3)) / shades, image)
    return jnp.where(image > 1.001 - 0.3 * jnp.abs(solarize), 1 - image, image)


def augmix(key: jax.Array, images: jax.Array, share: ArrayLike) -> jax.Array:
    """Blends three chains of augmentations, and that with the image (Hendrycks et al., 2020).

    `share`, from 0 to 1, is the chains' mean share; at 0.5 it is uniform, as published. The operations are
    rotation, shears, shifts, posterising, solarising and autocontrast. Pixels may be on any scale: the
    batch's range stands for black to white.
    """
    chain_key, weight_key, share_key = jax.random.split(key, 3)
    pixels = (images if images.ndim == 4 else images[..., None]).astype(jnp.float32)
    black = pixels.min((0, 1, 2), keepdims=True)
    white = pixels.max((0, 1, 2), keepdims=True)
    unit = (pixels - black) / jnp.maximum(white - black, 1e-6)
    weights = jax.random.exponential(weight_key, (_CHAINS, len(images), 1, 1, 1)) + 1e-9
    chains = [jax.vmap(_chain)(keys, unit) for keys in jax.random.split(chain_key, (_CHAINS, len(images)))]
    blend = sum(
        weight * chain for weight, chain in zip(weights / weights.sum(0, keepdims=True), chains, strict=True)
    )
    taken = jax.random.uniform(share_key, images.shape[:1]) ** (
        1 / jnp.maximum(jnp.asarray(share, jnp.float32), 1e-12) - 1
    )
    return (pixels + _per_example(taken, pixels) * (blend - unit) * (white - black)).reshape(images.shape)
