"""Finding a table's header row, which may come after title lines."""

import collections
import math
import re
from collections.abc import Sequence

from adacal_jax._io.cells import is_missing, is_number, key, number, tidy
from adacal_jax._io.tables import names
from adacal_jax.errors import UserError

_USUAL_NAMES = "|".join((names.TRUTH, names.CONFIDENCE, names.SCORE, names.IDENTIFIER))
_MAX_TITLE_LINES = 50
_MAX_NUMERIC_TITLE_LINES = 10


def filled(cells: Sequence[str]) -> int:
    """Returns the number of non-blank cells."""
    return sum(bool(cell.strip()) for cell in cells)


def _is_word(cell: str) -> bool:
    return not is_number(cell) and not is_missing(cell)


def _is_fraction(cell: str) -> bool:
    return not (math.isnan(value := number(cell)) or value.is_integer())


def find_header(name: str, rows: list[list[str]]) -> int:
    """Returns the index of the header in `rows`, the first non-blank rows of the table `name`.

    A candidate is an early row that has words above the numeric columns. The last candidate wins, but those
    with a usual column name, such as "label", take priority.
    """
    if len(rows) < 2:
        raise UserError(f"{name} has no rows of data under a header.")
    body = rows[len(rows) // 2 :][-20:]
    width = collections.Counter(map(filled, body)).most_common(1)[0][0]
    full_rows = [
        i
        for i, cells in enumerate(rows[:-1][:_MAX_TITLE_LINES])
        if filled(cells) >= max(min(2, width), width - 1)
    ]
    if not full_rows:
        raise UserError(f"{name} has no header. Add a first row that names the columns, such as label,p0,p1.")
    number_counts = collections.Counter(
        i for cells in body for i, cell in enumerate(cells) if is_number(cell)
    )
    numeric = [i for i, count in number_counts.items() if 2 * count > len(body)]
    seen = {(i, cell) for cells in body for i, cell in enumerate(cells) if cell.strip()}

    def is_data(cells: list[str]) -> bool:
        return any(is_number(cells[i]) for i in numeric if i < len(cells))

    def is_header(index: int) -> bool:
        cells, above = rows[index], sum(map(is_data, rows[:index]))
        return (
            not is_data(cells)
            and any(_is_word(cells[i]) for i in numeric if i < len(cells))
            and cells not in rows[:index]
            and (len(rows) == 2 or not seen & set(enumerate(cells)))
            and above <= min(_MAX_NUMERIC_TITLE_LINES, len(rows) - index - 1)
        )

    def has_usual_name(index: int) -> bool:
        return any(re.fullmatch(_USUAL_NAMES, key(cell)) for cell in rows[index])

    start = max(
        filter(is_header, full_rows), key=lambda index: (has_usual_name(index), index), default=full_rows[0]
    )
    if any(map(_is_fraction, rows[start])):
        raise UserError(f"{name} has no header. Add a first row that names the columns, such as label,p0,p1.")
    return start


def column_names(cells: Sequence[str]) -> list[str]:
    """Returns the header's cells as tidied column names."""
    first, *rest = map(tidy, cells)
    return [first.lstrip("#").strip(), *rest]  # np.savetxt writes its header as a comment.
