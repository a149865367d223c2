"""Reading CSV and TSV. Python's `csv` detects the layout from the first lines, and Arrow reads the rows."""

import collections
import csv
import io
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from adacal_jax._io.cells import is_number
from adacal_jax._io.tables.header import column_names, filled, find_header
from adacal_jax._io.tables.table import SAMPLE_ROWS, Block, Dialect, TableReader
from adacal_jax._io.tables.text import HEAD_BYTES, encoding_of, open_text, reading
from adacal_jax.errors import UserError

_DELIMITERS = "\t;|,"  # A comma may be a decimal mark, so the others come first.
_NO_DELIMITER = "\x1f"
_QUOTE_HINT = "Close it, or pass --noquoted if quotes in this file are plain text."


def _split(text: str, delimiter: str, quoted: bool) -> Iterator[list[str]]:
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    lines = io.StringIO(text, newline="")
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, quoting=quoting)  # type: ignore[arg-type]


def _head(path: Path, encoding: str) -> tuple[str, float]:
    """Returns the file's first complete lines, and the ratio of the file's size to theirs."""
    with reading(path, encoding), open_text(path, encoding) as file:
        head = file.read(HEAD_BYTES)
    if len(head) < HEAD_BYTES:
        return head, 1
    head = head[: max(head.rfind("\n"), head.rfind("\r")) + 1]
    if len(head) < HEAD_BYTES / 2:
        raise UserError(
            f"{path} has a line of millions of characters, so it is not a table with one row per line."
        )
    return head, path.stat().st_size / len(head.encode(encoding))


def _delimiter(head: str) -> str:
    """Guesses the delimiter: the one that splits the most lines to a common width, then the most numbers."""
    lines = [line[:100_000] for line in head.splitlines()[:60] if line.strip()]

    def score(delimiter: str) -> tuple[int, int]:
        rows = [cells for line in lines for cells in _split(line, delimiter, True) if len(cells) > 1]
        if 2 * len(rows) <= len(lines):
            return 0, 0
        width = collections.Counter(map(len, rows)).most_common(1)[0][0]
        fitting = [cells for cells in rows if abs(len(cells) - width) <= 1]
        return len(fitting), sum(map(is_number, fitting[-1]))

    best = max(_DELIMITERS, key=score)
    if score(best)[0]:
        return best
    fitting, numbers = score(" ")  # Sentences have spaces too, but not as many each, and nor has a lone name.
    if numbers and fitting >= 0.8 * len(lines) - 1 and " " in lines[0].strip():
        return " "
    # Multi-line cells defeat the line-by-line scoring, so count delimiters in the first record instead.
    records = itertools.islice(_split(head[:100_000], ",", True), 1)
    return max("," + _DELIMITERS, key=",".join(next(records, [])).count)


