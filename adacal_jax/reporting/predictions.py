"""Checked predictions, whatever file they came from."""

import dataclasses
from typing import NamedTuple

import numpy as np


class Rows(NamedTuple):
    """`[N, K]` probabilities or logits with labels; or top-1 confidences `[N]` with correctness."""

    values: np.ndarray
    labels: np.ndarray


@dataclasses.dataclass(frozen=True)
class Predictions:
    """What a report is made from.

    Attributes:
      name: the source, for the title.
      test: the rows to score.
      from_logits: their values are logits.
      class_names: one a class.
      val: rows to fit the scaling on, in the same form.
      true_classes: for top-1-only data, each row's true class, where known.
      positive: which of two classes the binary report is about.
      notes: what was assumed or left out in reading.
    """

    name: str
    test: Rows
    from_logits: bool = False
    class_names: tuple[str, ...] = ()
    val: Rows | None = None
    true_classes: np.ndarray | None = None
    positive: int = 1
    notes: tuple[str, ...] = ()

    @property
    def top_label_only(self) -> bool:
        return self.test.values.ndim == 1

    @property
    def binary(self) -> bool:
        return self.test.values.shape[1:] == (2,)
