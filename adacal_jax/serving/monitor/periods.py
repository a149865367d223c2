"""Dividing rows into periods, by their dates or their order."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adacal_jax._io.cells import category_name, is_missing_or_dash, is_number, parse_number
from adacal_jax._io.tables.column import DATE, Column
from adacal_jax._io.tables.table import as_strings, has_utc_offset, listed
from adacal_jax.errors import UserError
from adacal_jax.predictions.labels import Labels

MAX_PERIODS = 1000
_MONTHS = "january february march april may june july august september october november december"
# By name, in full or cut short: "sep", "sept" and "september" give 9.
_MONTH_NUMBERS = {name[:end]: k for k, name in enumerate(_MONTHS.split(), 1) for end in (3, 4, None)}
_YEAR = r"(19|20)\d\d"
_DATE_THEN_TIME = r"^\s*(\d+[-/.]\d+[-/.]\d+)[T ]\d{1,2}:\d\d.*$"


def without_time_of_day(cells: pa.Array) -> pa.Array:
    """Cuts timestamps down to their date, in the time zone that they were written in."""
    # pyarrow 18 cannot cast times in a zone such as +05:30, so those are cut as text.
    if pa.types.is_timestamp(cells.type) and not has_utc_offset(cells):
        return cells.cast(pa.date32())
    # Group 1 is the date: "2024-01-31 09:30" becomes "2024-01-31". Other text is unchanged.
    return pc.replace_substring_regex(as_strings(cells), _DATE_THEN_TIME, r"\1")


def _calendar_periods(times: Labels, period: str | None) -> np.ndarray:
    """Returns the name of the day, week or month of each distinct date. A week is named by its Monday."""

    def first_location(date_index: int) -> str:
        # For errors: locates the first row with this date. `times.codes` has each row's date index.
        return times.describe_location(int(np.argmax(times.codes == date_index)))

    dates = Column(pa.array(times.names), place=first_location)  # `times.names` are the distinct dates.
    days = (dates.seconds() // 86_400).astype(np.int64)  # Since 1970-01-01.
    if period == "week":
        days -= (days + 3) % 7  # Day 0 was a Thursday, 3 days after a Monday.
    months = days.astype("datetime64[D]").astype("datetime64[M]")
    # The default is months, or days if all dates lie within one month.
    by_month = period == "month" or (period is None and months.min() < months.max())
    return (months if by_month else days.astype("datetime64[D]")).astype(str)


def _is_unreadable_date(cell: str) -> bool:
    """Whether a cell is like "19 Feb 2024", or a spreadsheet's serial number for a day from 1995 to 2064."""
    # Three letters in a row (a month), and one or two digits (a day) before four digits (a year).
    has_day_and_year = re.search(r"[^\W\d]{3}", cell) and re.fullmatch(r"\D*\d\d?\D+\d{4}\b.*", cell)
    return bool(has_day_and_year) or 35_000 < parse_number(cell) < 60_000


def _time_key(name: str) -> tuple[list[str], list[int]] | None:
    """Parses a period's name into a key that sorts by time: its words, and its numbers with the year first.

    "Mar 2024" gives ([], [2024, 3]), "2024-W8" gives (["w"], [2024, 8]) and "week 8" gives (["week"], [8]).
    A name that cannot be sorted safely, such as "Mar", "3/5/24" or "032024", gives None.
    """
    tokens = re.findall(r"[^\W\d_]+|\d+", name.casefold())  # Runs of letters, and runs of digits.
    words = [token for token in tokens if not token.isdecimal() and token not in _MONTH_NUMBERS]
    # The other tokens, as strings of digits: "mar" becomes "3".
    digit_runs = [str(_MONTH_NUMBERS.get(token, token)) for token in tokens if token not in words]
    if len(digit_runs) == 2 and not re.fullmatch(_YEAR, digit_runs[0]):
        digit_runs.reverse()  # The year may be the second, as in "Mar 2024".
    starts_with_year = digit_runs and re.fullmatch(_YEAR, digit_runs[0][:4])  # "2024-03" or "202403".
    is_counter = (  # A lone number, as in "week 8".
        len(digit_runs) == 1
        and not any(token in _MONTH_NUMBERS for token in tokens)  # Not a month's name, as in "Mar".
        and not re.fullmatch(rf"\d\d?{_YEAR}", digit_runs[0])  # Not a month and a year, as in "032024".
    )
    return (words, list(map(int, digit_runs))) if starts_with_year or is_counter else None


