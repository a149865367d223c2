"""Augmentations with a strength: CutMix, `mix`, AugMix, and `trivial_mix`, which `adacal` steers.

Images are `[B, H, W, C]` or `[B, H, W]`. Every strength may be traced under `jit`.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from adacal_jax import losses, photo_ops

__all__ = ["augmix", "cutmix", "mix", "trivial_mix"]

_CHAINS = 3
_SHIFT = 1 / 16  # Of an image's side.
_MIN_ALIGNMENT = 0.05
_ALIGNED_SHIFT_CHANCE = 0.3


def _boxes(key: jax.Array, areas: jax.Array, height: int, width: int) -> jax.Array:
    """Returns `[B, H, W]` masks of random boxes inside the image, covering about the fractions `areas`."""

    def random_interval(axis_key: jax.Array, length: int) -> jax.Array:
        """Returns the `[B, length]` masks of the rows, or the columns, that the boxes cover."""
        side = jnp.round(jnp.sqrt(areas) * length)[:, None]
        start = jnp.floor(jax.random.uniform(axis_key, side.shape) * (length - side + 1))
        positions = jnp.arange(length)[None]
        return (positions >= start) & (positions < start + side)

    row_key, column_key = jax.random.split(key)
    return random_interval(row_key, height)[:, :, None] & random_interval(column_key, width)[:, None, :]


def _blend(
    key: jax.Array, inputs: jax.Array, partner_weight: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Blends each input with a random partner, whose weight is per example `[B]` or per pixel `[B, H, W]`.

    Returns the blended inputs, the partners' `[B]` indices, and the `[B]` weights of the inputs' own labels.
    """
    partners = jax.random.permutation(key, len(inputs))
    weight = losses.along_batch(partner_weight, inputs)
    mixed = (1 - weight) * inputs + weight * inputs[partners]
    mixed = mixed.astype(inputs.dtype) if jnp.issubdtype(inputs.dtype, jnp.floating) else mixed
    own_share = 1 - partner_weight.reshape(len(inputs), -1).mean(1)  # The mean is over any pixels.
    return mixed, partners, own_share


def cutmix(key: jax.Array, images: jax.Array, epsilon: ArrayLike) -> tuple[jax.Array, jax.Array, jax.Array]:
    """CutMix: pastes a random box from a partner image of the same batch into each image (Yun et al., 2019).

    The box lies inside the image, and the fraction of the area it covers is drawn from
    `Beta(epsilon, epsilon)`.

    Args:
      key: a PRNG key.
      images: the batch, `[B, H, W, C]` or `[B, H, W]`.
      epsilon: the Beta distribution's parameter. A scalar draws one area for the whole batch, and `[B]` draws
        one per image. 0 leaves the images unchanged.

    Returns:
      `(mixed, partners, lam)` as in `losses.mixup`, except that `lam` is always `[B]`. It is the fraction of
      each image's pixels that were not replaced.
    """
    area_key, box_key, partner_key = jax.random.split(key, 3)
    concentration = jnp.maximum(jnp.asarray(epsilon, jnp.float32), 1e-8)
    area = jnp.where(
        jnp.asarray(epsilon) > 0,
        jax.random.beta(area_key, concentration, concentration, dtype=jnp.float32),
        0,
    )
    boxes = _boxes(box_key, jnp.broadcast_to(area, images.shape[:1]), *images.shape[1:3])
    return _blend(partner_key, images, boxes.astype(jnp.float32))


def mix(key: jax.Array, inputs: jax.Array, share: ArrayLike) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Applies mixup or CutMix to each image, with equal probability. Tabular inputs always get mixup.

    Each example draws its partner's weight as `u ** (0.5 / share - 1) / 2`, with u uniform on [0, 1]. That
    weight has mean `share` and is at most 0.5, so the original example dominates.

    Args:
      key: a PRNG key.
      inputs: images `[B, H, W, C]` or `[B, H, W]`, or tabular features `[B, F]`.
      share: the partner's mean weight, below 0.5, a scalar or `[B]`. Training with it lowers the model's mean
        confidence by about `0.7 * share`.

    Returns:
      `(mixed, partners, lam)` as in `losses.mixup`, except that `lam`, the original example's weight, is
      always `[B]`.
    """
    keys = jax.random.split(key, 4)
    exponent = 0.5 / jnp.maximum(jnp.asarray(share, jnp.float32), 1e-12) - 1
    partner_weight = jax.random.uniform(keys[0], inputs.shape[:1]) ** exponent / 2
    return _mixup_or_cutmix(keys[1:], inputs, partner_weight)


def _mixup_or_cutmix(
    keys: jax.Array, inputs: jax.Array, partner_weight: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Mixes each image with a random partner, by mixup or by CutMix. Other inputs always get mixup.

    It takes three PRNG keys, and the partners' `[B]` shares, of which 0 leaves an input unchanged.
    Returns the mixed inputs, the partners' `[B]` indices, and the `[B]` weights of the inputs' own labels.
    """
    coin_key, box_key, partner_key = keys
    if inputs.ndim > 2:  # For images, the `[B]` weights become one for each pixel, `[B, H, W]`.
        use_cutmix = jax.random.bernoulli(coin_key, shape=(len(inputs), 1, 1))
        is_in_box = _boxes(box_key, partner_weight, *inputs.shape[1:3])
        # CutMix's weight is 1 inside the box and 0 outside. Mixup's is the same for every pixel.
        partner_weight = jnp.where(use_cutmix, is_in_box, partner_weight[:, None, None])
    return _blend(partner_key, inputs, partner_weight)


