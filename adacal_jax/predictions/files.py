"""From a file of any supported kind, or a run folder, to `Predictions`."""

from pathlib import Path

from adacal_jax._io.arrays import stored_arrays
from adacal_jax._io.errors import UserError
from adacal_jax._io.tables.opening import open_table
from adacal_jax.predictions.arrays import read_npy, read_npz
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.predictions.reading import ReadOptions
from adacal_jax.predictions.runs import read_run_predictions
from adacal_jax.predictions.tables import from_table


def read_file(
    path: Path,
    reading: ReadOptions,
    labels: Path | None = None,
    flag: str = "--labels",
    is_baseline: bool = False,
) -> Predictions:
    """`labels` is for an .npy file, and `flag` is what names it."""
    if not path.exists():
        raise UserError(f"There is no file or folder {path}.")
    if (path.suffix.lower() == ".npy") != (labels is not None):
        raise UserError(
            f"An .npy file of predictions, and no other kind, needs its labels in {flag}=FILE.npy."
        )
    if path.is_dir():
        if reading.ignore_label or (reading.beside and not is_baseline):
            raise UserError(
                f"{path} is a run, which has the rows, weights, groups and segments that it was trained with."
            )
        return read_run_predictions(path, reading.positive_label)
    if labels is not None:
        return read_npy(path, labels, reading.for_baseline(()) if is_baseline else reading)
    if path.suffix.lower() == ".npz":
        return read_npz(path, reading.for_baseline(stored_arrays(path)) if is_baseline else reading)
    table = open_table(path, reading.dialect)
    return from_table(table, path.name, reading.for_baseline(table.header) if is_baseline else reading)
