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
    """What the user has said about how a file is written."""

    encoding: str | None = None
    delimiter: str | None = None
    quoted: bool = True
    sheet: str | None = None


class Block(NamedTuple):
    """Some rows: their numbers as an editor shows them, and a column for each name of the header."""

    lines: np.ndarray
    columns: list[pa.Array]


@dataclasses.dataclass
class TableReader:
    """A table whose head has been looked at.

    Attributes:
      name: its path, for messages.
      header: the columns' names.
      sample: the first rows, as text.
      read: goes through all rows, blank ones too.
      estimate: roughly how many rows there are, where that is known without reading them.
      skipped: how many lines stand above the header.
      delimiter, encoding: those of a text file.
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
        """The rows that are not blank. Those that are, are counted."""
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
        """The lines that were not data, once `blocks` has gone through them, and a doubtful encoding."""
        counts = {"line(s) of text above the header": self.skipped, "blank row(s)": self.blank}
        notes = [f"{count:,} {what} were skipped." for what, count in counts.items() if count]
        if self.encoding == "cp1252":
            notes.append("The text was read as Windows-1252. If names look garbled, pass --encoding.")
        return notes

    def place(self, line: int, column: int | None = None) -> str:
        return f"{self.name}, row {line}" + ("" if column is None else f", column {self.header[column]!r}")

    def fail(self, what: str) -> UserError:
        return UserError(f"{self.name} has the columns {listed(self.header)}. {what}")

    def find(self, name: str) -> list[int]:
        """The columns of that name, or else those that differ in letter case or punctuation alone."""
        exact = [i for i, own in enumerate(self.header) if own == name]
        return exact or [i for i, own in enumerate(self.header) if key(own) == key(name) and key(name)]

    def column(self, name: str, flag: str) -> int:
        if len(found := self.find(name)) != 1:
            raise self.fail(f"{flag} names {name!r}, which is there {len(found)} times.")
        return found[0]


def listed(names: Sequence[str], most: int = 8) -> str:
    shown = ", ".join(repr(name[:60]) for name in names[:most])
    return f"{shown}, ..." if len(names) > most else shown


def to_column(values: Iterable[object]) -> pa.Array:
    """Python's values as a column: in their own type if they share one, else as text."""
    try:
        column = pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        column = pa.array([None if value is None else str(value) for value in values])
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def texts(column: pa.Array) -> pa.Array:
    """A column as text, with nothing for a missing cell."""
    if pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
        column = pa.array([None if cell is None else str(cell) for cell in column.to_pylist()], pa.string())
    column = column.cast(pa.string())
    return pc.fill_null(column, "") if column.null_count else column


def is_empty(column: pa.Array) -> np.ndarray:
    if pa.types.is_string(column.type):
        return np.from_dlpack(pc.binary_length(pc.utf8_trim_whitespace(texts(column)))) == 0
    return np.from_dlpack(column.is_null().cast(pa.uint8())) == 1


def numbers(column: pa.Array) -> np.ndarray:
    """A column as float64, with NaN for what is no number."""
    try:
        found = column.cast(pa.float64(), safe=False)
    except pa.ArrowException:
        names, codes = distinct(column)
        return np.array([number(name) for name in names])[codes]
    return np.from_dlpack(pc.fill_null(found, np.nan) if found.null_count else found)


def distinct(column: pa.Array) -> tuple[list[str], np.ndarray]:
    """A column's distinct cells in the order of their first rows, and which of them each row has."""
    encoded = texts(column).dictionary_encode()
    return encoded.dictionary.to_pylist(), np.from_dlpack(encoded.indices)


def first_rows(name: str, block: Block | None) -> list[list[str]]:
    if block is None or not len(block.lines):
        raise UserError(f"{name} has no rows of data under a header.")
    columns = [texts(column[:SAMPLE_ROWS]).to_pylist() for column in block.columns]
    return [list(row) for row in zip(*columns, strict=True)]
