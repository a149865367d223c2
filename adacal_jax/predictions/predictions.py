"""Validated predictions, whichever file they came from."""

import dataclasses
from typing import NamedTuple

from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.predictions.tasks import Task


class Scaled(NamedTuple):
    """The test rows at a fitted temperature. `fitted_on` is "validation" or "cross-fitted"."""

    rows: Rows
    temperature: float
    converged: bool
    fitted_on: str


@dataclasses.dataclass(frozen=True, eq=False)
class Predictions:
    """The input of a report.

    Attributes:
      name: the source, for the title.
      task: the kind of classification, and the class names.
      test: the rows to score.
      from_logits: whether the rows' values are logits.
      val: rows in the same form, to fit a calibrator on.
      notes: what was assumed or left out while reading.
      read_summary: one line that says how the file was read.
      columns: the table columns that hold the values: one per class, or one for a binary score.
      is_score: whether the input was one binary score, which the rows hold as two columns.
      label_column: the table column that holds the labels, if there is just one.
      repeated_id_column: an ID column of the table that has repeats, if no groups were given.
      scaled: for logits that were read in blocks, the temperature that was fitted while reading.
    """

    name: str
    task: Task
    test: Rows
    from_logits: bool = False
    val: Rows | None = None
    notes: tuple[str, ...] = ()
    read_summary: str = ""
    columns: tuple[str, ...] = ()
    is_score: bool = False
    label_column: str | None = None
    repeated_id_column: str | None = None
    scaled: Scaled | None = None

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.task.class_names

    @property
    def input_width(self) -> int:
        """The number of score columns in the input."""
        return 1 if self.is_score else len(self.class_names)
