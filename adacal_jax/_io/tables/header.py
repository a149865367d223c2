"""Finding a table's header row, which may come after title lines."""

import collections
import statistics
from collections.abc import Iterator, Sequence

from adacal_jax._io.cells import is_missing, is_number, parse_number, tidy
from adacal_jax._io.tables import names
from adacal_jax.errors import UserError

_USUAL_NAMES = "|".join((names.TRUTH, names.CONFIDENCE, names.SCORE, names.IDENTIFIER))
_MAX_TITLE_LINES = 50
_MAX_NUMERIC_TITLE_LINES = 10


def count_filled(cells: Sequence[str]) -> int:
    """Returns the number of non-blank cells."""
    return sum(bool(cell.strip()) for cell in cells)


def numeric_column_indices(rows: Sequence[Sequence[str]]) -> list[int]:
    """Returns the indices of the columns that hold a number in more than half of the rows."""
    counts = collections.Counter(i for cells in rows for i, cell in enumerate(cells) if is_number(cell))
    return [i for i, count in counts.items() if 2 * count > len(rows)]


def _is_fraction(cell: str) -> bool:
    return is_number(cell) and not parse_number(cell).is_integer()


def _header_like(rows: list[list[str]], data_rows: list[list[str]]) -> Iterator[int]:
    """Yields the index of each early row that could be the header: it has words above the numeric columns.

    `rows` are the table's first rows, with any titles. `data_rows` are a sample of its data.
    """
    numeric_columns = numeric_column_indices(data_rows)
    data_cells = {(i, cell) for cells in data_rows for i, cell in enumerate(cells) if cell.strip()}
    numeric_rows_above = 0
    for index, cells in enumerate(rows[:_MAX_TITLE_LINES]):
        in_numeric_columns = [cells[i] for i in numeric_columns if i < len(cells)]
        if any(map(is_number, in_numeric_columns)):  # It is data, or a title line that holds a number.
            numeric_rows_above += 1
        elif not all(map(is_missing, in_numeric_columns)):  # It has words there.
            recurs_in_data = any((i, cell) in data_cells for i, cell in enumerate(cells))
            is_repeat = cells in rows[:index]  # Of a header that is printed twice, the first copy counts.
            # A few rows of numbers above a header can be titles. If they are many, or outnumber the rows
            # below, they are the data, and this row is a footer or a bad row.
            rows_below = len(rows) - index - 1
            follows_data = numeric_rows_above > _MAX_NUMERIC_TITLE_LINES or numeric_rows_above > rows_below
            if not (recurs_in_data or is_repeat or follows_data):
                yield index


def find_header(name: str, rows: list[list[str]]) -> int:
    """Returns the index of the header in `rows`, the first non-blank rows of the table `name`.

    A candidate is an early row that is about as wide as the data, and has words above the numeric columns.
    In order of preference, the header is:

    1. the last candidate with a usual column name, such as "label";
    2. the last candidate;
    3. the first row that is wide enough.
    """
    if len(rows) < 2:
        raise UserError(f"{name} has no rows of data under a header.")
    body = rows[len(rows) // 2 :][-20:]  # The last 20 rows of the second half, which are taken to be data.
    width = statistics.mode(map(count_filled, body))  # The usual number of non-blank cells in a row.
    # A header may leave one column unnamed, but not one of only two, since a lone cell is a title.
    min_filled = width - 1 if width > 2 else width
    early_rows = rows[:-1][:_MAX_TITLE_LINES]  # Never the last row: a header has data under it.
    wide_enough = [i for i, cells in enumerate(early_rows) if count_filled(cells) >= min_filled]
    candidates = [i for i in _header_like(rows, body) if i in wide_enough]
    with_usual_name = [
        i for i in candidates if any(names.is_named_like(cell, _USUAL_NAMES) for cell in rows[i])
    ]
    choices = [*with_usual_name[-1:], *candidates[-1:], *wide_enough[:1]]  # The best comes first.
    # A column may be called 3, but a row that holds 0.25 is data.
    if not choices or any(map(_is_fraction, rows[choices[0]])):
        raise UserError(f"{name} has no header. Add a first row that names the columns, such as label,p0,p1.")
    return choices[0]


def column_names(cells: Sequence[str]) -> list[str]:
    first, *rest = map(tidy, cells)
    return [first.lstrip("#").strip(), *rest]  # np.savetxt writes its header as a comment.
