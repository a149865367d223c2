"""Options for reading predictions. Each field is a command-line flag of the same name."""

import dataclasses
from collections.abc import Iterable

from adacal_jax._io.cells import normalised_name
from adacal_jax._io.settings import setting
from adacal_jax._io.tables.table import Dialect
from adacal_jax.errors import UserError

MAX_VALUES = 100_000_000
MAX_ROWS = 10_000_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class FileFormat:
    encoding: str | None = setting(None, "A table's text encoding, such as cp949. Default: detected.")
    delimiter: str | None = setting(
        None, "The character between a table's cells, or 'tab'. Default: detected."
    )
    quoted: bool = setting(True, "Cells may be quoted. With --noquoted, quotes are plain text.")
    sheet: str | None = setting(None, "The sheet to read, if the workbook has several.")

    @property
    def dialect(self) -> Dialect:
        return Dialect(encoding=self.encoding, delimiter=self.delimiter, quoted=self.quoted, sheet=self.sheet)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions(FileFormat):
    from_logits: bool = setting(False, "The values are logits (for a binary score, log-odds).")
    multilabel: bool = setting(
        False, "A row can have several labels: there is a score and a 0/1 label for each."
    )
    positive_label: str | None = setting(None, "The label of a binary score's positive class.")
    first_label: int | None = setting(None, "The label of the first class: 1 if labels count from 1.")
    ignore_label: list[str] | None = setting(
        None,
        "Drop rows with these labels, such as -100 or tie. Use nan for missing labels.",
        accumulates=True,
    )
    rename_labels: list[str] | None = setting(
        None, "Rename true and predicted labels: OLD=NEW,...", accumulates=True
    )
    class_names: list[str] | None = setting(None, "The classes' names, in the order of the columns.")
    label_column: str | None = setting(None, "The column of true labels.")
    label_columns: list[str] | None = setting(
        None, "The columns of one-hot labels, in the order of the classes."
    )
    class_columns: list[str] | None = setting(None, "The columns of per-class probabilities or logits.")
    score_column: str | None = setting(None, "The column of a binary score.")
    prediction_column: str | None = setting(None, "The column of predicted labels, in a top-1-only table.")
    confidence_column: str | None = setting(None, "The column of confidences, in a top-1-only table.")
    weight_column: str | None = setting(None, "The column of sample weights.")
    group_column: str | None = setting(
        None, "The column of group IDs, such as a patient ID. Rows in a group are not independent."
    )
    segment_columns: list[str] | None = setting(
        None, "Columns that define subpopulations, each of which is reported on.", accumulates=True
    )
    categorical_columns: list[str] | None = setting(
        None,
        "Segment columns whose numbers are codes, such as store numbers, and not quantities.",
        accumulates=True,
    )
    ignore_columns: list[str] | None = setting(None, "Columns to leave out.", accumulates=True)

    @property
    def metadata_columns(self) -> list[str]:
        """Returns the names of the sample weight, group and segment columns."""
        return [
            name for name in (self.weight_column, self.group_column, *(self.segment_columns or ())) if name
        ]

    def for_baseline(self, present: Iterable[str]) -> "ReadOptions":
        """Returns the options for reading a baseline model's file, whose columns are `present`.

        Its sample weights, groups and segments are ignored: they come from the other model's file.
        """
        unwanted = {normalised_name(name) for name in (*self.metadata_columns, *(self.ignore_columns or ()))}
        return dataclasses.replace(
            self,
            weight_column=None,
            group_column=None,
            segment_columns=None,
            categorical_columns=None,
            ignore_columns=[name for name in present if normalised_name(name) in unwanted],
        )


def check_size(name: object, rows: float, values: float) -> None:
    """Raises if the data `name` has more than `MAX_ROWS` rows or `MAX_VALUES` values."""
    if rows > MAX_ROWS or values > MAX_VALUES:
        raise UserError(
            f"{name} is too large: the limit is {MAX_ROWS:,} rows and {MAX_VALUES:,} values. "
            "Evaluate a sample, save logits as an .npy file, or stream it through metrics.CalibrationState."
        )
