"""Loading a table's selected columns, and parsing its sample weights, groups and segments."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from adacal_jax._io.cells import FEW_VALUES, category, is_missing, is_number, number
from adacal_jax._io.errors import UserError
from adacal_jax._io.tables.table import TableReader, distinct, numbers, texts


def _no_size_limit(name: str, rows: float, values: float) -> None:
    pass


class Contents(NamedTuple):
    """The selected columns of a table, in memory.

    Attributes:
      table: the source table.
      lines: `[N]` each row's line number in the file.
      values: `[N, K]` the numeric columns, with NaN where a cell is not a number.
      texts: the text columns, by column index.
    """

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
        check_size: Callable[[str, float, float], None] = _no_size_limit,
    ) -> "Contents":
        """Reads the given columns of every non-blank row.

        Args:
          table: the table to read.
          numeric: the indices of the columns to parse as numbers.
          textual: the indices of the columns to keep as text. None entries are skipped.
          check_size: takes the table's name and its numbers of rows and values, and raises if they are too
            large. It is called on an estimate before reading, and again after each block.
        """
        check_size(table.name, table.estimate / 1.5, table.estimate * len(numeric) / 1.5)  # Fail early.
        lines, values, count = [], [], 0
        text_parts: dict[int, list[pa.Array]] = {column: [] for column in textual if column is not None}
        for block in table.blocks():
            count += len(block.lines)
            check_size(table.name, count, count * len(numeric))
            lines.append(block.lines)
            values.append(
                np.column_stack([numbers(block.columns[column]) for column in numeric] or [block.lines])
            )
            for column, parts in text_parts.items():
                parts.append(texts(block.columns[column]))
        if not count:
            raise UserError(f"{table.name} has no rows of data under a header.")
        joined = {column: pa.concat_arrays(parts) for column, parts in text_parts.items()}
        return cls(table, np.concatenate(lines), np.concatenate(values)[:, : len(numeric)], joined)

    def take(self, kept: np.ndarray) -> "Contents":
        """Returns the rows with the indices `kept`."""
        kept_texts = {column: cells.take(kept) for column, cells in self.texts.items()}
        return Contents(self.table, self.lines[kept], self.values[kept], kept_texts)

    def place(self, row: int, column: int | None = None) -> str:
        """Returns the location of a row or cell in the file, for error messages."""
        return self.table.place(self.lines[row], column)

    def refuse_gaps(self, numeric: Sequence[int]) -> None:
        """Raises for the first value that is empty or not a number. `numeric` is as passed to `read`."""
        if (gaps := np.isnan(self.values)).any():
            row, column = divmod(int(gaps.argmax()), len(numeric))
            raise not_a_number(self.table, self.lines[row], numeric[column])

    def weights(self, column: int) -> np.ndarray:
        """Returns a column as `[N]` sample weights, and raises unless all are finite and non-negative."""
        weights = numbers(self.texts[column])
        if not (usable := np.isfinite(weights) & (weights >= 0)).all():
            row = int(usable.argmin())
            raise UserError(
                f"{self.place(row, column)}: {self.texts[column][row].as_py()[:40]!r} is not a weight "
                "of 0 or more."
            )
        self.refuse_unclear_marks(column)
        return weights

    def refuse_unclear_marks(self, column: int) -> None:
        """Raises for an ambiguous number such as 1,234, unless another cell shows a decimal comma."""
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
        """Returns a column as `[N]` category names."""
        cells, codes = distinct(self.texts[column])
        return np.array(list(map(category, cells)), object)[codes]

    def groups(self, column: int) -> np.ndarray:
        """Returns a column as `[N]` integer group IDs, and raises if any is missing."""
        cells, codes = distinct(self.texts[column])
        names = list(map(category, cells))
        if category(None) in names:
            row = int((codes == names.index(category(None))).argmax())
            raise UserError(
                f"{self.place(row, column)}: the group is missing. Fill it in, or delete the row."
            )
        return np.unique(names, return_inverse=True)[1][codes]

    def segments(self, column: int) -> np.ndarray:
        """Returns a column as `[N]` floats if it is continuous, else as category names.

        Continuous means numeric with more than `FEW_VALUES` distinct values, and no codes such as 007.
        """
        cells, codes = distinct(self.texts[column])
        known = [cell.strip() for cell in cells if not is_missing(cell)]
        if len(known) > FEW_VALUES and all(is_number(cell) and not re.match(r"0\d", cell) for cell in known):
            return np.array([number(cell) for cell in cells])[codes]
        return self.categories(column)


def not_a_number(table: TableReader, line: int, column: int) -> UserError:
    """Returns the error for a non-numeric cell. Re-reads the cell, since its text was not kept."""
    block = next(block for block in table.blocks() if block.lines[-1] >= line)
    cell = texts(block.columns[column])[int(np.searchsorted(block.lines, line))].as_py().strip()
    what = f"{cell[:40]!r} is not a number" if cell else "the cell is empty"
    return UserError(f"{table.place(line, column)}: {what}. Fill it in, or delete the row.")
