"""Calibrated probabilities of new rows, as a stream of blocks."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa


class Answer(NamedTuple):
    """A block of rows.

    Attributes:
      columns: the input's columns.
      probs: `[N, K]` calibrated probabilities, or `[N, 1]` for a binary score.
      lines: each row's line number in a table of predictions.
      unfamiliar: for a run, whether each input is unlike its training data.
    """

    columns: list[pa.Array]
    probs: np.ndarray
    lines: np.ndarray | None = None
    unfamiliar: np.ndarray | None = None


class Answers(NamedTuple):
    """All the rows of an input.

    Attributes:
      header: the names of the input's columns.
      width: the number of columns of `Answer.probs`.
      blocks: the rows. They can be read once.
      notes: returns what the user should know of how they were read. Exhaust `blocks` first.
    """

    header: list[str]
    width: int
    blocks: Iterator[Answer]
    notes: Callable[[], list[str]]
    flags_unfamiliar: bool = False