class _Reader:
    """Reads rows with Arrow. Ragged rows, which Arrow rejects, are padded to the header's width or raise."""

    def __init__(self, path: Path, dialect: Dialect, width: int, skip: int, head: str, numeric: list[int]):
        self._path = path
        self._dialect = dialect
        self._width = width
        self._skip = skip
        self._numeric = numeric
        self._delimiter = str(dialect.delimiter)
        self._is_spaced = self._delimiter == " " or (
            dialect.quoted
            and f'{self._delimiter} "' in "".join(head[:10_000].splitlines()[skip - 1 : skip + 1])
        )
        self._block_size = max(1 << 21, 64 * len(head) // (head.count("\n") + head.count("\r") + 1))

    def _batches(self, ragged: collections.deque, skip_empty_lines: bool) -> Iterator[pa.RecordBatch]:
        def set_aside(row: pyarrow.csv.InvalidRow) -> str:
            ragged.append((row.number, row.text))
            return "skip"

        names = list(map(str, range(self._width)))
        encoding = str(self._dialect.encoding).removesuffix("-sig")
        yield from pyarrow.csv.open_csv(
            pa.transcoding_input_stream(pa.input_stream(self._path), encoding, "utf-8"),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=self._block_size, skip_rows=self._skip, column_names=names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=_NO_DELIMITER if self._is_spaced else self._delimiter,
                quote_char='"' if self._dialect.quoted and not self._is_spaced else False,
                newlines_in_values=self._dialect.quoted,
                ignore_empty_lines=skip_empty_lines and self._width > 1,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )

    def fitted(self, line: int, cells: list[str]) -> list[str]:
        """Pads or trims `cells` to the header's width, and raises if that would drop a non-empty cell."""
        if filled(cells[self._width :]):
            raise UserError(
                f"{self._path}, row {line} has {len(cells)} cells, but the header has {self._width}. "
                "Quote any cell "
                f"that holds {self._delimiter!r}, or name another --delimiter."
            )
        return (cells + [""] * self._width)[: self._width]

    def check_quotes(self, line: int, cell: str) -> None:
        """Raises if a multi-line cell contains what look like table rows, a sign of an unclosed quote."""
        rows = [inner.split(self._delimiter) for inner in cell.splitlines()[1:]]
        alike = [x for x in rows if len(x) >= self._width and all(is_number(x[i]) for i in self._numeric)]
        # Without a column of numbers to go by, a line of a message may look like a row by chance.
        if alike and (self._numeric or (self._width > 1 and len(alike) >= max(3, 0.9 * len(rows)))):
            raise UserError(
                f"{self._path}, row {line}: a quote opens here and swallows later rows. {_QUOTE_HINT}"
            )

    def _joined(self, first: int, columns: list[pa.Array], ragged: list[tuple[int, str]], lag: int) -> Block:
        """Merges the ragged rows back into a batch, in file order. The result is numbered by record.

        `first` is the batch's first record number. `lag` is the number of line breaks inside earlier cells,
        by which line numbers exceed record numbers.
        """
        numbers = np.arange(first, first + len(columns[0]) + len(ragged))
        if not ragged:
            return Block(numbers, columns)
        rows = [
            self.fitted(number + lag, next(_split(text, self._delimiter, self._dialect.quoted), []))
            for number, text in ragged
        ]
        places = [number for number, _ in ragged]
        order = np.argsort(np.concatenate([np.setdiff1d(numbers, places), places]))
        added = (pa.array(cells, pa.string()) for cells in zip(*rows, strict=True))
        return Block(
            numbers, [pa.concat_arrays(pair).take(order) for pair in zip(columns, added, strict=True)]
        )

    def _inner_lines(self, block: Block, lag: int) -> np.ndarray:
        """Returns the number of line breaks inside each row's cells, and checks those cells' quotes."""
        breaks = np.zeros(len(block.lines), np.int64)
        multiline = [c for c in block.columns if (data := c.buffers()[2]) and b"\n" in data.to_pybytes()]
        for column in multiline:
            breaks += np.from_dlpack(pc.count_substring(column, "\n")).astype(np.int64)
        lines = block.lines + lag + breaks.cumsum() - breaks
        for row in np.flatnonzero(breaks).tolist():
            for column in multiline:
                self.check_quotes(lines[row], column[row].as_py())
        return breaks

    def read(self, skip_empty_lines: bool) -> Iterator[Block]:
        ragged: collections.deque[tuple[int, str]] = collections.deque()
        record = self._skip + 1
        lag = 0
        empty_columns = [pa.nulls(0, pa.string())] * self._width
        try:
            with reading(self._path, self._dialect.encoding):
                for batch in itertools.chain(self._batches(ragged, skip_empty_lines), [None]):
                    columns = empty_columns if batch is None else batch.columns
                    batch_ragged: list[tuple[int, str]] = []
                    while ragged and ragged[0][0] <= record + len(columns[0]) + len(batch_ragged):
                        batch_ragged.append(ragged.popleft())
                    block = self._joined(record, columns, batch_ragged, lag)
                    breaks = self._inner_lines(block, lag)
                    spaces = [
                        number for number, text in batch_ragged if skip_empty_lines and not text.strip()
                    ]
                    numbered = Block(block.lines + lag + breaks.cumsum() - breaks, block.columns)
                    yield numbered.filter(~np.isin(block.lines, spaces))
                    record, lag = record + len(block.lines), lag + int(breaks.sum())
        except (pa.ArrowInvalid, csv.Error) as error:
            if "UTF8" in str(error):
                raise UserError(
                    f"{self._path} is not UTF-8 throughout. Name its encoding with --encoding."
                ) from error
            raise UserError(
                f"{self._path}, from row {record + lag} on: a row is far too long, "
                f"as when a quote is left open. {_QUOTE_HINT}"
            ) from error


def _first_records(path: Path, head: str, dialect: Dialect) -> list[tuple[int, int, list[str]]]:
    """Returns `(first line, last line, cells)` for each of the first non-blank records."""
    reader = _split(head, str(dialect.delimiter), dialect.quoted)
    records, line, cells_seen = [], 1, 0
    try:
        for cells in reader:
            if filled(cells):
                records.append((line, reader.line_num, cells))  # type: ignore[attr-defined]
            line, cells_seen = reader.line_num + 1, cells_seen + len(cells)  # type: ignore[attr-defined]
            if len(records) > SAMPLE_ROWS or (cells_seen > 100_000 and len(records) > 20):
                break
    except csv.Error as error:
        raise UserError(
            f"{path}, row {line}: a cell is far too long, as when a quote is left open. {_QUOTE_HINT}"
        ) from error
    return records


def open_delimited(path: Path, dialect: Dialect) -> TableReader:
    """Opens a delimited text file, detecting its header, and its encoding and delimiter unless given."""
    encoding = encoding_of(path, dialect.encoding)
    head, size_ratio = _head(path, encoding)
    delimiter = {"\\t": "\t", "tab": "\t"}.get(dialect.delimiter or "", dialect.delimiter) or _delimiter(head)
    if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n':
        raise UserError(f"--delimiter must be one character, or 'tab', not {delimiter!r}.")
    dialect = dialect._replace(encoding=encoding, delimiter=delimiter)
    records = _first_records(path, head, dialect)
    start = find_header(str(path), [cells for _, _, cells in records])
    header, body = column_names(records[start][2]), records[start + 1 :]
    if delimiter == " " and records[start][2][0] == "#":
        del header[0]
    if all(len(cells) == len(header) + 1 and cells[-1].strip() for _, _, cells in body):
        header.insert(0, "")  # R leaves its column of row names out of the header.
    numeric = [
        i
        for i in range(len(header))
        if 2 * sum(is_number(c[i]) for _, _, c in body[:20] if i < len(c)) > len(body[:20])
    ]
    reader = _Reader(path, dialect, len(header), records[start][1], head, numeric)
    for line, _, cells in body:
        for cell in cells:
            reader.check_quotes(line, cell)
    sample = [reader.fitted(line, cells) for line, _, cells in body]
    return TableReader(
        str(path), header, sample, reader.read, head.count("\n") * size_ratio, start, delimiter, encoding
    )
