"""Augmentation and standardisation of a batch, on the device."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

Augmentation = Callable[[jax.Array, jax.Array], jax.Array]  # (key, raw images) -> augmented images.

_PAD = 4


def flip(key: jax.Array, images: jax.Array) -> jax.Array:
    """Flips each image horizontally with probability 0.5."""
    is_flipped = jax.random.bernoulli(key, shape=(len(images),) + (1,) * (images.ndim - 1))
    return jnp.where(is_flipped, images[:, :, ::-1], images)


def _shifted(images: jax.Array, offsets: jax.Array, axis: int) -> jax.Array:
    """Pads `axis` with zeros, and crops each image back to its size, starting at that image's offset.

    `offsets` is `[B]`, from 0 to `2 * _PAD`. This selects among static slices instead of gathering, because
    gathers are slow on TPUs.
    """
    padding = [(_PAD, _PAD) if other == axis else (0, 0) for other in range(images.ndim)]
    padded = jnp.pad(images, padding)
    offsets = offsets.reshape(-1, *[1] * (images.ndim - 1))  # `[B, 1, ...]`, to broadcast over each image.
    for offset in range(2 * _PAD + 1):
        window = lax.slice_in_dim(padded, offset, offset + images.shape[axis], axis=axis)
        images = jnp.where(offsets == offset, window, images)
    return images


def crop(key: jax.Array, images: jax.Array) -> jax.Array:
    """Pads each image with 4 zeros on every side, and takes a random crop of the original size."""
    corners = jax.random.randint(key, (len(images), 2), 0, 2 * _PAD + 1)
    return _shifted(_shifted(images, corners[:, 0], axis=1), corners[:, 1], axis=2)


def _crop_flip(key: jax.Array, images: jax.Array) -> jax.Array:
    crop_key, flip_key = jax.random.split(key)
    return flip(flip_key, crop(crop_key, images))


AUGMENTATIONS: dict[str, Augmentation] = {
    "none": lambda key, images: images,
    "flip": flip,
    "crop_flip": _crop_flip,
}


def standardize(x: jax.Array, statistics: dict) -> jax.Array:
    """Turns a raw batch into the network's input, according to what `statistics` holds.

    - Nothing: `x` is unchanged.
    - `mean` and `std`: `(x - mean) / std` as float32. With RGB statistics, `[B, H, W]` gets three channels.
    - Word `embeddings`: token IDs `[B, L]` are embedded here, because mixup cannot interpolate IDs. Each
      token becomes its D values and a mask value of 1, and padding becomes zeros: `[B, L * (D + 1)]`.
    """
    if not statistics:
        return x
    if "embeddings" in statistics:
        embedded = jnp.asarray(statistics["embeddings"])[x]
        with_mask = jnp.pad(embedded, ((0, 0), (0, 0), (0, 1)), constant_values=1)
        return (with_mask * (x >= 0)[..., None]).reshape(x.shape[0], -1)  # The padding ID is -1.
    if x.ndim == 3 and statistics["mean"].size == 3:  # Greyscale input to a network pretrained on RGB.
        x = x[..., None]
    mean, std = (lax.broadcast_to_rank(statistics[name], x.ndim) for name in ("mean", "std"))
    return (x.astype(jnp.float32) - mean) / std
