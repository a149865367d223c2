"""Reading `Predictions` from a file of any supported format, or from a run folder."""

from collections.abc import Callable
from pathlib import Path

from adacal_jax._io.arrays import is_array_file, stored_arrays
from adacal_jax._io.tables.opening import open_table
from adacal_jax._io.tables.typed import is_parquet_folder
from adacal_jax.errors import UserError
from adacal_jax.predictions.arrays import read_npy, read_npz
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.predictions.reading import ReadOptions
from adacal_jax.predictions.tables import from_table

RunReader = Callable[[Path, str | None], Predictions]  # Takes a run folder and the positive label.


def read_file(
    path: Path,
    reading: ReadOptions,
    labels: Path | None = None,
    flag: str = "--labels",
    is_baseline: bool = False,
    read_run: RunReader | None = None,
) -> Predictions:
    """Reads predictions from a table, an `.npy` or `.npz` file, or a run folder.

    Args:
      path: the file or folder.
      reading: the user's flags on how to read it.
      labels: the file of labels, if `path` is an `.npy` file.
      flag: the flag that names `labels`, for messages.
      is_baseline: ignore the weights, groups and segments, which come from the other model's file.
      read_run: reads a run folder.
    """
    if not path.exists():
        raise UserError(f"There is no file or folder {path}.")
    if (path.suffix.lower() == ".npy") != (labels is not None):
        raise UserError(
            f"An .npy file of predictions needs its labels in {flag}=FILE.npy; other formats must omit it."
        )
    if read_run is not None and path.is_dir() and not is_parquet_folder(path):
        if reading.ignore_label or (reading.beside and not is_baseline):
            raise UserError(
                f"{path} is a run, which has the rows, weights, groups and segments that it was trained with."
            )
        return read_run(path, reading.positive_label)
    if labels is not None:
        return read_npy(path, labels, reading.for_baseline(()) if is_baseline else reading)
    if path.suffix.lower() == ".npz":
        return read_npz(path, reading.for_baseline(stored_arrays(path)) if is_baseline else reading)
    table = open_table(path, reading.dialect)
    return from_table(table, path.name, reading.for_baseline(table.header) if is_baseline else reading)


def header_of(path: Path, reading: ReadOptions) -> list[str]:
    """Returns a table's column names. Empty for arrays, a run folder or a missing file."""
    is_table = not is_array_file(path) and (path.is_file() or (path.is_dir() and is_parquet_folder(path)))
    return open_table(path, reading.dialect).header if is_table else []
