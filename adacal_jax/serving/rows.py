"""Calibrated new rows, as the monitor's tests and the estimate of new class priors take them."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from adacal_jax.posthoc.reference import effective_rows

UNLABELLED = -1


@dataclasses.dataclass(frozen=True, eq=False)
class NewRows:
    """Calibrated predictions, with whatever else is known about their rows.

    Attributes:
      probs: `[N, L, K]` probabilities, by row, label and class. L is 1 unless they are multi-label.
      decisions: `[N, L]` the rule's decisions, with K for "refer".
      labels: `[N, L]` class indices, and `UNLABELLED` where they are not known.
      weights: `[N]` sample weights. The monitor leaves out those of 0.
      groups: `[N]` group IDs or names.
      inputs: by input column, each row's bin in the histogram of that column.
    """

    probs: np.ndarray
    decisions: np.ndarray | None = None
    labels: np.ndarray | None = None
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None
    inputs: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.probs)

    def take(self, rows: np.ndarray | slice) -> "NewRows":
        """Returns the rows that a slice, a mask or an array of indices selects."""
        if isinstance(rows, np.ndarray) and rows.dtype == bool:
            if rows.all():  # Saves a copy.
                return self
            rows = np.flatnonzero(rows)  # Scans the mask once, instead of once for each column.
        columns = {name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return NewRows(**columns, inputs={name: bins[rows] for name, bins in self.inputs.items()})

    @functools.cached_property
    def effective_sample_size(self) -> float:
        """The number of independent, equally weighted rows that these are worth."""
        return effective_rows(len(self), self.weights, self.groups)

    def mean_probabilities(self) -> np.ndarray:
        """Returns the weighted mean of `probs` over the rows, as `[labels, classes]`.

        `probs` is `[rows, labels, classes]`, with one label unless the scores are multi-label.
        """
        if self.weights is None:
            return self.probs.mean(0, dtype=np.float64)
        return np.einsum("n,nlk->lk", self.weights / self.weights.sum(), self.probs)

    def labelled(self) -> "NewRows | None":
        """Returns the rows that have all their labels, or None if there are none."""
        if self.labels is None:
            return None
        is_known = (self.labels != UNLABELLED).all(1)
        return self.take(is_known) if is_known.any() else None