def _min_max_scale(images: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Min-max scales each channel over the batch. Returns `[B, H, W, C]` pixels in [0, 1], min and range."""
    pixels = (images if images.ndim == 4 else images[..., None]).astype(jnp.float32)
    channel_min = pixels.min((0, 1, 2), keepdims=True)
    channel_range = pixels.max((0, 1, 2), keepdims=True) - channel_min
    return (pixels - channel_min) / jnp.maximum(channel_range, 1e-6), channel_min, channel_range


def _alignment(pixels: jax.Array, distance: int) -> jax.Array:
    """Measures how well `[B, H, W, C]` images line up: about 0 for unrelated photos, 1 for identical images.

    It is the fraction of the edge energy that survives averaging the images. Edges in different places cancel
    out, whereas those of centred objects on a plain background do not. An edge is the difference between two
    pixels `distance` apart on a diagonal.
    """
    edges = pixels[:, distance:, distance:] - pixels[:, :-distance, :-distance]
    surviving = jnp.mean(edges.mean(0) ** 2) / jnp.maximum(jnp.mean(edges**2), 1e-12)
    # For B unrelated images, 1 / B survives by chance. Rescale so that this gives 0.
    return (len(pixels) * surviving - 1) / max(len(pixels) - 1, 1)


def _shifts(key: jax.Array, pixels: jax.Array) -> jax.Array:
    """Draws a random `[B, 2]` translation (down, across) for the images, in whole pixels.

    If the batch's images are aligned, as centred digits are, most get no shift: position is then a useful
    feature, which the test images have too.
    """
    max_shift = round(_SHIFT * min(pixels.shape[1:3]))
    shifts = jax.random.randint(key, (len(pixels), 2), -max_shift, max_shift + 1)
    if max_shift == 0:
        return shifts
    chance = jnp.where(_alignment(pixels, max_shift) > _MIN_ALIGNMENT, _ALIGNED_SHIFT_CHANCE, 1.0)
    is_shifted = jax.random.uniform(jax.random.fold_in(key, 1), (len(pixels), 1)) < chance
    return jnp.where(is_shifted, shifts, 0)


def _trivial_augment(key: jax.Array, images: jax.Array, chance: jax.Array) -> jax.Array:
    """Shifts the images, and with probability `chance` applies one random operation at a random level."""
    coin_key, choice_key, level_key, shift_key = jax.random.split(key, 4)
    batch_size, num_operations = len(images), len(photo_ops.Levels._fields)  # One field per operation.
    is_changed = jax.random.uniform(coin_key, (batch_size,)) < chance
    level = is_changed * jax.random.uniform(level_key, (batch_size,), minval=-1)
    operation = jax.random.randint(choice_key, (batch_size,), 0, num_operations)
    # Every operation runs on every image, at level 0 unless it is the chosen one.
    levels = photo_ops.Levels(*(jnp.where(operation == k, level, 0) for k in range(num_operations)))
    pixels, channel_min, channel_range = _min_max_scale(images)
    recoloured = jax.vmap(photo_ops.recoloured)(pixels, levels)
    warped = jax.vmap(photo_ops.warped)(recoloured, levels, _shifts(shift_key, pixels))
    return (channel_min + channel_range * warped).reshape(images.shape)


def trivial_mix(
    key: jax.Array, inputs: jax.Array, strength: ArrayLike
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Augments a batch with one strength, which runs from a small shift to TrivialAugment with mixing.

    Every image is shifted by up to a sixteenth of its side, with mirrored edges. If the batch's images are
    aligned, as centred objects on a plain background are, only 30% are shifted. With probability
    `min(strength, 1)` an image gets one TrivialAugment operation. With probability `strength - 0.5` it is
    then mixed with a partner, by mixup or CutMix. No image is flipped. Tabular inputs get only the mixup.

    Args:
      key: a PRNG key.
      inputs: images `[B, H, W, C]` or `[B, H, W]` on any scale, or tabular features `[B, F]`.
      strength: from 0 to 1.5, a scalar or `[B]`.

    Returns:
      `(mixed, partners, lam)` as in `mix`.
    """
    keys, strength = jax.random.split(key, 6), jnp.asarray(strength, jnp.float32)
    if inputs.ndim > 2:
        inputs = _trivial_augment(keys[0], inputs, chance=strength)
    is_mixed = jax.random.uniform(keys[1], inputs.shape[:1]) < strength - 0.5
    partner_weight = is_mixed * jax.random.uniform(keys[2], inputs.shape[:1])  # 0 leaves an input unmixed.
    # The last three keys draw the choice of mixup or CutMix, the boxes and the partners.
    return _mixup_or_cutmix(keys[3:], inputs, partner_weight)


def _augmix_warp(
    image: jax.Array,
    angle: jax.Array,
    shear_x: jax.Array,
    shear_y: jax.Array,
    right: jax.Array,
    down: jax.Array,
) -> jax.Array:
    """Warps an `[H, W, C]` image. A level of 1 rotates by 0.16 radians, shears by 0.09, or shifts by 10%."""
    height, width, channels = image.shape
    # Find each output pixel's source. `y` and `x` are measured from the centre.
    y = jnp.arange(height)[:, None] - (height - 1) / 2
    x = jnp.arange(width)[None] - (width - 1) / 2
    cos, sin = jnp.cos(0.16 * angle), jnp.sin(0.16 * angle)
    warped_y = cos * y + (sin + 0.09 * shear_y) * x
    warped_x = cos * x - (sin + 0.09 * shear_x) * y
    # Shift, and convert back to pixel indices, in which the centre is at `0.5 * height - 0.5`.
    rows = jnp.round(warped_y + (0.1 * down + 0.5) * height - 0.5)
    columns = jnp.round(warped_x + (0.1 * right + 0.5) * width - 0.5)
    flat_index = (rows.clip(0, height - 1) * width + columns.clip(0, width - 1)).astype(jnp.int32)
    return image.reshape(-1, channels)[flat_index]


def _augmix_chain(key: jax.Array, image: jax.Array) -> jax.Array:
    """Applies each of AugMix's eight operations, with probability 0.25, to an `[H, W, C]` image in [0, 1].

    Each has a random level in [-1, 1], and level 0 skips it. The five geometric ones are done as one warp.
    """
    chosen_key, level_key = jax.random.split(key)
    levels = jax.random.uniform(level_key, (8,), minval=-1) * jax.random.bernoulli(chosen_key, 0.25, (8,))
    angle, shear_x, shear_y, right, down, posterize, solarize, autocontrast = levels
    darkest, brightest = image.min((0, 1), keepdims=True), image.max((0, 1), keepdims=True)
    image = _augmix_warp(image, angle, shear_x, shear_y, right, down)
    # Autocontrast: in each channel, the original image's darkest value becomes 0 and its brightest 1.
    image = jnp.where(autocontrast != 0, (image - darkest) / jnp.maximum(brightest - darkest, 1e-3), image)
    # Posterise: round down to one of 16 shades, or of 8 at the strongest levels.
    num_shades = jnp.where(jnp.abs(posterize) > 0.8, 8, 16)
    shade_index = jnp.floor(image * (num_shades - 1e-3))  # The 1e-3 keeps a pixel of 1 below `num_shades`.
    image = jnp.where(posterize != 0, shade_index / num_shades, image)
    # Solarise: invert the pixels above a threshold.
    threshold = 1.001 - 0.3 * jnp.abs(solarize)  # From above every pixel at level 0, down to about 0.7.
    return jnp.where(image > threshold, 1 - image, image)


def augmix(key: jax.Array, images: jax.Array, share: ArrayLike) -> jax.Array:
    """AugMix: blends each image with a weighted sum of three random augmentations (Hendrycks et al., 2020).

    Each augmentation is a random chain of rotation, shears, shifts, posterising, solarising and autocontrast.
    Images are not mixed with each other, so the labels do not change.

    Args:
      key: a PRNG key.
      images: the batch, `[B, H, W, C]` or `[B, H, W]`. Pixels may be on any scale: each channel's minimum and
        maximum over the batch are treated as black and white.
      share: the mean weight of the augmented version, from 0 to 1, a scalar or `[B]`. At 0.5 the weight is
        uniform on [0, 1], as in the paper.

    Returns:
      The augmented images as float32, with the shape and scale of `images`.
    """
    chain_key, weight_key, share_key = jax.random.split(key, 3)
    normalized, _, channel_range = _min_max_scale(images)
    # Exponential draws, once normalised, are Dirichlet(1, 1, 1) weights for the chains.
    weights = jax.random.exponential(weight_key, (_CHAINS, len(images), 1, 1, 1)) + 1e-9
    chains = [  # Each is one augmented version of the whole batch.
        jax.vmap(_augmix_chain)(keys, normalized)
        for keys in jax.random.split(chain_key, (_CHAINS, len(images)))
    ]
    augmented = sum(
        weight * chain for weight, chain in zip(weights / weights.sum(0, keepdims=True), chains, strict=True)
    )
    # With u uniform on [0, 1], `u ** (1 / share - 1)` has the mean `share`.
    exponent = 1 / jnp.maximum(jnp.asarray(share, jnp.float32), 1e-12) - 1
    blend_weight = jax.random.uniform(share_key, images.shape[:1]) ** exponent
    # Move each image that far towards its augmented version. `channel_range` restores the original scale.
    change = losses.along_batch(blend_weight, normalized) * (augmented - normalized) * channel_range
    return images.astype(jnp.float32) + change.reshape(images.shape)
