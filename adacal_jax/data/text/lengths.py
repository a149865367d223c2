"""Batching padded inputs by length, in a few shapes, since each shape is compiled once."""

from collections.abc import Iterator

import numpy as np

# Compiling a train step takes about ten times as long as compiling inference, so it gets fewer lengths.
_TRAINING_LENGTHS = np.array([16, 24, *(32 << k for k in range(12))])
_INFERENCE_LENGTHS = np.sort([base << k for base in (12, 16) for k in range(13)])
_BATCH_TOKENS = 2048
_SORTED_BATCHES = 16


def _round_up(length: int, sorted_lengths: np.ndarray) -> int:
    return int(sorted_lengths[np.searchsorted(sorted_lengths, length)])


def training_length(lengths: np.ndarray) -> int:
    """Returns the length to pad a training batch with these lengths to."""
    return _round_up(lengths.max(), _TRAINING_LENGTHS)


def grouped_batches(batches: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Regroups `[steps, B]` shuffled row indices into random batches of rows with similar `lengths`."""
    rows = batches.ravel()
    # Sort by length only within each window of `_SORTED_BATCHES` batches.
    window = np.arange(len(rows)) // (_SORTED_BATCHES * batches.shape[1])
    by_window_then_length = np.lexsort((lengths[rows], window))
    grouped = rows[by_window_then_length].reshape(batches.shape)
    # Shuffle the batches. The first column of `batches` is random, so its argsort is a random permutation.
    return grouped[np.argsort(batches[:, 0])]


def inference_batches(lengths: np.ndarray, num_devices: int) -> Iterator[tuple[np.ndarray, int, int]]:
    """Batches rows by their `lengths`, longest first.

    A batch has about `_BATCH_TOKENS` tokens for each device, so the shorter its rows, the more it holds. Its
    length and number of rows are rounded up to a few fixed values, which limits recompilation.

    Yields:
      A batch's row indices, the number of rows to pad it to, and the length to pad each row to.
    """
    remaining = np.argsort(-lengths, kind="stable")
    # Avoid padding a few rows to a huge batch. The cap is their number, rounded up to a power of 2.
    max_rows = 2 ** (len(remaining) - 1).bit_length()
    while len(remaining):
        length = _round_up(lengths[remaining[0]], _INFERENCE_LENGTHS)
        batch_size = num_devices * max(1, min(max_rows, _BATCH_TOKENS // length))
        yield remaining[:batch_size], batch_size, length
        remaining = remaining[batch_size:]
