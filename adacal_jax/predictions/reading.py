"""What a user can say about how to read predictions. Each field is a flag of the same name."""

import dataclasses
from collections.abc import Iterable

from adacal_jax._io.cells import key
from adacal_jax._io.errors import UserError
from adacal_jax._io.settings import setting
from adacal_jax._io.tables.table import Dialect

MAX_VALUES = 100_000_000
MAX_ROWS = 10_000_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class FileFormat:
    encoding: str | None = setting(None, "A table's text encoding, such as cp949. Default: detected.")
    delimiter: str | None = setting(
        None, "The character between a table's cells, or 'tab'. Default: detected."
    )
    quoted: bool = setting(True, "Quotes enclose cells. With --noquoted they are plain text.")
    sheet: str | None = setting(None, "The sheet to read, of a workbook that has several.")

    @property
    def dialect(self) -> Dialect:
        return Dialect(self.encoding, self.delimiter, self.quoted, self.sheet)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions(FileFormat):
    from_logits: bool = setting(False, "The values are logits (for a binary score, log-odds).")
    positive_label: str | None = setting(None, "The label that a binary score is the probability of.")
    first_label: int | None = setting(None, "The label of the first class, where labels count from 1.")
    ignore_label: list[str] | None = setting(
        None, "Leave out rows with these labels: -100, tie, or nan for none."
    )
    rename_labels: list[str] | None = setting(None, "Read true and predicted labels as others: OLD=NEW,...")
    class_names: list[str] | None = setting(None, "The classes' names, in the order of the columns.")
    label_column: str | None = setting(None, "The column of true labels.")
    label_columns: list[str] | None = setting(
        None, "The columns of one-hot labels, in the order of the classes."
    )
    class_columns: list[str] | None = setting(None, "The columns that hold a probability or logit a class.")
    score_column: str | None = setting(None, "The column of a binary score.")
    prediction_column: str | None = setting(None, "The column of predicted labels, in a top-1-only table.")
    confidence_column: str | None = setting(None, "The column of confidences, in a top-1-only table.")
    weight_column: str | None = setting(
        None, "The column that says how much of the population a row stands for."
    )
    group_column: str | None = setting(
        None, "The column whose value rows share if they depend on each other."
    )
    segment_columns: list[str] | None = setting(
        None, "Columns whose values are subpopulations to check one by one."
    )
    ignore_columns: list[str] | None = setting(None, "Columns to leave out.")

    @property
    def beside(self) -> list[str]:
        """The columns of weights, groups and segments."""
        return [
            name for name in (self.weight_column, self.group_column, *(self.segment_columns or ())) if name
        ]

    def for_baseline(self, present: Iterable[str]) -> "ReadOptions":
        """A baseline takes its weights, groups and segments from the other model's rows."""
        unwanted = {key(name) for name in (*self.beside, *(self.ignore_columns or ()))}
        ignored = [name for name in present if key(name) in unwanted]
        return dataclasses.replace(
            self, weight_column=None, group_column=None, segment_columns=None, ignore_columns=ignored
        )


def check_size(name: object, rows: float, values: float) -> None:
    if rows > MAX_ROWS or values > MAX_VALUES:
        raise UserError(
            f"{name} is too large: the limit is {MAX_ROWS:,} rows and {MAX_VALUES:,} values. "
            "Evaluate a sample, or "
            "stream it through metrics.CalibrationState."
        )
