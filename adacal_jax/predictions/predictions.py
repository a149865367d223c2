"""Checked predictions, whatever file they came from."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from adacal_jax.metrics.inputs import weights_as_counts


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """Predictions with their truth.

    Attributes:
      values: `[N, K]` probabilities or logits; or top-1 confidences `[N]`.
      labels: class numbers; or, with top-1 confidences, whether each prediction is right.
      weights: how much of the population each row stands for.
      groups: rows with the same value depend on each other.
      segments: columns that cut the rows into subpopulations, by name.
      ids: what tells a row from the others, such as a file's name.
    """

    values: np.ndarray
    labels: np.ndarray
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None
    segments: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    ids: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> "Rows":
        weights, groups, ids = (None if x is None else x[rows] for x in (self.weights, self.groups, self.ids))
        segments = {name: column[rows] for name, column in self.segments.items()}
        return Rows(self.values[rows], self.labels[rows], weights, groups, segments, ids)

    def ready(self) -> "Rows":
        """Without rows of weight 0, with weights as counts of rows, and with groups numbered from 0."""
        rows = self if self.weights is None or self.weights.all() else self.take(np.flatnonzero(self.weights))
        is_even = rows.weights is None or (rows.weights == 1).all()
        weights = None if is_even else weights_as_counts(np.asarray(rows.weights, np.float64))
        groups = None if rows.groups is None else np.unique(rows.groups, return_inverse=True)[1]
        return dataclasses.replace(rows, weights=weights, groups=groups)

    def with_values(self, values: np.ndarray) -> "Rows":
        return dataclasses.replace(self, values=values)


@dataclasses.dataclass(frozen=True, eq=False)
class Predictions:
    """What a report is made from.

    Attributes:
      name: the source, for the title.
      test: the rows to score.
      from_logits: their values are logits.
      class_names: one a class.
      val: rows to fit a calibrator on, in the same form.
      true_classes: for top-1-only data, each row's true class, where known.
      positive: which of two classes the binary report is about.
      notes: what was assumed or left out in reading.
      reading: one line that says how the file was read.
      columns: the names of a table's columns that hold the values: one a class, or one for a binary score.
    """

    name: str
    test: Rows
    from_logits: bool = False
    class_names: tuple[str, ...] = ()
    val: Rows | None = None
    true_classes: np.ndarray | None = None
    positive: int = 1
    notes: tuple[str, ...] = ()
    reading: str = ""
    columns: tuple[str, ...] = ()

    @property
    def top_label_only(self) -> bool:
        return self.test.values.ndim == 1

    @property
    def binary(self) -> bool:
        return self.test.values.shape[1:] == (2,)
