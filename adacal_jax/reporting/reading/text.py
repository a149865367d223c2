"""From a CSV or TSV file to its header, its rows and their numbers."""

import collections
import csv
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import charset_normalizer
import numpy as np

from adacal_jax.errors import UserError
from adacal_jax.reporting.reading.request import check_size

_HEAD_BYTES = 1 << 22
_SAMPLE_ROWS = 200
_CHUNK_CELLS = 200_000
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "cp1251"]
_DELIMITERS = "\t;|, "  # A comma may be a decimal mark, so the others come first.
_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)", re.IGNORECASE)
MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "none", "<na>")


def number(cell: str) -> float:
    """A cell's value, with decimal commas and percent signs understood; NaN if it is no number."""
    text = cell.strip().replace("\N{MINUS SIGN}", "-").replace(",", ".")
    digits = text.removesuffix("%").strip()
    if not _NUMBER.fullmatch(digits):
        return math.nan
    return float(digits) / 100 if text.endswith("%") else float(digits)


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _has_number(cells: Sequence[str]) -> bool:
    return any(not math.isnan(number(cell)) for cell in cells)


def _encoding_of(head: bytes) -> str:
    # Valid UTF-8 is UTF-8: given the choice, the detector can take Chinese in it for Cyrillic.
    if b"\0" not in head and head.decode(errors="replace").encode() == head:
        return "utf_8"
    guess = charset_normalizer.from_bytes(head, cp_isolation=_ENCODINGS, threshold=1.0).best()
    return guess.encoding if guess else "utf_8"


class Table:
    """A table whose head has been looked at. Rows are numbered as an editor numbers lines.

    Attributes:
      header: the columns' names.
      sample: the first rows.
      notes: what was skipped.
    """

    def __init__(self, path: Path, encoding: str | None = None):
        self.path = path
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        if len(head) == _HEAD_BYTES and b"\0" not in head:
            head = head[: head.rfind(b"\n") + 1] or head
        if (
            head[:4] in (b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0")
            or head[:2] == b"\x1f\x8b"
            or head[:1] == b"\x80"
        ):
            raise UserError(
                f"{path} is an archive, a workbook or a pickle, not text. Save it as CSV or .npz."
            )
        self._encoding = encoding or _encoding_of(head)

        self._delimiter = next((d for d in _DELIMITERS if self._splits(d)), ",")
        rows = list(itertools.islice(self._lines(self._delimiter), _SAMPLE_ROWS))
        start = self._find_header([cells for _, cells in rows])
        self._header_line, header = rows[start]
        self.header = [name.strip() for name in header]
        self.header[0] = self.header[0].lstrip("#").strip()  # np.savetxt writes its header as a comment.
        if all(len(cells) == len(header) + 1 and cells[-1].strip() for _, cells in rows[start + 1 :]):
            self.header.insert(0, "")  # R leaves its column of row names out of the header.
        self.sample = [self._fitted(line, cells) for line, cells in rows[start + 1 :]]
        self.notes = [f"The {start} line(s) of text above the header were skipped."] if start else []

        # Refuse quickly what is plainly too large; `read` counts exactly.
        estimate = head.count(b"\n") * path.stat().st_size / max(len(head), 1) / 1.5
        check_size(path, estimate, estimate * len(self.header))

    def _lines(self, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        """The rows that are not blank."""
        try:
            with self.path.open(encoding=self._encoding, newline="") as file:
                lines = itertools.chain([file.readline().lstrip("\ufeff")], file)
                reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
                for cells in reader:
                    if any(map(str.strip, cells)):
                        yield reader.line_num, cells
        except (UnicodeError, LookupError) as error:
            raise UserError(
                f"{self.path} is not {self._encoding} text. Name its encoding with --encoding."
            ) from error
        except csv.Error as error:
            raise UserError(
                f"{self.path}, row {reader.line_num}: {error}. Look for an unclosed quote."
            ) from error

    def _splits(self, delimiter: str) -> bool:
        try:
            rows = [cells for _, cells in itertools.islice(self._lines(delimiter), 50)]
        except UserError:
            return False
        return 2 * sum(len(cells) > 1 for cells in rows) > len(rows)

    def _find_header(self, rows: list[list[str]]) -> int:
        if len(rows) < 2:
            raise UserError(f"{self.path} has no rows of data under a header.")
        widths = collections.Counter(_filled(cells) for cells in rows if _has_number(cells))
        width = widths.most_common(1)[0][0] if widths else 0
        full = [i for i, cells in enumerate(rows[:-1]) if _filled(cells) >= max(2, width - 1)]
        if not full or not width:
            raise UserError(
                f"{self.path} is not a table of a label column and at least one column of numbers."
            )
        # A title of several cells looks like a header, but is followed by one.
        start = next((i for i in full if _has_number(rows[i + 1])), full[0])
        if not all(math.isnan(value) or value.is_integer() for value in map(number, rows[start])):
            raise UserError(
                f"{self.path} has no header. Add a first row that names the columns, such as label,p0,p1."
            )
        return start

    def _fitted(self, line: int, cells: list[str]) -> list[str]:
        width = len(self.header)
        if len(cells) == width:
            return cells
        if _filled(cells[width:]):
            raise UserError(
                f"{self.path}, row {line} has {len(cells)} cells, but the header has {width}. Quote any cell "
                f"that holds {self._delimiter!r}."
            )
        return (cells + [""] * width)[:width]

    def read(
        self, texts: Sequence[int], numbers: Sequence[int]
    ) -> tuple[np.ndarray, list[np.ndarray], np.ndarray]:
        """Each row's line, the columns `texts` as text, and the columns `numbers` as `[N, len(numbers)]`."""
        rows = itertools.dropwhile(lambda row: row[0] <= self._header_line, self._lines(self._delimiter))
        lines: list[int] = []
        words: list[list[str]] = [[] for _ in texts]
        blocks = []
        while chunk := list(itertools.islice(rows, _CHUNK_CELLS // len(self.header) + 1)):
            chunk = [(line, self._fitted(line, cells)) for line, cells in chunk]
            lines += [line for line, _ in chunk]
            check_size(self.path, len(lines), len(lines) * len(numbers))
            for column, found in zip(texts, words, strict=True):
                found += [cells[column].strip() for _, cells in chunk]
            blocks.append(self._numbers(chunk, numbers))
        return np.array(lines), [np.array(found, object) for found in words], np.concatenate(blocks)

    def _numbers(self, chunk: list[tuple[int, list[str]]], columns: Sequence[int]) -> np.ndarray:
        picked = [cells[column] for _, cells in chunk for column in columns]
        try:
            values = np.fromiter(map(float, picked), float, len(picked))
        except ValueError:
            values = np.fromiter(map(number, picked), float, len(picked))
        if np.isnan(values).any():
            first = int(np.isnan(values).argmax())
            row, column = divmod(first, len(columns))
            what = (
                f"{picked[first].strip()[:40]!r} is not a number"
                if picked[first].strip()
                else "the cell is empty"
            )
            raise UserError(
                f"{self.place(chunk[row][0], columns[column])}: {what}. Fill it in, or delete the row."
            )
        return values.reshape(len(chunk), -1)

    def place(self, line: int, column: int | None = None) -> str:
        return f"{self.path}, row {line}" + ("" if column is None else f", column {self.header[column]!r}")
