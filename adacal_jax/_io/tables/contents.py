"""Reading the columns in use, and what the ones beside the predictions hold."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from adacal_jax._io.cells import FEW_VALUES, category, is_missing, is_number, number
from adacal_jax._io.errors import UserError
from adacal_jax._io.tables.table import TableReader, distinct, numbers, texts


def _any_size(name: str, rows: float, values: float) -> None:
    pass


class Contents(NamedTuple):
    """Each row's line, its values `[N, K]` with NaN for what is no number, and other columns as text."""

    table: TableReader
    lines: np.ndarray
    values: np.ndarray
    texts: dict[int, pa.Array]

    @classmethod
    def read(
        cls,
        table: TableReader,
        numeric: Sequence[int],
        textual: Iterable[int | None],
        check_size: Callable[[str, float, float], None] = _any_size,
    ) -> "Contents":
        check_size(table.name, table.estimate / 1.5, table.estimate * len(numeric) / 1.5)  # Refused unread.
        lines, values, count = [], [], 0
        words: dict[int, list[pa.Array]] = {column: [] for column in textual if column is not None}
        for block in table.blocks():
            count += len(block.lines)
            check_size(table.name, count, count * len(numeric))
            lines.append(block.lines)
            values.append(
                np.column_stack([numbers(block.columns[column]) for column in numeric] or [block.lines])
            )
            for column, parts in words.items():
                parts.append(texts(block.columns[column]))
        if not count:
            raise UserError(f"{table.name} has no rows of data under a header.")
        joined = {column: pa.concat_arrays(parts) for column, parts in words.items()}
        return cls(table, np.concatenate(lines), np.concatenate(values)[:, : len(numeric)], joined)

    def take(self, kept: np.ndarray) -> "Contents":
        words = {column: cells.take(kept) for column, cells in self.texts.items()}
        return Contents(self.table, self.lines[kept], self.values[kept], words)

    def place(self, row: int, column: int | None = None) -> str:
        return self.table.place(self.lines[row], column)

    def refuse_gaps(self, numeric: Sequence[int]) -> None:
        if (gaps := np.isnan(self.values)).any():
            row, column = divmod(int(gaps.argmax()), len(numeric))
            raise not_a_number(self.table, self.lines[row], numeric[column])

    def weights(self, column: int) -> np.ndarray:
        found = numbers(self.texts[column])
        if not (usable := np.isfinite(found) & (found >= 0)).all():
            row = int(usable.argmin())
            raise UserError(
                f"{self.place(row, column)}: {self.texts[column][row].as_py()[:40]!r} is not a weight "
                "of 0 or more."
            )
        self.refuse_unclear_marks(column)
        return found

    def refuse_unclear_marks(self, column: int) -> None:
        """Refuses 1,234 unless another cell shows whether the comma is a decimal mark."""
        cells = distinct(self.texts[column])[0]
        marks = ",." if self.table.delimiter == ";" else ","
        marked = [cell.strip() for cell in cells if any(mark in cell for mark in marks)]
        grouped = {cell for cell in marked if re.fullmatch(rf"[1-9]\d{{0,2}}[{marks}]\d{{3}}", cell)}
        decimal = {mark for cell in marked if cell not in grouped for mark in marks if mark in cell}
        if unclear := sorted(cell for cell in grouped if cell[-4] not in decimal):
            raise UserError(
                f"{self.table.name}, column {self.table.header[column]!r}: "
                f"{unclear[0]!r} may hold a decimal mark or a "
                "thousands separator. Save the column without separators, or with another number of decimals."
            )

    def categories(self, column: int) -> np.ndarray:
        cells, codes = distinct(self.texts[column])
        return np.array(list(map(category, cells)), object)[codes]

    def groups(self, column: int) -> np.ndarray:
        cells, codes = distinct(self.texts[column])
        names = list(map(category, cells))
        if category(None) in names:
            row = int((codes == names.index(category(None))).argmax())
            raise UserError(
                f"{self.place(row, column)}: the group is missing. Fill it in, or delete the row."
            )
        return np.unique(names, return_inverse=True)[1][codes]

    def segments(self, column: int) -> np.ndarray:
        """Floats where the column is a quantity with many values, else names. Codes such as 007 are names."""
        cells, codes = distinct(self.texts[column])
        known = [cell.strip() for cell in cells if not is_missing(cell)]
        if len(known) > FEW_VALUES and all(is_number(cell) and not re.match(r"0\d", cell) for cell in known):
            return np.array([number(cell) for cell in cells])[codes]
        return self.categories(column)


def not_a_number(table: TableReader, line: int, column: int) -> UserError:
    """Looks the cell up again, since reading keeps no text of the values."""
    block = next(block for block in table.blocks() if block.lines[-1] >= line)
    cell = texts(block.columns[column])[int(np.searchsorted(block.lines, line))].as_py().strip()
    what = f"{cell[:40]!r} is not a number" if cell else "the cell is empty"
    return UserError(f"{table.place(line, column)}: {what}. Fill it in, or delete the row.")
