"""A table of any format, read a block of rows at a time."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adacal_jax._io.cells import normalised_name, parse_number
from adacal_jax.errors import UserError

SAMPLE_ROWS = 200


class Dialect(NamedTuple):
    """The user's options for parsing a file. None means that the option is detected."""

    encoding: str | None = None
    delimiter: str | None = None
    quoted: bool = True
    sheet: str | None = None


class Block(NamedTuple):
    """A chunk of rows: their line numbers as an editor shows them, and one array per column."""

    line_numbers: np.ndarray
    columns: list[pa.Array]

    @classmethod
    def numbered(cls, columns: list[pa.Array], num_rows: int, rows_before: int = 0) -> "Block":
        """Returns a block of rows that have no lines, such as an array's, numbered by position from 1."""
        return cls(rows_before + np.arange(1, num_rows + 1), columns)

    def empty_rows(self) -> np.ndarray:
        """Returns the mask of the rows whose every cell is missing."""
        empty = np.ones(len(self.line_numbers), bool)
        for column in self.columns:
            if not empty.any():
                break
            empty &= is_empty(column)
        return empty

    def filter(self, kept: np.ndarray) -> "Block":
        return (
            self
            if kept.all()
            else Block(self.line_numbers[kept], [column.filter(kept) for column in self.columns])
        )


@dataclasses.dataclass
class TableReader:
    """An open table, of which only the header and first rows have been parsed. By default it has no rows.

    Attributes:
      name: its path, for messages.
      header: the columns' names.
      sample: the first rows, as text.
      read: yields all rows in blocks. An empty line of a text file is a row of empty cells.
      estimated_rows: the approximate number of rows, or 0 if that is unknown without reading them.
      num_title_rows: the number of non-blank lines above the header.
      delimiter, encoding: set for delimited text only.
      blank_lines: for delimited text, returns the numbers of the lines that have no cell at all.
      num_blank_rows: the number of blank rows that `blocks` has skipped.
      unreadable: by column index, why a column's cells cannot be used, such as a spreadsheet's #DIV/0!.
    """

    name: str
    header: list[str]
    sample: list[list[str]] = dataclasses.field(default_factory=list)
    read: Callable[[], Iterable[Block]] = list
    estimated_rows: float = 0
    num_title_rows: int = 0
    delimiter: str = ""
    encoding: str = ""
    blank_lines: Callable[[], np.ndarray] | None = None
    num_blank_rows: int = 0
    unreadable: dict[int, str] = dataclasses.field(default_factory=dict)

    def blocks(self) -> Iterator[Block]:
        """Yields the non-blank rows in blocks, and counts the blank ones in `num_blank_rows`."""
        self.num_blank_rows = 0
        for block in self.read():
            empty = block.empty_rows()
            self.num_blank_rows += int(empty.sum())
            if not empty.all():
                yield block.filter(~empty)

    def blocks_with_blanks(self) -> Iterator[Block]:
        """Yields the rows in blocks, including rows of empty cells (",,"), so that they get a prediction too.

        Two kinds are left out of a text file: lines without any cell, and empty rows at the very end, which
        are a spreadsheet's padding. `num_blank_rows` counts the second kind.
        """
        if self.blank_lines is None:  # It is not a text file.
            yield from self.read()
            return
        possible_padding: list[Block] = []  # The empty rows since the last row with data.
        for block in self.read():
            is_empty_row = block.empty_rows()
            last_line_with_data = block.line_numbers[~is_empty_row].max(initial=0)
            # Drop the lines without any cell, unless there is one column: there they are missing values.
            if len(self.header) > 1 and is_empty_row.any():
                block = block.filter(~(is_empty_row & np.isin(block.line_numbers, self.blank_lines())))
            is_trailing = block.line_numbers > last_line_with_data
            if not is_trailing.all():  # Data follows the earlier empty rows, so they were not padding.
                yield from possible_padding
                yield block.filter(~is_trailing)
                possible_padding = []
            if is_trailing.any():
                possible_padding.append(block.filter(is_trailing))
        self.num_blank_rows = sum(len(block.line_numbers) for block in possible_padding)

    def refuse_unreadable(self, columns: Iterable[int]) -> None:
        """Raises if one of these columns has cells whose value the file does not hold."""
        if unreadable := self.unreadable.keys() & set(columns):
            raise UserError(self.unreadable[min(unreadable)])

    @property
    def notes(self) -> list[str]:
        """Returns notes on skipped lines and an uncertain encoding. Exhaust `blocks` first."""
        counts = {
            "line(s) of text above the header": self.num_title_rows,
            "blank row(s)": self.num_blank_rows,
        }
        notes = [f"{count:,} {what} were skipped." for what, count in counts.items() if count]
        if self.encoding == "cp1252":
            notes.append("The text was read as Windows-1252. If names look garbled, pass --encoding.")
        return notes

    def describe_location(self, line: int, column: int | None = None) -> str:
        """Returns the location of a row or cell, for error messages."""
        return f"{self.name}, row {line}" + ("" if column is None else f", column {self.header[column]!r}")

    def error_listing_columns(self, what: str) -> UserError:
        """Returns an error that lists the table's columns, followed by the message `what`."""
        return UserError(f"{self.name} has the columns {listed(self.header)}. {what}")

    def find(self, name: str) -> list[int]:
        """Returns the indices of the columns called `name`. If none is, ignores case and punctuation."""
        exact = [i for i, title in enumerate(self.header) if title == name]
        if exact or not (wanted := normalised_name(name)):
            return exact
        return [i for i, title in enumerate(self.header) if normalised_name(title) == wanted]

    def column_index(self, name: str, flag: str) -> int:
        """Returns the index of the column `name`, given by `flag`. Raises unless exactly one matches."""
        if len(matches := self.find(name)) != 1:
            raise self.error_listing_columns(f"{flag} names {name!r}, which appears {len(matches)} times.")
        return matches[0]


