"""Multi-label predictions: a score and a 0/1 label for each tag."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from adacal_jax._io.cells import canonical, is_number, key
from adacal_jax._io.tables.table import TableReader, listed
from adacal_jax.errors import UserError
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.predictions.labels import Labels, usual_pair
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.predictions.reading import ReadOptions
from adacal_jax.predictions.tasks import MultiLabel, numbered_classes
from adacal_jax.predictions.values import Place, checked_cells

_SCORE = "(?:y_)?(?:p|pr|probs?|proba|probability|scores?|pred|predicted|prediction|logits?|conf|confidence)"
_LABEL = "(?:y_)?(?:y|labels?|true|truth|target|actual|gold|gt)"
_SEPARATOR = r"(?:[\W_]+|(?<=[a-z])(?=\d))"


def _tag(name: str, affix: str) -> str | None:
    """Returns the `cat` of `score_cat` or `cat_score`, or None if the name lacks the affix."""
    match = re.fullmatch(rf"{affix}{_SEPARATOR}(.+)|(.+?)[\W_]+{affix}", name, re.IGNORECASE)
    return match and (match[1] or match[2])


def label_column_of(tag: str, header: Sequence[str]) -> str | None:
    """Returns the one column that is named as a tag's label, such as `label_cat` or `cat`, or None."""
    matches = [name for name in header if key(_tag(name, _LABEL) or name) == key(tag)]
    return matches[0] if len(matches) == 1 else None


def tag_columns(table: TableReader) -> dict[str, tuple[int, int | None]]:
    """Returns each tag's score column and label column, paired by name. The label is None if it has none."""
    scores: dict[str, tuple[int, bool]] = {}
    labels: dict[str, int] = {}
    for column, name in enumerate(table.header):
        cells = [row[column] for row in table.sample if row[column].strip()]
        tag = _tag(name, _SCORE)
        if tag is None and cells and usual_pair(cells):
            labels[key(_tag(name, _LABEL) or name)] = column
        elif tag is not None or (cells and all(map(is_number, cells))):
            scores.setdefault(tag or name, (column, tag is not None))
    return {
        tag: (column, labels.get(key(tag)))
        for tag, (column, is_named_as_score) in scores.items()
        if is_named_as_score or key(tag) in labels
    }


def looks_multilabel(table: TableReader) -> bool:
    """Whether the table has a score and a label column for several tags, and its labels are not one-hot."""
    labels = [label for _, label in tag_columns(table).values() if label is not None]
    positives = [
        sum(usual_pair([row[k]])[1:] == (canonical(row[k]).casefold(),) for k in labels)
        for row in table.sample
    ]
    return len(labels) > 1 and set(positives) != {1}


def find_tags(table: TableReader, reading: ReadOptions) -> tuple[list[str], list[int], list[int]]:
    """Returns the tags, their score columns and their label columns: from the flags, or else by name."""
    if reading.class_columns and reading.label_columns:
        scores = [table.column(name, "--class_columns") for name in reading.class_columns]
        labels = [table.column(name, "--label_columns") for name in reading.label_columns]
        if len(scores) != len(labels):
            raise table.fail("--label_columns needs as many --class_columns, in the same order.")
        return [_tag(table.header[k], _SCORE) or table.header[k] for k in scores], scores, labels
    ignored = {table.column(name, "--ignore_columns") for name in reading.ignore_columns or ()}
    pairs = {tag: pair for tag, pair in tag_columns(table).items() if ignored.isdisjoint(pair)}
    unpaired = [table.header[score] for score, label in pairs.values() if label is None]
    if unpaired or len(pairs) < 2 or reading.class_columns or reading.label_columns:
        raise table.fail(
            (f"No label column matches {listed(unpaired)}. " if unpaired else "")
            + "--multilabel needs a pair of columns for each tag, such as score_cat and label_cat. "
            "Otherwise list them, in the same order, with both --class_columns and --label_columns."
        )
    return (
        list(pairs),
        [score for score, _ in pairs.values()],
        [label for _, label in pairs.values() if label is not None],
    )


def assemble_multilabel(
    source: str,
    values: np.ndarray,
    labels: np.ndarray,
    logits: bool,
    places: tuple[Place, Callable[[int, int], str]],
    names: Sequence[str],
    reading: ReadOptions,
) -> Predictions:
    """Validates `[N, L]` scores and labels. `places` locate a score and a label in the file."""
    if (
        reading.ignore_label
        or reading.rename_labels
        or reading.positive_label
        or reading.first_label is not None
    ):
        raise UserError(
            "--ignore_label, --rename_labels, --positive_label and --first_label do not apply to "
            "--multilabel."
        )
    count = values.shape[1]
    task = MultiLabel(tuple(reading.class_names or names) or numbered_classes(count))
    if len(set(task.class_names)) != count:
        raise UserError(
            f"There are {len(set(task.class_names))} distinct names for the {count} labels of {source}."
        )
    values, notes = checked_cells(values, logits, places[0])
    indicators = task.encode_labels(
        Labels.of_array(labels.ravel(), lambda cell: places[1](*divmod(cell, count)))
    )
    return Predictions(source, task, Rows(values, indicators), logits, notes=tuple(notes))
