"""LaTeX tables that fit the page. They need only the package booktabs."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from adacal_jax._io.escaping import latex_text

_FEW_COLUMNS, _MAX_COLUMNS, _MAX_LINES = 3, 5, 44
_NAME_WIDTH = 0.22  # The method's share of the line, if the table has the most columns.
_LINE_CHARACTERS = 82  # Of an article's line, in a small font.
_HEADING_CHARACTERS = 11  # Of a line in the narrowest column.


class Text(NamedTuple):
    text: str
    is_bold: bool = False


def _breakable(text: str) -> str:
    """Escapes a name, and lets a line break after its punctuation."""
    escaped = latex_text(text)
    for mark in (r"\_", "+", "/", "@"):
        escaped = escaped.replace(mark, rf"{mark}\allowbreak{{}}")
    return escaped


def _cell(cell: Text) -> str:
    """Typesets a cell such as "1.2 ± 0.3 (n=2, thesis 4)". The part in brackets is small, and never bold."""
    value, bracket, details = cell.text.partition(" (")  # `details` keeps the closing bracket.
    value = latex_text(value).replace(r" $\pm$ ", r"$\pm$").replace("-", "$-$")
    value = rf"\textbf{{{value}}}" if cell.is_bold else value
    if not bracket:
        return value
    # "(n=2, thesis 4)" becomes "\mbox{(n=2,} \mbox{thesis 4)}", so that a line breaks only after a comma.
    boxes = rf"\mbox{{({latex_text(details)}}}".replace(", ", r",} \mbox{")
    return rf"{value} {{\scriptsize{boxes}}}"


def _table(label: str, caption: str, headings: Sequence[str], rows: Mapping[str, Sequence[Text]]) -> str:
    """Returns one `table` environment. `rows` maps each method's name to its cells."""
    cell_width = (1 - _NAME_WIDTH) / _MAX_COLUMNS  # As a fraction of the line's width.
    if len(headings) <= _FEW_COLUMNS:  # There is room to spare.
        cell_width *= 1.3
    name_width = min(1 - cell_width * len(headings), 0.45)  # The first column takes the rest, up to a limit.
    widths = [name_width] + [cell_width] * len(headings)
    column_spec = "".join(rf"p{{\dimexpr{width:.3f}\linewidth-2\tabcolsep}}" for width in widths)

    def line(name: str, cells: list[str]) -> str:
        return (
            " & ".join([rf"\raggedright {name}", *(rf"\raggedleft {cell}" for cell in cells)])
            + r" \tabularnewline"
        )

    lines = [
        r"\begin{table}",
        r"\centering\footnotesize\setlength{\tabcolsep}{1.5pt}",
        rf"\caption{{{_breakable(caption)}}}",
        rf"\label{{tab:{label}}}\smallskip",
        rf"\begin{{tabular}}{{@{{}}{column_spec}@{{}}}}",
        r"\toprule",
        line("Method", list(map(_breakable, headings))),
        r"\midrule",
        *(line(_breakable(row), list(map(_cell, cells))) for row, cells in rows.items()),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _pages(headings: Sequence[str], rows: Mapping[str, Sequence[Text]], num_columns: int) -> list[list[str]]:
    """Divides the rows' names into pages, by estimating how many lines each row wraps to."""
    # The characters that fit on a line of the name column. 0.39 is its width in a table of three columns.
    name_characters = _LINE_CHARACTERS * (_NAME_WIDTH if num_columns > _FEW_COLUMNS else 0.39)
    heading_lines = math.ceil(max(map(len, headings)) / _HEADING_CHARACTERS)
    pages: list[list[str]] = [[]]
    lines_used = heading_lines
    for row, cells in rows.items():
        cell_lines = 2 if any(" (" in cell.text for cell in cells) else 1  # Details take a second line.
        row_lines = max(math.ceil(len(row) / name_characters), cell_lines)
        if pages[-1] and lines_used + row_lines > _MAX_LINES:
            pages.append([])
            lines_used = heading_lines
        pages[-1].append(row)
        lines_used += row_lines
    return pages


def latex_tables(name: str, caption: str, headings: Sequence[str], rows: Mapping[str, Sequence[Text]]) -> str:
    """Returns a table labelled `tab:NAME`, continued in others if it is too wide or too long."""
    # Spread the columns evenly over as few tables as possible: 6 become 3 and 3, not 5 and 1.
    num_columns = math.ceil(len(headings) / math.ceil(len(headings) / _MAX_COLUMNS))
    tables: list[str] = []
    for page in _pages(headings, rows, num_columns):
        for start in range(0, len(headings), num_columns):
            columns = slice(start, start + num_columns)
            label = f"{name}-{len(tables) + 1}" if tables else name
            title = f"{caption} (Continued.)" if tables else caption
            tables.append(_table(label, title, headings[columns], {row: rows[row][columns] for row in page}))
    return "% Needs \\usepackage{booktabs}.\n" + "\n".join(tables)
