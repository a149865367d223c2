"""The per-row and per-class statistics that the metrics need, from one pass over `[N, K]` predictions."""

import dataclasses

import numpy as np

from adacal_jax.metrics.bins import BinSums, equal_width_index
from adacal_jax.metrics.log_space import column_major_if_narrow, row_slices
from adacal_jax.metrics.offline.outcomes import Outcomes
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.metrics.scores import PROBABILITY_FLOOR

CLASS_BINS = 100


@dataclasses.dataclass(frozen=True, eq=False)
class RowScores:
    """The statistics that `score_rows` computes. For top-1-only data, only `top_label` is set.

    Attributes:
      top_label: each row's top-1 confidence, and whether the prediction is correct.
      predicted: each row's top class.
      losses: each row's `nll` and `brier`.
      cells: sums per class and probability bin, `[K, 100]`, for classwise ECE.
      spread: each class's weighted sum of p (1 - p), `[K]`, from which the variance of its count follows.
    """

    top_label: Outcomes
    predicted: np.ndarray | None = None
    losses: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    cells: BinSums | None = None
    spread: np.ndarray | None = None


def _cell_of(classes: np.ndarray, probs: np.ndarray) -> np.ndarray:
    """Returns the flat index of each pair of a class and the bin of its probability."""
    return np.asarray(classes, np.intp) * CLASS_BINS + equal_width_index(probs.astype(np.float32), CLASS_BINS)


def _probs_and_nll(
    values: np.ndarray, labels: np.ndarray, from_logits: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the probabilities and each row's NLL."""
    values = column_major_if_narrow(values)
    at_label = np.arange(len(labels)), labels  # Indexes each row's true class.
    if not from_logits:
        return values, -np.log(np.maximum(values[at_label], PROBABILITY_FLOOR), dtype=np.float64)
    # A softmax in place: `probs` holds the logits less each row's maximum, then their exponentials, and
    # then the probabilities.
    probs = values - values.max(1, keepdims=True)
    true_logit = probs[at_label]
    total = np.exp(probs, out=probs).sum(1)
    probs /= total[:, None]
    return probs, np.log(total, dtype=np.float64) - true_logit


def _sum_by_cell(
    cells: np.ndarray, values: np.ndarray, num_classes: int, class_totals: np.ndarray | float | None = None
) -> np.ndarray:
    """Sums `values` into `[K, CLASS_BINS]`, given the cell `class * CLASS_BINS + bin` of each.

    `class_totals` is each class's sum over all its bins. If it is given, the caller may leave out the values
    of the first bin, which is set to the total less the other bins.
    """
    sums = np.bincount(cells, values, num_classes * CLASS_BINS).reshape(num_classes, -1).astype(np.float64)
    if class_totals is not None:
        sums[:, 0] = np.maximum(class_totals - sums[:, 1:].sum(1), 0)
    return sums


def score_rows(rows: Rows, from_logits: bool, num_bins: int) -> RowScores:
    """Computes each row's confidence, NLL and Brier score, and the sums for classwise ECE, in one pass.

    The `[N, K]` predictions are read a block of rows at a time. Classwise ECE needs sums for each class and
    bin of its probability. Such a pair is a "cell", and has the flat index `class * CLASS_BINS + bin`.
    """
    num_rows, num_classes = rows.values.shape
    weights = rows.row_weights
    confidence, true_prob, nll, sum_of_squares = np.empty((4, num_rows))
    class_mass, class_variance = np.zeros((2, num_classes))  # Weighted sums of p and of p (1 - p).
    block_entries = []  # For each block: the cell, weight and weight * p of every p above the first bin.
    for block in row_slices(rows.values):
        labels, block_weights = rows.labels[block], weights[block]
        probs, nll[block] = _probs_and_nll(rows.values[block], labels, from_logits)
        confidence[block] = probs.max(1)
        true_prob[block] = probs[np.arange(len(labels)), labels]
        squared = probs**2
        sum_of_squares[block] = squared.sum(1)
        class_mass += block_weights.astype(probs.dtype) @ probs
        class_variance += block_weights.astype(probs.dtype) @ (probs - squared)
        # With many classes nearly all probabilities are in the first bin, so only the others are listed.
        # `_sum_by_cell` recovers the first bin's sums from the class totals.
        row, column = np.nonzero(probs > np.float32(1 / CLASS_BINS))
        large_probs, their_weights = probs[row, column], block_weights[row]
        block_entries.append((_cell_of(column, large_probs), their_weights, their_weights * large_probs))
    # Join each of the three arrays across the blocks.
    entry_cells, entry_weights, entry_masses = map(np.concatenate, zip(*block_entries, strict=True))

    # Each row is a hit in one cell: that of its true class and that class's probability.
    hits = _sum_by_cell(_cell_of(rows.labels, true_prob), weights, num_classes)
    cell_sums = BinSums(
        size=_sum_by_cell(entry_cells, entry_weights, num_classes, class_totals=weights.sum()),
        hits=hits,
        excess=_sum_by_cell(entry_cells, entry_masses, num_classes, class_totals=class_mass) - hits,
    )
    predicted = rows.values.argmax(1)
    top = Outcomes(confidence.clip(0, 1), predicted == rows.labels, num_bins, rows.weights, rows.groups)
    brier = sum_of_squares - 2 * true_prob + 1  # sum((p - one_hot)^2), expanded.
    return RowScores(
        top, predicted, losses={"nll": nll, "brier": brier}, cells=cell_sums, spread=class_variance
    )
