"""The interface that every input type implements."""

import abc
import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import numpy as np

from adacal_jax._io.files import Json
from adacal_jax._io.tables.table import Block, Dialect, TableReader
from adacal_jax.data.images.streamed import Inputs
from adacal_jax.data.tables.features import Feature
from adacal_jax.errors import UserError

Statistics = dict[str, np.ndarray]
BLOCK_BYTES = 32_000_000  # New inputs are encoded in blocks of about this size.


class EncodeOptions(NamedTuple):
    """How to read and check new inputs.

    Attributes:
      statistics: the training inputs' `mean` and `std`, used to catch arrays on another scale.
      dialect: how a table file is written.
      allow_unusual: warn, instead of raising, if most of a column is unlike the training data.
    """

    statistics: Statistics
    dialect: Dialect = Dialect()
    allow_unusual: bool = False


class InputBlocks(NamedTuple):
    """New inputs, encoded one block of rows at a time.

    Attributes:
      table: describes the columns that identify the rows: a table's own columns, or an image's file name.
      blocks: for each block, those columns and the network's inputs.
    """

    table: TableReader
    blocks: Iterator[tuple[Block, np.ndarray]]

    @classmethod
    def from_arrays(cls, arrays: Iterable[np.ndarray], path: Path | None = None) -> Self:
        """Wraps inputs that no column identifies. `path` is their file, if any, for messages."""
        blocks = ((Block.numbered([], len(inputs)), inputs) for inputs in arrays)
        return cls(TableReader(str(path or "The array"), header=[]), blocks)


@dataclasses.dataclass(frozen=True, eq=False)
class InputType(abc.ABC):
    """Preprocessing that was fitted on a run's training data.

    Attributes:
      shape: the shape of one encoded example.
      dtype: the name of its NumPy dtype.
    """

    name: ClassVar[str]
    default_model: ClassVar[str] = "mlp"
    default_pretrained: ClassVar[str | None] = None

    shape: tuple[int, ...]
    dtype: str

    @abc.abstractmethod
    def encode(self, source: object, options: EncodeOptions) -> InputBlocks:
        """Encodes new inputs as the training inputs were encoded.

        Args:
          source: data in memory, or the path of a file or folder.
          options: how to read and check it.
        """

    def as_batch(self, x: object) -> object:
        """Returns a single input as a batch of one, and anything else as it is."""
        return np.asarray(x)[None] if getattr(x, "shape", None) == self.shape else x

    @property
    def columns(self) -> Sequence[Feature]:
        """The input columns that `monitor` can watch one by one."""
        return ()

    @property
    def preprocessing(self) -> Json | None:
        """The fitted parameters, as `config.json` stores them. None if there are none."""
        return None

    @property
    def files(self) -> dict[str, str]:
        """Text files that are too large for `preprocessing`, to save in the run folder, by name."""
        return {}

    def lengths(self, x: Inputs) -> np.ndarray | None:
        """Returns each encoded input's length without its padding, or None if inputs are not padded."""
        return None

    @classmethod
    def restore(cls, shape: tuple[int, ...], dtype: str, preprocessing: Json, folder: Path) -> Self:
        """Rebuilds the input type from its saved `preprocessing`, and its `files` in `folder`."""
        return cls(shape, dtype)


def existing_path(source: object) -> Path | None:
    """Returns `source` as a path, or None if it is data in memory. Raises if the path does not exist."""
    if not isinstance(source, str | os.PathLike):
        return None
    if not (path := Path(source).expanduser()).exists():
        raise UserError(f"There is no file or folder {path}.")
    return path
