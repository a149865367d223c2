"""Reading CSV and TSV. Python's `csv` detects the layout from the first lines, and Arrow reads the rows."""

import collections
import csv
import functools
import io
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from adacal_jax._io.cells import is_number
from adacal_jax._io.tables.header import column_names, count_filled, find_header, numeric_column_indices
from adacal_jax._io.tables.table import SAMPLE_ROWS, Block, Dialect, TableReader
from adacal_jax._io.tables.text import HEAD_BYTES, encoding_of, explaining_read_errors, open_bytes, open_text
from adacal_jax.errors import UserError

_DELIMITERS = ("\t", ";", "|", ",")  # A comma may be a decimal mark, so the others come first.
_NO_DELIMITER = "\x1f"  # A control character that text does not hold, so that Arrow splits nothing.
_QUOTE_HINT = "Close it, or pass --noquoted if quotes in this file are plain text."
# Arrow's threads can outlive a read. If one drops the last reference to a Python row handler while Python
# exits, the process aborts. So the latest options, which hold those handlers, are kept alive here.
_RECENT_PARSE_OPTIONS: collections.deque[pyarrow.csv.ParseOptions] = collections.deque(maxlen=4)


class _Record(NamedTuple):
    """One row of the file. It spans several lines if a quoted cell holds a line break."""

    first_line: int
    last_line: int
    cells: list[str]


def _split(text: str, delimiter: str, quoted: bool) -> Iterator[list[str]]:
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    lines = io.StringIO(text, newline="")
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, quoting=quoting)  # type: ignore[arg-type]


def _head(path: Path, encoding: str) -> tuple[str, float]:
    """Returns the file's first complete lines, and the ratio of the file's size to theirs."""
    with explaining_read_errors(path, encoding), open_text(path, encoding) as file:
        head = file.read(HEAD_BYTES)
    if len(head) < HEAD_BYTES:  # This is the whole file.
        return head, 1
    head = head[: max(head.rfind("\n"), head.rfind("\r")) + 1]  # Drop the incomplete last line.
    if len(head) < HEAD_BYTES / 2:
        raise UserError(
            f"{path} has a line of millions of characters, so it is not a table with one row per line."
        )
    return head, path.stat().st_size / len(head.encode(encoding))


def _guess_delimiter(head: str) -> str:
    """Guesses the delimiter from `head`, the file's first lines.

    1. Take the tab, ";", "|" or "," that splits the most lines into the same number of cells.
    2. If none splits over half of the lines, take a space, provided that it gives a table of numbers.
    3. Otherwise take the commonest one in the first row.
    """
    lines = [line[:100_000] for line in head.splitlines()[:60] if line.strip()]

    def regularity(delimiter: str) -> tuple[int, int]:
        """Returns the number of lines with about the usual width, and of numeric cells in the last one."""
        rows = [cells for line in lines for cells in _split(line, delimiter, quoted=True) if len(cells) > 1]
        if 2 * len(rows) <= len(lines):  # It must split most lines.
            return 0, 0
        width = statistics.mode(map(len, rows))
        regular_rows = [cells for cells in rows if abs(len(cells) - width) <= 1]
        return len(regular_rows), sum(map(is_number, regular_rows[-1]))

    best = max(_DELIMITERS, key=regularity)
    if regularity(best) != (0, 0):
        return best

    # Sentences hold spaces too, so a space must also yield numbers, and split the first line.
    num_regular_rows, num_numbers = regularity(" ")
    is_mostly_regular = num_regular_rows >= 0.8 * len(lines) - 1  # 80% of the lines, with one line to spare.
    if is_mostly_regular and num_numbers > 0 and " " in lines[0].strip():
        return " "

    # Cells may span lines, so parse the first row as CSV to find where it ends, and then rejoin its text.
    first_row_text = ",".join(next(_split(head[:100_000], ",", quoted=True), []))
    return max([",", *_DELIMITERS], key=first_row_text.count)  # The comma is first, so that it wins a tie.


def _may_hold_line_break(column: pa.Array) -> bool:
    """Searches all the text of a column at once, which is faster than a search cell by cell."""
    _validity, _offsets, text = column.buffers()
    text = text.to_pybytes() if text else b""
    return b"\n" in text or b"\r" in text


def _blank_lines(path: Path, encoding: str) -> np.ndarray:
    """Returns the numbers, from 1, of the file's lines that are empty or hold only spaces."""
    with explaining_read_errors(path, encoding), open_text(path, encoding) as file:
        return np.fromiter((number for number, line in enumerate(file, 1) if not line.strip(" \r\n")), int)


