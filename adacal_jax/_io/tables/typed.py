"""Tables whose cells have types: Parquet, JSON Lines and DataFrames."""

import itertools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adacal_jax._io.file_names import is_run_folder
from adacal_jax._io.tables.table import SAMPLE_ROWS, Block, Dialect, TableReader, texts, to_column
from adacal_jax._io.tables.text import HEAD_BYTES, encoding_of, open_text, reading
from adacal_jax.errors import UserError

_BLOCK_CELLS = 500_000
_MAX_BLOCK_BYTES = 1_000_000_000


def _table(
    name: str, header: list[str], read: Callable[[bool], Iterator[Block]], num_rows: float = 0
) -> TableReader:
    """Builds a `TableReader`, taking its sample rows from the first block. Raises if there are no rows."""
    first_block = next(read(False), None)
    if first_block is None or not len(first_block.lines):
        raise UserError(f"{name} has no rows of data under a header.")
    columns = [texts(column[:SAMPLE_ROWS]).to_pylist() for column in first_block.columns]
    sample = [list(row) for row in zip(*columns, strict=True)]
    return TableReader(name=name, header=header, sample=sample, read=read, estimate=num_rows)


def _block_rows(width: int) -> int:
    return max(SAMPLE_ROWS, _BLOCK_CELLS // max(width, 1))


def is_parquet_folder(path: Path) -> bool:
    """Whether `path` is a folder of Parquet parts, as Spark writes. Its first data file decides."""
    if not path.is_dir():
        return False
    files = (name for _, _, names in os.walk(path) for name in names if not name.startswith((".", "_")))
    return next(files, "").endswith(".parquet") and not is_run_folder(path)


def _decoded(path: Path, name: str, column: pa.Array, kind: pa.DataType) -> pa.Array:
    """Expands text that was read as a dictionary, unless a repeated long cell would exhaust memory."""
    if column.type == kind:
        return column
    if (pc.sum(pc.binary_length(column.dictionary).take(column.indices)).as_py() or 0) > _MAX_BLOCK_BYTES:
        longest = pc.max(pc.binary_length(column.dictionary)).as_py()
        raise UserError(
            f"{path}, column {name!r} has too much text to read, with cells of up to {longest:,} bytes. "
            "Save the table without that column."
        )
    return column.dictionary_decode().cast(kind)


def open_parquet(path: Path, dialect: Dialect) -> TableReader:
    """Opens a Parquet file, or a folder of them whose `key=value` subfolders become columns."""
    import pandas.core.arrays.arrow.extension_types  # noqa: F401  It tells Arrow what a pandas Period is.
    import pyarrow.parquet

    def read(_: bool) -> Iterator[Block]:
        line = 1
        for batch in filter(len, batches(batch_size=_block_rows(len(schema)), use_threads=False)):
            columns = [_decoded(path, f.name, x, f.type) for f, x in zip(schema, batch.columns, strict=True)]
            yield Block(np.arange(line, line + len(batch)), columns)
            line += len(batch)

    try:
        with reading(path):
            if path.is_dir():
                import pyarrow.dataset

                parts = pyarrow.dataset.dataset(path, format="parquet", partitioning="hive")
                schema, batches, count = parts.schema, parts.to_batches, parts.count_rows()
            else:
                schema = pyarrow.parquet.read_schema(path)
                text = [field.name for field in schema if field.type in (pa.string(), pa.large_string())]
                file = pyarrow.parquet.ParquetFile(
                    path, read_dictionary=text, buffer_size=1 << 20, pre_buffer=False
                )
                batches, count = file.iter_batches, file.metadata.num_rows
            return _table(str(path), schema.names, read, count)
    except pa.ArrowInvalid as error:
        raise UserError(f"{path} is damaged, or is not a Parquet file: {error}") from error


def _records(path: Path, encoding: str) -> Iterator[tuple[int, dict]]:
    with reading(path, encoding), open_text(path, encoding) as file:
        for line, text in enumerate(iter(lambda: file.readline(HEAD_BYTES), ""), 1):
            if not text.strip():
                continue
            try:
                record = json.loads(text)
            except (ValueError, RecursionError) as error:
                raise UserError(f"{path}, row {line} is not one JSON object on one line: {error}.") from error
            if not isinstance(record, dict):
                raise UserError(f"{path}, row {line} is not one JSON object on one line.")
            yield line, record


def open_json_lines(path: Path, dialect: Dialect) -> TableReader:
    encoding = encoding_of(path, dialect.encoding)
    header = list(dict.fromkeys(name for _, record in _records(path, encoding) for name in record))

    def read(_: bool) -> Iterator[Block]:
        records = _records(path, encoding)
        while chunk := list(itertools.islice(records, _block_rows(5 * len(header)))):
            columns = [to_column([record.get(name) for _, record in chunk]) for name in header]
            yield Block(np.array([line for line, _ in chunk]), columns)

    return _table(str(path), header, read)


def is_frame(source: object) -> bool:
    """Returns whether `source` is an in-memory table that `open_frame` accepts."""
    return hasattr(source, "columns") or isinstance(source, dict)


def open_frame(frame: Any, name: str) -> TableReader:
    """Opens a pandas or Polars DataFrame, an Arrow table, or a dict of columns. Rows count from 0."""
    if isinstance(frame, dict) or hasattr(frame, "iloc"):
        header = [str(key) for key, _ in frame.items()]
        columns = [to_column(cells) for _, cells in frame.items()]
        if getattr(getattr(frame, "index", None), "name", None) not in (None, *header):
            header, columns = [str(frame.index.name), *header], [to_column(frame.index), *columns]  # type: ignore[union-attr]
    else:
        arrow_table = frame.to_arrow() if hasattr(frame, "to_arrow") else frame
        header = arrow_table.column_names
        columns = [column.combine_chunks() for column in arrow_table.columns]
    if len({len(column) for column in columns}) != 1:
        raise UserError(f"The columns of {name} must all have the same length.")
    return _table(name, header, lambda _: iter([Block(np.arange(len(columns[0])), columns)]), len(columns[0]))


def with_lists_expanded(table: TableReader, wanted: Callable[[str], object]) -> TableReader:
    """Replaces each wanted column of numeric lists, such as `probs`, with `probs_0`, `probs_1` and so on."""
    candidates = [
        k for k, name in enumerate(table.header) if table.sample[0][k].startswith("[") and wanted(name)
    ]
    first = next(table.read(False)).columns if candidates else []
    widths = {k: len(first[k][0]) for k in candidates if hasattr(first[k], "value_lengths")}
    if not widths:
        return table

    def expanded(block: Block, k: int) -> list[pa.Array]:
        if k not in widths:
            return [block.columns[k]]
        wrong = np.asarray(pc.fill_null(block.columns[k].value_lengths(), 0)) != widths[k]
        if wrong.any():
            raise UserError(
                f"{table.place(block.lines[wrong.argmax()], k)}: the list does not have {widths[k]} values."
            )
        return [pc.list_element(block.columns[k], position) for position in range(widths[k])]

    def read(skip_empty_lines: bool) -> Iterator[Block]:
        for block in table.read(skip_empty_lines):
            yield Block(block.lines, [x for k in range(len(table.header)) for x in expanded(block, k)])

    titles = (
        [f"{name}_{i}" for i in range(widths[k])] if k in widths else [name]
        for k, name in enumerate(table.header)
    )
    return _table(table.name, list(itertools.chain(*titles)), read, table.estimate)
