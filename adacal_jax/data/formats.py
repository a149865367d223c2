"""The official file formats of CIFAR and Fashion-MNIST."""

import codecs
import gzip
import io
import math
import pickle
import struct
import tarfile
import zlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from adacal_jax.errors import UserError

_PIXELS = 3 * 32 * 32
_GZIP_MAGIC = b"\x1f\x8b"
_IDX_UINT8 = 8
_RECONSTRUCT: Any = np.empty(0).__reduce__()[0]  # The private function that unpickles an array.
_ALLOWED_GLOBALS = {
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): np.dtype,
    ("numpy.core.multiarray", "_reconstruct"): _RECONSTRUCT,
    ("numpy._core.multiarray", "_reconstruct"): _RECONSTRUCT,
    ("_codecs", "encode"): lambda text, _: codecs.latin_1_encode(text)[0],  # How protocol 2 stores `bytes`.
}


def damaged(path: Path, why: object) -> UserError:
    return UserError(f"{path} is truncated or damaged: {why}. Replace it, or delete it to download it again.")


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"its pickle refers to {module}.{name}, but only arrays are allowed")
        return _ALLOWED_GLOBALS[module, name]


def _unpickle(data: bytes, path: Path) -> dict[str, Any]:
    """Loads one of CIFAR's pickled dicts with a restricted unpickler, so the file cannot run code."""
    try:
        entries = _ArraysOnly(io.BytesIO(data), encoding="bytes").load()
        return {key.decode() if isinstance(key, bytes) else key: value for key, value in entries.items()}
    except Exception as error:  # Broken pickles raise nearly anything.
        raise damaged(path, error) from error


def read_members(source: Path, names: Sequence[str]) -> dict[str, bytes]:
    """Returns the contents of the named files in a folder or tar archive, skipping any that are missing.

    Nothing is extracted to disk.
    """
    if source.is_dir():
        return {name: (source / name).read_bytes() for name in names if (source / name).is_file()}
    contents = {}
    try:
        with tarfile.open(source) as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                if name in names and member.isfile() and (file := archive.extractfile(member)):
                    contents[name] = file.read()
            while archive.fileobj and archive.fileobj.read(1 << 20):  # Read on to verify gzip's checksum.
                pass
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise damaged(source, str(error).splitlines()[0]) from error
    return contents


def _images(rows: np.ndarray) -> np.ndarray:
    """Turns CIFAR's flat, channels-first rows `[N, 3072]` into images `[N, 32, 32, 3]`."""
    return rows.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)


def cifar_binary(data: bytes, path: Path, count: int, label_bytes: int) -> tuple[np.ndarray, np.ndarray]:
    """Parses a file in CIFAR's binary format into uint8 images `[count, 32, 32, 3]` and labels `[count]`.

    Each record starts with `label_bytes` labels, of which the last is used: for CIFAR-100, the fine label.
    `path` is only for error messages.
    """
    if len(data) != count * (label_bytes + _PIXELS):
        raise damaged(path, f"its {len(data):,} bytes are not the size of {count:,} images")
    rows = np.frombuffer(data, np.uint8).reshape(count, -1)
    return _images(rows[:, label_bytes:]), rows[:, label_bytes - 1]


def cifar_python(data: bytes, path: Path, count: int, label_key: str) -> tuple[np.ndarray, np.ndarray]:
    """Parses a file in CIFAR's pickle format into uint8 images `[count, 32, 32, 3]` and labels `[count]`.

    `label_key` is the dict entry that holds the labels. `path` is only for error messages.
    """
    entries = _unpickle(data, path)
    rows = np.asarray(entries.get("data"))
    labels = np.asarray(entries.get(label_key))
    if rows.dtype != np.uint8 or rows.shape != (count, _PIXELS) or labels.shape != (count,):
        raise damaged(path, f"it does not hold the 'data' and '{label_key}' of {count:,} images")
    return _images(rows), labels


def cifar_class_names(data: bytes, path: Path, count: int) -> list[str]:
    """Parses the file of CIFAR's `count` class names: text, or a pickle. Of CIFAR-100's, the fine ones."""
    if path.suffix == ".txt":
        names = data.split()
    else:
        entries = _unpickle(data, path)
        names = entries.get("fine_label_names", entries.get("label_names", []))
    if len(names) != count:
        raise damaged(path, f"it lists {len(names)} class names")
    return [name.decode(errors="replace") if isinstance(name, bytes) else name for name in names]


def idx(path: Path) -> np.ndarray:
    """Reads a uint8 array from an IDX file (MNIST's format), which may be gzipped."""
    data = path.read_bytes()
    try:
        data = gzip.decompress(data) if data.startswith(_GZIP_MAGIC) else data
        # The header is two zero bytes, a byte each for the type and rank, and then 4 bytes per dimension.
        zero, type_code, rank = struct.unpack_from(">HBB", data)
        shape = struct.unpack_from(f">{rank}I", data, offset=4)
    except (EOFError, zlib.error, gzip.BadGzipFile, struct.error) as error:
        raise damaged(path, error) from error
    header_bytes = 4 + 4 * rank
    if zero != 0 or type_code != _IDX_UINT8 or len(data) != header_bytes + math.prod(shape):
        raise damaged(path, "its size is not what its header says")
    return np.frombuffer(data, np.uint8, offset=header_bytes).reshape(shape)
