"""Histograms of reference data, and how far new data has moved from them."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np
from scipy import special

_BINS = 10


@dataclasses.dataclass(frozen=True)
class Histogram:
    """The distribution of one variable.

    Attributes:
      edges: the boundaries between the bins, which are closed on the right.
      shares: each bin's share of the rows, and last the share of missing values.
      rows: the effective number of rows.
    """

    edges: tuple[float, ...]
    shares: tuple[float, ...]
    rows: float

    @classmethod
    def of(cls, values: np.ndarray, weights: np.ndarray | None, rows: float, categories: int = 0) -> Self:
        """Bins `[N]` numbers by their deciles. With `categories`, each index below that has a bin."""
        edges = np.arange(categories - 1) + 0.5
        if not categories and len(known := values[np.isfinite(values)]):
            deciles = np.unique(np.quantile(known, np.arange(1, _BINS) / _BINS, method="lower"))
            edges = deciles + 1e-6 * np.abs(deciles)  # A tied value stays in its bin after rounding.
        empty = cls(tuple(edges.tolist()), (), rows)
        return dataclasses.replace(empty, shares=tuple(empty.shares_of(empty.bins(values), weights).tolist()))

    def bins(self, values: np.ndarray) -> np.ndarray:
        """Returns the bin of each of `[N]` values."""
        index = np.where(np.isnan(values), len(self.edges) + 1, np.searchsorted(self.edges, values))
        return index.astype(np.min_scalar_type(len(self.edges) + 1))

    def shares_of(self, bins: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        """Returns the share of the rows in each bin, given each row's bin."""
        totals = np.bincount(bins, weights, len(self.edges) + 2)
        return totals / totals.sum()


class Change(NamedTuple):
    """How far a distribution has moved, and the p-value of a test that it has not."""

    size: float
    p_value: float


def compare_shares(old: np.ndarray, old_rows: float, new: np.ndarray, new_rows: float) -> Change:
    """Compares two samples' shares of the same bins.

    The size is the population stability index (PSI), less what sampling noise alone would give. The test is
    an exact binomial test of each bin with a Bonferroni correction, which stays valid for rare bins.
    """
    used = (old > 0) | (new > 0)
    before, after = old[used] * old_rows, new[used] * new_rows
    chance = new_rows / (old_rows + new_rows)
    tails = np.minimum(
        special.betainc(after + 1e-300, before + 1, chance),
        special.betainc(before + 1e-300, after + 1, 1 - chance),
    )
    pooled = (before + after) / (old_rows + new_rows)  # One row's worth of it keeps empty bins finite.
    old, new = (before + pooled) / (old_rows + 1), (after + pooled) / (new_rows + 1)
    psi = (new - old) @ np.log(new / old) - (len(old) - 1) * (1 / old_rows + 1 / new_rows)
    return Change(max(float(psi), 0.0), min(float(2 * len(old) * tails.min()), 1.0))
