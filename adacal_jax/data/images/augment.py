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
    """Returns `(x - mean) / std` as float32, or `x` unchanged if `statistics` is empty.

    With RGB statistics, greyscale images `[B, H, W]` become `[B, H, W, 3]`. With word `embeddings`, token IDs
    `[B, L]` become `[B, L * (D + 1)]`: each token's embedding and a 1, or zeros for the padding ID -1. So
    mixup acts on a text's embeddings as it does on a table's features.
    """
    if not statistics:
        return x
    if "embeddings" in statistics:
        embedded = jnp.asarray(statistics["embeddings"])[x]
        with_ones = jnp.pad(embedded, ((0, 0), (0, 0), (0, 1)), constant_values=1)
        return (with_ones * (x >= 0)[..., None]).reshape(x.shape[0], -1)
    if x.ndim == 3 and statistics["mean"].size == 3:  # Greyscale input to a network pretrained on RGB.
        x = x[..., None]
    mean, std = (lax.broadcast_to_rank(statistics[name], x.ndim) for name in ("mean", "std"))
    return (x.astype(jnp.float32) - mean) / std
