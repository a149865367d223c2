"""From images of any size and mode to arrays of one shape."""

import contextlib
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from adacal_jax._io.errors import UserError
from adacal_jax.data.options import DataOptions
from adacal_jax.data.streamed import Streamed

_MIXED_SIZE = 64
_LARGEST_SIDE, _REDUCED_SIDE = 512, 224
_DEPTHS = (8, 10, 12, 14, 16)


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I")


class ImageFormat(NamedTuple):
    """How a run prepares its images. It is stored with the run, and applied again to new ones.

    Attributes:
      size: width and height.
      grey: one channel, and not three.
      bits: the bits that 16-bit files really use. Pixels are then floats from 0 to 255, so no level is lost.
    """

    size: tuple[int, int]
    grey: bool
    bits: int | None = None
    bicubic: bool = False
    first_release: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size[1], self.size[0], 1 if self.grey else 3

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint8 if self.bits is None else np.float32)

    def _from_deep(self, image: Image.Image) -> Image.Image:
        levels = np.asarray(image)
        if self.first_release:
            return Image.fromarray((levels.clip(0, 65535) >> 8).astype(np.uint8))
        if self.bits is None:
            raise ValueError("it has 16 bits a pixel, and the training images have 8")
        if levels.max() >= 4 << self.bits:
            raise ValueError(f"its values reach {levels.max()}, and the training images use {self.bits} bits")
        return Image.fromarray(np.float32(levels * (255 / (2**self.bits - 1))))

    def to_array(self, image: Image.Image) -> np.ndarray:
        """`[H, W, C]`: upright, on white where transparent, scaled and cropped about the centre."""
        if image.mode == "F":
            raise ValueError("its pixels are floats, whose range is unknown; save them in an .npz")
        if not self.first_release:
            # A JPEG decodes much faster at a fraction of its size.
            image.draft(None, (2 * max(self.size),) * 2)
        ImageOps.exif_transpose(image, in_place=True)
        if _is_deep(image):
            image = self._from_deep(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        if image.mode not in ("F", mode := "L" if self.grey else "RGB"):
            image = image.convert(mode)
        if image.size != tuple(self.size):
            image = ImageOps.fit(
                image, self.size, Image.Resampling.BICUBIC if self.bicubic else Image.Resampling.BILINEAR
            )
        return np.broadcast_to(np.atleast_3d(np.asarray(image)), self.shape).astype(self.dtype)

    def of_files(self, paths: Sequence[str]) -> Streamed:
        def decode(row: int) -> np.ndarray:
            with _opened(paths[row]) as image:
                return self.to_array(image)

        return Streamed(decode, np.arange(len(paths)), self.shape, self.dtype)


@contextlib.contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} is not a readable image ({error}). Mend it or move it away.") from error


def common_size(sizes: Collection[tuple[int, int]], options: DataOptions) -> tuple[int, int]:
    """`image_size` squared if given; else the images' common size if it is small; else at most 64×64."""
    if options.image_size is not None:
        return options.image_size, options.image_size
    if len(sizes) > 1:
        side = min(_MIXED_SIZE, max(map(min, sizes)))
        size = side, side
    else:
        ((width, height),) = sizes
        if options.first_release or width * height <= _LARGEST_SIDE**2:
            return width, height
        size = (
            max(1, width * _REDUCED_SIDE // max(width, height)),
            max(1, height * _REDUCED_SIDE // max(width, height)),
        )
    warnings.warn(
        f"The images are resized to {size[0]}×{size[1]}. --image_size sets another size.", stacklevel=2
    )
    return size


def format_for(paths: Sequence[str], options: DataOptions) -> ImageFormat:
    """The format that suits these training images."""
    sizes, grey, brightest = set(), True, None
    for path in paths:
        with _opened(path) as image:
            has_exif = not options.first_release and (image.format != "PNG" or "exif" in image.info)
            is_turned = has_exif and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            sizes.add((image.height, image.width) if is_turned else image.size)
            grey &= image.mode != "P" and Image.getmodebase(image.mode) == "L"
            if _is_deep(image) and not options.first_release:
                brightest = max(brightest or 0, int(np.asarray(image).max()))
    bits = (
        None
        if brightest is None
        else next((depth for depth in _DEPTHS if brightest < 2**depth), brightest.bit_length())
    )
    return ImageFormat(common_size(sizes, options), grey, bits, options.for_pretrained, options.first_release)
