"""What a calibrator keeps of the rows that it was fitted on, so that new rows can be compared with them."""

import dataclasses
from typing import Self

import numpy as np

from adacal_jax.metrics.noise import effective_size
from adacal_jax.metrics.offline.histograms import Histogram

_MAX_VALUES, _MAX_ROWS = 5_000_000, 250_000


def max_sample_rows(width: int) -> int:
    """Returns how many rows of `width` probabilities are enough to estimate their distribution."""
    return min(_MAX_ROWS, _MAX_VALUES // width)


def sample_indices(count: int, most: int) -> np.ndarray | slice:
    """Returns an index that selects all `count` rows or, if they are over `most`, a fixed-seed sample."""
    if count <= most:
        return slice(None)
    return np.sort(np.random.default_rng(0).choice(count, most, replace=False))


def effective_rows(count: int, weights: np.ndarray | None, groups: np.ndarray | None) -> float:
    """Kish's effective sample size. A group counts as one row, which is the cautious assumption."""
    if groups is not None:
        _, group_numbers = np.unique(groups, return_inverse=True)
        weights = np.bincount(group_numbers, weights)  # Each group's total weight.
    return float(count if weights is None else effective_size(weights))


def positive_or_top_prob(probs: np.ndarray, positive: int) -> np.ndarray:
    """Returns `[N, L]` scores for `[N, L, K]` probabilities: the positive class's, or else the confidence."""
    return probs[..., positive] if probs.shape[-1] == 2 else probs.max(-1)


@dataclasses.dataclass(frozen=True)
class Reference:
    """A summary of the calibrated probabilities of the reference rows. It holds no row.

    Attributes:
      rows: their effective number.
      priors: `[L, K]` the mean probabilities. L is 1, except for multi-label scores, where K is 2.
      scores: L histograms, of the positive class's probability or, with over two classes, the confidence.
      scores_by_class: `[L, K, B]` the shares of those histograms' bins within each class.
      top_classes: the histogram of the predicted class, if there are more than two.
      accuracy: the accuracy that the probabilities imply.
      label_column: the column that held their labels, if they came from a table. `weight_column` and
        `group_column` are likewise.
    """

    rows: float
    priors: tuple[tuple[float, ...], ...]
    scores: tuple[Histogram, ...]
    scores_by_class: tuple[tuple[tuple[float, ...], ...], ...]
    top_classes: Histogram | None
    accuracy: float
    label_column: str | None = None
    weight_column: str | None = None
    group_column: str | None = None

    @classmethod
    def of(
        cls, probs: np.ndarray, positive: int, weights: np.ndarray | None, groups: np.ndarray | None
    ) -> Self:
        """Summarises calibrated probabilities by means and histograms, for drift checks.

        `probs` is `[N, L, K]`: rows, labels (1 unless multi-label) and classes. `weights` and `groups` are
        `[N]`. For each label it keeps a histogram of the scores, and one for each class, with the same bins.
        """
        effective_num_rows = effective_rows(len(probs), weights, groups)
        num_classes = probs.shape[-1]
        weights = np.ones(len(probs)) if weights is None else weights.astype(np.float64)
        histograms, scores_by_class = [], []
        for label, scores in enumerate(positive_or_top_prob(probs, positive).T):
            histogram = Histogram.of(scores, weights, effective_num_rows)
            histograms.append(histogram)
            # `[N, B]` for B bins: a row's weight in the column of its bin, and 0 in the others.
            in_bin = np.eye(len(histogram.shares))[histogram.bins(scores)] * weights[:, None]
            # The true classes are not known here, so a row counts towards each class by its probability.
            mass = probs[:, label].T @ in_bin  # `[K, B]`
            shares = mass / np.maximum(mass.sum(1, keepdims=True), 1e-300)
            scores_by_class.append(tuple(map(tuple, shares.round(6).tolist())))
        priors = np.tensordot(weights / weights.sum(), probs, axes=1)  # The weighted mean over the rows.
        return cls(
            rows=effective_num_rows,
            priors=tuple(map(tuple, np.maximum(priors, 1e-12).tolist())),
            scores=tuple(histograms),
            scores_by_class=tuple(scores_by_class),  # `[L, K, B]`, as nested tuples.
            # With more than two classes, L is 1.
            top_classes=Histogram.of(
                probs[:, 0].argmax(1), weights, effective_num_rows, categories=num_classes
            )
            if num_classes > 2
            else None,
            # If the probabilities are calibrated, the mean confidence is the expected accuracy.
            accuracy=float(np.average(probs.max(-1).mean(1), weights=weights)),
        )
