"""Images that stay on disk, and are decoded in parallel as they are needed."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterator

import numpy as np

from adacal_jax._io.memory import check_fits

_MAX_BYTES_IN_MEMORY = 256e6
_PREFETCH_BYTES = 32e6


@dataclasses.dataclass(frozen=True, eq=False)
class Streamed:
    """An array-like `[N, H, W, C]` whose images are decoded on demand.

    Attributes:
      decode: returns the image with a given index in the source.
      rows: the source indices of the N images.
      image_shape: `(H, W, C)`.
      dtype: the dtype of the decoded images.
    """

    decode: Callable[[int], np.ndarray]
    rows: np.ndarray
    image_shape: tuple[int, ...]
    dtype: np.dtype

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: np.ndarray | slice) -> "Streamed":
        return dataclasses.replace(self, rows=self.rows[rows])

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.image_shape

    @property
    def image_bytes(self) -> int:
        return math.prod(self.image_shape) * self.dtype.itemsize

    def batches(self, size: int | None = None) -> Iterator[np.ndarray]:
        """Yields batches of `size` images in order. By default, a batch is half of the prefetch buffer.

        Threads decode about `_PREFETCH_BYTES` of images ahead: at least 8 images, and at most 512.
        """
        import grain

        num_prefetched = int(np.clip(_PREFETCH_BYTES / self.image_bytes, 8, 512))
        options = grain.ReadOptions(
            num_threads=min(os.cpu_count() or 1, 16, num_prefetched), prefetch_buffer_size=num_prefetched
        )
        images = grain.MapDataset.source(self.rows.tolist()).map(self.decode).to_iter_dataset(options)
        return iter(images.batch(size or num_prefetched // 2))

    def loaded(self) -> np.ndarray:
        """Decodes all images into one array. Raises if it would not fit in memory."""
        height, width, channels = self.image_shape
        what = f"{len(self):,} images of {width}×{height}×{channels}"
        check_fits(len(self) * self.image_bytes, what, "Pass --stream, or a smaller --image_size.")
        images = (image for batch in self.batches() for image in batch)
        return np.fromiter(images, np.dtype((self.dtype, self.image_shape)), count=len(self))


Inputs = np.ndarray | Streamed


def loaded_if_small(splits: dict[str, Streamed], stream: bool | None) -> dict[str, Inputs]:
    """Loads the splits into memory unless `stream` is true. If it is None, streams above 256 MB in total."""
    if stream is None:
        stream = sum(len(images) * images.image_bytes for images in splits.values()) > _MAX_BYTES_IN_MEMORY
    return {name: images if stream else images.loaded() for name, images in splits.items()}


def in_batches(x: Inputs, size: int) -> Iterator[np.ndarray]:
    """Iterates over an array or streamed images in order, `size` examples at a time."""
    return (
        x.batches(size)
        if isinstance(x, Streamed)
        else (x[start : start + size] for start in range(0, len(x), size))
    )
