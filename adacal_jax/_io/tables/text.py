"""Opening a text file, compressed or not."""

import codecs
import contextlib
import io
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
from bs4 import UnicodeDammit

from adacal_jax.errors import UserError

HEAD_BYTES = 1 << 22
COMPRESSED = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
# One code page only: a table has too few words to tell café in Windows-1252 from cafй in 1251.
_WINDOWS_1252 = "cp1252"
# By detected encoding, the codec that reads it and skips its BOM. An empty file's encoding is None.
_CODEC_BY_DETECTED_ENCODING = {
    None: "utf-8",
    "utf-8": "utf-8",
    "utf-16le": "utf-16",
    "utf-16be": "utf-16",
    "utf-32le": "utf-32",
    "utf-32be": "utf-32",
}


@contextlib.contextmanager
def explaining_read_errors(path: Path, encoding: str | None = None) -> Iterator[None]:
    """Turns decoding and decompression errors into a `UserError` that names the file and the cause."""
    try:
        yield
    except UnicodeError as error:
        if encoding is None:  # A binary format, such as Parquet.
            raise UserError(f"{path} is damaged: {error}") from error
        raise UserError(f"{path} is not {encoding} text. Name its encoding with --encoding.") from error
    except OSError as error:
        if error.errno:  # A real error of the system. Arrow's decompression errors have no `errno`.
            raise
        raise UserError(f"{path} is damaged: {error}") from error


def open_bytes(path: Path) -> pa.NativeFile:
    """Opens a file, and decompresses it if its extension, in any letter case, says so."""
    return pa.input_stream(path, COMPRESSED.get(path.suffix.lower()))


def encoding_of(path: Path, encoding: str | None) -> str:
    """Returns the name of the codec that reads the file. If `encoding` is None, it is detected."""
    if encoding is None:
        with explaining_read_errors(path), open_bytes(path) as stream:
            head = stream.read(HEAD_BYTES)
        # A large file's `head` may end in half a character, which is invalid UTF-8. Trim it to end in ASCII.
        while len(head) > HEAD_BYTES / 2 and not head[-1:].isascii():
            head = head[:-4]  # Steps of four bytes keep the units of UTF-16 and UTF-32 whole.
        # BeautifulSoup's detector goes by a byte-order mark (BOM), or else tries these two in turn.
        decoded = UnicodeDammit(head, user_encodings=["utf-8", _WINDOWS_1252])
        if "\0" in (decoded.unicode_markup or "")[:100]:  # No header holds a zero byte.
            raise UserError(
                f"{path} is not text, and its extension is not a known format. Save it as CSV or .npz. "
                "If it is UTF-16 without a BOM, pass --encoding=utf-16-le."
            )
        encoding = _CODEC_BY_DETECTED_ENCODING.get(decoded.original_encoding, _WINDOWS_1252)
    try:
        name = codecs.lookup(str(encoding)).name
    except LookupError:
        raise UserError(f"--encoding names {encoding!r}, which is not an encoding.") from None
    return "utf-8-sig" if name in ("ascii", "utf-8") else name  # "-sig" skips a BOM, if there is one.


def open_text(path: Path, encoding: str) -> io.TextIOWrapper:
    return io.TextIOWrapper(open_bytes(path), encoding=encoding, newline="")
