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

from adacal_jax._io.errors import UserError

_PIXELS = 3 * 32 * 32
_RECONSTRUCT: Any = np.empty(0).__reduce__()[0]
_ADMITTED = {
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): np.dtype,
    ("numpy.core.multiarray", "_reconstruct"): _RECONSTRUCT,
    ("numpy._core.multiarray", "_reconstruct"): _RECONSTRUCT,
    ("_codecs", "encode"): lambda text, _: codecs.latin_1_encode(text)[0],  # Python 3's bytes in protocol 2.
}


def damaged(path: Path, why: object) -> UserError:
    return UserError(f"{path} is truncated or damaged: {why}. Replace it, or delete it to download afresh.")


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ADMITTED:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only arrays are admitted")
        return _ADMITTED[module, name]


def unpickle(data: bytes, path: Path) -> dict[str, Any]:
    """One of CIFAR's pickled dicts. Nothing in it can run code."""
    try:
        entries = _ArraysOnly(io.BytesIO(data), encoding="bytes").load()
        return {key.decode() if isinstance(key, bytes) else key: value for key, value in entries.items()}
    except Exception as error:  # Broken pickles raise nearly anything.
        raise damaged(path, error) from error


def read_members(source: Path, names: Sequence[str]) -> dict[str, bytes]:
    """Those of the named files that a folder or a tar archive holds. Nothing is extracted to disk."""
    if source.is_dir():
        return {name: (source / name).read_bytes() for name in names if (source / name).is_file()}
    found = {}
    try:
        with tarfile.open(source) as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                if name in names and member.isfile() and (file := archive.extractfile(member)):
                    found[name] = file.read()
            while archive.fileobj and archive.fileobj.read(1 << 20):  # gzip's checksum comes last.
                pass
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise damaged(source, str(error).splitlines()[0]) from error
    return found


def _images(rows: np.ndarray) -> np.ndarray:
    return rows.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)


def cifar_binary(data: bytes, path: Path, label_bytes: int) -> tuple[np.ndarray, np.ndarray]:
    if len(data) % (label_bytes + _PIXELS):
        raise damaged(path, f"its {len(data):,} bytes are not a whole number of images")
    rows = np.frombuffer(data, np.uint8).reshape(-1, label_bytes + _PIXELS)
    return _images(rows[:, label_bytes:]), rows[:, label_bytes - 1]


def cifar_python(data: bytes, path: Path, label_key: str) -> tuple[np.ndarray, np.ndarray]:
    entries = unpickle(data, path)
    rows = np.asarray(entries.get("data"))
    labels = np.asarray(entries.get(label_key))
    if rows.dtype != np.uint8 or labels.ndim != 1 or rows.shape != (labels.size, _PIXELS):
        raise damaged(path, f"it does not hold 'data' and '{label_key}' as CIFAR's files do")
    return _images(rows), labels


def idx(path: Path) -> np.ndarray:
    """An IDX file of bytes, gzipped or not."""
    data = path.read_bytes()
    try:
        data = gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data
        zero, kind, rank = struct.unpack_from(">HBB", data)
        shape = struct.unpack_from(f">{rank}I", data, 4)
    except (EOFError, zlib.error, gzip.BadGzipFile, struct.error) as error:
        raise damaged(path, error) from error
    if (zero, kind) != (0, 8) or len(data) != 4 + 4 * rank + math.prod(shape):
        raise damaged(path, "its size is not what its header says")
    return np.frombuffer(data, np.uint8, offset=4 + 4 * rank).reshape(shape)
