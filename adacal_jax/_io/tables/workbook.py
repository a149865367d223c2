"""Spreadsheets: .xlsx, .xls and .ods."""

import datetime
import itertools
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa

from adacal_jax._io.tables.header import column_names, filled, find_header
from adacal_jax._io.tables.table import SAMPLE_ROWS, Block, Dialect, TableReader, listed, to_column
from adacal_jax.errors import UserError

_MAX_UNPACKED_BYTES = 500_000_000
# The reader gives an empty cell for these. #N/A is not among them, since it does mean a missing value.
_ERROR_CELL = re.compile(
    rb'<c r="([A-Z]+)(\d+)"[^>]* t="e"[^>]*>(?:<f[^>]*/>|<f[^>]*>[^<]*</f>)?<v>(#(?!N/A)[^<]*)'
)
_UNCOMPUTED_CELL = re.compile(
    rb'<c r="([A-Z]+)(\d+)"(?![^>]* t="str")[^>]*>(?:<f[^>]*/>|<f[^>]*>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>()'
)


def _cell_text(cell: object) -> str:
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e16 else str(cell)


def _typed_column(cells: Sequence[object]) -> pa.Array:
    """Returns the cells in their own type if they share one, else as text."""
    values = [None if cell == "" else cell for cell in cells]
    kinds = {type(value) for value in values} - {type(None)}
    if kinds <= {int, float} and all(_cell_text(value).lstrip("-").isdecimal() for value in values if value):
        return pa.array(values, pa.float64()).cast(pa.int64(), safe=False)
    if kinds - {datetime.date} == {datetime.datetime}:  # Midnight reads as a date.
        column = pa.array([value and str(value) for value in values]).cast(pa.timestamp("us"))
        seconds = column.cast(pa.timestamp("s"), safe=False)
        return seconds if seconds.cast(column.type) == column else column
    if kinds <= {int, float} or kinds in ({bool}, {datetime.date}):
        return to_column(values)
    return pa.array(list(map(_cell_text, cells)))


def _refuse_oversized(path: Path) -> None:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > _MAX_UNPACKED_BYTES:
            raise UserError(
                f"{path} is too large: it unpacks to {size / 1e6:,.0f} MB, and the limit for a workbook is "
                f"{_MAX_UNPACKED_BYTES / 1e6:,.0f} MB. Save it as CSV or Parquet."
            )


def _valueless_cells(path: Path, sheet: str) -> Iterator[tuple[int, int, str]]:
    """Yields the row, the column (from 0) and the problem of each .xlsx cell whose formula has no value."""
    if path.suffix.lower() not in (".xlsx", ".xlsm") or not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        book, links = (
            ElementTree.fromstring(archive.read(f"xl/{name}"))
            for name in ("workbook.xml", "_rels/workbook.xml.rels")
        )
        attributes = next(x for x in book.iterfind(".//{*}sheet") if x.get("name") == sheet).attrib
        link = next(value for name, value in attributes.items() if name.endswith("}id"))
        target = next(x.attrib["Target"] for x in links if x.get("Id") == link)
        content = archive.read(target[1:] if target.startswith("/") else f"xl/{target}")
    for match in itertools.chain(_ERROR_CELL.finditer(content), _UNCOMPUTED_CELL.finditer(content)):
        column = sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(match[1][::-1])) - 1
        problem = f"holds the error {match[3].decode()}. Fix its formula"
        if not match[3]:
            problem = "is a formula that was never computed. Open and save the file in a spreadsheet program"
        yield int(match[2]), column, problem


def open_workbook(path: Path, dialect: Dialect) -> TableReader:
    """Opens one sheet of a workbook: `dialect.sheet`, or else the only sheet that holds a table."""
    import python_calamine

    _refuse_oversized(path)
    try:
        book = python_calamine.CalamineWorkbook.from_path(path)
        sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names}
    except python_calamine.CalamineError as error:
        raise UserError(f"{path} is damaged, or is not a workbook: {error}") from error
    used = [name for name, sheet in sheets.items() if sheet.height > 1]
    used = [name for name in used if sheets[name].width > 1] or used  # One-column sheets are likely notes.
    if dialect.sheet not in sheets and (dialect.sheet is not None or len(used) > 1):
        raise UserError(f"{path} has the sheets {listed(list(sheets))}. Name one with --sheet.")
    sheet = sheets[dialect.sheet or (used + list(sheets))[0]]
    rows, (top, left) = sheet.to_python(), sheet.start or (0, 0)
    as_text = (list(map(_cell_text, cells)) for cells in rows)
    head = list(itertools.islice((k for k, cells in enumerate(as_text) if filled(cells)), SAMPLE_ROWS))
    skipped = find_header(str(path), [list(map(_cell_text, rows[k])) for k in head])
    start = head[skipped] + 1
    for (first_row, first_column), (last_row, last_column) in sheet.merged_cell_ranges or ():
        columns = range(max(first_column - left, 0), min(last_column - left + 1, sheet.width))
        if first_row - top >= start and columns:  # A merged cell of the data fills its range.
            for cells, column in itertools.product(rows[first_row - top : last_row - top + 1], columns):
                cells[column] = rows[first_row - top][columns[0]]
    block = Block(
        top + 1 + np.arange(start, len(rows)), [_typed_column(x) for x in zip(*rows[start:], strict=True)]
    )
    header = column_names(list(map(_cell_text, rows[start - 1])))
    sample = [list(map(_cell_text, rows[k])) for k in head[skipped + 1 :]]
    table = TableReader(str(path), header, sample, lambda _: iter([block]), len(rows), skipped)
    for line, column, problem in _valueless_cells(path, sheet.name):
        if line > top + start and 0 <= column - left < len(header) and column - left not in table.unreadable:
            table.unreadable[column - left] = (
                f"{table.place(line, column - left)} {problem}, or leave the column out with "
                "--ignore_columns."
            )
    return table
