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
    options: ReadOptions,
    labels: Path | None = None,
    flag: str = "--labels",
    read_run: RunReader | None = None,
) -> Predictions:
    """Reads predictions from a table, an `.npy` or `.npz` file, or a run folder.

    Args:
      path: the file or folder.
      options: the user's flags on how to read it.
      labels: the file of labels, if `path` is an `.npy` file.
      flag: the flag that names `labels`, for messages.
      read_run: reads a run folder.
    """
    if not path.exists():
        raise UserError(f"There is no file or folder {path}.")
    if (path.suffix.lower() == ".npy") != (labels is not None):
        raise UserError(
            f"An .npy file of predictions needs its labels in {flag}=FILE.npy; other formats must omit it."
        )
    if read_run is not None and path.is_dir() and not is_parquet_folder(path):
        if options.ignore_label or options.metadata_columns:
            raise UserError(
                f"{path} is a run, which has the rows, weights, groups and segments that it was trained with."
            )
        return read_run(path, options.positive_label)
    if labels is not None:
        return read_npy(path, labels, options)
    if path.suffix.lower() == ".npz":
        return read_npz(path, options)
    return from_table(open_table(path, options.dialect), path.name, options)


def header_of(path: Path, options: ReadOptions) -> list[str]:
    """Returns the names of a table's columns, or of an .npz file's arrays. Empty for anything else."""
    if path.suffix.lower() == ".npz" and path.is_file():
        return list(stored_arrays(path))
    is_table = not is_array_file(path) and (path.is_file() or is_parquet_folder(path))
    return open_table(path, options.dialect).header if is_table else []
