"""Calibrated probabilities of new rows, as a stream of blocks."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from adacal_jax._io.tables.table import Block, TableReader
from adacal_jax.posthoc import Calibrator


class Answer(NamedTuple):
    """A block of rows.

    Attributes:
      rows: the input's own columns, and their line numbers.
      probs: `[N, K]` calibrated probabilities, or `[N, 1]` for a binary score.
      unfamiliar: for a run, whether each input is unlike its training data.
    """

    rows: Block
    probs: np.ndarray
    unfamiliar: np.ndarray | None = None

    def added_columns(self, calibrator: Calibrator) -> dict[str, np.ndarray]:
        """Returns the probabilities by name; then, where they apply, `decision`, `refer` and `unfamiliar`."""
        columns = dict(zip(calibrator.output_columns(self.probs.shape[1]), self.probs.T, strict=True))
        if calibrator.rule is not None:
            # Class indices and a mask, each `[N]`. If multi-label they are `[N, L]`, and class 1 is present.
            classes, refer = map(np.asarray, calibrator.rule.choose(self.probs, self.unfamiliar))
            names = np.array(calibrator.class_names, object)
            if calibrator.multilabel:  # A row's decision lists its labels, as in "cat|dog".
                assigned = np.array(["|".join(names[row == 1]) for row in classes], object)
                columns |= {"decision": assigned, "refer": refer.any(1)}
            else:
                columns |= {"decision": names[classes], "refer": refer}
        return columns if self.unfamiliar is None else columns | {"unfamiliar": self.unfamiliar}


class Answers(NamedTuple):
    """All the rows of an input.

    Attributes:
      table: describes the input's columns. Read its rows through `blocks`.
      score_columns: the names of those that hold the predictions.
      blocks: the rows. They can be read once.
      notes: returns what the user should know of how they were read. Exhaust `blocks` first.
    """

    table: TableReader
    score_columns: list[str]
    blocks: Iterator[Answer]
    notes: Callable[[], list[str]]
