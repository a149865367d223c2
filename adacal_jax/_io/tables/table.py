"""A table of any format, read a block of rows at a time."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adacal_jax._io.cells import key, number
from adacal_jax._io.errors import UserError

SAMPLE_ROWS = 200


class Dialect(NamedTuple):
    """The user's options for parsing a file. None means that the option is detected."""

    encoding: str | None = None
    delimiter: str | None = None
    quoted: bool = True
    sheet: str | None = None


class Block(NamedTuple):
    """A chunk of rows: their line numbers as an editor shows them, and one array per column."""

    lines: np.ndarray
    columns: list[pa.Array]


@dataclasses.dataclass
class TableReader:
    """An open table, of which only the header and first rows have been parsed.

    Attributes:
      name: its path, for messages.
      header: the columns' names.
      sample: the first rows, as text.
      read: yields all rows in blocks, including blank rows.
      estimate: the approximate number of rows, or 0 if that is unknown without reading them.
      skipped: the number of non-blank lines above the header.
      delimiter, encoding: set for delimited text only.
      blank: the number of blank rows that `blocks` has skipped.
    """

    name: str
    header: list[str]
    sample: list[list[str]]
    read: Callable[[], Iterator[Block]]
    estimate: float = 0
    skipped: int = 0
    delimiter: str = ""
    encoding: str = ""
    blank: int = 0

    def blocks(self) -> Iterator[Block]:
        """Yields the non-blank rows in blocks, and counts the blank ones in `self.blank`."""
        self.blank = 0
        for lines, columns in self.read():
            empty = np.ones(len(lines), bool)
            for column in columns:
                if not empty.any():
                    break
                empty &= is_empty(column)
            if empty.any():
                self.blank += int(empty.sum())
                lines = lines[~empty]
                columns = [column.filter(~empty) for column in columns]
            if len(lines):
                yield Block(lines, columns)

    @property
    def notes(self) -> list[str]:
        """Returns notes on skipped lines and an uncertain encoding. Exhaust `blocks` first."""
        counts = {"line(s) of text above the header": self.skipped, "blank row(s)": self.blank}
        notes = [f"{count:,} {what} were skipped." for what, count in counts.items() if count]
        if self.encoding == "cp1252":
            notes.append("The text was read as Windows-1252. If names look garbled, pass --encoding.")
        return notes

    def place(self, line: int, column: int | None = None) -> str:
        """Returns the location of a row or cell, for error messages."""
        return f"{self.name}, row {line}" + ("" if column is None else f", column {self.header[column]!r}")

    def fail(self, what: str) -> UserError:
        """Returns an error that lists the table's columns, followed by the message `what`."""
        return UserError(f"{self.name} has the columns {listed(self.header)}. {what}")

    def find(self, name: str) -> list[int]:
        """Returns the indices of the columns called `name`. If none is, ignores case and punctuation."""
        exact = [i for i, title in enumerate(self.header) if title == name]
        return exact or [i for i, title in enumerate(self.header) if key(title) == key(name) and key(name)]

    def column(self, name: str, flag: str) -> int:
        """Returns the index of the column `name`, given by `flag`. Raises unless exactly one matches."""
        if len(matches := self.find(name)) != 1:
            raise self.fail(f"{flag} names {name!r}, which appears {len(matches)} times.")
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
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def texts(column: pa.Array) -> pa.Array:
    """Casts a column to strings, with "" for missing cells."""
    if pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
        column = pa.array([None if cell is None else str(cell) for cell in column.to_pylist()], pa.string())
    column = column.cast(pa.string())
    return pc.fill_null(column, "") if column.null_count else column


def is_empty(column: pa.Array) -> np.ndarray:
    """Returns a boolean mask of the cells that are null or only whitespace."""
    if pa.types.is_string(column.type):
        return np.from_dlpack(pc.binary_length(pc.utf8_trim_whitespace(texts(column)))) == 0
    return np.from_dlpack(column.is_null().cast(pa.uint8())) == 1


def numbers(column: pa.Array) -> np.ndarray:
    """Converts a column to float64, with NaN where a cell is not a number."""
    try:
        floats = column.cast(pa.float64(), safe=False)
    except pa.ArrowException:
        names, codes = distinct(column)
        return np.array([number(name) for name in names])[codes]
    return np.from_dlpack(pc.fill_null(floats, np.nan) if floats.null_count else floats)


def distinct(column: pa.Array) -> tuple[list[str], np.ndarray]:
    """Returns a column's distinct strings in order of first appearance, and each row's index into them."""
    encoded = texts(column).dictionary_encode()
    return encoded.dictionary.to_pylist(), np.from_dlpack(encoded.indices)


def first_rows(name: str, block: Block | None) -> list[list[str]]:
    """Returns the first `SAMPLE_ROWS` rows of `block` as text, and raises if there are none."""
    if block is None or not len(block.lines):
        raise UserError(f"{name} has no rows of data under a header.")
    columns = [texts(column[:SAMPLE_ROWS]).to_pylist() for column in block.columns]
    return [list(row) for row in zip(*columns, strict=True)]
