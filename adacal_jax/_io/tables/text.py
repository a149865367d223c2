"""Opening a text file, compressed or not."""

import codecs
import contextlib
import io
from collections.abc import Iterator
from pathlib import Path

import chardet
import pyarrow as pa

from adacal_jax._io.errors import UserError

HEAD_BYTES = 1 << 22
# One code page only: a table has too few words to tell café in Windows-1252 from cafй in 1251.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@contextlib.contextmanager
def reading(path: Path, encoding: str | None = None) -> Iterator[None]:
    """Turns decoding and decompression errors into a `UserError` that names the file and the cause."""
    try:
        yield
    except UnicodeError as error:
        raise UserError(f"{path} is not {encoding} text. Name its encoding with --encoding.") from error
    except OSError as error:
        if error.errno:
            raise
        raise UserError(f"{path} is damaged: {error}") from error


def encoding_of(path: Path, given: str | None) -> str:
    """Returns the codec name for `given`, or detects the file's encoding if `given` is None."""
    if given is None:
        with reading(path), pa.input_stream(path) as stream:
            head = stream.read(HEAD_BYTES)
        given = chardet.detect(head, max_bytes=HEAD_BYTES, include_encodings=_ENCODINGS)["encoding"]
        if given is None:
            raise UserError(
                f"{path} is not text, and its extension is not a known format. Save it as CSV or .npz."
            )
    try:
        name = codecs.lookup(given).name
    except LookupError:
        raise UserError(f"--encoding names {given!r}, which is not an encoding.") from None
    return "utf-8-sig" if name in ("ascii", "utf-8") else name


def open_text(path: Path, encoding: str) -> io.TextIOWrapper:
    return io.TextIOWrapper(pa.input_stream(path), encoding=encoding, newline="")
