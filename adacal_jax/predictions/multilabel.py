"""Multi-label predictions: a score and a 0/1 label for each tag."""

import collections
import re
from collections.abc import Callable, Collection, Sequence

import numpy as np

from adacal_jax._io.cells import canonical, is_number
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
_MARKS = r"[\s_.:/|-]+"  # Not + or #, which tell c++ from c#.
_SEPARATOR = rf"(?:{_MARKS}|[(\[]|(?<=[a-z])(?=\d))"


def _tag(name: str, affix: str) -> str | None:
    """Returns the `cat` of `score_cat` or `cat_score`, or None if the name lacks the affix."""
    match = re.fullmatch(rf"{affix}{_SEPARATOR}(.+)|(.+?){_MARKS}{affix}", name, re.IGNORECASE)
    return match and (match[1] or match[2])


def _label_columns(tag: str, header: Sequence[str]) -> list[int]:
    """Returns the columns named as a tag's label. Separators are ignored only if none matches with them."""
    tags = [_tag(name, _LABEL) or name for name in header]
    exact = [k for k, name in enumerate(tags) if name.casefold() == tag.casefold()]
    return exact or [k for k, name in enumerate(tags) if _spaced(name) == _spaced(tag)]


def _spaced(name: str) -> str:
    return re.sub(r"[\s_.-]+", " ", name.casefold()).strip()


def label_column_of(tag: str, header: Sequence[str]) -> str | None:
    """Returns the one column that is named as a tag's label, such as `label_cat` or `cat`, or None."""
    matches = _label_columns(tag, header)
    return header[matches[0]] if len(matches) == 1 else None


def tag_columns(table: TableReader, ignored: Collection[int] = ()) -> dict[str, tuple[list[int], list[int]]]:
    """Returns each tag's candidates for its score column and for its label column, paired by name."""
    scores: dict[str, list[int]] = collections.defaultdict(list)
    label_names, hard = [""] * len(table.header), set()
    for column, name in enumerate(table.header):
        cells = [row[column] for row in table.sample if row[column].strip()]
        tag = _tag(name, _SCORE)
        hard |= {column} if cells and usual_pair(cells) else set()
        if tag is None and column in hard:
            label_names[column] = name
        elif tag is not None or (cells and all(map(is_number, cells))):
            scores[tag or name].append(column)
    pairs = {}
    for tag, columns in scores.items():
        labels, kept = _label_columns(tag, label_names), [k for k in columns if k not in ignored]
        is_tag = labels or any(_tag(table.header[k], _SCORE) for k in columns)
        kept_labels = [k for k in labels if k not in ignored]
        if is_tag and kept and (kept_labels or not labels):
            # A column of 0/1 predictions gives way to one of probabilities.
            pairs[tag] = [k for k in kept if k not in hard] or kept, kept_labels
    return pairs


def looks_multilabel(table: TableReader) -> bool:
    """Whether the table has a score and a label column for several tags, and its labels are not one-hot."""
    labels = [found[0] for _, found in tag_columns(table).values() if found]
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
    pairs = tag_columns(table, ignored)
    for rivals in (columns for pair in pairs.values() for columns in pair if len(columns) > 1):
        raise table.fail(
            f"Of {listed([table.header[k] for k in rivals])}, leave all but one out with --ignore_columns."
        )
    unpaired = [table.header[score] for (score,), labels in pairs.values() if not labels]
    if unpaired or len(pairs) < 2 or reading.class_columns or reading.label_columns:
        raise table.fail(
            (f"No label column matches {listed(unpaired)}. " if unpaired else "")
            + "--multilabel needs a pair of columns for each tag, such as score_cat and label_cat. "
            "Otherwise list them, in the same order, with both --class_columns and --label_columns."
        )
    return list(pairs), [x[0] for x, _ in pairs.values()], [x[0] for _, x in pairs.values()]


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
