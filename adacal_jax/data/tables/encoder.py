"""Tables, whose columns become numeric features."""

import collections
import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from adacal_jax._io.arrays import is_array_file
from adacal_jax._io.files import Json, from_jsonable, jsonable
from adacal_jax._io.tables.contents import Contents
from adacal_jax._io.tables.opening import open_source
from adacal_jax._io.tables.table import Block, TableReader, listed
from adacal_jax._io.tables.typed import is_frame
from adacal_jax.data.array_encoder import Array
from adacal_jax.data.input_type import EncodeOptions, InputBlocks, InputType, existing_path
from adacal_jax.data.tables.features import FEATURE_TYPES, DateFeature, Feature
from adacal_jax.data.tables.unusual import UnusualValues
from adacal_jax.errors import UserError
from adacal_jax.metrics.offline.histograms import Histogram


class EncodedRows(np.ndarray):
    """An array that `TableEncoder.encode` made. The type tells it from an array of raw column values."""


@dataclasses.dataclass(frozen=True, eq=False)
class TableEncoder(InputType):
    """Encodes the rows of a table file or a DataFrame.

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
        features = []
        for saved in preprocessing["features"]:
            fields = saved | {"histogram": from_jsonable(Histogram | None, saved.get("histogram"))}
            feature_class = FEATURE_TYPES[fields.pop("type")]
            features.append(feature_class(**fields))
        return cls(shape, dtype, features)

    @property
    def columns(self) -> Sequence[Feature]:
        return self.features

    def describe(self) -> str:
        """Lists the feature columns by type, such as `number: 'age', 'fare'; category: 'sex'`."""
        by_type = {kind: [f.column for f in self.features if f.kind == kind] for kind in FEATURE_TYPES}
        return "; ".join(
            f"{kind}: {listed(columns, most=40)}" for kind, columns in by_type.items() if columns
        )

    def transform(self, contents: Contents, unusual: UnusualValues | None = None) -> np.ndarray:
        """Encodes rows as `[N, D]`. Columns are matched by name, so order and extra columns do not matter.

        If `unusual` is given, the values that are unlike the training data are counted in it.
        """
        encoded_columns = []
        for feature in self.features:
            # If the column is absent, the error says "The run names ...".
            index = contents.table.column_index(feature.column, "The run")
            contents.table.refuse_unreadable([index])
            encoded = feature.encode(contents.column(index))  # Its `x` is `[N, feature.width]`.
            encoded_columns.append(encoded.x.astype(np.float32, copy=False))
            if unusual is not None:
                unusual.add(feature.column, contents.column(index), encoded.unusual)
        return np.hstack(encoded_columns)

    def cell_hashes(self, contents: Contents) -> np.ndarray:
        """Hashes each cell's encoding to one number, for finding duplicate rows. Returns `[N, columns]`."""
        hashes = []
        for feature in self.features:
            # If the column is absent, the error says "The run names ...".
            index = contents.table.column_index(feature.column, "The run")
            x = feature.encode(contents.column(index)).x
            # A fixed random projection reduces the column's `[N, width]` features to `[N]` hashes.
            hashes.append((x * np.random.default_rng(0).random(x.shape[1])).sum(1))
        return np.column_stack(hashes)

    def as_batch(self, x: object) -> object:
        """Turns a single row, a dict of scalars, into a dict of columns of length one."""
        if isinstance(x, dict) and all(np.ndim(cell) == 0 for cell in x.values()):
            return {name: [cell] for name, cell in x.items()}
        return x

    def encode(self, source: object, options: EncodeOptions) -> InputBlocks:
        """Encodes a DataFrame or a table file. Rows that it has encoded before pass through."""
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
        return InputBlocks(table, self._blocks(table, options.allow_unusual))

    def _check_date_order(self, block: Contents, orders: dict[str, set[bool | None]]) -> None:
        """Raises if a file's dates would be read day-first in one block, and month-first in another.

        That happens if its order is not the training data's: a block with a date such as 03/31/2024 shows its
        own order, and a block without one falls back on training's. `orders` collects, by column, the values
        of `day_first` that the blocks have used.
        """
        for feature in self.features:
            if not isinstance(feature, DateFeature):
                continue
            index = block.table.column_index(feature.column, flag="The run")
            detected, used = block.column(index).day_first(), orders[feature.column]
            used.add(feature.day_first if detected is None else detected)
            if True in used and False in used:
                raise UserError(
                    f"{block.table.name}, column {feature.column!r}: some dates have the day and the month "
                    "in another order than the training data had. Write dates as 2024-01-31."
                )

    def _blocks(self, table: TableReader, allow_unusual: bool) -> Iterator[tuple[Block, np.ndarray]]:
        """Yields `(raw rows, [N, D] features)` for each block of rows, then reports unusual values."""
        unusual = UnusualValues(self.features)
        num_rows = 0
        date_orders: dict[str, set[bool | None]] = collections.defaultdict(set)
        for block in table.blocks_with_blanks():
            contents = Contents.of_block(table, block)
            self._check_date_order(contents, date_orders)
            # `EncodedRows` is a marker subclass of `ndarray`, by which `encode` knows not to encode it again.
            yield block, self.transform(contents, unusual).view(EncodedRows)
            num_rows += len(block.line_numbers)
        for note in table.notes:  # Such as how many blank rows were skipped.
            warnings.warn(f"{table.name}: {note}", stacklevel=2)
        unusual.report(table.name, num_rows, allow_unusual)
