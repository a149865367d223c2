"""Reading a column as numbers or dates.

Typed cells are cast, and text is parsed only if it is unambiguous. Each distinct cell is parsed once:
`cells, codes = factorize(column)` gives the distinct texts, and each row's index into them.
"""

import contextlib
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adacal_jax._io.cells import canonical_label, is_missing_or_dash, parse_number
from adacal_jax._io.tables.table import as_floats, as_strings, factorize, is_text
from adacal_jax.errors import UserError

_TIME = r"(?P<time>[T ]\d{1,2}:\d\d.*)?"
DATE = re.compile(rf"(\d{{4}}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{{4}}){_TIME}")
_YEAR_LAST = re.compile(
    rf"(?P<first>\d\d?)(?P<separator>[-/.])(?P<second>\d\d?)[-/.](?P<year>\d{{4}}){_TIME}"
)
_YEAR_FIRST = re.compile(rf"(\d{{4}})[-/](\d\d?)[-/](\d\d?){_TIME}")


class Column(NamedTuple):
    """A column's cells.

    Attributes:
      cells: the cells, in the type that the file gave them.
      place: maps a row number to the cell's location, for error messages.
      delimiter: the file's delimiter. With ";" a dot may be a thousands separator.
    """

    cells: pa.Array
    place: Callable[[int], str]
    delimiter: str = ""

    def refuse(self, wrong: np.ndarray, why: str) -> None:
        """Raises for the first row in the `[N]` mask `wrong`. The message quotes the cell, and then `why`."""
        if wrong.any():
            row = int(wrong.argmax())
            cell = as_strings(self.cells[row : row + 1])[0].as_py()
            raise UserError(f"{self.place(row)}: {cell[:40]!r} {why}")

    def rows_where(self, condition: Callable[[str], object]) -> np.ndarray:
        """Returns a boolean `[N]` array: `[condition(cell) for cell in column]`, with the cells as text."""
        distinct_cells, cell_of_row = factorize(self.cells)
        return np.array([bool(condition(cell)) for cell in distinct_cells])[cell_of_row]

    def rows_matching(self, regex: str) -> np.ndarray:
        """Returns a boolean `[N]` array that is true where a cell's text contains a match of `regex`."""
        return pc.match_substring_regex(as_strings(self.cells), regex).to_numpy(zero_copy_only=False)

    def has_character(self, character: str) -> bool:
        """Whether the column holds text, and some cell has this character in it."""
        return is_text(self.cells) and bool(self.rows_matching(re.escape(character)).any())

    def numbers(self) -> np.ndarray:
        """Returns `[N]` float64 values: NaN if missing, and 1 or 0 for true or false. Other text raises."""
        if self.has_dates:
            why = "is a date, but this column should hold numbers."
            self.refuse(~self.rows_where(is_missing_or_dash), why)
        values = as_floats(self.cells)
        if not np.isfinite(values).all():  # Some cell is missing, a boolean word, or a mistake.
            distinct_texts, codes = factorize(self.cells)
            boolean_values = [  # "true" gives 1, and "false" 0.
                parse_number(canonical_label(text)) if text.strip().isalpha() else np.nan
                for text in distinct_texts
            ]
            values = np.where(np.isnan(values), np.array(boolean_values)[codes], values)
            why = "is not a finite number, unlike the rest of its column. Fix it, or empty the cell."
            self.refuse(~np.isfinite(values) & ~self.rows_where(is_missing_or_dash), why)
        self.refuse_ambiguous_separators()  # Such as 1,234, which may be 1234 or 1.234.
        return values

    def refuse_ambiguous_separators(self) -> None:
        """Raises for a number such as 1,234, which may be 1234 or 1.234.

        It is accepted if another cell, such as 0,5, shows that the comma is a decimal separator.
        """
        separators = [",", "."] if self.delimiter == ";" else [","]  # With ";", 1.234 may mean 1234 too.
        for separator in filter(self.has_character, separators):
            # An optional sign, one to three digits, the separator, and exactly three digits.
            pattern = r"\s*[+\-\N{MINUS SIGN}]?[1-9]\d{0,2}" + re.escape(separator) + r"\d{3}\s*"
            is_ambiguous = self.rows_where(re.compile(pattern).fullmatch)
            has_separator = self.rows_matching(re.escape(separator))
            if is_ambiguous[has_separator].all():
                self.refuse(
                    is_ambiguous,
                    "may hold a decimal mark or a thousands separator. "
                    "Save the column without separators, or with another number of decimals.",
                )

    @property
    def has_dates(self) -> bool:
        """Whether the cells have a date or timestamp type."""
        return pa.types.is_timestamp(self.cells.type) or pa.types.is_date(self.cells.type)

    def day_first(self) -> bool | None:
        """Whether text dates such as 01/02/2024 start with the day. None if the cells do not show it."""
        if self.has_dates:  # The cells have a date type already, so there is no text to interpret.
            return None
        cells, _ = factorize(self.cells)
        dates = [date for cell in cells if (date := _YEAR_LAST.fullmatch(cell.strip()))]
        # A number above 12 cannot be the month. Dates with dots, as in 01.02.2024, start with the day.
        if any(int(date["first"]) > 12 or date["separator"] == "." for date in dates):
            return True
        if any(int(date["second"]) > 12 for date in dates):
            return False
        return None

    def seconds(self, day_first: bool | None = None) -> np.ndarray:
        """Returns `[N]` seconds since 1970 (UTC if there is a time zone), with NaN for missing cells.

        Args:
          day_first: how to read 01/02/2024 if no cell of this column settles it. None raises.
        """
        if self.has_dates:
            return _timestamps_to_seconds(self.cells)
        if (detected := self.day_first()) is not None:  # A cell such as 31/01/2024 overrides the argument.
            day_first = detected
        advice = "Write dates as 2024-01-31."
        if day_first is None:
            self.refuse(
                self.rows_where(lambda cell: _YEAR_LAST.fullmatch(cell.strip())),
                f"may be day-first or month-first. {advice}",
            )
        distinct_texts, codes = factorize(self.cells)
        iso_dates = [
            None if is_missing_or_dash(text) else _to_iso_date(text.strip(), bool(day_first))
            for text in distinct_texts
        ]
        seconds = _parse_iso_dates(iso_dates)[codes]  # Infinite where the text is not a date.
        self.refuse(np.isinf(seconds), f"is not a date. {advice}")
        return seconds


