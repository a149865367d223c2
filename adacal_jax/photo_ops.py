"""Random distortions of single images, as pure functions. `mixing` applies them to batches.

An image is `[H, W, C]`, with pixels from 0 to 1. A level runs from -1 to 1, and 0 changes nothing.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Levels(NamedTuple):
    """The level of each of TrivialAugment's operations (Müller and Hutter, 2021)."""

    rotate: jax.Array
    shear_x: jax.Array
    shear_y: jax.Array
    translate_x: jax.Array
    translate_y: jax.Array
    brightness: jax.Array
    colour: jax.Array
    contrast: jax.Array
    sharpness: jax.Array
    posterize: jax.Array
    solarize: jax.Array
    autocontrast: jax.Array
    nothing: jax.Array


def recoloured(image: jax.Array, levels: Levels) -> jax.Array:
    """Applies TrivialAugment's colour operations to an `[H, W, C]` image in [0, 1]. Level 0 skips one."""
    padded = jnp.pad(image, [(1, 1), (1, 1), (0, 0)], "edge")
    # A weighted mean of each pixel (twice) and its four neighbours.
    blurred = (padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:] + 2 * image) / 6
    low, high = image.min((0, 1), keepdims=True), image.max((0, 1), keepdims=True)
    image = (  # Each term moves the image away from a black, grey, flat or blurred version of itself.
        image
        + levels.brightness * image
        + levels.colour * (image - image.mean(2, keepdims=True))
        + levels.contrast * (image - image.mean())
        + levels.sharpness * (image - blurred)
    )
    # Autocontrast stretches each channel's original range to [0, 1].
    image = jnp.where(levels.autocontrast != 0, (image - low) / jnp.maximum(high - low, 1e-3), image)
    # Posterising keeps from 8 bits down to 2. Solarising inverts the pixels above a threshold.
    shades = 2 ** jnp.round(8 - 6 * jnp.abs(levels.posterize))
    image = jnp.where(levels.posterize != 0, jnp.floor(image * shades) / shades, image).clip(0, 1)
    return jnp.where(image > 1 - jnp.abs(levels.solarize), 1 - image, image)


def _mirrored_index(position: jax.Array, length: int) -> jax.Array:
    """Rounds positions to pixels, and reflects those outside the image at its edges."""
    index = jnp.round(position).astype(jnp.int32) % (2 * length)
    return jnp.where(index < length, index, 2 * length - 1 - index)


def warped(image: jax.Array, levels: Levels, shift: jax.Array) -> jax.Array:
    """Rotates, shears and translates an `[H, W, C]` image by `levels`, with nearest-neighbour sampling.

    `shift` is a further translation, `[2]` whole pixels (vertical, horizontal).
    """
    height, width, channels = image.shape
    middle_y, middle_x = (height - 1) / 2, (width - 1) / 2
    y, x = jnp.arange(height)[:, None] - middle_y, jnp.arange(width)[None] - middle_x
    # For each output pixel, find its source pixel. `y` and `x` are measured from the centre.
    # At level 1, the rotation is 135° and a translation is half the image.
    angle = np.radians(135) * levels.rotate
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    rows = cos * y + (sin + levels.shear_y) * x + levels.translate_y * height / 2 + shift[0] + middle_y
    columns = cos * x - (sin + levels.shear_x) * y + levels.translate_x * width / 2 + shift[1] + middle_x
    pixels = image.reshape(-1, channels)
    # Look up the nearest source pixel by its flat index. Positions outside the image are reflected.
    return pixels[_mirrored_index(rows, height) * width + _mirrored_index(columns, width)]
