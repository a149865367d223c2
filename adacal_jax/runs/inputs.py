"""New inputs for a finished run, prepared as its training inputs were."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from adacal_jax._io.arrays import mapped_array, stored_arrays
from adacal_jax._io.errors import UserError
from adacal_jax._io.tables.contents import Contents
from adacal_jax._io.tables.opening import FORMATS, ending, open_table
from adacal_jax._io.tables.table import Dialect, TableReader, texts
from adacal_jax._io.tables.typed import is_frame, open_frame
from adacal_jax.data.dataset import as_inputs
from adacal_jax.data.encoding import Feature, encode
from adacal_jax.data.folders import image_files
from adacal_jax.data.images import ImageFormat
from adacal_jax.run_format.records import DataRecord

_FAR_OFF = 20  # Deviations of the training inputs.
_BLOCK_BYTES = 32_000_000


class InputBlocks(NamedTuple):
    """The names of the columns that say which row is which, and blocks of those columns with their inputs."""

    header: list[str]
    blocks: Iterator[tuple[list[pa.Array], np.ndarray]]


def _checked(given: object, data: DataRecord, statistics: dict[str, np.ndarray]) -> np.ndarray:
    x, shape = as_inputs(given, "given"), tuple(data["input_shape"])
    if (*x.shape[1:], 1) == shape and len(shape) == 3 or (*shape, 1) == x.shape[1:] and len(shape) == 2:
        x = x.reshape(len(x), *shape)
    if x.shape[1:] != shape:
        raise UserError(f"This run takes a batch of inputs of shape {shape}, but x has shape {x.shape}.")
    if (
        data["input_dtype"] == "uint8"
        and x.dtype.kind == "f"
        and (x.min() < 0 or x.max() <= 1)
        and (x % 1).any()
    ):
        raise UserError(
            "This run was trained on pixels from 0 to 255, but x looks rescaled. Pass raw pixels."
        )
    if statistics and (len(shape) > 1 or x.dtype == np.uint8):
        mean, deviation = statistics["mean"].mean(), statistics["std"].max()
        if abs(x.mean() - mean) > _FAR_OFF * deviation:
            raise UserError(
                f"This run was trained on values of about {mean:.3g} ± {deviation:.3g}, "
                f"but those of x average {x.mean():.3g}. "
                "Scale them as the training inputs were, such as from 0-255 to 0-1."
            )
    return x


def _image_format(data: DataRecord) -> ImageFormat:
    if stored := data.get("preprocessing", {}).get("images"):
        return ImageFormat(**stored | {"size": tuple(stored["size"])})
    height, width, channels = (*data["input_shape"], 1, 1)[:3]
    if data["input_dtype"] != "uint8" or len(data["input_shape"]) not in (2, 3) or channels not in (1, 3):
        raise UserError(
            f"This run was not trained on images of 8 bits. It takes {data['input_dtype']} of shape "
            f"{tuple(data['input_shape'])}."
        )
    return ImageFormat((width, height), channels == 1, first_release=True)


def _of_images(paths: Sequence[str], names: Sequence[str], data: DataRecord) -> InputBlocks:
    images = _image_format(data).of_files(paths)
    size = max(1, _BLOCK_BYTES // images.image_bytes)
    batches = zip(range(0, len(paths), size), images.batches(size), strict=True)
    return InputBlocks(
        ["file"],
        (
            ([pa.array(names[start : start + size])], x.reshape(len(x), *data["input_shape"]))
            for start, x in batches
        ),
    )


def _of_table(table: TableReader, data: DataRecord) -> InputBlocks:
    if not (stored := data.get("preprocessing", {}).get("features")):
        raise UserError(
            f"This run was not trained on a table, so it cannot tell what the columns of {table.name} are."
        )
    features = [Feature(**feature) for feature in stored]

    def blocks() -> Iterator[tuple[list[pa.Array], np.ndarray]]:
        for lines, columns in table.blocks():
            yield (
                columns,
                encode(
                    features,
                    Contents(table, lines, np.zeros((len(lines), 0)), dict(enumerate(map(texts, columns)))),
                ),
            )

    return InputBlocks(table.header, blocks())


def _of_array(x: object, data: DataRecord, statistics: dict[str, np.ndarray]) -> InputBlocks:
    if not isinstance(x, np.memmap) or not x.size or not x.ndim:
        return InputBlocks([], iter([([], _checked(x, data, statistics))]))
    size = max(1, _BLOCK_BYTES // x[0].nbytes)
    return InputBlocks(
        [],
        (
            ([], _checked(np.array(x[start : start + size]), data, statistics))
            for start in range(0, len(x), size)
        ),
    )


def _array_in(path: Path) -> np.ndarray:
    if path.suffix.lower() == ".npy":
        return mapped_array(path)
    stored = stored_arrays(path)
    keys = [key for key in stored if key in ("x", "X", "images") or len(stored) == 1]
    if len(keys) != 1:
        raise UserError(f"{path} holds {', '.join(stored) or 'nothing'}. Save the inputs as x.")
    return stored[keys[0]].read()


def new_rows(
    source: object, data: DataRecord, statistics: dict[str, np.ndarray], dialect: Dialect = Dialect()
) -> InputBlocks:
    """From an array, a DataFrame, a list of images, or the path of an image, folder, table or array."""
    if isinstance(source, list | tuple) and source and isinstance(source[0], str | os.PathLike):
        return _of_images([os.path.expanduser(path) for path in source], list(map(os.fspath, source)), data)
    if is_frame(source) and "features" in data.get("preprocessing", {}):
        return _of_table(open_frame(source, "The DataFrame"), data)
    if not isinstance(source, str | os.PathLike):
        return _of_array(source, data, statistics)
    path = Path(source).expanduser()
    if not path.exists():
        raise UserError(f"There is no file or folder {path}.")
    if path.is_dir():
        if not (paths := image_files(path)):
            raise UserError(f"{path} holds no images.")
        return _of_images(paths, [os.path.relpath(file, path) for file in paths], data)
    if path.suffix.lower() in (".npy", ".npz"):
        return _of_array(_array_in(path), data, statistics)
    if ending(path) in FORMATS or "features" in data.get("preprocessing", {}):
        return _of_table(open_table(path, dialect), data)
    return _of_images([str(path)], [path.name], data)