def listed(names: Sequence[str], most: int = 8) -> str:
    """Formats the first `most` names, quoted and comma-separated, for a message."""
    shown = ", ".join(repr(name[:60]) for name in names[:most])
    return f"{shown}, ..." if len(names) > most else shown


def to_column(values: Iterable[object]) -> pa.Array:
    """Converts Python values to an Arrow array: of their type if they share one, else of strings."""
    try:
        column = pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        column = pa.array([None if value is None else str(value) for value in values])
    # Categories of a pandas-only type, such as `pd.cut`'s intervals, become categories of text.
    if pa.types.is_dictionary(column.type) and isinstance(column.type.value_type, pa.BaseExtensionType):
        return pa.array([str(value) for value in values]).dictionary_encode()
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def is_text(column: pa.Array) -> bool:
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def has_utc_offset(column: pa.Array) -> bool:
    """Whether the cells are times in a zone such as +05:30, which pyarrow 18 cannot cast."""
    return (getattr(column.type, "tz", None) or "").startswith(("+", "-"))


def as_strings(column: pa.Array) -> pa.Array:
    """Casts a column to strings, with "" for missing cells. Whole numbers keep all their digits."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        return as_strings(column.dictionary_decode())
    if getattr(kind, "extension_name", "") == "pandas.period":  # Only pandas can spell it, as "2024-01".
        return pa.array(kind.to_pandas_dtype().__from_arrow__(column).astype(str), pa.string()).fill_null("")
    arrow_cannot_cast = (
        pa.types.is_nested(kind)
        or pa.types.is_binary(kind)
        or pa.types.is_large_binary(kind)
        or pa.types.is_fixed_size_binary(kind)
        or isinstance(kind, pa.BaseExtensionType)
        or has_utc_offset(column)
    )
    if arrow_cannot_cast:
        strings = pa.array([None if cell is None else str(cell) for cell in column.to_pylist()], pa.string())
    else:
        strings = column.cast(pa.string())
    if pa.types.is_float64(kind) and (pc.max(pc.abs(column)).as_py() or 0) >= 1e10:
        # Arrow would write a long ID as 1.2e+10, so cast whole numbers below 1e16 to integers first.
        is_whole = pc.and_(pc.equal(pc.floor(column), column), pc.less(pc.abs(column), 1e16))
        strings = pc.if_else(is_whole, column.cast(pa.int64(), safe=False).cast(pa.string()), strings)
    return pc.fill_null(strings, "") if strings.null_count else strings


def is_empty(column: pa.Array) -> np.ndarray:
    """Returns a boolean mask of the cells that are null or only whitespace."""
    if is_text(column):
        return np.from_dlpack(pc.binary_length(pc.utf8_trim_whitespace(as_strings(column)))) == 0
    return np.from_dlpack(column.is_null().cast(pa.uint8())) == 1


def as_floats(column: pa.Array) -> np.ndarray:
    """Converts a column to float64, with NaN where a cell is not a number."""
    try:
        floats = column.cast(pa.float64(), safe=False)
    except pa.ArrowException:  # Some cell is like "1,5", "20%" or "n/a", so parse each distinct one here.
        cells, codes = factorize(column)
        return np.array([parse_number(cell) for cell in cells])[codes]
    return np.from_dlpack(pc.fill_null(floats, np.nan) if floats.null_count else floats)


def factorize(column: pa.Array) -> tuple[list[str], np.ndarray]:
    """Returns a column's distinct strings in order of first appearance, and each row's index into them."""
    encoded = as_strings(column).dictionary_encode()
    return encoded.dictionary.to_pylist(), np.from_dlpack(encoded.indices)
