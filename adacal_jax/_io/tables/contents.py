"""Loading a table's selected columns, and parsing sample weights, groups and segments (subpopulations).

Throughout, `cells, codes` are a column's distinct cells as text, and each row's index into them.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from adacal_jax._io.categories import MISSING_CATEGORY
from adacal_jax._io.cells import MAX_NUMERIC_CODES, category_name, is_missing_or_dash, is_number
from adacal_jax._io.tables.column import Column
from adacal_jax._io.tables.table import Block, TableReader, as_floats, as_strings, factorize
from adacal_jax.errors import UserError

_ORDINARY_NAME_LENGTH = 100
_MAX_NAME_CHARACTERS = 200_000_000  # NumPy pads every row of a text array to the longest.


class Contents(NamedTuple):
    """The selected columns of a table, in memory.

    Attributes:
      table: the source table.
      line_numbers: `[N]` each row's line number in the file.
      values: `[N, K]` the numeric columns, with NaN where a cell is not a number.
      cells: the other columns, by index, in the types that the file gave them.
    """

    table: TableReader
    line_numbers: np.ndarray
    values: np.ndarray
    cells: dict[int, pa.Array]

    @classmethod
    def read(
        cls,
        table: TableReader,
        numeric: Sequence[int],
        others: Iterable[int | None],
        check_size: Callable[[str, float, float], None] = lambda name, rows, values: None,
    ) -> "Contents":
        """Reads every non-blank row: the `numeric` columns into `values`, and the `others` into `cells`.

        Args:
          table: the table to read.
          numeric: the indices of the columns to parse as numbers.
          others: the indices of the columns to keep as they are. None entries are skipped.
          check_size: takes the table's name and its numbers of rows and values, and raises if they are too
            large. It is called on an estimate before reading, and again after each block.
        """
        # Fail before reading if it is clearly too large. The row estimate is rough, so discount it by 1.5.
        check_size(table.name, table.estimated_rows / 1.5, table.estimated_rows * len(numeric) / 1.5)
        line_number_parts, numeric_parts, num_rows = [], [], 0
        other_parts: dict[int, list[pa.Array]] = {column: [] for column in others if column is not None}
        table.refuse_unreadable([*numeric, *other_parts])  # Such as a spreadsheet's #DIV/0!.
        for block in table.blocks():
            num_rows += len(block.line_numbers)
            check_size(table.name, num_rows, num_rows * len(numeric))
            line_number_parts.append(block.line_numbers)
            parsed = [as_floats(block.columns[column]) for column in numeric]
            numeric_parts.append(
                np.column_stack(parsed) if parsed else np.empty((len(block.line_numbers), 0))
            )
            for column, parts in other_parts.items():
                parts.append(block.columns[column])
        if not num_rows:
            raise UserError(f"{table.name} has no rows of data under a header.")
        return cls(
            table=table,
            line_numbers=np.concatenate(line_number_parts),
            values=np.concatenate(numeric_parts),
            cells={column: _joined(parts) for column, parts in other_parts.items()},
        )

    @classmethod
    def of_block(cls, table: TableReader, block: Block) -> "Contents":
        """Returns one of the table's blocks with all its columns in `cells`, and none in `values`."""
        no_values = np.empty((len(block.line_numbers), 0))
        return cls(table, block.line_numbers, no_values, cells=dict(enumerate(block.columns)))

    def take(self, kept: np.ndarray) -> "Contents":
        """Returns the rows with the indices `kept`."""
        return self._replace(
            line_numbers=self.line_numbers[kept],
            values=self.values[kept],
            cells={column: cells.take(kept) for column, cells in self.cells.items()},
        )

    def describe_location(self, row: int, column: int | None = None) -> str:
        """Returns the location of a row or cell in the file, for error messages."""
        return self.table.describe_location(self.line_numbers[row], column)

    def refuse_missing(self, table_columns: Sequence[int]) -> None:
        """Raises for the first entry of `self.values` whose cell was empty or not a number.

        `table_columns[k]` is the index of the table's column that `self.values[:, k]` was read from.
        """
        if (is_nan := np.isnan(self.values)).any():
            row, k = map(int, np.unravel_index(is_nan.argmax(), is_nan.shape))  # The first True.
            raise not_a_number(self.table, self.line_numbers[row], table_columns[k])

    def column(self, column: int) -> Column:
        return Column(
            self.cells[column], lambda row: self.describe_location(row, column), self.table.delimiter
        )

    def weights(self, column: int) -> np.ndarray:
        """Returns a column as `[N]` sample weights, and raises unless all are finite and non-negative."""
        weights = as_floats(self.cells[column])
        self.column(column).refuse(~(np.isfinite(weights) & (weights >= 0)), "is not a weight of 0 or more.")
        self.column(column).refuse_ambiguous_separators()  # Such as 1,234, which may be 1234 or 1.234.
        return weights

    def distinct_cells(self, column: int) -> tuple[list[str], np.ndarray]:
        """Returns the distinct cells of a column of labels, groups or segments, and each row's index in them.

        Raises for a cell so long that an array of every row's name would be huge.
        """
        cells, codes = factorize(self.cells[column])
        # NumPy pads every row of a text array to the longest, so the more rows, the lower the limit.
        limit = max(_ORDINARY_NAME_LENGTH, _MAX_NAME_CHARACTERS // len(codes))
        too_long = np.array([len(cell) > limit for cell in cells])[codes]
        self.column(column).refuse(too_long, f"is over {limit:,} characters long, too long for a name.")
        return cells, codes

    def categories(self, column: int) -> np.ndarray:
        """Returns a column as `[N]` category names."""
        cells, codes = self.distinct_cells(column)
        return np.array(list(map(category_name, cells)), object)[codes]

    def groups(self, column: int) -> np.ndarray:
        """Returns a column as `[N]` integer group IDs, and raises if any is missing."""
        return group_ids(*self.distinct_cells(column), lambda row: self.describe_location(row, column))

    def group_names(self, column: int) -> np.ndarray:
        """Returns `[N]` group names, which unlike IDs agree between tables. Raises if any is missing."""
        cells, codes = self.distinct_cells(column)
        return _group_names(cells, codes, lambda row: self.describe_location(row, column))[codes]

    def repeated_id(self, columns: Iterable[int]) -> str | None:
        """Returns the name of the first of these ID columns in which an ID occurs in several rows, or None.

        A column that holds only one distinct ID is ignored.
        """
        for column in columns:
            cells, codes = factorize(self.cells[column])
            is_id = [not is_missing_or_dash(cell) for cell in cells]  # An empty cell or "NA" is no ID.
            rows_per_id = np.bincount(codes)[is_id]
            if len(rows_per_id) > 1 and rows_per_id.max() > 1:
                return self.table.header[column]
        return None

    def segments(self, column: int, is_categorical: bool = False) -> np.ndarray:
        """Returns a column to slice results by: `[N]` floats for a quantity such as age, else `[N]` texts.

        Numbers stay text if `is_categorical`, if they are stored as categories, if few are distinct, or if
        some have leading zeros, like 007.
        """
        distinct_texts, text_index = self.distinct_cells(column)
        non_missing = [text.strip() for text in distinct_texts if not is_missing_or_dash(text)]
        is_categorical |= pa.types.is_dictionary(self.cells[column].type)
        if not is_categorical and len(non_missing) > MAX_NUMERIC_CODES and holds_quantity(non_missing):
            return self.column(column).numbers()
        return np.array(distinct_texts, object)[text_index]


def _group_names(
    distinct_cells: Sequence[str], cell_of_row: np.ndarray, describe_row: Callable[[int], str]
) -> np.ndarray:
    """Returns the group name of each distinct cell, and raises if a row has no group.

    Row i of the group column holds the text `distinct_cells[cell_of_row[i]]`.
    """
    names = list(map(category_name, distinct_cells))  # Cells such as 7 and 7.0 get the same name.
    if MISSING_CATEGORY in names:
        row = int((cell_of_row == names.index(MISSING_CATEGORY)).argmax())  # The first row without a group.
        raise UserError(f"{describe_row(row)}: the group is missing. Fill it in, or delete the row.")
    return np.array(names)


def group_ids(
    distinct_cells: Sequence[str], cell_of_row: np.ndarray, describe_row: Callable[[int], str]
) -> np.ndarray:
    """Returns each row's integer group ID. It takes the arguments of `_group_names`, and raises likewise."""
    _, group_of_cell = np.unique(_group_names(distinct_cells, cell_of_row, describe_row), return_inverse=True)
    return group_of_cell[cell_of_row]


def holds_quantity(cells: Sequence[str]) -> bool:
    """Whether distinct, non-missing cells are mostly numbers, and none has a leading zero as codes do."""
    has_codes = any(re.fullmatch(r"0\d+", cell) for cell in cells)
    return bool(cells) and not has_codes and sum(map(is_number, cells)) >= 0.8 * len(cells)


def _joined(parts: list[pa.Array]) -> pa.Array:
    """Concatenates a column's blocks. Their types can differ in JSON Lines, and may then become text."""
    try:
        tables = [pa.table({"cells": part}) for part in parts]
        return pa.concat_tables(tables, promote_options="permissive")["cells"].combine_chunks()
    except pa.ArrowException:
        return pa.concat_arrays([as_strings(part) for part in parts])


def not_a_number(table: TableReader, line: int, column: int) -> UserError:
    """Returns the error for a non-numeric cell. Re-reads the cell, since its text was not kept."""
    # Find the block of rows that holds `line`, and then the row in it.
    block = next(
        block for block in table.read() if len(block.line_numbers) and block.line_numbers[-1] >= line
    )
    row = int(np.searchsorted(block.line_numbers, line))
    cell = as_strings(block.columns[column])[row].as_py().strip()
    problem = f"{cell[:40]!r} is not a number" if cell else "the cell is empty"
    return UserError(f"{table.describe_location(line, column)}: {problem}. Fill it in, or delete the row.")
