"""The per-row and per-class statistics that the metrics need, from one pass over `[N, K]` predictions."""

import dataclasses

import numpy as np

from adacal_jax.metrics.bins import BinSums
from adacal_jax.metrics.log_space import blocks
from adacal_jax.metrics.offline.outcomes import Outcomes
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.metrics.scores import PROBABILITY_FLOOR

CLASS_BINS = 100
_EDGES = (np.arange(CLASS_BINS + 1) / CLASS_BINS).astype(np.float32)


@dataclasses.dataclass(frozen=True, eq=False)
class RowScores:
    """The statistics that `score_rows` computes. For top-1-only data, only `top` is set.

    Attributes:
      top: each row's top-1 confidence, and whether the prediction is correct.
      predicted: each row's top class.
      losses: each row's `nll` and `brier`.
      cells: sums per class and probability bin, `[K, 100]`, for classwise ECE.
      spread: each class's weighted sum of p (1 - p), `[K]`.
    """

    top: Outcomes
    predicted: np.ndarray | None = None
    losses: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    cells: BinSums | None = None
    spread: np.ndarray | None = None


def _class_bin(probs: np.ndarray) -> np.ndarray:
    probs = probs.astype(np.float32)
    nearest = np.minimum((probs * CLASS_BINS + 0.5).astype(np.intp), CLASS_BINS)
    return np.clip(nearest - (probs <= _EDGES[nearest]), 0, CLASS_BINS - 1)


def _probabilities(
    values: np.ndarray, labels: np.ndarray, from_logits: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the probabilities and each row's NLL.

    With few classes the array is made column-major, in which layout NumPy reduces it much faster.
    """
    values = np.asfortranarray(values, np.float64) if values.shape[1] < 32 else values
    at_label = np.arange(len(labels)), labels
    if not from_logits:
        return values, -np.log(np.maximum(values[at_label], PROBABILITY_FLOOR), dtype=np.float64)
    probs = values - values.max(1, keepdims=True)
    true_logit = probs[at_label]
    total = np.exp(probs, out=probs).sum(1)
    probs /= total[:, None]
    return probs, np.log(total, dtype=np.float64) - true_logit


def score_rows(rows: Rows, from_logits: bool, num_bins: int) -> RowScores:
    """Scores `[N, K]` predictions in one pass, a block of rows at a time."""
    count, classes = rows.values.shape
    weights = np.ones(count) if rows.weights is None else rows.weights
    confidence, true_prob, nll, squares = np.empty((4, count))
    mass, spread, block_entries = np.zeros(classes), np.zeros(classes), []
    for block in blocks(rows.values):
        labels, block_weights = rows.labels[block], weights[block]
        probs, nll[block] = _probabilities(rows.values[block], labels, from_logits)
        confidence[block] = probs.max(1)
        true_prob[block] = probs[np.arange(len(labels)), labels]
        squared = probs**2
        squares[block] = squared.sum(1)
        mass += block_weights.astype(probs.dtype) @ probs
        spread += block_weights.astype(probs.dtype) @ (probs - squared)
        row, column = np.nonzero(probs > _EDGES[1])  # With many classes nearly all are in the first bin.
        large = probs[row, column]
        block_entries.append(
            (column * CLASS_BINS + _class_bin(large), block_weights[row], block_weights[row] * large)
        )
    cells, sizes, masses = map(np.concatenate, zip(*block_entries, strict=True))

    def by_cell(
        cells: np.ndarray, values: np.ndarray, totals: np.ndarray | float | None = None
    ) -> np.ndarray:
        sums = np.bincount(cells, values, classes * CLASS_BINS).reshape(classes, -1).astype(np.float64)
        if totals is not None:
            sums[:, 0] = np.maximum(totals - sums[:, 1:].sum(1), 0)
        return sums

    hits = by_cell(rows.labels.astype(np.intp) * CLASS_BINS + _class_bin(true_prob), weights)
    sums = BinSums(by_cell(cells, sizes, weights.sum()), hits, by_cell(cells, masses, mass) - hits)
    predicted = rows.values.argmax(1)
    top = Outcomes(confidence.clip(0, 1), predicted == rows.labels, num_bins, rows.weights, rows.groups)
    return RowScores(top, predicted, {"nll": nll, "brier": squares - 2 * true_prob + 1}, sums, spread)
