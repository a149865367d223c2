"""The options of the `predict` and `monitor` commands. Each field is a flag of the same name."""

import dataclasses
from pathlib import Path

from adacal_jax._io.files import local_path
from adacal_jax._io.settings import setting
from adacal_jax.errors import UserError
from adacal_jax.predictions.reading import FileFormat


@dataclasses.dataclass(frozen=True, kw_only=True)
class InputFlags(FileFormat):
    """The flags that `predict` and `monitor` share."""

    calibrator: str | None = setting(None, "A calibrator.json, to apply to predictions.")
    workdir: str | None = setting(
        None, "Instead of --calibrator: a finished run's folder, to apply its network and calibrator."
    )
    input: str | None = setting(
        None, "The new rows: a table, an .npy or .npz file, or for a run an image or a folder of images."
    )
    reference: str | None = setting(
        None, "Earlier rows like --input, to compare with. Default: the summary saved with the calibrator."
    )
    score_column: str | None = setting(
        None, "The column of a binary score. Default: the one that the calibrator was fitted on."
    )
    class_columns: list[str] | None = setting(None, "One column per class, in the calibrator's class order.")
    from_logits: bool | None = setting(
        None, "The values are logits. Default: as when the calibrator was fitted."
    )

    def path(self, name: str) -> Path:
        """Returns the flag `name` as a local path, and raises if it was not given."""
        if (value := getattr(self, name)) is None:
            raise UserError(f"--{name} is needed. --help lists the flags.")
        return local_path(value, f"--{name}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictFlags(InputFlags):
    output: str | None = setting(None, "The file to write: .csv, .tsv, .jsonl, .parquet or .npy.")
    overwrite: bool = setting(False, "Replace --output if it exists.")
    allow_unusual: bool = setting(
        False, "Predict even if most of a column is unseen, missing or far outside the training range."
    )
    adapt_priors: bool = setting(False, "Estimate the class priors of --input, and correct for them.")
    base_rate: float | None = setting(None, "Correct for this known rate of the positive class.")
    rule: bool = setting(True, "Apply the decision rule. With --norule, write only the probabilities.")
