"""Batching padded inputs by length, in a few shapes, since each shape is compiled once."""

from collections.abc import Iterator

import numpy as np

# Compiling a train step takes about ten times as long as compiling inference, so it gets fewer lengths.
_TRAINING_LENGTHS = np.array([16, 24, *(32 << k for k in range(12))])
_INFERENCE_LENGTHS = np.sort([base << k for base in (12, 16) for k in range(13)])
_BATCH_TOKENS = 2048
_SORTED_BATCHES = 16


def _padded(length: int, choices: np.ndarray) -> int:
    return int(choices[np.searchsorted(choices, length)])


def training_length(lengths: np.ndarray) -> int:
    """Returns the length to pad a training batch with these lengths to."""
    return _padded(lengths.max(), _TRAINING_LENGTHS)


def grouped_batches(batches: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Regroups `[steps, B]` shuffled rows, so that a batch's lengths are alike but batches stay random."""
    rows = batches.ravel()
    window = np.arange(len(rows)) // (_SORTED_BATCHES * batches.shape[1])
    grouped = rows[np.lexsort((lengths[rows], window))].reshape(batches.shape)
    return grouped[np.argsort(batches[:, 0])]  # The first rows are a random order.


def inference_batches(lengths: np.ndarray, multiple: int) -> Iterator[tuple[np.ndarray, int, int]]:
    """Yields each batch's rows, longest first, with its padded size and length.

    A batch has about `_BATCH_TOKENS` tokens for each of `multiple` devices, and less if there are few rows.
    """
    order = np.argsort(-lengths, kind="stable")
    few = 1 << (len(order) - 1).bit_length()
    while len(order):
        length = _padded(lengths[order[0]], _INFERENCE_LENGTHS)
        size = multiple * max(1, min(few, _BATCH_TOKENS // length))
        yield order[:size], size, length
        order = order[size:]
