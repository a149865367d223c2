"""The flags of the `evaluate` command. Each field is a flag of the same name."""

import dataclasses
from pathlib import Path

from adacal_jax._io.cells import normalised_name
from adacal_jax._io.files import local_path
from adacal_jax._io.settings import setting
from adacal_jax.predictions.reading import ReadOptions
from adacal_jax.reporting.analysis.analysis import Options

INPUTS = ("predictions", "labels", "val_predictions", "val_labels", "baseline")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateFlags(Options, ReadOptions):
    predictions: str | None = setting(
        None, "A run folder, an .npz or .npy file, or a table: CSV, TSV, Parquet, JSON Lines, xlsx."
    )
    labels: str | None = setting(None, "The .npy file of labels, if --predictions is an .npy file.")
    val_predictions: str | None = setting(None, "Validation data of the same form, to fit the calibrator on.")
    val_labels: str | None = setting(None, "The .npy file of labels, if --val_predictions is an .npy file.")
    baseline: str | None = setting(None, "Another model's predictions for the same rows, to compare with.")
    output: str = setting("adacal_report", "The folder for results.json, calibrator.json and report.html.")
    export: str | None = setting(
        None, "Also write the test rows' calibrated probabilities to this .csv, .npy or .npz file."
    )
    overwrite: bool = setting(False, "Let --export replace a file that this report did not write.")
    fail_if: list[str] | None = setting(
        None,
        "Exit with status 3 if any of these conditions holds, e.g. 'ece>0.02,accuracy<90%'.",
        accumulates=True,
    )
    report: bool = setting(True, "Write the plots and report.html. results.json is always written.")

    def __post_init__(self) -> None:
        super().__post_init__()
        # Add `calibrate_by` to the segment columns, without repeats.
        by_normalised_name = {
            normalised_name(name): name
            for name in (*(self.segment_columns or ()), *(self.calibrate_by or ()))
        }
        object.__setattr__(self, "segment_columns", list(by_normalised_name.values()) or None)

    def path(self, name: str) -> Path | None:
        """Returns the value of the flag `name` as a local path, or None if it is not set."""
        value = getattr(self, name)
        return None if value is None else local_path(value, f"--{name}")
