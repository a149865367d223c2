"""Corruptions of `[N, H, W, C]` images in [0, 1], modelled on CIFAR-C (Hendrycks and Dietterich, 2019).

The corrupted images are generated here, so they differ from those in the published CIFAR-C files.
"""

import io
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

Random = np.random.Generator


def _normal(x: np.ndarray, rng: Random) -> np.ndarray:
    return rng.standard_normal(x.shape, np.float32)


def _impulse_noise(x: np.ndarray, fraction: float, rng: Random) -> np.ndarray:
    """Salt-and-pepper noise: sets `fraction` of the values to 1 or 0, half each."""
    draws = rng.random(x.shape, np.float32)
    # A draw below `fraction / 2` gives True, which is 1, and the other draws below `fraction` give 0.
    return np.where(draws < fraction, draws < fraction / 2, x)


def _filter_height_and_width(x: np.ndarray, matrix_for: Callable[[int], np.ndarray]) -> np.ndarray:
    """Applies the `[length, length]` matrix `matrix_for(length)` along the height, and then the width."""
    down, across = (matrix_for(length).astype(np.float32) for length in x.shape[1:3])
    # A matrix is `[output pixel, input pixel]`. Each product moves its axis to the end: NHWC, NWCH, NCHW.
    return np.tensordot(np.tensordot(x, down, axes=(1, 1)), across, axes=(1, 1)).transpose(0, 2, 3, 1)


def _gaussian_blur(x: np.ndarray, sigma: float, rng: Random) -> np.ndarray:
    # Blurring the identity matrix gives the matrix that applies the 1-D blur.
    return _filter_height_and_width(
        x, lambda length: ndimage.gaussian_filter1d(np.eye(length), sigma, axis=0, mode="nearest")
    )


def _zoom_blur(x: np.ndarray, max_zoom: float, rng: Random) -> np.ndarray:
    """Averages the image zoomed about its centre by 1.00, 1.01 and so on, up to but not `max_zoom`."""

    def zoomed(zoom: float) -> np.ndarray:
        def matrix(length: int) -> np.ndarray:
            positions = np.arange(length) - (length - 1) / 2  # From the centre.
            # Linear interpolation weights `[output, input]`: the output at p reads the input at p / zoom.
            return np.maximum(1 - np.abs(positions[:, None] / zoom - positions[None]), 0)

        return _filter_height_and_width(x, matrix)

    zooms = np.arange(100, round(100 * max_zoom)) / 100
    return sum(map(zoomed, zooms), np.zeros_like(x)) / len(zooms)


def _brightness(x: np.ndarray, added: float, rng: Random) -> np.ndarray:
    """Raises each pixel's brightness (V in HSV) by `added`, up to 1, and keeps its hue and saturation."""
    brightness = x.max(-1, keepdims=True)
    # The pixel's colour at full brightness. A black pixel has no hue, so it gets white.
    colour = np.where(brightness > 0, x / np.maximum(brightness, 1e-9), 1)
    return colour * np.minimum(brightness + added, 1)


def _contrast(x: np.ndarray, scale: float, rng: Random) -> np.ndarray:
    mean = x.mean((1, 2), keepdims=True)
    return mean + scale * (x - mean)


def _pixelate(x: np.ndarray, scale: float, rng: Random) -> np.ndarray:
    """Shrinks the image by `scale` with a box filter, and enlarges it again."""

    def matrix(length: int) -> np.ndarray:
        # Resizing the identity along one axis gives the resize's matrix.
        small = Image.fromarray(np.eye(length, dtype=np.float32)).resize(
            (length, max(1, int(length * scale))), Image.Resampling.BOX
        )
        return np.asarray(small.resize((length, length), Image.Resampling.BOX))

    return _filter_height_and_width(x, matrix)


def _jpeg(x: np.ndarray, quality: float, rng: Random) -> np.ndarray:
    """Encodes each image as a JPEG of this `quality`, and decodes it again."""

    def compressed(pixels: np.ndarray) -> np.ndarray:
        file = io.BytesIO()
        Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(
            file, "JPEG", quality=int(quality)
        )
        return np.atleast_3d(np.asarray(Image.open(file)))

    return np.stack([compressed(pixels) for pixels in np.round(255 * x).astype(np.uint8)]) / np.float32(255)


class Corruption(NamedTuple):
    """A function `apply(images, parameter, rng)`, and its parameter at each severity from 1 to 5."""

    apply: Callable[[np.ndarray, float, Random], np.ndarray]
    severities: tuple[float, ...]


CORRUPTIONS = {
    "gaussian_noise": Corruption(lambda x, c, rng: x + c * _normal(x, rng), (0.04, 0.06, 0.08, 0.09, 0.10)),
    "shot_noise": Corruption(lambda x, c, rng: rng.poisson(c * x) / c, (500, 250, 100, 75, 50)),
    "impulse_noise": Corruption(_impulse_noise, (0.01, 0.02, 0.03, 0.05, 0.07)),
    "speckle_noise": Corruption(lambda x, c, rng: x + c * x * _normal(x, rng), (0.06, 0.1, 0.12, 0.16, 0.2)),
    "gaussian_blur": Corruption(_gaussian_blur, (0.4, 0.6, 0.7, 0.8, 1)),
    "zoom_blur": Corruption(_zoom_blur, (1.06, 1.11, 1.16, 1.21, 1.26)),
    "brightness": Corruption(_brightness, (0.05, 0.1, 0.15, 0.2, 0.3)),
    "contrast": Corruption(_contrast, (0.75, 0.5, 0.4, 0.3, 0.15)),
    "pixelate": Corruption(_pixelate, (0.95, 0.9, 0.85, 0.75, 0.65)),
    "jpeg_compression": Corruption(_jpeg, (80, 65, 58, 50, 40)),
}


def corrupted(images: np.ndarray, white: float, name: str, severity: int, rng: Random) -> np.ndarray:
    """Applies one corruption to a batch of images.

    Args:
      images: `[N, H, W, C]` or `[N, H, W]`, with pixels from 0 to `white`.
      white: the pixel value of white, such as 1 or 255.
      name: a key of `CORRUPTIONS`.
      severity: from 1 (mildest) to 5.
      rng: the random generator for the noise.

    Returns:
      The corrupted images, with the shape, dtype and pixel range of `images`.
    """
    corruption = CORRUPTIONS[name]
    parameter = corruption.severities[severity - 1]
    # The reshape gives `[N, H, W]` images a channel axis.
    in_unit_range = (images.reshape(*images.shape[:3], -1) / np.float32(white)).astype(np.float32)
    noisy = white * corruption.apply(in_unit_range.clip(0, 1), parameter, rng).clip(0, 1)
    return (noisy if images.dtype.kind == "f" else np.round(noisy)).astype(images.dtype).reshape(images.shape)
