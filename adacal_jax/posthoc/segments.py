"""Cutting rows into segments, in a way that can be repeated on other rows."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from adacal_jax._io.cells import FEW_VALUES, category, number
from adacal_jax._io.errors import UserError
from adacal_jax.metrics.arguments import Array, detach_tensor

_QUANTILES = 5
_MOST_SEGMENTS = 2000

Segments = ArrayLike | Mapping[str, ArrayLike]


def named_columns(segments: Segments | None) -> dict[str, Array]:
    """Columns by name, from a mapping, a DataFrame or one array."""
    if segments is None:
        return {}
    if isinstance(segments, Mapping) or hasattr(segments, "columns"):
        given = {str(name): segments[name] for name in getattr(segments, "columns", segments)}  # type: ignore[index, union-attr]
    else:
        given = {"segment": segments}
    return {
        name: column if isinstance(column, jax.core.Tracer) else np.asarray(detach_tensor(column))  # type: ignore[misc]
        for name, column in given.items()
    }


def _distinct(column: np.ndarray) -> tuple[list[str], np.ndarray]:
    seen: dict[str, int] = {}
    cells = (str(cell) if cell is not None else "" for cell in column.ravel().tolist())
    codes = np.fromiter((seen.setdefault(cell, len(seen)) for cell in cells), np.int64)
    return [category(cell) for cell in seen], codes


@dataclasses.dataclass(frozen=True)
class Cut:
    """A column's segments. With `edges` they are ranges of a number, and then one for rows that lack it."""

    column: str
    names: tuple[str, ...]
    edges: tuple[float, ...] | None = None

    @classmethod
    def of(cls, name: str, column: np.ndarray) -> "Cut":
        """Floats with many values are cut into fifths. Anything else is a category."""
        if column.dtype.kind == "f" and len(np.unique(known := column[np.isfinite(column)])) > FEW_VALUES:
            edges = np.unique(np.quantile(known, np.arange(1, _QUANTILES) / _QUANTILES, method="lower"))
            digits = next(d for d in range(4, 18) if len({f"{edge:.{d}g}" for edge in edges}) == len(edges))
            shown = [f"{edge:.0f}" if edge.is_integer() else f"{edge:.{digits}g}" for edge in edges.tolist()]
            middle = [f"{low} to {high}" for low, high in zip(shown, shown[1:], strict=False)]
            return cls(
                name,
                (f"up to {shown[0]}", *middle, f"over {shown[-1]}", category(None)),
                tuple(edges.tolist()),
            )
        names = sorted(set(_distinct(column)[0]), key=lambda text: (np.nan_to_num(number(text)), text))
        if len(names) > _MOST_SEGMENTS:
            raise UserError(
                f"The segment column {name!r} has {len(names):,} values, "
                f"and the limit is {_MOST_SEGMENTS:,}. "
                "If its rows depend on each other, as a patient's do, it is a column of groups."
            )
        return cls(name, tuple(names))

    def numbers(self, column: Array) -> Array:
        """Each row's place in `names`, or `len(names)` for a value that is not among them."""
        if isinstance(column, jax.core.Tracer):
            return self._traced_numbers(column.ravel())
        if self.edges is not None and column.dtype.kind in "iuf":
            values = column.ravel()
        else:
            found, codes = _distinct(np.asarray(column))
            if self.edges is None:
                places = {name: place for place, name in enumerate(self.names)}
                return np.array([places.get(name, len(places)) for name in found], np.int64)[codes]
            values = np.array([number(name) for name in found])[codes]
        return np.where(np.isnan(values), len(self.names) - 1, np.searchsorted(self.edges, values))

    def _traced_numbers(self, values: jax.Array) -> jax.Array:
        if self.edges is not None:
            return jnp.where(
                jnp.isnan(values), len(self.names) - 1, jnp.searchsorted(jnp.array(self.edges), values)
            )
        known = np.array([number(name) for name in self.names])
        matches = (values[:, None] == np.nan_to_num(known).astype(values.dtype)[None]) & ~np.isnan(known)[
            None
        ]
        return jnp.where(matches.any(1), matches.argmax(1), len(self.names))
