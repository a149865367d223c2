"""Augmentation and standardisation of a batch, on the device."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

_PAD = 4


def flip(key: jax.Array, images: jax.Array) -> jax.Array:
    """Mirrors about half of the images."""
    chosen = jax.random.bernoulli(key, shape=(len(images),) + (1,) * (images.ndim - 1))
    return jnp.where(chosen, images[:, :, ::-1], images)


def crop(key: jax.Array, images: jax.Array) -> jax.Array:
    """Pads with zeros and cuts a random window of the first size."""
    channels = images.ndim - 3
    padded = jnp.pad(images, [(0, 0), (_PAD, _PAD), (_PAD, _PAD)] + [(0, 0)] * channels)
    corners = jax.random.randint(key, (len(images), 2), 0, 2 * _PAD + 1)
    return jax.vmap(lambda image, at: lax.dynamic_slice(image, (*at, *[0] * channels), images.shape[1:]))(
        padded, corners
    )


def _crop_flip(key: jax.Array, images: jax.Array) -> jax.Array:
    crop_key, flip_key = jax.random.split(key)
    return flip(flip_key, crop(crop_key, images))


AUGMENTATIONS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "none": lambda key, images: images,
    "flip": flip,
    "crop_flip": _crop_flip,
}


def standardize(x: jax.Array, statistics: dict[str, jax.Array]) -> jax.Array:
    if not statistics:
        return x
    mean, std = (lax.broadcast_to_rank(statistics[name], x.ndim) for name in ("mean", "std"))
    return (x.astype(jnp.float32) - mean) / std
