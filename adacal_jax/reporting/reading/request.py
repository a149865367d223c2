"""What `evaluate` is asked to do. Each field is a flag of the same name."""

import dataclasses
from typing import Any

from adacal_jax.errors import UserError

MAX_VALUES = 100_000_000
MAX_ROWS = 10_000_000


def _field(default: Any, text: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": text})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    predictions: str | None = _field(None, "A run folder, an .npz or .npy file, or a CSV or TSV table.")
    labels: str | None = _field(None, "The .npy file of labels, where --predictions is an .npy file.")
    val_predictions: str | None = _field(None, "Validation data of the same form, to fit the scaling on.")
    val_labels: str | None = _field(None, "The .npy file of labels, where --val_predictions is an .npy file.")
    output: str = _field("adacal_report", "The folder for results.json and report.html.")
    export: str | None = _field(
        None, "Also write the calibrated probabilities to this .csv, .npy or .npz file."
    )
    num_bins: int = _field(15, "Bins of ECE.")
    from_logits: bool = _field(False, "The values are logits (for a binary score, log-odds).")
    positive_label: str | None = _field(None, "The label that a binary score is the probability of.")
    first_label: int | None = _field(None, "The label of the first class, where labels count from 1.")
    class_names: list[str] | None = _field(None, "The classes' names, in the order of the columns.")
    label_column: str | None = _field(None, "The column of true labels.")
    class_columns: list[str] | None = _field(None, "The columns that hold a probability or logit a class.")
    score_column: str | None = _field(None, "The column of a binary score.")
    prediction_column: str | None = _field(None, "The column of predicted labels, in a top-1-only table.")
    confidence_column: str | None = _field(None, "The column of confidences, in a top-1-only table.")
    ignore_columns: list[str] | None = _field(None, "Columns to leave out.")
    encoding: str | None = _field(None, "A table's text encoding, such as cp949. Default: detected.")


def check_size(name: object, rows: float, values: float) -> None:
    if rows > MAX_ROWS or values > MAX_VALUES:
        raise UserError(
            f"{name} is too large: about {rows:,.0f} rows and {values:,.0f} values, and the limit is "
            f"{MAX_ROWS:,} rows and {MAX_VALUES:,} values. Evaluate a sample, or stream it through "
            "metrics.CalibrationState."
        )
