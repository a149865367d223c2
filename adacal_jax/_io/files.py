"""Writing files so that a reader sees the old one or the new one, never a part."""

import contextlib
import dataclasses
import json
import math
import os
import re
import types
import typing
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from adacal_jax._io.errors import UserError

Json = dict[str, Any]

_URL = re.compile(r"[a-z][a-z0-9+.-]+:/", re.IGNORECASE)  # One slash is what `Path` leaves of two.
_PARTIAL = re.compile(r"\.(.*\.)?[0-9a-f]{8}\.partial")


def local_path(path: str | os.PathLike, flag: str) -> Path:
    """Refuses a URL, which would become a local folder of that name and vanish with the machine."""
    if _URL.match(os.fspath(path)):
        raise UserError(
            f"{flag} is {path}, but it must be a local path, not a URL. Mount the bucket (with gcsfuse, for "
            "example) and give the path under the mount."
        )
    return Path(path).expanduser()


def refuse_to_replace(paths: Iterable[Path], flag: str) -> None:
    """Raises if any of `paths`, which are not ours, exists."""
    for path in paths:
        if os.path.lexists(path):
            raise UserError(f"{path} is not ours, and would be lost. Choose another {flag}.")


def remove_partials(folder: Path) -> None:
    """Removes what `atomic` left when its process was killed."""
    for path in folder.iterdir():
        if _PARTIAL.fullmatch(path.name):
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file that takes the place of `path` once the block has ended well."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def jsonable(value: Any) -> Any:
    """`value` in JSON's own types. What is not finite becomes None."""
    if dataclasses.is_dataclass(value):
        value = {
            f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.metadata.get("saved", True)
        }
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(jsonable(value), indent=2, allow_nan=False) + "\n")


def make_folder(path: Path, flag: str) -> None:
    """Creates a folder and proves that it takes files, so that long work does not end in a refusal."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        probe = path / f".{uuid.uuid4().hex[:8]}.partial"
        try:
            probe.write_bytes(b"\n")
        finally:
            probe.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write to {path}: {error.strerror}. Choose another {flag}.") from error


def from_jsonable(kind: Any, value: Any) -> Any:
    """The inverse of `jsonable`, for a type built of dataclasses, containers and optionals.

    A missing field is read as None, and None in place of a float as NaN.
    """
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else from_jsonable(arguments[0], value)
    if dataclasses.is_dataclass(kind):
        return kind(**{f.name: from_jsonable(f.type, value.get(f.name)) for f in dataclasses.fields(kind)})  # type: ignore[operator]
    if origin is dict:
        return {key: from_jsonable(arguments[1], item) for key, item in (value or {}).items()}
    if origin in (list, tuple):
        return origin(from_jsonable(arguments[0], item) for item in value or ())
    return math.nan if kind is float and value is None else value
