"""Reading `.npy` and `.npz` files. Sizes are known before any data is loaded, and nothing is unpickled."""

import contextlib
import math
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from adacal_jax.errors import UserError


class Stored(NamedTuple):
    """An array that has not been read yet."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@contextlib.contextmanager
def _parsing(path: Path | zipfile.Path) -> Iterator[None]:
    """Turns an error in parsing a file into a `UserError` that names it."""
    try:
        yield
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error, tokenize.TokenError, RuntimeError) as error:
        raise UserError(f"{path} is damaged, or is not a NumPy file: {error}") from error


def stored_array(path: Path | zipfile.Path) -> Stored:
    """Reads only the header of an `.npy` file, which may be inside an `.npz` file."""
    with _parsing(path), path.open("rb") as file:
        if np.lib.format.read_magic(file) == (1, 0):  # The version of the file format.
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)

    def read() -> np.ndarray:
        if dtype.hasobject:
            raise UserError(
                f"{path} holds pickled objects, which are never loaded. "
                "Save numbers, or text with .astype(str)."
            )
        with _parsing(path), path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    return Stored(shape, dtype, read)


def mapped_array(path: Path) -> np.ndarray:
    """Returns an `.npy` file's array, memory-mapped and read-only."""
    if (stored := stored_array(path)).dtype.hasobject:
        return stored.read()  # Raises the error about pickled objects.
    with _parsing(path):
        return np.load(path, mmap_mode="r", allow_pickle=False)


def stored_arrays(path: Path) -> dict[str, Stored]:
    """Returns the arrays of an `.npz` file by name, without loading their data."""
    with _parsing(path):
        archive = zipfile.ZipFile(path)  # It stays open for as long as one of its arrays may be read.
    return {
        name.removesuffix(".npy"): stored_array(zipfile.Path(archive, name))
        for name in archive.namelist()
        if name.endswith(".npy")
    }


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz")


def select_by_prefix(arrays: dict[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    """Selects the arrays whose names start with `prefix`, and removes it from their names."""
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
