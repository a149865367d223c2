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
from adacal_jax._io.tables.table import as_strings
from adacal_jax.errors import UserError

WRITTEN = (".csv", ".tsv", ".jsonl", ".parquet", ".csv.gz", ".tsv.gz", ".jsonl.gz")
_FORMULA = r"^\s*[=+\-@]"
Blocks = Iterable[list[pa.Array]]


def _escaped_cells(column: pa.Array) -> list[str]:
    """Returns a column's cells as text that a spreadsheet will not evaluate as a formula."""
    texts = as_strings(column)
    if pa.types.is_floating(column.type) or not pc.any(pc.match_substring_regex(texts, _FORMULA)).as_py():
        return texts.to_pylist()
    return list(map(csv_text, texts.to_pylist()))


def _delimited(header: Sequence[str], blocks: Blocks, delimiter: str) -> Iterable[str]:
    """Yields CSV or TSV text in chunks: the header, and then each block."""
    header_rows = [map(csv_text, header)]
    # A block is a list of columns, which `zip` turns into rows.
    rows_by_block = (zip(*map(_escaped_cells, columns), strict=True) for columns in blocks)
    for rows in itertools.chain([header_rows], rows_by_block):
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter).writerows(rows)
        yield text.getvalue()


def _json_lines(header: Sequence[str], blocks: Blocks) -> Iterable[str]:
    for columns in blocks:
        rows = pa.table(columns, names=header).to_pylist()
        yield "".join(json.dumps(jsonable(row), default=str, ensure_ascii=False) + "\n" for row in rows)


def _write_parquet(file: IO[bytes], header: Sequence[str], blocks: Blocks) -> None:
    import pyarrow.parquet

    tables = (pa.table(columns, names=header) for columns in blocks)
    first_table = next(tables)  # Its column types become the file's.
    with pyarrow.parquet.ParquetWriter(file, first_table.schema) as writer:
        for table in itertools.chain([first_table], tables):
            try:
                writer.write_table(table.cast(first_table.schema))
            except pa.ArrowException as error:
                raise UserError(
                    f"A column changes its type, which Parquet cannot hold ({error}). Write CSV."
                ) from error


def is_writable(path: Path) -> bool:
    return path.name.lower().endswith(WRITTEN)


def write_table(path: Path, header: Sequence[str], blocks: Blocks) -> None:
    """Writes blocks of columns atomically, in the format given by the extension of `path`.

    In CSV and TSV, text that a spreadsheet would evaluate as a formula is prefixed with an apostrophe.
    """
    with atomic(path) as file:
        if ending(path) == ".parquet":
            _write_parquet(file, header, blocks)
            return
        if ending(path) == ".jsonl":
            chunks = _json_lines(header, blocks)
        else:
            chunks = _delimited(header, blocks, delimiter="\t" if ending(path) == ".tsv" else ",")
        for chunk in map(str.encode, chunks):
            # Gzip streams that are joined end to end read back as one.
            file.write(gzip.compress(chunk, compresslevel=6) if path.suffix.lower() == ".gz" else chunk)


def joined_header(given: Sequence[str], added: Sequence[str], fold: Callable[[str], str] = str) -> list[str]:
    """Returns the input's column names `given`, followed by the output's names `added`.

    An input name that clashes is prefixed: ["id", "p"] and ["p"] give ["id", "input_p", "p"].
    Names are compared after `fold`, such as `str.casefold`.
    """
    added_names, all_names = set(map(fold, added)), set(map(fold, [*given, *added]))

    def unused_name(name: str) -> str:
        while fold(name) in all_names:
            name = f"input_{name}"
        return name

    return [*(unused_name(name) if fold(name) in added_names else name for name in given), *added]
