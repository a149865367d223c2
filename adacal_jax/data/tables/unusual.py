"""Comparing new rows with the training rows, column by column."""

import collections
import warnings
from collections.abc import Sequence

import numpy as np
from scipy import special

from adacal_jax._io.tables.column import Column
from adacal_jax._io.tables.table import as_strings
from adacal_jax.data.tables.features import Feature
from adacal_jax.errors import UserError

_WORDS = {
    "unseen": "unseen categories",
    "missing": "missing",
    "far": "far outside the training range",
    "no_time": "without a time of day, unlike in training",
    "zone": "written with a time zone where training had none, or the reverse",
}
_RARE_SHARE = 0.01  # Where fewer training rows than this were unusual, every new case is reported.
_SIGNIFICANCE_LEVEL = 0.001  # Otherwise, the count must be significantly higher than in training.
_MIN_ROWS_TO_STOP = 3  # One or two rows say little about a whole column.


class UnusualValues:
    """Counts unseen, newly missing and far-out values over the blocks of a table."""

    def __init__(self, features: Sequence[Feature]):
        # A value can be unusual in several ways, or kinds, such as "missing" or "unseen".
        # `[column][kind]`: the share of the training rows that were unusual in that way.
        self._training_shares = {feature.column: feature.usual_shares for feature in features}
        # `[column][kind]`: the number of new rows that are.
        self._counts = {feature.column: collections.Counter[str]() for feature in features}
        # `[column, kind]`: the first such new cell, to quote in the warning.
        self._examples: dict[tuple[str, str], str] = {}

    def add(self, name: str, column: Column, masks: dict[str, np.ndarray]) -> None:
        """Counts the unusual values in one block of the column `name`, and keeps the first as an example.

        `masks` has an `[N]` mask of the rows for each kind of unusual value, such as "missing" or "unseen".
        """
        for kind, mask in masks.items():
            self._counts[name][kind] += int(mask.sum())
            if kind != "missing" and mask.any() and (name, kind) not in self._examples:
                # The text of the first cell in the mask: `argmax` finds the first True.
                cell = as_strings(column.cells.slice(int(mask.argmax()), length=1))[0].as_py()
                self._examples[name, kind] = f", such as {cell[:40]!r}"

    def report(self, source: str, num_rows: int, allow: bool) -> None:
        """Warns of each column with unusual values. Unless `allow`, raises if most of a column is unusual.

        "Most" allows for the share that was unusual in training: if 20% was, the limit is 60%, and not 50%.
        """
        for name in self._counts:
            if not (findings := self._findings(name, num_rows)):
                continue
            line = f"{source}, column {name!r}: {'; '.join(findings.values())}."
            count = sum(self._counts[name][kind] for kind in findings)
            training_share = sum(self._training_shares[name].get(kind, 0.0) for kind in findings)
            if not allow and count >= _MIN_ROWS_TO_STOP and count > num_rows * (1 + training_share) / 2:
                raise UserError(
                    f"{line} Check its units and spelling. To predict anyway, pass --allow_unusual "
                    "(allow_unusual=True in Python)."
                )
            warnings.warn(line, stacklevel=2)

    def _findings(self, name: str, num_rows: int) -> dict[str, str]:
        """Returns a column's warnings by kind, such as `{"missing": "9 of 50 values are missing"}`.

        A kind that occurs is reported if it was rare in training, or is significantly more common now.
        """
        findings = {}
        for kind, count in self._counts[name].items():
            usual = self._training_shares[name].get(kind, 0.0)  # Its share of the training rows.
            # A one-sided binomial test: bdtrc(count - 1, n, p) is P(X >= count).
            if count and (
                usual < _RARE_SHARE or special.bdtrc(count - 1, num_rows, usual) < _SIGNIFICANCE_LEVEL
            ):
                in_training = f" ({usual:.0%} were in training)" if usual >= _RARE_SHARE else ""
                example = self._examples.get((name, kind), "")
                findings[kind] = f"{count:,} of {num_rows:,} values are {_WORDS[kind]}{example}{in_training}"
        return findings
