"""Decoding image files of any size and mode into arrays of one shape."""

import contextlib
import io
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from adacal_jax.data.images.streamed import Streamed
from adacal_jax.data.options import DataOptions
from adacal_jax.errors import UserError

_MIXED_SIZE = 64
_LARGEST_SIDE, _REDUCED_SIDE = 512, 224
_DEPTHS = (8, 10, 12, 14, 16)
_EXIF_SIDEWAYS = (5, 6, 7, 8)  # The EXIF orientations that swap the width and the height.


def _is_16_bit(image: Image.Image) -> bool:
    return image.mode.startswith("I")  # PIL's integer modes: "I", "I;16" and the like.


class ImageFormat(NamedTuple):
    """How a run decodes image files. It is saved with the run, and applied to new files.

    Attributes:
      size: width and height.
      grey: decode to one channel instead of three.
      bits: the bit depth that 16-bit files use. They become floats from 0 to 255, so no level is lost.
      bicubic: resize bicubically instead of bilinearly.
      draft: decode large JPEGs at a reduced size, which is much faster.
      high_byte: reduce 16-bit pixels to their high byte.
      stretch: resize without keeping the aspect ratio, instead of cropping.
      short_side: resize the shorter side to this before the centre crop, which then trims every side.
    """

    size: tuple[int, int]
    grey: bool
    bits: int | None = None
    bicubic: bool = False
    draft: bool = True
    high_byte: bool = False
    stretch: bool = False
    short_side: int | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size[1], self.size[0], 1 if self.grey else 3

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint8 if self.bits is None else np.float32)

    def _from_16_bit(self, image: Image.Image) -> Image.Image:
        """Rescales a 16-bit image to floats, such that the training images' range becomes 0 to 255.

        `self.bits` is the depth that the training images use, such as 12, or None if they are 8-bit files.
        """
        levels = np.asarray(image)
        if self.high_byte:  # This option keeps the top 8 of the 16 bits instead, so any depth will do.
            return Image.fromarray((levels.clip(0, 65535) >> 8).astype(np.uint8))
        if self.bits is None:
            raise ValueError("it has 16 bits per pixel, and the training images have 8")
        # A new image may exceed the training range up to fourfold. It is not clipped, so it goes above 255.
        if levels.max() >= 4 * 2**self.bits:
            raise ValueError(f"its values reach {levels.max()}, and the training images use {self.bits} bits")
        return Image.fromarray(np.float32(levels * (255 / (2**self.bits - 1))))

    def to_array(self, image: Image.Image) -> np.ndarray:
        """Returns `[H, W, C]` pixels: rotated by EXIF, composited on white, resized and centre-cropped."""
        if image.mode == "F":  # PIL's mode for floats.
            raise ValueError("its pixels are floats, whose range is unknown; save them in an .npz")
        if self.draft:  # For speed, decode a large JPEG at a reduced size.
            min_side = 2 * max(self.size)
            image.draft(mode=None, size=(min_side, min_side))
        ImageOps.exif_transpose(image, in_place=True)
        if _is_16_bit(image):
            image = self._from_16_bit(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        mode = "L" if self.grey else "RGB"
        if image.mode not in ("F", mode):  # "F" is a rescaled 16-bit image, which converting would round.
            image = image.convert(mode)
        pixels = np.atleast_3d(np.asarray(self._resized(image)))
        # A 16-bit image has one channel, which is repeated three times if `self.shape` is RGB.
        return np.broadcast_to(pixels, self.shape).astype(self.dtype)

    def _resized(self, image: Image.Image) -> Image.Image:
        """Returns the image at `size`: centre-cropped to that aspect ratio, unless `stretch` is set.

        With `short_side`, it scales the shorter side to that length, and then crops the central `size`
        pixels, as in ImageNet's "resize to 256, crop to 224".
        """
        method = Image.Resampling.BICUBIC if self.bicubic else Image.Resampling.BILINEAR
        if self.short_side:
            width, height = (side * self.short_side // min(image.size) for side in image.size)
            crop_width, crop_height = self.size
            left, top = (width - crop_width) // 2, (height - crop_height) // 2
            return image.resize((width, height), method).crop(
                (left, top, left + crop_width, top + crop_height)
            )
        return image.resize(self.size, method) if self.stretch else ImageOps.fit(image, self.size, method)

    def lazy_images(self, sources: Sequence[Any]) -> Streamed:
        """Returns an array-like that decodes paths, bytes, pixel arrays or PIL images on demand."""

        def decode(row: int) -> np.ndarray:
            with _opened(sources[row]) as image:
                return self.to_array(image)

        return Streamed(decode, np.arange(len(sources)), self.shape, self.dtype)


@contextlib.contextmanager
def _opened(source: str | Path | bytes | np.ndarray | Image.Image) -> Iterator[Image.Image]:
    """Opens a file, a file's bytes, 8-bit pixels, or a copy of a PIL image."""
    try:
        if isinstance(source, np.ndarray):
            # `shape[2:]` is the channel axis: absent, grey, RGB or RGBA.
            if source.dtype != np.uint8 or source.shape[2:] not in ((), (1,), (3,), (4,)) or source.ndim < 2:
                raise ValueError(f"it is {source.dtype} {source.shape}, and not uint8 [H, W] or [H, W, C]")
            yield Image.fromarray(source.squeeze(2) if source.shape[2:] == (1,) else source)
        elif isinstance(source, Image.Image):
            yield source.copy()
        else:
            with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
                yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        name = source if isinstance(source, str | Path) else "An input"
        raise UserError(f"{name} is not a readable image ({error}). Replace or remove it.") from error


def common_size(sizes: Collection[tuple[int, int]], options: DataOptions) -> tuple[int, int]:
    """Chooses the (width, height) to resize every image to.

    - If `options.image_size` is set: a square of that side.
    - If the images differ in size: 64×64, or a smaller square if no image is that large.
    - Otherwise their own size. With `shrink_large`, one of over 512×512 pixels gets a longer side of 224.

    `sizes` holds the images' distinct sizes. It is empty if they differ and have not been measured.
    """
    if options.image_size is not None:
        return options.image_size, options.image_size
    if len(sizes) != 1:
        # An image's shorter side is that of the largest square in it.
        side = min(_MIXED_SIZE, max(map(min, sizes), default=_MIXED_SIZE))
        size = side, side
    else:
        ((width, height),) = sizes
        if not options.shrink_large or width * height <= _LARGEST_SIDE**2:
            return width, height
        # Shrink the longer side to `_REDUCED_SIDE`, and keep the aspect ratio.
        size = (
            max(1, width * _REDUCED_SIDE // max(width, height)),
            max(1, height * _REDUCED_SIDE // max(width, height)),
        )
    warnings.warn(
        f"The images are resized to {size[0]}×{size[1]}. --image_size sets another size.", stacklevel=2
    )
    return size


def fit_format(paths: Sequence[str], options: DataOptions) -> ImageFormat:
    """Chooses the size, channels and bit depth from the training images at `paths`."""
    sizes = set()
    all_grey = True
    bit_depths = []  # For each 16-bit image, the smallest usual depth that holds its brightest pixel.
    for path in paths:
        with _opened(path) as image:
            # With `upright_size`, measure each image after its EXIF rotation.
            # Asking a PNG for EXIF data that its header lacks would decode the whole image.
            read_exif = options.upright_size and (image.format != "PNG" or "exif" in image.info)
            is_rotated = read_exif and image.getexif().get(ExifTags.Base.Orientation) in _EXIF_SIDEWAYS
            sizes.add((image.height, image.width) if is_rotated else image.size)
            # PIL's greyscale modes have the base mode "L". "P" is a palette, which may be in colour.
            all_grey &= image.mode != "P" and Image.getmodebase(image.mode) == "L"
            if _is_16_bit(image) and not options.high_byte:  # `high_byte` truncates them to 8 bits instead.
                bits_used = int(np.asarray(image).max(initial=0)).bit_length()
                bit_depths.append(next((depth for depth in _DEPTHS if depth >= bits_used), bits_used))
    return ImageFormat(
        size=common_size(sizes, options),
        grey=all_grey,
        bits=max(bit_depths, default=None),
        bicubic=options.bicubic,
        draft=options.draft,
        high_byte=options.high_byte,
        stretch=options.stretch,
        short_side=options.short_side,
    )
