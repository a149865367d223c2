"""Reading a matrix of costs from a table file."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from adacal_jax._io.cells import normalised_name, parse_number
from adacal_jax._io.tables.column import Column
from adacal_jax._io.tables.contents import Contents
from adacal_jax._io.tables.opening import open_table
from adacal_jax._io.tables.table import Dialect, as_floats, as_strings, is_empty, listed
from adacal_jax.errors import UserError
from adacal_jax.predictions.matching import class_positions
from adacal_jax.predictions.tasks import Task


def _class_order(path: Path, what: str, names: Sequence[str], task: Task) -> list[int]:
    """Returns the position in `names` of each of the task's classes."""
    if (order := class_positions(names, task.class_names)) is None:
        raise UserError(
            f"The {what} of {path} are {listed(names)}, but the classes are {listed(task.class_names)}."
        )
    return order


def _rows_are_decisions(path: Path, header: Sequence[str], num_classes: int) -> bool:
    """Whether the table's top-left cell says that its rows are decisions, and not true classes.

    True for "predicted" or "predicted / true". False for "true", "true / predicted" or an empty cell.
    """
    # There is a corner cell only if the header has one more cell than there are classes.
    corner = normalised_name(header[0]) if len(header) > num_classes else ""
    decision_word = re.search("pred|deci|action|call", corner)  # As in "predicted" or "decision".
    truth_word = re.search("actual|tru|real|obs", corner)  # As in "true" or "observed".
    # With both words, the first names the rows, as in "true vs predicted". "true predicted" is ambiguous.
    separator = r"[\\/|]|\bvs\b|\brows?\b"
    if decision_word and truth_word and not re.search(separator, header[0], re.IGNORECASE):
        raise UserError(
            f"{path}: {header[0]!r} does not say what the rows are. Write true or predicted there."
        )
    return decision_word is not None and (truth_word is None or decision_word.start() < truth_word.start())


def _positions(
    path: Path, header: Sequence[str], first_column: Sequence[str], task: Task
) -> tuple[Sequence[int], Sequence[int]]:
    """Returns the row and the column of each class in a table of costs, whose header counts as row 0.

    For the classes (a, b), the three layouts and their results are:

        no names          a header          a header and row names
        0 1               b a               . b a
        5 0               0 5               a 1 0
                          1 0               b 0 5
        [0, 1], [0, 1]    [2, 1], [1, 0]    [1, 2], [2, 1]
    """
    num_classes = len(task.class_names)
    shape = (1 + len(first_column), len(header))  # With the header, which `first_column` leaves out.
    if shape == (num_classes, num_classes) and all(math.isfinite(parse_number(cell)) for cell in header):
        # The file has no names, so what was read as its header is the first row of costs.
        if task.positive == 0:  # A binary task ordered (positive, negative), which a writer may not expect.
            raise UserError(
                f"{path} does not say which class comes first. Add the header {listed(task.class_names)}."
            )
        return range(num_classes), range(num_classes)
    if shape == (num_classes + 1, num_classes):  # Only a header. The rows under it follow its order.
        order = _class_order(path, "columns", header, task)
        return [k + 1 for k in order], order
    if shape == (num_classes + 1, num_classes + 1):  # The first column names the rows.
        columns = [k + 1 for k in _class_order(path, "columns", header[1:], task)]
        return [k + 1 for k in _class_order(path, "rows", first_column, task)], columns
    raise UserError(
        f"{path} needs a row of costs for each true class and a column for each decision: "
        f"{listed(task.class_names)}. It has {len(header)} columns, and {len(first_column)} rows under its "
        "first."
    )


def read_costs(path: Path, task: Task) -> np.ndarray:
    """Returns `[K, K]` costs in the order of the task's classes. Rows are true classes.

    The file may name the decisions in a header, and the true classes in a first column. Without names, its
    order is that of the classes. If its corner cell says "predicted", its rows are decisions instead.
    """
    table = open_table(path, Dialect())
    contents = Contents.read(table, numeric=[], others=range(len(table.header)))  # Every column, unparsed.
    columns = list(map(as_strings, contents.cells.values()))
    # A separator at the end of each line leaves an empty, unnamed last column. Drop it.
    while len(columns) > 1 and not table.header[-1] and is_empty(columns[-1]).all():
        del columns[-1], table.header[-1]

    # Refuse a number such as 1,234 that can be read two ways. The header is included, as it may hold costs.
    every_cell = pa.concat_arrays([pa.array(table.header, pa.string()), *columns])
    Column(every_cell, place=lambda row: str(path), delimiter=table.delimiter).refuse_ambiguous_separators()

    # Parse the whole file, with the header as row 0 and NaN for text, then pick out the classes' cells.
    grid = np.vstack([list(map(parse_number, table.header)), np.column_stack(list(map(as_floats, columns)))])
    class_rows, class_columns = _positions(path, table.header, columns[0].to_pylist(), task)
    matrix = grid[np.ix_(class_rows, class_columns)]
    if not np.isfinite(matrix).all():
        row, column = np.argwhere(~np.isfinite(matrix))[0]
        # Row 0 of `grid` is the header, which is among `class_rows` only if it is all numbers.
        line = contents.line_numbers[class_rows[row] - 1]
        raise UserError(f"{table.describe_location(line, class_columns[column])} must be a number.")
    return matrix.T if _rows_are_decisions(path, table.header, len(matrix)) else matrix
