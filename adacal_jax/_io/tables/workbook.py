"""Spreadsheets: .xlsx, .xls and .ods."""

import datetime
import itertools
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa

from adacal_jax._io.tables.header import column_names, count_filled, find_header
from adacal_jax._io.tables.table import SAMPLE_ROWS, Block, Dialect, TableReader, listed, to_column
from adacal_jax.errors import UserError

_MAX_UNPACKED_BYTES = 500_000_000
# The reader gives an empty cell for these. #N/A is not among them, since it does mean a missing value.
# Both capture the column's letters, the row, and the error, which is empty for an uncomputed formula.
_ERROR_CELL = re.compile(
    rb'<c r="([A-Z]+)(\d+)"[^>]* t="e"[^>]*>(?:<f[^>]*/>|<f[^>]*>[^<]*</f>)?<v>(#(?!N/A)[^<]*)'
)
_UNCOMPUTED_CELL = re.compile(
    rb'<c r="([A-Z]+)(\d+)"(?![^>]* t="str")[^>]*>(?:<f[^>]*/>|<f[^>]*>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>()'
)


def _cell_text(cell: object) -> str:
    # A workbook stores numbers as floats, so 3 arrives as 3.0. From 1e16 on, a float has lost digits.
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e16 else str(cell)


def _typed_column(cells: Sequence[object]) -> pa.Array:
    """Converts a column to Arrow integers, timestamps, floats, booleans or dates, or else to text."""
    values = [None if cell == "" else cell for cell in cells]
    types = {type(value) for value in values} - {type(None)}
    # A workbook stores 3 as 3.0, so whole numbers become integers. From 1e16 on, a float has lost digits.
    floats = (value for value in values if isinstance(value, float))
    if types <= {int, float} and all(value.is_integer() and abs(value) < 1e16 for value in floats):
        return pa.array(values, pa.float64()).cast(pa.int64(), safe=False)
    # A column of timestamps may hold dates too, because the reader returns midnight as a plain date.
    if types == {datetime.datetime} or types == {datetime.datetime, datetime.date}:
        as_text = pa.array([None if value is None else str(value) for value in values])
        column = as_text.cast(pa.timestamp("us"))
        in_seconds = column.cast(pa.timestamp("s"), safe=False)
        return in_seconds if in_seconds.cast(column.type) == column else column  # Seconds, if that is exact.
    if types <= {int, float} or types == {bool} or types == {datetime.date}:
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


def _sheet_xml(path: Path, sheet_name: str) -> bytes:
    """Returns the XML of one sheet of an .xlsx file."""
    with zipfile.ZipFile(path) as archive:
        book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        # The sheet's `r:id` attribute names a link, whose target is the sheet's file in the archive.
        sheet = next(sheet for sheet in book.iterfind(".//{*}sheet") if sheet.get("name") == sheet_name)
        link_id = next(value for name, value in sheet.attrib.items() if name.endswith("}id"))
        target = next(link.attrib["Target"] for link in links if link.get("Id") == link_id)
        return archive.read(target[1:] if target.startswith("/") else f"xl/{target}")


def _valueless_cells(path: Path, sheet_name: str) -> Iterator[tuple[int, int, str]]:
    """Yields the row (from 1), column (from 0) and problem of each .xlsx cell whose formula has no value."""
    if path.suffix.lower() not in (".xlsx", ".xlsm") or not zipfile.is_zipfile(path):
        return
    xml = _sheet_xml(path, sheet_name)
    for match in itertools.chain(_ERROR_CELL.finditer(xml), _UNCOMPUTED_CELL.finditer(xml)):
        letters, row, error = match.groups()
        # The letters are digits in base 26: column A is 0, Z is 25, and AA is 26.
        column = sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(letters[::-1])) - 1
        if error:
            problem = f"holds the error {error.decode()}. Fix its formula"
        else:
            problem = "is a formula that was never computed. Open and save the file in a spreadsheet program"
        yield int(row), column, problem


