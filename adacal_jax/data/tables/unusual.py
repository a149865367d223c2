"""Comparing new rows with the training rows, column by column."""

import collections
import warnings
from collections.abc import Sequence

import numpy as np
from scipy import special

from adacal_jax._io.tables.column import Column
from adacal_jax._io.tables.table import texts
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
        self._usual_shares = {feature.column: feature.usual_shares for feature in features}
        self._counts: collections.Counter[tuple[str, str]] = collections.Counter()
        self._examples: dict[tuple[str, str], str] = {}

    def add(self, name: str, column: Column, masks: dict[str, np.ndarray]) -> None:
        """Counts the unusual values in one block of the column `name`, and keeps the first as an example.

        `masks` has an `[N]` mask of the rows for each kind of unusual value, such as "missing" or "unseen".
        """
        for kind, mask in masks.items():
            self._counts[name, kind] += int(mask.sum())
            if kind != "missing" and mask.any() and (name, kind) not in self._examples:
                # The text of the first cell in the mask: `argmax` finds the first True.
                cell = texts(column.cells.slice(int(mask.argmax()), length=1))[0].as_py()
                self._examples[name, kind] = f", such as {cell[:40]!r}"

    def report(self, source: str, num_rows: int, allow: bool) -> None:
        """Warns of each kind of unusual value. Unless `allow`, raises if most of a column is unusual."""
        findings: dict[str, list[str]] = collections.defaultdict(list)
        # By column, summed over the kinds that are reported.
        counts: dict[str, int] = collections.defaultdict(int)
        usual_shares: dict[str, float] = collections.defaultdict(float)
        for (name, kind), count in self._counts.items():
            usual = self._usual_shares[name].get(kind, 0.0)  # Its share of the training rows.
            # Report a kind that was rare in training, or is significantly more common now. The test is a
            # one-sided binomial test: bdtrc(count - 1, n, p) is P(X >= count).
            if count and (
                usual < _RARE_SHARE or special.bdtrc(count - 1, num_rows, usual) < _SIGNIFICANCE_LEVEL
            ):
                in_training = f" ({usual:.0%} were in training)" if usual >= _RARE_SHARE else ""
                example = self._examples.get((name, kind), "")
                findings[name].append(
                    f"{count:,} of {num_rows:,} values are {_WORDS[kind]}{example}{in_training}"
                )
                counts[name] += count
                usual_shares[name] += usual
        lines = {
            name: f"{source}, column {name!r}: {'; '.join(phrases)}." for name, phrases in findings.items()
        }
        for name, line in lines.items():
            # "Most of a column" is halfway from its share in training to all rows.
            error_threshold = num_rows * (1 + usual_shares[name]) / 2
            if not allow and counts[name] >= _MIN_ROWS_TO_STOP and counts[name] > error_threshold:
                raise UserError(
                    f"{line} Check its units and spelling. To predict anyway, pass --allow_unusual "
                    "(allow_unusual=True in Python)."
                )
        for line in lines.values():
            warnings.warn(line, stacklevel=2)
