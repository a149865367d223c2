"""Finding rows that are copies of each other, which must not be on both sides of a split."""

from collections.abc import Iterable

import numpy as np


def first_copies(rows: Iterable[np.ndarray]) -> np.ndarray:
    """Returns, for each row, the index of the first row that equals it: rows a, b, a give [0, 1, 0]."""
    hashes = np.fromiter((hash(row.tobytes()) for row in rows), np.int64)
    _, first_row_of_hash, hash_of_row = np.unique(hashes, return_index=True, return_inverse=True)
    return first_row_of_hash[hash_of_row]


def count_copies(firsts: np.ndarray) -> int:
    """Returns how many rows repeat an earlier one, given their `first_copies`."""
    return int(np.count_nonzero(firsts != np.arange(len(firsts))))


def table_copies(x: np.ndarray) -> np.ndarray:
    """Like `first_copies` for `[N, D]` features, except that repeats which chance explains are not copies.

    A table with few distinct rows has repeats in new data too. Shuffling each column shows how many.
    """
    firsts = first_copies(x)
    if not (num_repeats := count_copies(firsts)):
        return firsts
    by_chance = count_copies(first_copies(np.random.default_rng(0).permuted(x, axis=0)))
    # Twice the count by chance, plus three standard deviations of a Poisson count.
    is_beyond_chance = num_repeats > 2 * by_chance + 3 * by_chance**0.5
    return firsts if is_beyond_chance else np.arange(len(x))  # Otherwise each row is its own first copy.
