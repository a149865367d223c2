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
        """Returns the histogram of `[N]` values, whose effective number of rows is `rows`.

        Numbers are binned at their deciles. If `categories` is not 0, the values are the indices of that many
        categories, and each gets its own bin.
        """
        finite = np.isfinite(values)
        if categories or not finite.any():
            edges = np.arange(1, categories) - 0.5  # Between the indices. No edges if `categories` is 0.
        else:
            deciles = np.unique(np.quantile(values[finite], np.arange(1, _BINS) / _BINS, method="lower"))
            # Each decile is a value in the data. Put the edge just above it, so that rounding cannot move
            # that value into the next bin.
            edges = deciles + 1e-6 * np.abs(deciles)
        empty = cls(edges=tuple(edges.tolist()), shares=(), rows=rows)  # Binning needs only the edges.
        shares = empty.shares_of(empty.bins(values), weights)
        return dataclasses.replace(empty, shares=tuple(shares.tolist()))

    def bins(self, values: np.ndarray) -> np.ndarray:
        """Returns the bin of each of `[N]` values, in the smallest dtype that fits. NaN gets the last bin."""
        index = np.where(np.isnan(values), len(self.edges) + 1, np.searchsorted(self.edges, values))
        return index.astype(np.min_scalar_type(len(self.edges) + 1))

    def shares_of(self, bins: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        """Returns the share of the rows in each bin, given each row's bin."""
        totals = np.bincount(bins, weights, minlength=len(self.edges) + 2)  # The last bin is for NaN.
        return totals / totals.sum()


class Change(NamedTuple):
    """How far a distribution has moved, and the p-value of a test that it has not."""

    size: float
    p_value: float


def compare_shares(old: np.ndarray, old_rows: float, new: np.ndarray, new_rows: float) -> Change:
    """Compares two samples' shares of the same bins, given each sample's effective number of rows.

    The effect size is the population stability index (PSI), less what sampling noise would give. The test is
    an exact binomial test of each bin with a Bonferroni correction, which stays valid for rare bins.
    """
    used = (old > 0) | (new > 0)
    old_counts, new_counts = old[used] * old_rows, new[used] * new_rows
    # With no change, a bin's new count is binomial given its total, with this probability.
    new_fraction = new_rows / (old_rows + new_rows)
    # `betainc(a, b + 1, p)` is P(at least a successes in a + b trials). It needs a > 0, hence the 1e-300.
    tail_probs = np.minimum(
        special.betainc(new_counts + 1e-300, old_counts + 1, new_fraction),  # P(at least so many are new)
        special.betainc(old_counts + 1e-300, new_counts + 1, 1 - new_fraction),  # P(at least so many are old)
    )
    p_value = 2 * len(tail_probs) * tail_probs.min()  # Two-sided, and corrected for the number of bins.

    # Add one row to each sample, spread like the pooled rows, so that an empty bin has a finite logarithm.
    pooled = (old_counts + new_counts) / (old_rows + new_rows)
    old_shares, new_shares = (old_counts + pooled) / (old_rows + 1), (new_counts + pooled) / (new_rows + 1)
    psi_from_noise = (len(pooled) - 1) * (1 / old_rows + 1 / new_rows)  # The expected PSI with no change.
    psi = (new_shares - old_shares) @ np.log(new_shares / old_shares) - psi_from_noise
    return Change(size=max(float(psi), 0.0), p_value=min(float(p_value), 1.0))
