"""Flagging inputs that are unlike the training data, by the distance to the nearest training example."""

import dataclasses
import functools
import math

import numpy as np

from adacal_jax.metrics.inputs import EitherArray

MAX_STORED = 4096  # Training examples, at one byte a feature.
MAX_HELD_OUT = 4096
_BLOCK_ROWS = 2048


@dataclasses.dataclass(frozen=True, eq=False)
class Familiarity:
    """A sample of the training features, and the distance from them beyond which an input is flagged.

    Attributes:
      directions: `[M, D]` the features, each row scaled to fill the range of int8.
      threshold: a quantile of `distances` on held-out rows.
      rate: the share of familiar inputs that exceed it.
    """

    directions: np.ndarray
    threshold: float
    rate: float

    @functools.cached_property
    def _unit_directions(self) -> np.ndarray:
        return _unit_rows(self.directions.astype(np.float32)).T  # `[D, M]`.

    def similarities(self, features: EitherArray) -> EitherArray:
        """Returns the `[N, M]` cosine similarities to the stored examples. It works under `jax.jit`."""
        return _unit_rows(features) @ self._unit_directions

    def distances(
        self, features: np.ndarray, groups: tuple[np.ndarray, np.ndarray] | None = None
    ) -> np.ndarray:
        """Returns each row's cosine distance to its nearest stored example.

        Args:
          features: `[N, D]`.
          groups: the group IDs of the stored rows and of these. A row is not compared with its own group.
        """
        distances = []
        for start in range(0, len(features), _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            similarities = self.similarities(features[rows])
            if groups is not None:
                stored_groups, row_groups = groups
                similarities[row_groups[rows, None] == stored_groups] = -1  # The lowest possible cosine.
            distances.append(1 - similarities.max(1))
        return np.concatenate(distances)

    def is_unfamiliar(self, features: EitherArray) -> EitherArray:
        """Flags the rows whose cosine distance to the nearest training example exceeds the threshold."""
        if isinstance(features, np.ndarray):  # In blocks, to limit memory.
            distances = self.distances(features)
        else:  # The same as `self.distances`, which takes only NumPy arrays, but this works under `jax.jit`.
            distances = 1 - self.similarities(features).max(1)
        return distances > self.threshold + 1e-5  # Rounding alone must not flag a row.


def _unit_rows(vectors: EitherArray) -> EitherArray:
    xp = vectors.__array_namespace__()  # NumPy or jax.numpy.
    return vectors / xp.maximum(xp.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)


def fit_familiarity(
    stored: np.ndarray, held_out: np.ndarray, rate: float, groups: tuple[np.ndarray, np.ndarray] | None = None
) -> Familiarity:
    """Fits a check that flags an input if its cosine distance to the nearest training example is too large.

    Args:
      stored: `[M, D]` features of the training examples to keep.
      held_out: `[N, D]` features of familiar inputs. A conformal quantile of their distances is the limit.
      rate: the share of familiar inputs to flag. If N is too small for it, the largest distance is used.
      groups: the group IDs of `stored` and of `held_out`. A row is not compared with its own group.
    """
    row_max = np.maximum(np.abs(stored).max(1, keepdims=True), 1e-30)
    quantised = np.rint(127 * stored / row_max).astype(np.int8)  # A cosine ignores each row's scale.
    unfitted = Familiarity(quantised, threshold=math.inf, rate=rate)
    distances = np.sort(unfitted.distances(held_out, groups))
    # A new familiar input exceeds the k-th largest of N distances with probability k / (N + 1). So the
    # lowest rate that N rows can give is 1 / (N + 1).
    rank_from_top = max(math.floor(rate * (len(distances) + 1)), 1)
    return dataclasses.replace(
        unfitted, threshold=float(distances[-rank_from_top]), rate=max(rate, 1 / (len(distances) + 1))
    )
