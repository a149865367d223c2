"""LaTeX tables that fit the page. They need only the package booktabs."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from adacal_jax._io.escaping import latex_text

_MAX_COLUMNS, _MAX_LINES = 5, 44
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
    value, bracket, details = cell.text.partition(" (")
    value = latex_text(value).replace(r" $\pm$ ", r"$\pm$").replace("-", "$-$")
    value = rf"\textbf{{{value}}}" if cell.is_bold else value
    return value + (
        rf" {{\scriptsize\mbox{{({latex_text(details)}}}}}".replace(", ", r",} \mbox{") if bracket else ""
    )


def _table(label: str, caption: str, headings: Sequence[str], rows: Mapping[str, Sequence[Text]]) -> str:
    share = (1 - _NAME_WIDTH) / _MAX_COLUMNS * (1 if len(headings) > 3 else 1.3)
    widths = [min(1 - share * len(headings), 0.45), *[share] * len(headings)]
    columns = "".join(rf"p{{\dimexpr{width:.3f}\linewidth-2\tabcolsep}}" for width in widths)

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
        rf"\begin{{tabular}}{{@{{}}{columns}@{{}}}}",
        r"\toprule",
        line("Method", list(map(_breakable, headings))),
        r"\midrule",
        *(line(_breakable(row), list(map(_cell, cells))) for row, cells in rows.items()),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def latex_tables(name: str, caption: str, headings: Sequence[str], rows: Mapping[str, Sequence[Text]]) -> str:
    """Returns a table labelled `tab:NAME`, continued in others if it is too wide or too long."""
    width = math.ceil(len(headings) / math.ceil(len(headings) / _MAX_COLUMNS))
    name_characters = _LINE_CHARACTERS * (_NAME_WIDTH if width > 3 else 0.39)
    pages: list[list[str]] = [[]]
    heading_lines = math.ceil(max(map(len, headings)) / _HEADING_CHARACTERS)
    used = heading_lines
    for row, cells in rows.items():
        height = max(math.ceil(len(row) / name_characters), 1 + any(" (" in cell.text for cell in cells))
        if pages[-1] and used + height > _MAX_LINES:
            pages, used = [*pages, []], heading_lines
        pages[-1].append(row)
        used += height
    tables: list[str] = []
    for page in pages:
        for start in range(0, len(headings), width):
            columns = slice(start, start + width)
            label = f"{name}-{len(tables) + 1}" if tables else name
            text = f"{caption} (Continued.)" if tables else caption
            tables.append(_table(label, text, headings[columns], {row: rows[row][columns] for row in page}))
    return "% Needs \\usepackage{booktabs}.\n" + "\n".join(tables)
