"""Dividing rows into periods, by their dates or their order."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adacal_jax._io.cells import canonical, is_gap, is_number, number
from adacal_jax._io.tables.column import DATE, Column
from adacal_jax._io.tables.table import is_text, texts
from adacal_jax.errors import UserError
from adacal_jax.predictions.labels import Labels

MAX_PERIODS = 1000
_TIME_OF_DAY = r"^\s*(\d+[-/.]\d+[-/.]\d+)[T ]\d{1,2}:\d\d.*$"


def without_time_of_day(cells: pa.Array) -> pa.Array:
    """Cuts timestamps down to their date, in the time zone that they were written in."""
    if pa.types.is_timestamp(cells.type):
        return cells.cast(pa.date32())
    return pc.replace_substring_regex(texts(cells), _TIME_OF_DAY, r"\1") if is_text(cells) else cells


def _calendar_periods(times: Labels, period: str | None) -> np.ndarray:
    """Returns the name of the day, week or month of each distinct date. A week is named by its Monday."""
    dates = Column(pa.array(times.names), lambda code: times.place(int((times.codes == code).argmax())))
    days = (dates.seconds() // 86_400).astype(np.int64)
    if period == "week":
        days -= (days + 3) % 7
    months = days.astype("datetime64[D]").astype("datetime64[M]")
    by_month = period == "month" or (period is None and months.min() < months.max())
    return (months if by_month else days.astype("datetime64[D]")).astype(str)


def _is_unreadable_date(cell: str) -> bool:
    """Whether a cell is like "19 Feb 2024", or a spreadsheet's serial number for a day from 1995 to 2064."""
    has_day_and_year = re.search(r"[^\W\d]{3}", cell) and re.fullmatch(r"\D*\d\d?\D+\d{4}\b.*", cell)
    return bool(has_day_and_year) or 35_000 < number(cell) < 60_000


def by_time(times: Labels, period: str | None) -> tuple[list[str], np.ndarray]:
    """Returns the periods' names in order, and each row's period."""
    times.refuse(is_gap, "is not a time. Fill it in, or delete the row.")
    if period or any(DATE.fullmatch(cell.strip()) for cell in times.names):
        cells = _calendar_periods(times, period).tolist()
    else:
        times.refuse(
            _is_unreadable_date, "looks like a date, but not one that can be read. Write it as 2024-01-31."
        )
        cells = list(map(canonical, times.names))
    names = list(dict.fromkeys(cells))
    if all(map(is_number, names)):
        names.sort(key=number)
    elif all(name[:4].isdecimal() for name in names):  # Other names, such as Jan and Feb, keep their order.
        names.sort()
    refuse_too_many(len(names), "Choose a longer --period, and write dates as 2024-01-31.")
    positions = {name: k for k, name in enumerate(names)}
    return names, np.array([positions[cell] for cell in cells], np.int16)[times.codes]


def by_count(rows: int, size: int) -> tuple[list[str], np.ndarray]:
    """Like `by_time`, for periods of `size` consecutive rows."""
    starts = range(0, rows, size)
    refuse_too_many(len(starts), "Choose a larger --period_rows.")
    names = [f"rows {start + 1:,} to {min(start + size, rows):,}" for start in starts]
    return names, np.arange(len(starts), dtype=np.int16).repeat(min(size, rows))[:rows]


def refuse_too_many(count: int, cure: str) -> None:
    if count > MAX_PERIODS:
        raise UserError(f"There are {count:,} periods, and the limit is {MAX_PERIODS:,}. {cure}")
