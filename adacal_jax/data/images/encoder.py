"""Images, as files or as arrays of pixels."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa
from PIL import Image

from adacal_jax._io.arrays import is_array_file
from adacal_jax._io.files import Json
from adacal_jax._io.tables.table import Block, TableReader
from adacal_jax.data.array_encoder import Array
from adacal_jax.data.images.image_format import ImageFormat
from adacal_jax.data.images.streamed import Inputs, in_batches
from adacal_jax.data.input_type import BLOCK_BYTES, EncodeOptions, InputBlocks, existing_path
from adacal_jax.errors import UserError

_SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx")
_NOT_IMAGES = (".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".html")


@dataclasses.dataclass(frozen=True, eq=False)
class Images(Array):
    """Images `[N, H, W, C]`, or greyscale images `[N, H, W]`.

    Attributes:
      image_format: how the training files were decoded. None if the training images were given as arrays.
    """

    name: ClassVar[str] = "images"
    default_model: ClassVar[str] = "small_cnn"

    image_format: ImageFormat | None = None

    @classmethod
    def from_format(cls, image_format: ImageFormat) -> Self:
        return cls(image_format.shape, image_format.dtype.name, image_format)

    @property
    def channels(self) -> int:
        return self.shape[2] if len(self.shape) == 3 else 1

    @property
    def preprocessing(self) -> Json | None:
        return None if self.image_format is None else {"images": self.image_format._asdict()}

    @classmethod
    def restore(cls, shape: tuple[int, ...], dtype: str, preprocessing: Json, folder: Path) -> Self:
        saved = preprocessing.get("images")
        # JSON stored the size as a list.
        return cls(shape, dtype, ImageFormat(**saved)._replace(size=tuple(saved["size"])) if saved else None)

    def white_level(self, x: Inputs) -> float:
        """Returns the pixel value of white in the training images `x`: 1 or 255."""
        if self.image_format is not None or self.dtype == "uint8":
            return 255.0
        pixels = np.asarray(x)
        if pixels.min() < 0 or pixels.max() > 255:
            raise UserError(
                f"The pixels run from {pixels.min():.3g} to {pixels.max():.3g}, but this run needs them raw: "
                "from 0 to 1, or to 255."
            )
        return 1.0 if pixels.max() <= 1 else 255.0

    def as_batch(self, x: object) -> object:
        """Wraps a single image as a batch of one. Images to resize become a list, as `encode` requires.

        For training images of `self.shape` (32, 32, 3):

            bytes, a PIL image, uint8 (32, 32, 3), or (50, 40, 3)  ->  [x]
            float (32, 32, 3)                                      ->  x[None]
            (N, 50, 40, 3)                                         ->  list(x)
            (N, 32, 32, 3), or any other non-array                 ->  x
        """
        if isinstance(x, bytes | Image.Image):
            return [x]
        trained_shapes = (self.shape, self.shape[:2])  # With and without the channel axis.
        if not isinstance(x, np.ndarray) or x.shape[1:] in trained_shapes:
            return x
        # One image of the training size, in a dtype that cannot be resized, only needs a batch axis.
        if x.shape in trained_shapes and x.dtype != np.uint8:
            return x[None]
        is_single_image = x.ndim == 2 or (x.ndim == 3 and x.shape[2] <= 4)  # At most RGBA's four channels.
        return [x] if is_single_image else list(x)

    def encode(self, source: object, options: EncodeOptions) -> InputBlocks:
        """Encodes arrays, a file, a folder, or a list of files, bytes or PIL images."""
        if isinstance(source, list | tuple) and source and isinstance(source[0], str | os.PathLike):
            return self._decoded(
                [os.path.expanduser(path) for path in source], names=list(map(os.fspath, source))
            )
        if isinstance(source, list | tuple) and any(map(self._needs_decoding, source)):
            return self._decoded(source, names=list(map(str, range(len(source)))))
        path = existing_path(source)
        if path is None or is_array_file(path):
            return super().encode(source, options)
        if path.is_dir():
            if not (paths := image_files(path)):
                raise UserError(f"{path} holds no images.")
            return self._decoded(paths, names=[os.path.relpath(file, path) for file in paths])
        return self._decoded([str(path)], names=[path.name])

    def _needs_decoding(self, image: object) -> bool:
        """Whether one item of a list must go through PIL: bytes, a PIL image, or pixels to resize."""
        is_other_size = (
            isinstance(image, np.ndarray) and image.shape != self.shape and image.dtype == np.uint8
        )
        return is_other_size or isinstance(image, bytes | Image.Image)

    def _reshaped(self, x: np.ndarray) -> np.ndarray:
        """Adds or drops the channel axis of greyscale images, to match the training inputs."""
        is_greyscale = self.channels == 1 and x.shape[1:] in (self.shape[:2], (*self.shape[:2], 1))
        return x.reshape(len(x), *self.shape) if is_greyscale else x

    def _decoded(self, sources: Sequence[object], names: Sequence[str]) -> InputBlocks:
        """Decodes paths, bytes, pixel arrays or PIL images in blocks. `names` fill the column "file"."""
        image_format = self.image_format
        if image_format is None:  # The run was trained on arrays, so decode to match those.
            if self.dtype != "uint8" or self.channels not in (1, 3):
                raise UserError(
                    f"This run was not trained on images of 8 bits. It takes {self.dtype} of shape "
                    f"{self.shape}."
                )
            height, width = self.shape[:2]
            # Decode JPEGs at full size (no `draft`), and keep the top 8 bits of 16 (`high_byte`).
            image_format = ImageFormat(
                size=(width, height), grey=self.channels == 1, draft=False, high_byte=True
            )
        images = image_format.lazy_images(sources)
        block_size = max(1, BLOCK_BYTES // images.image_bytes)
        name_blocks = (
            Block.numbered([pa.array(batch)], len(batch), rows_before=i * block_size)
            for i, batch in enumerate(in_batches(np.array(names, object), block_size))
        )
        pixel_blocks = map(self._reshaped, images.batches(block_size))
        table = TableReader("The list of images", header=["file"])
        return InputBlocks(table, blocks=zip(name_blocks, pixel_blocks, strict=True))


def is_system_file(name: str) -> bool:
    """Whether a file or folder is hidden, or was left by the operating system."""
    return name.startswith(".") or name.lower() in _SYSTEM_FILES


def image_files(
    folder: Path, follow_links: bool = True, ancestors: frozenset[Path] = frozenset()
) -> list[str]:
    """Lists every file under `folder`, at any depth and sorted by path, except text and system files.

    The recursion passes the enclosing folders as `ancestors`, so that a link back to one is not followed.
    """
    paths = []
    ancestors = ancestors | {folder.resolve(), *folder.absolute().parents}
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if is_system_file(entry.name):
            continue
        if entry.is_dir():
            if not entry.is_symlink() or (follow_links and Path(entry.path).resolve() not in ancestors):
                paths += image_files(Path(entry.path), follow_links, ancestors)
        elif not entry.name.lower().endswith(_NOT_IMAGES):
            paths.append(entry.path)
    return paths