class _ArrowCsvReader:
    """Reads rows with Arrow. Ragged rows, which Arrow rejects, are padded to the header's width or raise.

    A ragged row has more or fewer cells than the header. Arrow gives its `text`, and its record `number`.
    Record numbers count the file's rows from 1. They fall behind line numbers after a multi-line cell.

    Args:
      path: the file.
      dialect: its options, with the encoding and the delimiter filled in.
      num_columns: the number of columns.
      header_last_line: the line on which the header ends, counting from 1.
      first_lines: the text of the file's first lines.
      numeric_columns: the indices of the columns that mostly hold numbers.
    """

    def __init__(
        self,
        path: Path,
        dialect: Dialect,
        num_columns: int,
        header_last_line: int,
        first_lines: str,
        numeric_columns: list[int],
    ):
        self._path = path
        self._dialect = dialect
        self._num_columns = num_columns
        self._header_last_line = header_last_line
        self._numeric_columns = numeric_columns
        self._delimiter = str(dialect.delimiter)
        # Arrow cannot skip the spaces in `a   b` or `a, "b"`, so Python's `csv` splits such a file's rows.
        lines_from_header = first_lines[:10_000].splitlines()[header_last_line - 1 :]  # Lines count from 1.
        has_space_before_quote = (self._delimiter + ' "') in "".join(lines_from_header[:2])
        self._arrow_can_split = self._delimiter != " " and not (dialect.quoted and has_space_before_quote)
        # Arrow reads 2 MiB at a time, or 64 lines of average length if that is more.
        num_lines = first_lines.count("\n") + first_lines.count("\r") + 1
        self._block_size = max(2 * 1024**2, 64 * len(first_lines) // num_lines)

    def _batches(self) -> Iterator[tuple[list[pa.Array], list[pyarrow.csv.InvalidRow]]]:
        """Reads the file with Arrow, and yields each batch as (columns of text, ragged rows).

        A ragged row has more or fewer cells than the header. Arrow leaves it out of the columns, and gives
        its raw text and its row number in the file, for the caller to split and merge back in.

        If Arrow cannot split this file's rows, such as `a   b` or `a, "b"`, it is given a delimiter that
        never occurs, so that every row comes back as a ragged row.
        """
        pending_ragged: collections.deque[pyarrow.csv.InvalidRow] = collections.deque()

        def set_aside(row: pyarrow.csv.InvalidRow) -> str:
            pending_ragged.append(row)
            return "skip"

        names = list(map(str, range(self._num_columns)))
        encoding = str(self._dialect.encoding).removesuffix("-sig")  # Arrow skips a byte-order mark itself.
        parse_options = pyarrow.csv.ParseOptions(
            delimiter=self._delimiter if self._arrow_can_split else _NO_DELIMITER,
            quote_char='"' if self._dialect.quoted and self._arrow_can_split else False,
            newlines_in_values=self._dialect.quoted,
            ignore_empty_lines=False,  # They come as rows of empty cells, and so are counted.
            invalid_row_handler=set_aside,
        )
        _RECENT_PARSE_OPTIONS.append(parse_options)
        batches = pyarrow.csv.open_csv(
            pa.transcoding_input_stream(open_bytes(self._path), encoding, "utf-8"),
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=self._block_size,
                skip_rows=self._header_last_line,
                column_names=names,
            ),
            parse_options,
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
        rows_done = self._header_last_line  # Arrow counts each skipped line as one row.
        for batch in batches:  # Reading a batch calls `set_aside`, also for rows beyond that batch.
            rows_done += len(batch)
            # Take the ragged rows that lie within this batch or directly after it. The rest stay pending.
            batch_ragged = []
            while pending_ragged and pending_ragged[0].number <= rows_done + 1:
                batch_ragged.append(pending_ragged.popleft())
                rows_done += 1
            yield batch.columns, batch_ragged
        yield [pa.nulls(0, pa.string())] * self._num_columns, list(pending_ragged)  # Those at the file's end.

    def padded(self, cells: list[str]) -> list[str]:
        """Pads or trims a row's `cells` to the header's width."""
        return (cells + [""] * self._num_columns)[: self._num_columns]

    def refuse_extra_cells(self, line: int, cells: list[str]) -> None:
        """Raises if a row has a non-empty cell beyond the header's last column."""
        if count_filled(cells[self._num_columns :]):
            raise UserError(
                f"{self._path}, row {line} has {len(cells)} cells, but the header has {self._num_columns}. "
                f"Quote any cell that holds {self._delimiter!r}, or name another --delimiter."
            )

    def refuse_unclosed_quote(self, line: int, cell: str) -> None:
        """Raises if a multi-line cell contains what look like table rows, a sign of an unclosed quote."""
        # A line looks like a row if it has enough cells, with a number in every numeric column.
        later_lines = [text.split(self._delimiter) for text in cell.splitlines()[1:]]
        num_like_rows = sum(
            len(cells) >= self._num_columns and all(is_number(cells[i]) for i in self._numeric_columns)
            for cells in later_lines
        )
        if self._numeric_columns:
            swallows_rows = num_like_rows > 0
        else:  # Without numbers to go by, a line of a message may look like a row by chance.
            swallows_rows = self._num_columns > 1 and num_like_rows >= max(3, 0.9 * len(later_lines))
        if swallows_rows:
            raise UserError(
                f"{self._path}, row {line}: a quote opens here and swallows later rows. {_QUOTE_HINT}"
            )

    def _with_ragged_rows(self, columns: list[pa.Array], ragged: dict[int, list[str]]) -> list[pa.Array]:
        """Inserts rows into a batch's `columns`. `ragged` maps each one's final position to its cells."""
        if not ragged:
            return columns
        # Append the ragged rows to each column, and then sort the rows by position.
        ragged_columns = zip(*map(self.padded, ragged.values()), strict=True)
        regular_positions = np.delete(np.arange(len(columns[0]) + len(ragged)), list(ragged))
        file_order = np.argsort(np.concatenate([regular_positions, list(ragged)]))
        return [
            pa.concat_arrays([column, pa.array(cells, pa.string())]).take(file_order)
            for column, cells in zip(columns, ragged_columns, strict=True)
        ]

    def _line_numbers(self, first_line: int, columns: list[pa.Array]) -> np.ndarray:
        """Returns the line on which each row starts, and at the end the line of the row after these.

        A row takes one line, plus one for each line break in its cells. Raises if such a cell seems to come
        from an unclosed quote.
        """
        multiline_columns = list(filter(_may_hold_line_break, columns))
        lines_per_row = np.ones(len(columns[0]), np.int64)
        for column in multiline_columns:
            lines_per_row += np.from_dlpack(pc.count_substring_regex(column, r"\r\n?|\n")).astype(np.int64)
        lines = first_line + np.append(0, lines_per_row.cumsum())
        for row in np.flatnonzero(lines_per_row > 1).tolist():
            for column in multiline_columns:
                self.refuse_unclosed_quote(lines[row], column[row].as_py())
        return lines

    def read(self) -> Iterator[Block]:
        """Yields the rows under the header in blocks, with the line number on which each row starts."""
        next_record = next_line = self._header_last_line + 1
        try:
            with explaining_read_errors(self._path, self._dialect.encoding):
                for regular_columns, ragged_rows in self._batches():
                    ragged = {  # By position in this block, the row's cells.
                        row.number - next_record: next(
                            _split(row.text, self._delimiter, self._dialect.quoted), []
                        )
                        for row in ragged_rows
                    }
                    columns = self._with_ragged_rows(regular_columns, ragged)
                    lines = self._line_numbers(next_line, columns)
                    for position, cells in ragged.items():
                        self.refuse_extra_cells(lines[position], cells)
                    yield Block(lines[:-1], columns)
                    next_record, next_line = next_record + len(columns[0]), lines[-1]
        except (pa.ArrowInvalid, csv.Error) as error:
            if "UTF8" in str(error):
                raise UserError(
                    f"{self._path} is not UTF-8 throughout. Name its encoding with --encoding."
                ) from error
            raise UserError(
                f"{self._path}, from row {next_line} on: a row is far too long, "
                f"as when a quote is left open. {_QUOTE_HINT}"
            ) from error


def _first_records(path: Path, head: str, dialect: Dialect) -> list[_Record]:
    """Returns the first non-blank records of `head`: a header and `SAMPLE_ROWS`, or fewer if very wide."""
    reader = _split(head, str(dialect.delimiter), dialect.quoted)
    records, line, cells_seen = [], 1, 0
    try:
        for cells in reader:
            last_line = reader.line_num  # type: ignore[attr-defined]
            if count_filled(cells):
                records.append(_Record(first_line=line, last_line=last_line, cells=cells))
            line = last_line + 1
            cells_seen += len(cells)
            # Stop at a full sample or, in a very wide table, at 100,000 cells and over 20 rows.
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
    head, size_ratio = _head(path, encoding)  # The first lines, and how many times larger the file is.
    delimiter = dialect.delimiter or _guess_delimiter(head)
    if delimiter in ("\\t", "tab"):
        delimiter = "\t"
    if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n':
        raise UserError(f"--delimiter must be one character, or 'tab', not {delimiter!r}.")
    dialect = dialect._replace(encoding=encoding, delimiter=delimiter)

    records = _first_records(path, head, dialect)
    header_index = find_header(str(path), [record.cells for record in records])
    header_record, *body = records[header_index:]
    header = column_names(header_record.cells)
    if delimiter == " " and header_record.cells[0] == "#":
        del header[0]  # np.savetxt starts its header with "# ", which is not a column.
    if all(len(record.cells) == len(header) + 1 and record.cells[-1].strip() for record in body):
        header.insert(0, "")  # R leaves its column of row names out of the header.

    reader = _ArrowCsvReader(
        path,
        dialect,
        num_columns=len(header),
        header_last_line=header_record.last_line,
        first_lines=head,
        numeric_columns=[
            i for i in numeric_column_indices([record.cells for record in body[:20]]) if i < len(header)
        ],
    )
    for record in body:
        for cell in record.cells:
            reader.refuse_unclosed_quote(record.first_line, cell)
        reader.refuse_extra_cells(record.first_line, record.cells)
    return TableReader(
        name=str(path),
        header=header,
        sample=[reader.padded(record.cells) for record in body],
        read=reader.read,
        estimated_rows=head.count("\n") * size_ratio,
        num_title_rows=header_index,
        delimiter=delimiter,
        encoding=encoding,
        blank_lines=functools.cache(lambda: _blank_lines(path, encoding)),
    )