def _wraps_around(numbers: list[int], period_of_row: np.ndarray) -> bool:
    """Whether period numbers, such as weeks, may have started again with a new year, as in 51, 52, 1, 2.

    `numbers` has each period's number, in order of first appearance. `period_of_row` has a code for each row.
    """
    if max(numbers) > 53:  # Too high for a week.
        return False
    # The file seems sorted by time if each period's rows lie together, as in 7, 7, 8, 8, 9.
    seems_sorted = np.count_nonzero(period_of_row[1:] != period_of_row[:-1]) == len(numbers) - 1
    if seems_sorted and any(np.diff(numbers) >= 0):  # Not newest first, so the numbers should keep rising.
        return any(np.diff(numbers) <= 0)
    # Unsorted or newest first: suspect a year's two ends with a gap between them, as in 12, 11, 2, 1.
    has_both_ends = min(numbers) == 1 and max(numbers) in (4, 12, 52, 53)  # Quarters, months or weeks.
    return has_both_ends and len(numbers) < max(numbers)


def _in_time_order(names: list[str], times: Labels) -> list[str]:
    """Sorts the names of periods, and raises if their order would be a guess.

    `names` are distinct, in order of appearance. `times` is the column that they came from.
    """
    # The sort key (words, numbers) of each name that can be parsed: "2024-W8" gives (["w"], [2024, 8]).
    keys = {name: key for name in names if (key := _time_key(name))}
    if len(names) == 1:
        return names
    # Two names have the same format if they have the same words, and equally many numbers.
    formats = {(tuple(words), len(numbers)) for words, numbers in keys.values()}
    if len(keys) == len(names) and len(formats) == 1:  # Every name was parsed, and all have one format.
        ordered = sorted(names, key=lambda name: keys[name])
        # 2024.9 and 2024.10 sort one way as year and month, and the other way as decimals.
        may_be_decimals = all(map(is_number, names)) and ordered != sorted(names, key=parse_number)
        # Numbers without a year, as in "week 8", may have started again in a new year.
        counters = [numbers[0] for _, numbers in keys.values() if len(numbers) == 1]
        may_span_years = counters and _wraps_around(counters, period_of_row=times.codes)
        if not may_be_decimals and not may_span_years:
            return ordered
    raise UserError(
        f"{times.describe_location(0)}: the order in time of {listed(names, 4)} is unclear. Write the "
        "periods with their year first, as in 2024-01-31, 2024-01, 2024-W05 or 2024-Q1, or number them "
        "1, 2, 3."
    )


def by_time(times: Labels, period: str | None) -> tuple[list[str], np.ndarray]:
    """Returns the periods' names in order of time, and each row's index into them.

    `times` is a dictionary-encoded column: `names` are its distinct cells, and `codes` each row's index.
    """
    times.refuse(is_missing_or_dash, "is not a time. Fill it in, or delete the row.")
    if period or any(DATE.fullmatch(text.strip()) for text in times.names):
        period_of_time = _calendar_periods(times, period).tolist()
    else:
        times.refuse(
            _is_unreadable_date, "looks like a date, but not one that can be read. Write it as 2024-01-31."
        )
        period_of_time = list(map(category_name, times.names))
    period_names = _in_time_order(list(dict.fromkeys(period_of_time)), times)
    _refuse_too_many(len(period_names), "Choose a longer --period, and write dates as 2024-01-31.")
    index_of_period = {name: k for k, name in enumerate(period_names)}
    period_index_of_time = np.array([index_of_period[name] for name in period_of_time], np.int16)
    return period_names, period_index_of_time[times.codes]


def by_count(num_rows: int, period_rows: int) -> tuple[list[str], np.ndarray]:
    """Returns the names of periods of `period_rows` consecutive rows, and each row's index into them."""
    starts = range(0, num_rows, period_rows)
    _refuse_too_many(len(starts), "Choose a larger --period_rows.")
    names = [f"rows {start + 1:,} to {min(start + period_rows, num_rows):,}" for start in starts]
    sizes = [min(period_rows, num_rows - start) for start in starts]  # The last period may be shorter.
    return names, np.arange(len(starts), dtype=np.int16).repeat(sizes)  # Sizes 2, 2, 1 give 0, 0, 1, 1, 2.


def _refuse_too_many(count: int, cure: str) -> None:
    if count > MAX_PERIODS:
        raise UserError(f"There are {count:,} periods, and the limit is {MAX_PERIODS:,}. {cure}")
