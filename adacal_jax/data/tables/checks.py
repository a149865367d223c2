"""Checks on a training table for mistakes that would give plausible but wrong test metrics."""

import warnings
from collections.abc import Sequence

import numpy as np

from adacal_jax._io.cells import is_missing_or_dash, is_number, parse_number
from adacal_jax._io.tables.contents import Contents
from adacal_jax._io.tables.names import is_named_like
from adacal_jax._io.tables.table import factorize, listed
from adacal_jax.data.dataset import Splits
from adacal_jax.data.tables.encoder import TableEncoder

_AMBIGUOUS_TARGET_NAMES = "class|y|true|actual|observed|obs|gt"  # A feature can be named so too.
_OUTCOME_NAMES = (
    "(is_|has_)?(surviv(ed|al)|died|dead|alive|churn(ed)?|exited|attrition|default(ed)?|fraud|spam|click(ed)?"
    "|converted|purchased|approved|readmitted|diagnosis|result|response|status)"
)
_MAX_NUMBERED_CLASSES = 12
_MIN_LABEL_CHANGES = 30  # With fewer expected by chance, a leak cannot be told from luck.
_MAX_ROWS = 100_000


def _is_binary(contents: Contents, column: int) -> bool:
    cells, _ = factorize(contents.cells[column])
    return sum(not is_missing_or_dash(cell) for cell in cells) == 2


def refuse_doubtful_target(contents: Contents, label_index: int) -> None:
    """Raises if the guessed label column has an ambiguous name, and another column could be the label.

    For example, the Titanic table has a feature named `class`, and its label is `survived`.
    """
    header = contents.table.header
    if not is_named_like(header[label_index], _AMBIGUOUS_TARGET_NAMES):
        return
    # The other candidates are columns named like an outcome, such as "survived" or "churn".
    rivals = [name for name in header if is_named_like(name, _OUTCOME_NAMES)]
    # A label is usually the first or last column. If the guess is neither, a binary column there is a rival.
    if not rivals and 0 < label_index < len(header) - 1:
        rivals = [header[column] for column in (0, len(header) - 1) if _is_binary(contents, column)]
    if rivals:
        raise contents.table.error_listing_columns(
            f"Choose the one to predict, {listed([header[label_index], *rivals])}, with --label_column."
        )


def warn_of_quantity_target(name: str, classes: Sequence[str]) -> None:
    """Warns if the classes are many numbers that do not simply count from 0 or 1, as ages would be."""
    if len(classes) > _MAX_NUMBERED_CLASSES and all(map(is_number, classes)):
        values = np.sort([parse_number(label) for label in classes])
        if values[0] not in (0, 1) or (np.diff(values) != 1).any():
            warnings.warn(
                f"The target {name!r} looks like a quantity: it has {len(classes)} values from {values[0]:g} "
                f"to {values[-1]:g}. Each is treated as a class of its own. If that is wrong, set "
                "--label_column.",
                stacklevel=2,
            )


def warn_of_leaks(encoder: TableEncoder, splits: Splits) -> None:
    """Warns of a column that alone predicts the label.

    It sorts the rows by each column, and counts how often the label changes from one row to the next. A
    column that leaks the label gives under 5% of the changes that a random order would.
    """
    rows = np.random.default_rng(0).permutation(len(splits.train.y))[:_MAX_ROWS]  # Shuffled, to break ties.
    x, labels = np.asarray(splits.train.x)[rows], splits.train.y[rows]
    # In a random order, neighbours differ with probability 1 - sum(p**2), the Gini impurity.
    changes_by_chance = len(labels) * (1 - np.square(np.bincount(labels) / len(labels)).sum())
    if changes_by_chance < _MIN_LABEL_CHANGES:
        return
    # A table column is encoded as `feature.width` adjacent columns of `x`. Split `x` into those blocks.
    boundaries = np.cumsum([feature.width for feature in encoder.features])[:-1]
    for feature, values in zip(encoder.features, np.split(x, boundaries, axis=1), strict=True):
        order = np.lexsort(values.T[::-1])  # By the column's first feature, then its second, and so on.
        changes = np.count_nonzero(np.diff(labels[order]))
        # Even a perfect predictor has about one change per class.
        if changes - len(splits.class_names) < 0.05 * changes_by_chance:
            warnings.warn(
                f"The column {feature.column!r} alone predicts the label almost perfectly. If it would not "
                "be known at prediction time, it is a leak: leave it out with --ignore_columns.",
                stacklevel=2,
            )
