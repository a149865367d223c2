"""Validated predictions with their labels."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import numpy as np

from adacal_jax.metrics.inputs import weights_as_counts


def distinct_indices(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A fast `np.unique(..., return_inverse=True)` for small integers: [4, 0, 4] gives [0, 4], [1, 0, 1]."""
    occurs = np.bincount(indices.ravel()) > 0
    return np.flatnonzero(occurs), (occurs.cumsum(dtype=np.int32) - 1)[indices]


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """Predictions and labels, with whatever else is known about each row.

    Attributes:
      values: `[N, K]` probabilities or logits, or `[N]` top-1 confidences.
      labels: `[N]` class indices. With top-1 confidences, whether each prediction is correct.
      weights: `[N]` sample weights.
      groups: `[N]` group IDs. Rows of one group, such as a patient's, may be correlated.
      segments: columns that divide the rows into subpopulations, by name.
      ids: `[N]` row identifiers, such as file names.
      true_classes: with top-1 confidences, the `[N]` class indices if they are known.
      unfamiliar: for a run, whether each of the `[N]` inputs is unlike its training data.
    """

    values: np.ndarray
    labels: np.ndarray
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None
    segments: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    ids: np.ndarray | None = None
    true_classes: np.ndarray | None = None
    unfamiliar: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def row_weights(self) -> np.ndarray:
        """`[N]` sample weights, which are all 1 if there are none."""
        return np.ones(len(self)) if self.weights is None else self.weights

    def take(self, rows: np.ndarray) -> Self:
        """Returns the selected rows of every column."""
        columns: dict = {name: x[rows] for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        return type(self)(**columns, segments={name: column[rows] for name, column in self.segments.items()})

    def with_clean_weights(self) -> "Rows":
        """Drops rows of weight 0, rescales the weights by `weights_as_counts`, and numbers groups from 0."""
        rows = self if self.weights is None or self.weights.all() else self.take(np.flatnonzero(self.weights))
        is_even = rows.weights is None or (rows.weights == 1).all()
        weights = None if is_even else weights_as_counts(np.asarray(rows.weights, np.float64))
        groups = None if rows.groups is None else np.unique(rows.groups, return_inverse=True)[1]
        return dataclasses.replace(rows, weights=weights, groups=groups)

    def with_values(self, values: np.ndarray) -> "Rows":
        return dataclasses.replace(self, values=values)
