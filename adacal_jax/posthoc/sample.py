"""The rows that a calibrator is fitted on."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from adacal_jax.metrics.inputs import EitherArray, weights_as_counts
from adacal_jax.metrics.log_space import Limits, blocks, to_logs

FOLDS = 5
MASKED_LOGIT = -1e9  # As good as -inf in a softmax, and 0 times it is 0.
_MOST_FLOAT64_VALUES = 200_000
_MOST_SEPARATE_SCORES = 100_000
_CELLS_A_UNIT = 256


@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """`logs` are finite, `weights` sum to the rows that they are worth, and `groups` are numbers from 0."""

    logs: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None = None
    segments: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)  # Each row's segment number.

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def is_binary(self) -> bool:
        return self.logs.shape[1] == 1

    @property
    def total(self) -> float:
        return float(self.weights.sum())

    def take(self, rows: np.ndarray) -> "Sample":
        groups = None if self.groups is None else self.groups[rows]
        segments = {name: column[rows] for name, column in self.segments.items()}
        return Sample(self.logs[rows], self.labels[rows], self.weights[rows], groups, segments)

    def thinned(self, most_values: int) -> "Sample":
        """A fixed draw of the rows, where they hold more values than that."""
        size = max(most_values // self.logs.shape[1], 10 * FOLDS)
        if len(self) <= size:
            return self
        return self.take(np.sort(np.random.RandomState(0).permutation(len(self))[:size]))

    def condensed(self) -> "Sample":
        """Many binary scores, with those of one label that all but agree merged into a weighted row."""
        if not self.is_binary or len(self) <= _MOST_SEPARATE_SCORES:
            return self
        odds = self.logs[:, 0]
        cells = np.floor(np.arcsinh(odds) * _CELLS_A_UNIT).astype(np.int64)
        cells -= cells.min()
        weights = np.bincount(2 * cells + self.labels, self.weights)
        filled = np.flatnonzero(weights)
        sums, totals = (np.bincount(cells, x)[filled // 2] for x in (self.weights * odds, self.weights))
        return Sample((sums / totals)[:, None], filled % 2, weights[filled])


def finite_logs(
    values: np.ndarray, from_logits: bool, limits: Limits | None = None
) -> tuple[np.ndarray, Limits]:
    """`[N, K]` values or `[N, 1]` scores on the calibrators' scale, and what stood in for 0 and 1."""
    width = 1 if values.shape[1] <= 2 else values.shape[1]
    logs = np.empty(
        (len(values), width), np.float32 if width > 1 and values.size > _MOST_FLOAT64_VALUES else float
    )
    for rows in blocks(values):
        logs[rows] = to_logs(values[rows].astype(np.promote_types(values.dtype, logs.dtype)), from_logits)
    limits = Limits.of(logs, from_logits) if limits is None else limits
    for rows in blocks(logs):
        logs[rows] = limits.applied(logs[rows], from_logits)
    return (logs if width == 1 else np.maximum(logs, MASKED_LOGIT, out=logs)), limits


def is_masked(logs: EitherArray) -> EitherArray:
    return logs <= MASKED_LOGIT


def row_weights(logs: np.ndarray, labels: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """No scaling can help a row whose true class is masked, so it weighs nothing."""
    counts = np.ones(len(labels)) if weights is None else weights_as_counts(weights.astype(np.float64))
    if logs.shape[1] == 1:
        return counts
    return counts * ~is_masked(logs[np.arange(len(labels)), labels])


def fold_numbers(count: int, groups: np.ndarray | None) -> np.ndarray:
    """Each row's fold. A group lies in one."""
    if groups is None:
        return np.random.RandomState(0).permutation(count) % FOLDS
    groups = np.unique(groups, return_inverse=True)[1]
    return fold_numbers(groups.max() + 1, None)[groups]
