"""File helpers: path checks, JSON conversion, and atomic writes, which never expose a partial file."""

import contextlib
import dataclasses
import glob
import inspect
import json
import math
import os
import re
import tempfile
import types
import typing
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from adacal_jax.errors import UserError

Json = dict[str, Any]

_URL = re.compile(r"[a-z][a-z0-9+.-]+:/", re.IGNORECASE)  # One slash, as `Path` collapses "//" to "/".


def local_path(path: str | os.PathLike, flag: str) -> Path:
    """Returns `path` with `~` expanded, and raises if it is a URL. `flag` names it in the error.

    A URL such as gs://bucket would be created as a local folder, and be lost with the machine.
    """
    if _URL.match(os.fspath(path)):
        raise UserError(
            f"{flag} is {path}, but it must be a local path, not a URL. Mount the bucket (with gcsfuse, for "
            "example) and give the path under the mount."
        )
    return Path(path).expanduser()


def remove_partials(folder: Path, name: str = "") -> None:
    """Removes the temporary files that a killed `atomic` left in `folder`: all, or those for one `name`."""
    stem = glob.escape(name) or "*"
    for path in folder.glob(f".{stem}.{'[0-9a-f]' * 8}.partial"):  # Such as ".results.json.1a2b3c4d.partial".
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """Opens a temporary binary file, which replaces `path` if the `with` block ends without an error."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:  # Name `path` in the message, and not the temporary file.
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def write_text(path: Path, text: str) -> None:
    """Writes `text` to `path` atomically, as UTF-8."""
    with atomic(path) as file:
        file.write(utf8(text))


def jsonable(value: Any) -> Any:
    """Converts `value` recursively to JSON-serialisable types. NaN and infinities become None."""
    if dataclasses.is_dataclass(value):  # A field opts out with `metadata={"saved": False}`.
        value = {
            f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.metadata.get("saved", True)
        }
    if hasattr(value, "_asdict"):  # A NamedTuple.
        value = value._asdict()
    if hasattr(value, "tolist"):  # A NumPy or JAX array or scalar.
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def json_text(value: object) -> str:
    return json.dumps(jsonable(value), indent=2, allow_nan=False) + "\n"


def write_json(path: Path, value: object) -> None:
    """Writes `jsonable(value)` to `path` atomically."""
    write_text(path, json_text(value))


def make_folder(path: Path, flag: str) -> None:
    """Creates a folder and checks that it is writable, so that a long job fails early and not on saving."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path, prefix=".", buffering=0) as probe:
            probe.write(b"\n")
    except OSError as error:
        raise UserError(f"Cannot write to {path}: {error.strerror}. Choose another {flag}.") from error


def from_jsonable(kind: Any, value: Any) -> Any:
    """Inverts `jsonable`, for a type `kind` built of records, containers, arrays and optionals.

    A missing field takes its default, or else is read as None. None in place of a float is read as NaN.
    """
    # For example, `dict[str, float]` gives `dict` and `(str, float)`.
    container, item_types = typing.get_origin(kind), typing.get_args(kind)
    if container is types.UnionType:  # Always of the form `X | None`.
        return None if value is None else from_jsonable(item_types[0], value)
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"):  # A dataclass or a NamedTuple.
        fields = {
            name: from_jsonable(field.annotation, value.get(name))
            for name, field in inspect.signature(kind).parameters.items()
            if name in value or field.default is field.empty  # It was saved, or it has no default.
        }
        return kind(**fields)
    if container is dict:
        return {key: from_jsonable(item_types[1], item) for key, item in (value or {}).items()}
    if container in (list, tuple):
        return container(from_jsonable(item_types[0], item) for item in value or ())
    if kind is np.ndarray:
        return np.array(value, np.float64)
    return math.nan if kind is float and value is None else value
