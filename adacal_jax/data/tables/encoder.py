"""Tables, whose columns become numeric features."""

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa

from adacal_jax._io.arrays import is_array_file
from adacal_jax._io.files import Json, from_jsonable, jsonable
from adacal_jax._io.tables.contents import Contents
from adacal_jax._io.tables.opening import open_source
from adacal_jax._io.tables.table import TableReader, listed
from adacal_jax._io.tables.typed import is_frame
from adacal_jax.data.array_encoder import Array
from adacal_jax.data.input_type import EncodeOptions, InputBlocks, InputType, existing_path
from adacal_jax.data.tables.features import FEATURE_TYPES, Feature
from adacal_jax.data.tables.unusual import UnusualValues
from adacal_jax.errors import UserError
from adacal_jax.metrics.offline.histograms import Histogram


class EncodedRows(np.ndarray):
    """An array that `Table.encode` made. The type tells it from an array of raw column values."""


@dataclasses.dataclass(frozen=True, eq=False)
class Table(InputType):
    """A table file or a DataFrame.

    Attributes:
      features: the type and encoding of each feature column.
    """

    name: ClassVar[str] = "table"

    features: Sequence[Feature] = ()

    @property
    def preprocessing(self) -> Json:
        return {"features": [{"type": feature.kind, **jsonable(feature)} for feature in self.features]}

    @classmethod
    def restore(cls, shape: tuple[int, ...], dtype: str, preprocessing: Json, folder: Path) -> Self:
        saved = [
            feature | {"histogram": from_jsonable(Histogram | None, feature.get("histogram"))}
            for feature in preprocessing["features"]
        ]
        return cls(shape, dtype, [FEATURE_TYPES[feature.pop("type")](**feature) for feature in saved])

    @property
    def columns(self) -> Sequence[Feature]:
        return self.features

    def describe(self) -> str:
        """Lists the feature columns by type."""
        by_type = {kind: [f.column for f in self.features if f.kind == kind] for kind in FEATURE_TYPES}
        return "; ".join(f"{kind}: {listed(columns, 40)}" for kind, columns in by_type.items() if columns)

    def transform(self, contents: Contents, unusual: UnusualValues | None = None) -> np.ndarray:
        """Encodes rows as `[N, D]`. Columns are matched by name, so order and extra columns do not matter."""
        parts = []
        for feature in self.features:
            index = contents.table.column(feature.column, "The run")
            contents.table.refuse_unreadable([index])
            encoded = feature.encode(contents.column(index))
            parts.append(encoded.x.astype(np.float32, copy=False))
            if unusual is not None:
                unusual.add(feature.column, contents.column(index), encoded.unusual)
        return np.hstack(parts)

    def column_codes(self, contents: Contents) -> np.ndarray:
        """Returns `[N, columns]` numbers, which are equal where two rows' cells are encoded alike."""
        columns = (contents.column(contents.table.column(x.column, "The run")) for x in self.features)
        encoded = (feature.encode(column).x for feature, column in zip(self.features, columns, strict=True))
        return np.column_stack([(x * np.random.default_rng(0).random(x.shape[1])).sum(1) for x in encoded])

    def as_batch(self, x: object) -> object:
        is_row = isinstance(x, dict) and all(np.ndim(cell) == 0 for cell in x.values())
        return {name: [cell] for name, cell in x.items()} if isinstance(x, dict) and is_row else x

    def encode(self, source: object, options: EncodeOptions) -> InputBlocks:
        path = existing_path(source)
        if isinstance(source, EncodedRows):
            return Array(self.shape, self.dtype).encode(source, options)
        if not is_frame(source) and (path is None or is_array_file(path)):
            raise UserError(
                "This run was trained on a table, and an array does not say which column is which. Pass a "
                f"DataFrame or a table file with the columns {listed([f.column for f in self.features])}. "
                "For rows that are encoded already, use run.network_logits."
            )
        table = open_source(source, options.dialect)
        return InputBlocks(table.header, self._blocks(table, options.allow_unusual))

    def _blocks(self, table: TableReader, allow_unusual: bool) -> Iterator[tuple[list[pa.Array], np.ndarray]]:
        """Yields every row. The comparison with the training rows comes after the last block."""
        unusual, total = UnusualValues(self.features), 0
        for lines, columns in table.all_rows():
            contents = Contents(table, lines, np.zeros((len(lines), 0)), dict(enumerate(columns)))
            yield columns, self.transform(contents, unusual).view(EncodedRows)
            total += len(lines)
        for note in table.notes:
            warnings.warn(f"{table.name}: {note}", stacklevel=2)
        unusual.report(table.name, total, allow_unusual)
