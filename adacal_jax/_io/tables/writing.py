"""Writing a table atomically, one block of rows at a time."""

import csv
import gzip
import io
import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from adacal_jax._io.escaping import csv_text
from adacal_jax._io.files import atomic, jsonable
from adacal_jax._io.tables.opening import ending
from adacal_jax._io.tables.table import texts
from adacal_jax.errors import UserError

WRITTEN = (".csv", ".tsv", ".jsonl", ".parquet", ".csv.gz", ".tsv.gz", ".jsonl.gz")
Blocks = Iterable[list[pa.Array]]


def _cells(column: pa.Array) -> list[str]:
    column = texts(column)
    cells = column.to_pylist()
    risky = pc.any(pc.match_substring_regex(column, r"^\s*[=+\-@]")).as_py()
    return list(map(csv_text, cells)) if risky else cells


def _delimited(header: Sequence[str], blocks: Blocks, delimiter: str) -> Iterable[str]:
    rows = (zip(*map(_cells, columns), strict=True) for columns in blocks)
    for block_rows in itertools.chain([[map(csv_text, header)]], rows):
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter).writerows(block_rows)
        yield text.getvalue()


def _json_lines(header: Sequence[str], blocks: Blocks) -> Iterable[str]:
    for columns in blocks:
        rows = pa.table(columns, names=header).to_pylist()
        yield "".join(json.dumps(jsonable(row), default=str, ensure_ascii=False) + "\n" for row in rows)


def _parquet(file: IO[bytes], header: Sequence[str], blocks: Blocks) -> None:
    import pyarrow.parquet

    tables = (pa.table(columns, names=header) for columns in blocks)
    first = next(tables)
    with pyarrow.parquet.ParquetWriter(file, first.schema) as writer:
        for table in itertools.chain([first], tables):
            try:
                writer.write_table(table.cast(first.schema))
            except pa.ArrowException as error:
                raise UserError(
                    f"A column changes its type, which Parquet cannot hold ({error}). Write CSV."
                ) from error


def is_writable(path: Path) -> bool:
    """Returns whether `write_table` supports the extension of `path`."""
    return path.name.lower().endswith(WRITTEN)


def write_table(path: Path, header: Sequence[str], blocks: Blocks) -> None:
    """Writes blocks of columns atomically, in the format given by the extension of `path`.

    In CSV and TSV, text that a spreadsheet would evaluate as a formula is prefixed with an apostrophe.
    """
    with atomic(path) as file:
        if ending(path) == ".parquet":
            _parquet(file, header, blocks)
            return
        is_json = ending(path) == ".jsonl"
        delimiter = "\t" if ending(path) == ".tsv" else ","
        for text in _json_lines(header, blocks) if is_json else _delimited(header, blocks, delimiter):
            file.write(gzip.compress(text.encode(), 6) if path.suffix == ".gz" else text.encode())


def joined_header(given: Sequence[str], added: Sequence[str], fold: Callable[[str], str] = str) -> list[str]:
    """Returns `given` and then `added`. A given name that clashes, after `fold`, is prefixed `input_`."""
    new, taken = set(map(fold, added)), set(map(fold, [*given, *added]))

    def renamed(name: str) -> str:
        while fold(name) in taken:
            name = f"input_{name}"
        return name

    return [*(renamed(name) if fold(name) in new else name for name in given), *added]
