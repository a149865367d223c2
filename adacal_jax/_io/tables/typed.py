"""Tables whose cells have types: Parquet, JSON Lines, workbooks and DataFrames."""

import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from adacal_jax._io.errors import UserError
from adacal_jax._io.tables.header import column_names, filled, find_header
from adacal_jax._io.tables.table import (
    SAMPLE_ROWS,
    Block,
    Dialect,
    TableReader,
    first_rows,
    listed,
    to_column,
)
from adacal_jax._io.tables.text import HEAD_BYTES, encoding_of, open_text, reading

_BLOCK_CELLS = 500_000


def _table(name: str, header: list[str], read: Callable[[], Iterator[Block]], rows: float = 0) -> TableReader:
    """Builds a `TableReader`, taking its sample rows from the first block."""
    return TableReader(name, header, first_rows(name, next(read(), None)), read, rows)


def _block_rows(width: int) -> int:
    return max(SAMPLE_ROWS, _BLOCK_CELLS // max(width, 1))


def open_parquet(path: Path, dialect: Dialect) -> TableReader:
    import pyarrow.parquet

    def read() -> Iterator[Block]:
        line = 1
        for batch in file.iter_batches(_block_rows(len(file.schema_arrow)), use_threads=False):
            yield Block(np.arange(line, line + len(batch)), batch.columns)
            line += len(batch)

    try:
        with reading(path):
            file = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
            return _table(str(path), file.schema_arrow.names, read, file.metadata.num_rows)
    except pa.ArrowInvalid as error:
        raise UserError(f"{path} is damaged, or is not a Parquet file: {error}") from error


def _records(path: Path, encoding: str) -> Iterator[tuple[int, dict]]:
    with reading(path, encoding), open_text(path, encoding) as file:
        for line, text in enumerate(iter(lambda: file.readline(HEAD_BYTES), ""), 1):
            try:
                record = json.loads(text) if text.strip() else {}
            except (ValueError, RecursionError) as error:
                raise UserError(f"{path}, row {line} is not one JSON object on one line: {error}.") from error
            if not isinstance(record, dict):
                raise UserError(f"{path}, row {line} is not one JSON object on one line.")
            yield line, record


def open_json_lines(path: Path, dialect: Dialect) -> TableReader:
    encoding = encoding_of(path, dialect.encoding)
    header = list(dict.fromkeys(name for _, record in _records(path, encoding) for name in record))

    def read() -> Iterator[Block]:
        records = _records(path, encoding)
        while chunk := list(itertools.islice(records, _block_rows(5 * len(header)))):
            columns = [to_column([record.get(name) for _, record in chunk]) for name in header]
            yield Block(np.array([line for line, _ in chunk]), columns)

    return _table(str(path), header, read)


def _cell_text(cell: object) -> str:
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e16 else str(cell)


def open_workbook(path: Path, dialect: Dialect) -> TableReader:
    """Opens one sheet of a workbook: `dialect.sheet`, or else the only sheet that holds a table."""
    import python_calamine

    try:
        book = python_calamine.CalamineWorkbook.from_path(path)
        sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names}
    except python_calamine.CalamineError as error:
        raise UserError(f"{path} is damaged, or is not a workbook: {error}") from error
    used = [name for name, sheet in sheets.items() if sheet.height > 1]
    used = [name for name in used if sheets[name].width > 1] or used  # One-column sheets are likely notes.
    if dialect.sheet not in sheets and (dialect.sheet is not None or len(used) > 1):
        raise UserError(f"{path} has the sheets {listed(list(sheets))}. Name one with --sheet.")
    sheet = sheets[dialect.sheet or (used + list(sheets))[0]]
    rows = [list(map(_cell_text, cells)) for cells in sheet.to_python()]
    first_line = (sheet.start or (0, 0))[0] + 1
    head = list(itertools.islice((index for index, cells in enumerate(rows) if filled(cells)), SAMPLE_ROWS))
    skipped = find_header(str(path), [rows[index] for index in head])
    start = head[skipped] + 1
    block = Block(
        first_line + np.arange(start, len(rows)), [pa.array(c) for c in zip(*rows[start:], strict=True)]
    )
    sample = [rows[index] for index in head[skipped + 1 :]]
    return TableReader(
        str(path), column_names(rows[start - 1]), sample, lambda: iter([block]), len(rows), skipped
    )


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
    return _table(name, header, lambda: iter([Block(np.arange(len(columns[0])), columns)]), len(columns[0]))
