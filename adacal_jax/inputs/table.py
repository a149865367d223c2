"""Tables, whose columns become numeric features."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np

from adacal_jax._io.arrays import is_array_file
from adacal_jax._io.files import Json
from adacal_jax._io.tables.contents import Contents
from adacal_jax._io.tables.opening import open_table
from adacal_jax._io.tables.table import Dialect, texts
from adacal_jax._io.tables.typed import is_frame, open_frame
from adacal_jax.inputs.array import Array
from adacal_jax.inputs.features import Feature, fit_features
from adacal_jax.inputs.input_type import InputBlocks, InputType, Statistics, existing_path


@dataclasses.dataclass(frozen=True, eq=False)
class Table(InputType):
    """A table file or a DataFrame.

    Attributes:
      features: the encoding of each feature column.
    """

    name: ClassVar[str] = "table"

    features: Sequence[Feature] = ()

    @classmethod
    def fit(cls, contents: Contents, columns: Sequence[int]) -> Self:
        """Fits an encoding for each of `columns` on the training rows in `contents`."""
        features = fit_features(contents, columns)
        return cls((sum(feature.width for feature in features),), "float32", features)

    @property
    def preprocessing(self) -> Json:
        return {"features": [feature._asdict() for feature in self.features]}

    @classmethod
    def restore(cls, shape: tuple[int, ...], dtype: str, preprocessing: Json) -> Self:
        return cls(shape, dtype, [Feature(**saved) for saved in preprocessing["features"]])

    def transform(self, contents: Contents) -> np.ndarray:
        """Encodes rows as `[N, D]`. Columns are matched by name, so order and extra columns do not matter."""
        columns = (contents.table.column(feature.column, "The run") for feature in self.features)
        return np.hstack([f.encode(contents, k) for f, k in zip(self.features, columns, strict=True)])

    def encode(self, source: object, statistics: Statistics, dialect: Dialect = Dialect()) -> InputBlocks:
        """Encodes a DataFrame or a table file. Arrays must be encoded already. See `InputType.encode`."""
        path = existing_path(source)
        if is_frame(source):
            table = open_frame(source, "The DataFrame")
        elif path is not None and not is_array_file(path):
            table = open_table(path, dialect)
        else:
            return Array(self.shape, self.dtype).encode(source, statistics)

        def encoded(lines: np.ndarray, columns: list) -> np.ndarray:
            cells = dict(enumerate(map(texts, columns)))
            return self.transform(Contents(table, lines, np.zeros((len(lines), 0)), cells))

        return InputBlocks(table.header, ((block.columns, encoded(*block)) for block in table.blocks()))
