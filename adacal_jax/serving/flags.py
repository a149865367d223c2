"""What `predict` is asked to do. Each field is a flag of the same name."""

import dataclasses
import os
from pathlib import Path

from adacal_jax._io import file_names
from adacal_jax._io.errors import UserError
from adacal_jax._io.files import local_path, make_folder
from adacal_jax._io.settings import setting
from adacal_jax._io.tables.writing import WRITTEN, is_writable
from adacal_jax.predictions.reading import FileFormat


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictFlags(FileFormat):
    calibrator: str | None = setting(None, "A calibrator.json, to apply to predictions.")
    workdir: str | None = setting(
        None, "Or a finished run's folder, to apply its network and its calibrator to inputs."
    )
    input: str | None = setting(
        None, "The new rows: a table, an .npy or .npz file, or for a run an image or a folder of images."
    )
    output: str | None = setting(None, "A .csv, .tsv, .jsonl or .parquet file; for an array also .npy.")
    overwrite: bool = setting(False, "Replace --output if it exists.")
    score_column: str | None = setting(None, "The column of a binary score. Default: as when it was fitted.")
    class_columns: list[str] | None = setting(
        None, "A column for each of the calibrator's classes, in its order."
    )
    from_logits: bool | None = setting(None, "The values are logits. Default: as when it was fitted.")

    def path(self, name: str) -> Path:
        if (value := getattr(self, name)) is None:
            raise UserError(f"--{name} is needed. --help lists the flags.")
        return local_path(value, f"--{name}")

    def checked_output(self, *sources: Path) -> Path:
        path = self.path("output")
        if not is_writable(path) and path.suffix.lower() != ".npy":
            raise UserError(f"--output must end in {', '.join(WRITTEN)} or .npy, and {path} does not.")
        if path.exists() and any(source.exists() and path.samefile(source) for source in sources):
            raise UserError(f"--output would overwrite the input {path}. Choose another name.")
        if file_names.is_run_file(path):
            raise UserError(f"--output would overwrite {path}, which is part of a run. Choose another name.")
        if os.path.lexists(path) and not self.overwrite:
            raise UserError(f"{path} exists. Choose another --output, or pass --overwrite.")
        make_folder(path.parent, "--output")
        return path
