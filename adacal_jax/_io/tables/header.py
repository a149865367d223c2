"""Which of a sheet's first lines is its header."""

import collections
import math
import re
from collections.abc import Sequence

from adacal_jax._io.cells import is_missing, is_number, key, number, tidy
from adacal_jax._io.errors import UserError
from adacal_jax._io.tables import names

_USUAL_NAMES = "|".join((names.TRUTH, names.CONFIDENCE, names.SCORE, names.IDENTIFIER))
_MOST_TITLE_LINES = 50
_MOST_TITLE_FIGURES = 10


def filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_word(cell: str) -> bool:
    return not is_number(cell) and not is_missing(cell)


def _is_fraction(cell: str) -> bool:
    return not (math.isnan(value := number(cell)) or value.is_integer())


def find_header(name: str, rows: list[list[str]]) -> int:
    """The last opening line with words over the columns of numbers, unless another has a usual name."""
    if len(rows) < 2:
        raise UserError(f"{name} has no rows of data under a header.")
    body = rows[len(rows) // 2 :][-20:]
    width = collections.Counter(map(filled, body)).most_common(1)[0][0]
    full = [
        i
        for i, cells in enumerate(rows[:-1][:_MOST_TITLE_LINES])
        if filled(cells) >= max(min(2, width), width - 1)
    ]
    if not full:
        raise UserError(f"{name} has no header. Add a first row that names the columns, such as label,p0,p1.")
    figures = collections.Counter(i for cells in body for i, cell in enumerate(cells) if is_number(cell))
    numeric = [i for i, count in figures.items() if 2 * count > len(body)]
    seen = {(i, cell) for cells in body for i, cell in enumerate(cells) if cell.strip()}

    def is_data(cells: list[str]) -> bool:
        return any(is_number(cells[i]) for i in numeric if i < len(cells))

    def is_header(place: int) -> bool:
        cells, above = rows[place], sum(map(is_data, rows[:place]))
        return (
            not is_data(cells)
            and any(_is_word(cells[i]) for i in numeric if i < len(cells))
            and cells not in rows[:place]
            and (len(rows) == 2 or not seen & set(enumerate(cells)))
            and above <= min(_MOST_TITLE_FIGURES, len(rows) - place - 1)
        )

    def has_usual_name(place: int) -> bool:
        return any(re.fullmatch(_USUAL_NAMES, key(cell)) for cell in rows[place])

    start = max(filter(is_header, full), key=lambda place: (has_usual_name(place), place), default=full[0])
    if any(map(_is_fraction, rows[start])):
        raise UserError(f"{name} has no header. Add a first row that names the columns, such as label,p0,p1.")
    return start


def column_names(cells: Sequence[str]) -> list[str]:
    first, *rest = map(tidy, cells)
    return [first.lstrip("#").strip(), *rest]  # np.savetxt writes its header as a comment.
