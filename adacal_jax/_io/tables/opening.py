"""Choosing a table's reader by file extension."""

from collections.abc import Callable
from pathlib import Path

from adacal_jax._io.tables import typed
from adacal_jax._io.tables.delimited import open_delimited
from adacal_jax._io.tables.table import Dialect, TableReader
from adacal_jax._io.tables.text import COMPRESSED
from adacal_jax._io.tables.workbook import open_workbook
from adacal_jax.errors import UserError

_PARQUET_CODECS = (".gzip", ".snappy", ".zstd", ".brotli")  # These name the compression inside the file.
FORMATS: dict[str, Callable[[Path, Dialect], TableReader]] = {
    ".csv": open_delimited,
    ".tsv": open_delimited,
    ".parquet": typed.open_parquet,
    ".parq": typed.open_parquet,
    ".pq": typed.open_parquet,
    ".jsonl": typed.open_json_lines,
    ".ndjson": typed.open_json_lines,
    ".json": typed.open_json_lines,
    ".xlsx": open_workbook,
    ".xlsm": open_workbook,
    ".xls": open_workbook,
    ".ods": open_workbook,
}


def ending(path: Path) -> str:
    """Returns the lower-case extension, ignoring compression: `.csv` for `scores.CSV.gz`."""
    uncompressed = path.with_suffix("") if path.suffix.lower() in (*COMPRESSED, *_PARQUET_CODECS) else path
    return uncompressed.suffix.lower()


def open_table(path: Path, dialect: Dialect) -> TableReader:
    """Opens a table by its extension. A file with an unknown extension is read as delimited text."""
    if typed.is_parquet_folder(path):
        return typed.open_parquet(path, dialect)
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    return FORMATS.get(ending(path), open_delimited)(path, dialect)


def open_source(source: object, dialect: Dialect = Dialect()) -> TableReader:
    """Opens a DataFrame, or the table at a path."""
    return (
        typed.open_frame(source, "The DataFrame")
        if typed.is_frame(source)
        else open_table(Path(str(source)).expanduser(), dialect)
    )