def _to_iso_date(cell: str, day_first: bool) -> str:
    """Respells a date in ISO 8601, which Arrow parses. Any other text is returned as it is."""
    if match := _YEAR_LAST.fullmatch(cell):
        day, month = match.group("first", "second") if day_first else match.group("second", "first")
        year, time = match.group("year", "time")
    elif match := _YEAR_FIRST.fullmatch(cell):
        year, month, day, time = match.groups()
    else:
        return cell
    # The month, the day and the hour each need two digits: the time "T9:30" or " 9:30" becomes " 09:30".
    return f"{year}-{month:0>2}-{day:0>2}" + re.sub(r"^.(\d):", r" 0\1:", time or "")


def _parse_iso_dates(dates: list[str | None]) -> np.ndarray:
    """Returns ISO dates as seconds since 1970, with NaN for None, and infinity for text that is no date."""
    # Try each timestamp type: Arrow needs a zone for times with an offset, and "ns" for over six decimals.
    for unit, zone in (("us", None), ("us", "UTC"), ("ns", None), ("ns", "UTC")):
        with contextlib.suppress(pa.ArrowInvalid):
            return _timestamps_to_seconds(pa.array(dates, pa.string()).cast(pa.timestamp(unit, zone)))
    if len(dates) == 1:
        return np.array([np.inf])
    # Some date is invalid, or only some have a time zone, so parse them one by one.
    return np.concatenate([_parse_iso_dates([date]) for date in dates])


def _timestamps_to_seconds(dates: pa.Array) -> np.ndarray:
    # Seconds since 1970, to the millisecond, with NaN for a missing date.
    return as_floats(dates.cast(pa.timestamp("ms"), safe=False).cast(pa.int64())) / 1000
