"""Calibrated probabilities of new rows, as a stream of blocks."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from adacal_jax._io.tables.contents import Contents
from adacal_jax._io.tables.table import TableReader
from adacal_jax.posthoc import Calibrator


class Answer(NamedTuple):
    """A block of rows.

    Attributes:
      columns: the input's columns.
      probs: `[N, K]` calibrated probabilities, or `[N, 1]` for a binary score.
      lines: each row's line number in the file, or else its position.
      unfamiliar: for a run, whether each input is unlike its training data.
    """

    columns: list[pa.Array]
    probs: np.ndarray
    lines: np.ndarray
    unfamiliar: np.ndarray | None = None

    def contents(self, table: TableReader) -> Contents:
        """Returns the input's columns in the form that parses them, as weights for example."""
        return Contents(table, self.lines, values=self.probs, cells=dict(enumerate(self.columns)))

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
      header: the names of the input's columns.
      score_columns: those of them that hold the predictions.
      blocks: the rows. They can be read once.
      notes: returns what the user should know of how they were read. Exhaust `blocks` first.
    """

    header: list[str]
    score_columns: list[str]
    blocks: Iterator[Answer]
    notes: Callable[[], list[str]]
