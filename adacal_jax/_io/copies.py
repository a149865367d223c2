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
    """Returns, for each row of `[N, D]` features, the index of the first row that it duplicates, or its own.

    Equal rows count as duplicates only if there are far more of them than by chance: with three yes/no
    columns, say, unrelated rows are often equal. Shuffling each column on its own estimates the chance count.
    """
    first_equal_row = first_copies(x)
    if not (num_repeats := count_copies(first_equal_row)):
        return first_equal_row
    by_chance = count_copies(first_copies(np.random.default_rng(0).permuted(x, axis=0)))
    # Twice the count by chance, plus three standard deviations of a Poisson count.
    is_beyond_chance = num_repeats > 2 * by_chance + 3 * by_chance**0.5
    return first_equal_row if is_beyond_chance else np.arange(len(x))
