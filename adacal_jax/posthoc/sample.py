"""The rows that a calibrator is fitted on."""

import dataclasses

import numpy as np

from adacal_jax.metrics.inputs import weights_as_counts
from adacal_jax.metrics.log_space import Limits, row_slices, to_log_space
from adacal_jax.metrics.noise import effective_size
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.metrics.temperature import MASKED_LOGIT, is_masked

FOLDS = 5
_MAX_FLOAT64_VALUES = 200_000
_MAX_UNMERGED_SCORES = 100_000
_CELLS_PER_UNIT = 256


@dataclasses.dataclass(frozen=True, eq=False)
class Sample(Rows):
    """`Rows` in the form that a calibrator is fitted on.

    Attributes:
      values: finite `[N, 1]` log-odds or `[N, K]` log-probabilities; for multi-label, `[N, L]` log-odds.
      labels: `[N]` class indices, or `[N, L]` zeros and ones.
      weights: sample weights, `[N]`, scaled by `weights_as_counts` so that they act as row counts.
      groups: group indices from 0, `[N]`, or None if the rows are independent.
      segments: each row's segment index, by column name.
      merged_size: if rows were merged, the effective sample size of the original ones.
    """

    weights: np.ndarray = dataclasses.field()  # Required, unlike in `Rows`.
    merged_size: float | None = None

    @property
    def log_scores(self) -> np.ndarray:
        """The values, by the name that the calibrators' formulas use."""
        return self.values

    @property
    def is_binary(self) -> bool:
        return self.log_scores.shape[1] == 1

    @property
    def is_multilabel(self) -> bool:
        return self.labels.ndim == 2

    @property
    def is_multiclass(self) -> bool:
        return not (self.is_multilabel or self.is_binary)

    @property
    def total_weight(self) -> float:
        return float(self.weights.sum())

    @property
    def effective_sample_size(self) -> float:
        """How many equally weighted rows these are worth as evidence."""
        return self.merged_size or effective_size(self.weights)

    def subsampled(self, most_values: int) -> "Sample":
        """Returns a fixed-seed subsample of the rows if `log_scores` has more than `most_values` entries."""
        num_rows = max(most_values // self.log_scores.shape[1], 10 * FOLDS)  # At least about 10 rows a fold.
        if len(self) <= num_rows:
            return self
        return self.take(np.sort(np.random.RandomState(0).permutation(len(self))[:num_rows]))

    def condensed(self) -> "Sample":
        """Shrinks a large binary sample, by merging rows with the same label and nearly equal scores.

        A merged row has the sum of the weights. Small and multi-class samples are returned unchanged.
        """
        if not self.is_binary or len(self) <= _MAX_UNMERGED_SCORES:
            return self
        odds = self.log_scores[:, 0]
        # Bin the log-odds into narrow cells, numbered from 0. `arcsinh` makes them wider for extreme scores.
        cells = np.floor(np.arcsinh(odds) * _CELLS_PER_UNIT).astype(np.int64)
        cells -= cells.min()
        # Each (cell, label) pair that has any weight becomes one row. A pair's number is 2 * cell + label.
        weight_by_pair = np.bincount(2 * cells + self.labels, self.weights)
        pairs = np.flatnonzero(weight_by_pair)
        pair_cells, pair_labels = np.divmod(pairs, 2)
        # Its score is the weighted mean of the whole cell, over both labels.
        odds_sums = np.bincount(cells, self.weights * odds)[pair_cells]
        mean_odds = odds_sums / np.bincount(cells, self.weights)[pair_cells]
        return Sample(
            mean_odds[:, None], pair_labels, weight_by_pair[pairs], merged_size=self.effective_sample_size
        )


def finite_log_scores(
    values: np.ndarray, from_logits: bool, limits: Limits | None = None, multilabel: bool = False
) -> tuple[np.ndarray, Limits]:
    """Converts predictions to finite values in log space.

    Args:
      values: `[N, K]` predictions or `[N, 1]` binary scores.
      from_logits: whether `values` holds logits.
      limits: the bounds that replace probabilities of 0 and 1. By default they are derived from `values`.
      multilabel: whether each column is a binary score of its own.

    Returns:
      The `[N, 1]` log-odds or `[N, K]` log-probabilities, and the limits that were applied.
    """
    if multilabel:
        cells, limits = finite_log_scores(values.reshape(-1, 1), from_logits, limits)
        return cells.reshape(values.shape), limits
    width = 1 if values.shape[1] <= 2 else values.shape[1]  # Two classes become one log-odds.
    is_large = width > 1 and values.size > _MAX_FLOAT64_VALUES
    logs = np.empty((len(values), width), np.float32 if is_large else np.float64)
    for rows in row_slices(values):
        logs[rows] = to_log_space(
            values[rows].astype(np.promote_types(values.dtype, logs.dtype)), from_logits
        )
    limits = Limits.of(logs, from_logits) if limits is None else limits
    for rows in row_slices(logs):
        logs[rows] = limits.applied(logs[rows], from_logits)
    if width > 1:
        np.maximum(logs, MASKED_LOGIT, out=logs)  # A masked class's -inf becomes finite.
    return logs, limits


def row_weights(logs: np.ndarray, labels: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Returns the `[N]` weights for fitting, given `[N, K]` log-probabilities or else log-odds in `logs`.

    A class is masked if the model ruled it out with a logit of -inf. A row whose true class is masked gets
    the weight 0, as no scaling can fix it.
    """
    counts = np.ones(len(labels)) if weights is None else weights_as_counts(weights.astype(np.float64))
    if logs.shape[1] == 1 or labels.ndim == 2:  # Binary or multi-label: log-odds have no masked classes.
        return counts
    return counts * ~is_masked(logs[np.arange(len(labels)), labels])


def fold_numbers(count: int, groups: np.ndarray | None) -> np.ndarray:
    """Assigns each row to a random fold, with a fixed seed. Rows of one group share a fold."""
    if groups is None:
        return np.random.RandomState(0).permutation(count) % FOLDS
    groups = np.unique(groups, return_inverse=True)[1]
    return fold_numbers(groups.max() + 1, groups=None)[groups]  # Each row gets the fold of its group.
