"""The encoding of one table column, by its type: number, category or date.

A feature is fitted on the training rows and saved with the run. New rows are read by its saved type.
"""

import abc
import dataclasses
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

import numpy as np

from adacal_jax._io.categories import MISSING_CATEGORY, CategoryIndex
from adacal_jax._io.cells import is_missing_or_dash
from adacal_jax._io.tables.column import Column
from adacal_jax._io.tables.table import factorize
from adacal_jax.metrics.offline.histograms import Histogram

_DAY = 86_400
_YEAR = 365.2425 * _DAY
_TIME_ZONE = r":\d\d(\.\d+)? ?(Z|[+-]\d\d(:?\d\d)?)\s*$"


class Encoded(NamedTuple):
    """A column's `[N, D]` features, and the `[N]` masks of its unusual values: see `unusual._WORDS`."""

    x: np.ndarray
    unusual: dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Feature(abc.ABC):
    """A column's encoding.

    Attributes:
      column: the column's name.
      usual_shares: the fraction of training rows in each mask of `Encoded.unusual`.
      histogram: the distribution of `tracked_values` in training, for `monitor`.
    """

    kind: ClassVar[str]

    column: str
    usual_shares: dict[str, float] = dataclasses.field(default_factory=dict)
    histogram: Histogram | None = None

    @property
    @abc.abstractmethod
    def width(self) -> int:
        """The number of features that the column is encoded as."""

    @abc.abstractmethod
    def encode(self, column: Column) -> Encoded:
        """Encodes a column. Raises for a cell that is not of this feature's type, or is ambiguous."""

    def tracked_values(self, column: Column) -> np.ndarray | None:
        """Returns the `[N]` numbers to watch for drift. None for a type that always moves, as dates do."""
        return None

    def histogram_of(self, values: np.ndarray, weights: np.ndarray | None, rows: float) -> Histogram:
        """Bins `[N]` `tracked_values`. `rows` is their effective sample size."""
        return Histogram.of(values, weights, rows)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NumberFeature(Feature):
    """Standardised, then compressed by arcsinh. A missing value is imputed with `centre`.

    Attributes:
      centre: the median of the training values.
      spread: a robust estimate of their standard deviation. Far beyond it, the encoding is logarithmic.
      has_gaps: whether training values were missing, which adds a missing-value indicator.
      low, high: values outside this range count as far from the training data.
      has_percent_signs: whether training cells were written like 45%, which is read as 0.45.
    """

    kind: ClassVar[str] = "number"

    centre: float
    spread: float
    has_gaps: bool
    low: float
    high: float
    has_percent_signs: bool

    @classmethod
    def fit(cls, name: str, column: Column) -> Self:
        """Fits a robust centre and scale, and the range `[low, high]` outside which a new value is flagged.

        That range is the 1st to the 99th percentile, extended on each side by its own width.
        """
        values = column.numbers()
        p01, p16, median, p84, p99 = np.nanquantile(values, [0.01, 0.16, 0.5, 0.84, 0.99]).tolist()
        margin = (p99 - p01) or float(np.nanmax(values) - np.nanmin(values))  # The full range, if those tie.
        return cls(
            column=name,
            centre=median,
            # For normal data, p16 and p84 are one standard deviation from the median. Ties can make it 0.
            spread=(p84 - p16) / 2 or float(np.nanstd(values)) or 1.0,
            has_gaps=bool(np.isnan(values).any()),
            # Keep the bound above 0 for a positive quantity, to catch a larger unit, such as km for m.
            low=max(p01 - margin, p01 / 4) if p01 > 0 else p01 - margin,
            high=p99 + margin,
            has_percent_signs=column.has_character("%"),
        )

    @property
    def width(self) -> int:
        return 1 + self.has_gaps

    def tracked_values(self, column: Column) -> np.ndarray:
        return column.numbers()

    def encode(self, column: Column) -> Encoded:
        """Encodes numbers as z-scores with damped outliers, and flags missing and out-of-range ones.

        A missing value becomes 0. If training had any (`has_gaps`), a second feature says "is missing".
        """
        if not self.has_percent_signs and column.has_character("%"):
            column.refuse(  # Raises for the first such cell.
                column.rows_matching("%"),
                "has a % sign, but the training values had none. Write it as they were written.",
            )
        values = column.numbers()
        # For the z-score z, 3 * arcsinh(z / 3) is about z while |z| < 3, and logarithmic beyond.
        scaled = np.nan_to_num(3 * np.arcsinh((values - self.centre) / self.spread / 3))
        x = np.column_stack([scaled, np.isnan(values)] if self.has_gaps else [scaled])
        return Encoded(
            x, unusual={"missing": np.isnan(values), "far": (values < self.low) | (values > self.high)}
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class CategoryFeature(Feature):
    """One-hot over `categories`. Any other value is all zeros."""

    kind: ClassVar[str] = "category"

    categories: Sequence[str]

    @property
    def width(self) -> int:
        return len(self.categories)

    def _positions(self, cells: list[str]) -> np.ndarray:
        """Returns each cell's index in `categories`, or `width` if it is none of them."""
        return np.array(list(map(CategoryIndex(self.categories).find, cells)))

    def tracked_values(self, column: Column) -> np.ndarray:
        cells, codes = factorize(column.cells)
        return self._positions(cells)[codes]

    def histogram_of(self, values: np.ndarray, weights: np.ndarray | None, rows: float) -> Histogram:
        return Histogram.of(values, weights, rows, categories=self.width + 1)  # One more for unseen values.

    def encode(self, column: Column) -> Encoded:
        """One-hot encodes a column, and flags missing and unseen values. An unseen one gives all zeros."""
        distinct_cells, cell_of_row = factorize(column.cells)
        # Each row's index in `categories`. The index `width`, one past the last, means no match.
        category_of_row = self._positions(distinct_cells)[cell_of_row]
        looks_missing = np.array([is_missing_or_dash(cell) for cell in distinct_cells])[cell_of_row]
        # A cell such as "" or "NA" is missing, unless training had a real category of that name.
        is_real_category = np.array([name != MISSING_CATEGORY for name in self.categories] + [False])
        is_missing = looks_missing & ~is_real_category[category_of_row]
        is_unseen = (category_of_row == self.width) & ~is_missing
        x = np.eye(self.width + 1, self.width, dtype=np.float32)[category_of_row]  # The last row is zeros.
        return Encoded(x, unusual={"missing": is_missing, "unseen": is_unseen})


def _calendar_features(seconds: np.ndarray) -> dict[str, np.ndarray]:
    """Returns `[N]` features by name, for times in seconds since 1970.

    They are the sine and cosine of the position in the year, month and day, such as "year_sin", and the
    one-hot weekday, from "weekday_0" to "weekday_6".
    """
    days = (seconds // _DAY).astype(np.int64).astype("datetime64[D]")
    phases = {
        "year": (days - days.astype("datetime64[Y]")).astype(np.int64) / 365.25,
        "month": (days - days.astype("datetime64[M]")).astype(np.int64) / 31,
        "day": seconds % _DAY / _DAY,
    }
    cyclical = {
        f"{name}_{wave.__name__}": wave(2 * np.pi * phase)
        for name, phase in phases.items()
        for wave in (np.sin, np.cos)
    }
    weekday = (days.astype(np.int64) + 3) % 7  # Monday is 0, and 1 January 1970 was a Thursday.
    return cyclical | {f"weekday_{day}": (weekday == day).astype(float) for day in range(7)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DateFeature(Feature):
    """A trend, which is clamped to the training period, and calendar features.

    Attributes:
      start, end: the training period, in seconds since 1970.
      parts: the names of the calendar features that varied in training.
      has_gaps: whether training values were missing, which adds a missing-value indicator.
      day_first: whether training cells such as 31/01/2024 started with the day. None if there were none.
      has_zone: whether the training times had a time zone. None for a run of an older release.
    """

    kind: ClassVar[str] = "date"

    start: float
    end: float
    parts: Sequence[str]
    has_gaps: bool
    day_first: bool | None
    has_zone: bool | None = None

    @classmethod
    def fit(cls, name: str, column: Column) -> Self:
        """Records the training period and date format, and keeps the calendar features that vary."""
        seconds = column.seconds()  # Since 1970, with NaN for a missing date.
        known = seconds[~np.isnan(seconds)]
        return cls(
            column=name,
            start=float(known.min()),
            end=float(known.max()),
            # Such as "year_sin" and "weekday_0". If no date has a time of day, "day_sin" is left out.
            parts=[part for part, values in _calendar_features(known).items() if np.ptp(values) > 1e-6],
            has_gaps=len(known) < len(seconds),
            day_first=column.day_first(),  # Is 01/02/2024 the first of February?
            has_zone=bool(column.rows_matching(_TIME_ZONE).any()),
        )

    @property
    def width(self) -> int:
        return 1 + len(self.parts) + self.has_gaps

    def encode(self, column: Column) -> Encoded:
        """Encodes dates as `[trend, *calendar features, is_missing]`, and flags those unlike training's.

        The trend rises from -1.5 to 1.5 over the training period, and is constant outside it. `is_missing` is
        a feature only if training had missing dates.
        """
        seconds = column.seconds(self.day_first)
        is_missing = np.isnan(seconds)
        span = max(self.end - self.start, 1)
        trend = 3 * ((seconds - self.start) / span).clip(0, 1) - 1.5
        calendar = _calendar_features(np.nan_to_num(seconds))  # Missing rows are zeroed next.
        x = np.where(
            is_missing[:, None], 0, np.column_stack([trend, *(calendar[part] for part in self.parts)])
        )
        margin = max(span, 10 * _YEAR)  # New rows are usually later than the training period.
        is_far = (seconds < self.start - margin) | (seconds > self.end + margin)
        unusual = {"missing": is_missing, "far": is_far}
        if "day_sin" in self.parts or "day_cos" in self.parts:  # The time of day varied in training.
            unusual["no_time"] = ~is_missing & ~column.rows_matching(r"\d:\d\d")
            if self.has_zone is not None:
                # Times that have a time zone where training had none, or the reverse.
                unusual["zone"] = (
                    ~is_missing & ~unusual["no_time"] & (column.rows_matching(_TIME_ZONE) != self.has_zone)
                )
        return Encoded(np.column_stack([x, is_missing]) if self.has_gaps else x, unusual)


FEATURE_TYPES: dict[str, type[Feature]] = {
    feature_class.kind: feature_class for feature_class in (NumberFeature, CategoryFeature, DateFeature)
}
