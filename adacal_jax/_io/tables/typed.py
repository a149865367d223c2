"""Tables whose cells have types: Parquet, JSON Lines and DataFrames."""

import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adacal_jax._io.file_names import is_run_folder
from adacal_jax._io.tables.table import SAMPLE_ROWS, Block, Dialect, TableReader, as_strings, to_column
from adacal_jax._io.tables.text import HEAD_BYTES, encoding_of, explaining_read_errors, open_text
from adacal_jax.errors import UserError

_BLOCK_CELLS = 500_000
_MAX_BLOCK_BYTES = 1_000_000_000


def _reader_with_sample(
    name: str, header: list[str], read: Callable[[], Iterable[Block]], num_rows: float = 0
) -> TableReader:
    """Builds a `TableReader`, taking its sample rows from the first block. Raises if there are no rows."""
    first_block = next(iter(read()), None)
    if first_block is None or not len(first_block.line_numbers):
        raise UserError(f"{name} has no rows of data under a header.")
    columns = [as_strings(column[:SAMPLE_ROWS]).to_pylist() for column in first_block.columns]
    sample = [list(row) for row in zip(*columns, strict=True)]
    return TableReader(name=name, header=header, sample=sample, read=read, estimated_rows=num_rows)


def _rows_per_block(width: int) -> int:
    return max(SAMPLE_ROWS, _BLOCK_CELLS // max(width, 1))


def is_parquet_folder(path: Path) -> bool:
    """Whether `path` is a folder of Parquet parts, as Spark writes. Its first data file decides."""
    files = (name for _, _, names in os.walk(path) for name in names if not name.startswith((".", "_")))
    return next(files, "").endswith(".parquet") and not is_run_folder(path)


def _decoded(path: Path, field: pa.Field, column: pa.Array) -> pa.Array:
    """Expands a dictionary-encoded text column to the type of `field`. Raises if the text would be huge."""
    if column.type == field.type:  # It needs no decoding.
        return column
    # `dictionary` holds the distinct texts, and `indices` says which of them each row has.
    entry_bytes = pc.binary_length(column.dictionary)
    decoded_bytes = pc.sum(entry_bytes.take(column.indices)).as_py() or 0
    if decoded_bytes > _MAX_BLOCK_BYTES:
        longest = pc.max(entry_bytes).as_py()
        raise UserError(
            f"{path}, column {field.name!r} has too much text to read, "
            f"with cells of up to {longest:,} bytes. Save the table without that column."
        )
    return column.dictionary_decode().cast(field.type)


def _parquet_blocks(
    path: Path, schema: pa.Schema, iter_batches: Callable[..., Iterator[pa.RecordBatch]]
) -> Iterator[Block]:
    """Yields Arrow's non-empty batches as blocks, whose rows count from 1."""
    line = 1
    for batch in filter(len, iter_batches(batch_size=_rows_per_block(len(schema)), use_threads=False)):
        columns = [_decoded(path, field, column) for field, column in zip(schema, batch.columns, strict=True)]
        yield Block(np.arange(line, line + len(batch)), columns)
        line += len(batch)


def open_parquet(path: Path, dialect: Dialect) -> TableReader:
    """Opens a Parquet file, or a folder of them whose `key=value` subfolders become columns."""
    import pandas.core.arrays.arrow.extension_types  # noqa: F401  It tells Arrow what a pandas Period is.
    import pyarrow.parquet

    try:
        with explaining_read_errors(path):
            if path.is_dir():
                import pyarrow.dataset

                dataset = pyarrow.dataset.dataset(path, format="parquet", partitioning="hive")
                schema, iter_batches, num_rows = dataset.schema, dataset.to_batches, dataset.count_rows()
            else:
                schema = pyarrow.parquet.read_schema(path)
                # Text stays dictionary-encoded, so that `_decoded` can check its size before expanding it.
                text_columns = [
                    field.name for field in schema if field.type in (pa.string(), pa.large_string())
                ]
                file = pyarrow.parquet.ParquetFile(
                    path, read_dictionary=text_columns, buffer_size=1 << 20, pre_buffer=False
                )
                iter_batches, num_rows = file.iter_batches, file.metadata.num_rows
            return _reader_with_sample(
                str(path), schema.names, lambda: _parquet_blocks(path, schema, iter_batches), num_rows
            )
    except pa.ArrowInvalid as error:
        raise UserError(f"{path} is damaged, or is not a Parquet file: {error}") from error


def _records(path: Path, encoding: str) -> Iterator[tuple[int, dict]]:
    """Yields the line number and the parsed object of each non-blank line of a JSON Lines file."""
    with explaining_read_errors(path, encoding), open_text(path, encoding) as file:
        # The cap on a line's length keeps a file without line breaks from being read whole.
        for line, text in enumerate(iter(lambda: file.readline(HEAD_BYTES), ""), start=1):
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
    """Opens a JSON Lines file. Its columns are the keys of all rows, in order of first appearance."""
    encoding = encoding_of(path, dialect.encoding)
    header = list(dict.fromkeys(name for _, record in _records(path, encoding) for name in record))

    def read() -> Iterator[Block]:
        records = _records(path, encoding)
        # Python objects take more memory than Arrow's cells, so each cell counts five times towards a block.
        # A chunk is a list of (line number, record).
        while chunk := list(itertools.islice(records, _rows_per_block(5 * len(header)))):
            columns = [to_column([record.get(name) for _, record in chunk]) for name in header]
            yield Block(np.array([line for line, _ in chunk]), columns)

    return _reader_with_sample(str(path), header, read)


def is_frame(source: object) -> bool:
    """Returns whether `source` is an in-memory table that `open_frame` accepts."""
    return hasattr(source, "columns") or isinstance(source, dict)


def open_frame(frame: Any, name: str) -> TableReader:
    """Opens a pandas or Polars DataFrame, an Arrow table, or a dict of columns. Rows count from 0."""
    if isinstance(frame, dict) or hasattr(frame, "iloc"):  # A dict, or pandas.
        header = [str(key) for key, _ in frame.items()]
        columns = [to_column(cells) for _, cells in frame.items()]
        index: Any = getattr(frame, "index", None)
        if getattr(index, "name", None) not in (None, *header):  # A named index becomes the first column.
            header.insert(0, str(index.name))
            columns.insert(0, to_column(index))
    else:
        arrow_table = frame.to_arrow() if hasattr(frame, "to_arrow") else frame
        header = arrow_table.column_names
        columns = [column.combine_chunks() for column in arrow_table.columns]
    if len({len(column) for column in columns}) != 1:
        raise UserError(f"The columns of {name} must all have the same length.")
    num_rows = len(columns[0])
    whole_table = Block(line_numbers=np.arange(num_rows), columns=columns)
    return _reader_with_sample(name, header, read=lambda: [whole_table], num_rows=num_rows)


def with_lists_expanded(table: TableReader, wanted: Callable[[str], object]) -> TableReader:
    """Splits each column of lists into one column per element: `probs` becomes `probs_0`, `probs_1`, ...

    Only columns for which `wanted(name)` is true are split. Every row's list must be as long as the first's.
    """
    # A cheap test first, to avoid reading a block: as text, the first row's list starts with "[".
    candidates = [
        i for i, name in enumerate(table.header) if table.sample[0][i].startswith("[") and wanted(name)
    ]
    # A string may start with "[" too, so check the real types. Only Arrow's list arrays have `value_lengths`.
    first_block_columns = next(iter(table.read())).columns if candidates else []
    list_lengths = {  # By column index, the length of the first row's list.
        i: len(first_block_columns[i][0])
        for i in candidates
        if hasattr(first_block_columns[i], "value_lengths")
    }
    if not list_lengths:
        return table

    def split_column(block: Block, index: int) -> list[pa.Array]:
        """Returns one column per list element, or the column itself if it is not to be split."""
        column = block.columns[index]
        if index not in list_lengths:
            return [column]
        has_other_length = np.asarray(pc.fill_null(column.value_lengths(), 0)) != list_lengths[index]
        if has_other_length.any():
            raise UserError(
                f"{table.describe_location(block.line_numbers[has_other_length.argmax()], index)}: "
                f"the list does not have {list_lengths[index]} values."
            )
        return [pc.list_element(column, position) for position in range(list_lengths[index])]

    def read_expanded() -> Iterator[Block]:
        for block in table.read():
            yield Block(
                block.line_numbers,
                [column for i in range(len(table.header)) for column in split_column(block, i)],
            )

    header = []
    for i, name in enumerate(table.header):
        if i in list_lengths:
            header += [f"{name}_{position}" for position in range(list_lengths[i])]
        else:
            header.append(name)
    return _reader_with_sample(table.name, header, read_expanded, table.estimated_rows)
