"""Dividing rows into segments (subpopulations), by a rule that can be reapplied to new rows."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from adacal_jax._io.categories import MISSING_CATEGORY, CategoryIndex
from adacal_jax._io.cells import (
    MAX_INTEGER_CODES,
    MAX_NUMERIC_CODES,
    canonical_label,
    category_name,
    parse_number,
)
from adacal_jax._io.tables.column import Column
from adacal_jax._io.tables.table import to_column
from adacal_jax.errors import UserError
from adacal_jax.metrics.arguments import Array, detach_tensor

_QUANTILES = 5
_MAX_SEGMENTS = 2000
_NEAR_FLOAT32_MAX = 1e38

Segments = ArrayLike | Mapping[str, ArrayLike]


def named_columns(segments: Segments | None) -> dict[str, Array]:
    """Returns the columns of a mapping or DataFrame by name. A single array is named "segment"."""
    if segments is None:
        return {}
    # A DataFrame lists its names in `columns`, and a mapping by iteration.
    if isinstance(segments, Mapping) or hasattr(segments, "columns"):
        columns = {str(name): segments[name] for name in getattr(segments, "columns", segments)}  # type: ignore[index, union-attr]
    else:
        columns = {"segment": segments}
    return {
        # A column that is traced under `jit` cannot become a NumPy array.
        name: column if isinstance(column, jax.core.Tracer) else np.asarray(detach_tensor(column))  # type: ignore[misc]
        for name, column in columns.items()
    }


def _as_strings(column: np.ndarray) -> Iterator[str]:
    return (str(cell) if cell is not None else "" for cell in column.ravel().tolist())


def _too_many_for_categories(values: np.ndarray) -> bool:
    """Whether numbers take too many distinct values to be the codes of categories."""
    has_fractions = (values % 1).any()
    return len(np.unique(values)) > (MAX_NUMERIC_CODES if has_fractions else MAX_INTEGER_CODES)


def _range_names(edges: np.ndarray) -> tuple[str, ...]:
    """Names the segments that edges make: [1, 5] gives "up to 1", "1 to 5", "over 5" and "(missing)"."""
    # The fewest significant digits, from 4, that tell the edges apart.
    digits = next(d for d in range(4, 18) if len({f"{edge:.{d}g}" for edge in edges}) == len(edges))
    labels = [f"{edge:.0f}" if edge.is_integer() else f"{edge:.{digits}g}" for edge in edges.tolist()]
    middle = [f"{low} to {high}" for low, high in zip(labels, labels[1:], strict=False)]
    return (f"up to {labels[0]}", *middle, f"over {labels[-1]}", MISSING_CATEGORY)


@dataclasses.dataclass(frozen=True)
class Cut:
    """The rule that divides one column into segments.

    Attributes:
      column: the column's name.
      names: the segments' names.
      edges: the boundaries between numeric ranges, or None for a categorical column. With edges, the last
        segment holds the rows whose value is missing.
      spellings: the fitted cells that are spelled otherwise than their names, which an export must match too.
    """

    column: str
    names: tuple[str, ...]
    edges: tuple[float, ...] | None = None
    spellings: tuple[str, ...] = ()

    @classmethod
    def of(cls, name: str, column: np.ndarray) -> "Cut":
        """Splits a float column with many distinct values into quintiles. Any other is categorical."""
        if column.dtype.kind == "f" and _too_many_for_categories(finite := column[np.isfinite(column)]):
            edges = np.unique(np.quantile(finite, np.arange(1, _QUANTILES) / _QUANTILES, method="lower"))
            return cls(column=name, names=_range_names(edges), edges=tuple(edges.tolist()))
        # Dates (kind "M") are cast to microseconds, because in nanoseconds they print as integers.
        texts = _as_strings(column.astype("datetime64[us]") if column.dtype.kind == "M" else column)
        distinct_cells = list(dict.fromkeys(texts))  # In order of appearance.
        # `category_name` turns "3.0" into "3", and "" into "(missing)". Names that differ only in letter case
        # are one segment, named after the first: "Red" and then "RED" give "Red".
        name_by_folded: dict[str, str] = {}
        for tidied in map(category_name, distinct_cells):
            name_by_folded.setdefault(tidied.casefold(), tidied)
        # Numbers sort by value. Other texts count as 0, and sort alphabetically.
        names = sorted(name_by_folded.values(), key=lambda text: (np.nan_to_num(parse_number(text)), text))
        if len(names) > _MAX_SEGMENTS:
            raise UserError(
                f"The segment column {name!r} has {len(names):,} values, "
                f"and the limit is {_MAX_SEGMENTS:,}. "
                "If its rows depend on each other, as a patient's do, it is a column of groups."
            )
        # The cells' other spellings, such as "RED", are kept for exports, which match exact text.
        return cls(column=name, names=tuple(names), spellings=tuple(sorted(set(distinct_cells) - set(names))))

    def segment_indices(self, values: Array) -> Array:
        """Returns each value's segment, as an index into `names`, or `len(names)` if it has none."""
        if isinstance(values, jax.core.Tracer):
            return self._indices_under_jit(values.ravel())
        cells = np.asarray(values).ravel()
        if self.edges is None:  # Categories are matched by their text.
            if np.issubdtype(cells.dtype, np.datetime64):
                # Dates must print like their segments' names. Those are normally "2024-01-31 00:00:00", which
                # needs microseconds. Some saved calibrators have nanosecond counts as names instead.
                names_are_counts = self.names[0].isdecimal()
                cells = cells if names_are_counts else cells.astype("datetime64[us]")
            find = functools.cache(CategoryIndex(self.names).find)  # Each distinct cell is looked up once.
            return np.fromiter(map(find, _as_strings(cells)), np.int64)
        if cells.dtype.kind not in "iuf":  # Neither integers nor floats, so parse the cells as floats.
            cells = Column(
                to_column(cells),
                lambda row: f"The segment column {self.column!r}, row {row}",  # For error messages.
            ).numbers()
        return self.bin_indices(cells)

    def bin_indices(self, values: Array) -> Array:
        """Returns the index of each value's range. NaN and +inf get the last index, that of "(missing)".

        The SQL export traces this function too. It avoids `isnan`, which there finds NULL but not NaN.
        """
        xp = values.__array_namespace__()
        # An edge is a value of the data. Leave room above a fraction, as 0.4 is 0.400000006 in float32.
        edges = [edge if float(edge).is_integer() else edge + 1e-7 * abs(edge) for edge in self.edges or ()]
        return xp.where(
            values <= _NEAR_FLOAT32_MAX,  # False for NaN and +inf, in SQL as well.
            xp.searchsorted(xp.asarray(edges), values),
            len(self.names) - 1,
        )

    def _indices_under_jit(self, values: jax.Array) -> Array:
        """Returns the index into `names` of each of `[N]` traced values, or `len(names)` if it has none."""
        if self.edges is not None:
            return self.bin_indices(values)
        # Traced values are numeric, so the names ("3", "true", "red") are parsed as [3.0, 1.0, NaN].
        categories = np.array([parse_number(canonical_label(name)) for name in self.names])
        # NaN cannot be cast to an integer dtype, so it is compared as 0, and those matches are then dropped.
        is_equal = values[:, None] == np.nan_to_num(categories).astype(values.dtype)[None]
        matches = is_equal & ~np.isnan(categories)[None]  # `[N, len(names)]`.
        matches |= jnp.isnan(values)[:, None] & (np.array(self.names) == MISSING_CATEGORY)[None]
        return jnp.where(matches.any(1), matches.argmax(1), len(self.names))
