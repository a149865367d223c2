"""Reading `.npy` and `.npz` files. Sizes are known before any data is loaded, and nothing is unpickled."""

import contextlib
import math
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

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
def _open(path: Path, member: str | None) -> Iterator[IO[bytes]]:
    """Opens an `.npy` file, or the entry `member` of an `.npz` file. A parsing error becomes a UserError."""
    try:
        if member is None:
            with path.open("rb") as file:
                yield file
        else:
            with zipfile.ZipFile(path) as archive, archive.open(member) as packed:
                yield packed
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error, tokenize.TokenError, RuntimeError) as error:
        raise UserError(f"{path} is damaged, or is not a NumPy file: {error}") from error


def stored_array(path: Path, member: str | None = None) -> Stored:
    """Reads only the header of an `.npy` file, or of the entry `member` of an `.npz` file."""
    with _open(path, member) as file:
        if np.lib.format.read_magic(file) == (1, 0):  # The version of the file format.
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)

    def read() -> np.ndarray:
        if dtype.hasobject:
            raise UserError(
                f"{path}{f' ({member})' if member else ''} holds pickled objects, which are never loaded. "
                "Save numbers, or text with .astype(str)."
            )
        with _open(path, member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    return Stored(shape, dtype, read)


def mapped_array(path: Path) -> np.ndarray:
    """Returns an `.npy` file's array, memory-mapped and read-only."""
    if (stored := stored_array(path)).dtype.hasobject:
        return stored.read()  # Raises the error about pickled objects.
    with _open(path, member=None):  # Only for its message about a damaged file.
        return np.load(path, mmap_mode="r", allow_pickle=False)


def stored_arrays(path: Path) -> dict[str, Stored]:
    """Returns the arrays of an `.npz` file by name, without loading their data."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = [name for name in archive.namelist() if name.endswith(".npy")]
    except zipfile.BadZipFile as error:
        raise UserError(f"{path} is damaged, or is not an .npz file: {error}") from error
    return {name.removesuffix(".npy"): stored_array(path, name) for name in members}


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz")