def _open_sheet(path: Path, wanted_name: str | None) -> Any:
    """Returns the `CalamineSheet` called `wanted_name`, or if that is None the only one with a table."""
    import python_calamine

    try:
        book = python_calamine.CalamineWorkbook.from_path(path)
        has_merges = path.suffix.lower() != ".ods"  # The reader cannot list that format's merged cells.
        sheets = {
            name: book.get_sheet_by_name(name, load_merged_cells=has_merges) for name in book.sheet_names
        }
    except python_calamine.CalamineError as error:
        raise UserError(f"{path} is damaged, or is not a workbook: {error}") from error
    with_rows = [name for name, sheet in sheets.items() if sheet.height > 1]
    # One-column sheets are likely notes, so they count only if there is no other.
    tables = [name for name in with_rows if sheets[name].width > 1] or with_rows
    is_unknown = wanted_name is not None and wanted_name not in sheets
    if is_unknown or (wanted_name is None and len(tables) > 1):
        raise UserError(f"{path} has the sheets {listed(list(sheets))}. Name one with --sheet.")
    return sheets[wanted_name or (tables or list(sheets))[0]]  # If none has a table, the first sheet.


def _fill_merged_cells(sheet: Any, rows: list[list], data_start: int) -> None:
    """Copies each merged cell's value into all the cells that it covers, in place in `rows`.

    Merged cells that begin above `rows[data_start]` belong to the titles or the header, and are left alone.
    """
    origin = np.array(sheet.start or (0, 0))  # Where `rows` begin in the sheet.
    for corners in sheet.merged_cell_ranges or ():
        (top, left), (bottom, right) = corners - origin  # Inclusive indices into `rows`.
        columns = range(max(left, 0), min(right + 1, sheet.width))
        if top >= data_start:
            for cells, column in itertools.product(rows[top : bottom + 1], columns):
                cells[column] = rows[top][columns[0]]  # Only the top left cell holds the value.


def open_workbook(path: Path, dialect: Dialect) -> TableReader:
    """Opens one sheet of a workbook: `dialect.sheet`, or else the only sheet that holds a table."""
    _refuse_oversized(path)
    sheet = _open_sheet(path, dialect.sheet)
    rows = sheet.to_python()
    margin_rows, margin_columns = sheet.start or (0, 0)  # `rows` leave out the sheet's empty margins.

    def row_text(index: int) -> list[str]:
        return list(map(_cell_text, rows[index]))

    non_blank = (i for i in range(len(rows)) if count_filled(row_text(i)))
    non_blank_indices = list(itertools.islice(non_blank, SAMPLE_ROWS))
    num_title_rows = find_header(str(path), list(map(row_text, non_blank_indices)))
    header_index, *sample_indices = non_blank_indices[num_title_rows:]
    data_start = header_index + 1
    _fill_merged_cells(sheet, rows, data_start)

    first_data_line = margin_rows + data_start + 1  # The row number that the sheet shows, counting from 1.
    block = Block(
        line_numbers=first_data_line + np.arange(len(rows) - data_start),
        columns=[_typed_column(cells) for cells in zip(*rows[data_start:], strict=True)],
    )
    table = TableReader(
        name=str(path),
        header=column_names(row_text(header_index)),
        sample=list(map(row_text, sample_indices)),
        read=lambda: [block],
        estimated_rows=len(rows),
        num_title_rows=num_title_rows,
    )

    # Keep a message for each column's first broken formula, such as #DIV/0!, to raise if the column is used.
    for line, sheet_column, problem in _valueless_cells(path, sheet.name):
        column = sheet_column - margin_columns
        if line >= first_data_line and 0 <= column < len(table.header):  # The cell is in the table's data.
            table.unreadable.setdefault(
                column,
                f"{table.describe_location(line, column)} {problem}, or leave the column out with "
                "--ignore_columns.",
            )
    return table
