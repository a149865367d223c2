"""Finding the columns of a multi-label table: a score and a 0/1 label for each tag."""

import collections
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from adacal_jax._io.cells import canonical_label, is_number
from adacal_jax._io.tables.table import TableReader, listed
from adacal_jax.predictions.labels import USUAL_PAIRS, known_binary_pair
from adacal_jax.predictions.reading import ReadOptions

_SCORE_AFFIX = (
    "(?:y_)?(?:p|pr|probs?|proba|probability|scores?|pred|predicted|prediction|logits?|conf|confidence)"
)
_LABEL_AFFIX = "(?:y_)?(?:y|labels?|true|truth|target|actual|gold|gt)"
_MARKS = r"[\s_.:/|-]+"  # Not + or #, which tell c++ from c#.
_SEPARATOR = rf"(?:{_MARKS}|[(\[]|(?<=[a-z])(?=\d))"


class _Candidates(NamedTuple):
    """The indices of the columns that may hold one tag's score, and its label."""

    scores: list[int]
    labels: list[int]


def _strip_affix(name: str, affix: str) -> str | None:
    """Returns the `cat` of `score_cat` or `cat_score`, or None if the name lacks the affix."""
    match = re.fullmatch(rf"{affix}{_SEPARATOR}(.+)|(.+?){_MARKS}{affix}", name, re.IGNORECASE)
    return (match[1] or match[2]) if match else None  # The text after the affix, or else before it.


def tag_of(score_column: str) -> str:
    """Returns the tag that a column of scores is for: `cat` for `score_cat`, or else its whole name."""
    return _strip_affix(score_column, _SCORE_AFFIX) or score_column


def _label_columns(tag: str, name_by_column: Mapping[int, str]) -> list[int]:
    """Returns the columns whose name says that they hold `tag`'s labels: `label_cat` or `cat` for "cat".

    If there is no exact match, separators may differ, so that `label_big_cat` matches "big-cat".
    """
    tags = {k: _strip_affix(name, _LABEL_AFFIX) or name for k, name in name_by_column.items()}
    exact = [k for k, name in tags.items() if name.casefold() == tag.casefold()]
    return exact or [
        k for k, name in tags.items() if _with_plain_separators(name) == _with_plain_separators(tag)
    ]


def _with_plain_separators(name: str) -> str:
    return re.sub(r"[\s_.-]+", " ", name.casefold()).strip()


def label_column_of(tag: str, header: Sequence[str]) -> str | None:
    """Returns the one column that is named as a tag's label, such as `label_cat` or `cat`, or None."""
    matches = _label_columns(tag, dict(enumerate(header)))
    return header[matches[0]] if len(matches) == 1 else None


def _candidates_by_tag(table: TableReader, ignored: Collection[int] = ()) -> dict[str, _Candidates]:
    """Pairs a multi-label table's score and label columns by name, and returns their indices for each tag.

    A tag is one of the classes that a row may have. The header `age, score_cat, label_cat` has the tag "cat",
    and gives `{"cat": _Candidates(scores=[1], labels=[2])}`. The `ignored` column indices are left out.
    """
    # 1. Sort the columns into scores, labels, and neither.
    score_columns_by_tag: dict[str, list[int]] = collections.defaultdict(list)
    label_names: dict[int, str] = {}  # By column index.
    binary_columns = set()  # Those that hold only 0 and 1, no and yes, or the like.
    for column, name in enumerate(table.header):
        if not name:  # Such as pandas' index.
            continue
        cells = [row[column] for row in table.sample if row[column].strip()]
        tag = _strip_affix(name, _SCORE_AFFIX)  # "cat" for `score_cat`, and None for `age`.
        if cells and known_binary_pair(cells):
            binary_columns.add(column)
        if tag is not None:  # Named as a score.
            score_columns_by_tag[tag].append(column)
        elif column in binary_columns:  # A label, such as `label_cat` or `cat`.
            label_names[column] = name
        elif cells and all(map(is_number, cells)):  # Other numbers may be scores, named by their tag alone.
            score_columns_by_tag[name].append(column)

    # 2. Pair each tag's score columns with its label columns.
    candidates = {}
    for tag, score_columns in score_columns_by_tag.items():
        label_columns = _label_columns(tag, label_names)
        is_named_as_score = any(_strip_affix(table.header[k], _SCORE_AFFIX) for k in score_columns)
        if not label_columns and not is_named_as_score:
            continue  # It is just a numeric column, such as `age`.
        kept_scores = [k for k in score_columns if k not in ignored]
        kept_labels = [k for k in label_columns if k not in ignored]
        if not kept_scores or (label_columns and not kept_labels):
            continue  # Ignoring all of a tag's score columns, or all of its label columns, drops the tag.
        # If a tag has both probabilities and 0/1 predictions, prefer the probabilities.
        probability_columns = [k for k in kept_scores if k not in binary_columns]
        candidates[tag] = _Candidates(scores=probability_columns or kept_scores, labels=kept_labels)
    return candidates


def _is_positive(cell: str) -> bool:
    return any(canonical_label(cell).casefold() == positive for _, positive in USUAL_PAIRS)


def looks_multilabel(table: TableReader) -> bool:
    """Whether the table has a score and a label column for several tags, and its labels are not one-hot."""
    label_columns = [tag.labels[0] for tag in _candidates_by_tag(table).values() if tag.labels]
    positives_per_row = {sum(_is_positive(row[k]) for k in label_columns) for row in table.sample}
    return len(label_columns) > 1 and positives_per_row != {1}


def find_tags(table: TableReader, options: ReadOptions) -> tuple[list[int], list[int]]:
    """Returns the tags' score columns and their label columns, which it pairs by name.

    It is called unless both --class_columns and --label_columns are given. One of them alone is an error.
    """
    ignored = {table.column_index(name, "--ignore_columns") for name in options.ignore_columns or ()}
    by_tag = _candidates_by_tag(table, ignored)
    for candidates in by_tag.values():
        for columns in (candidates.scores, candidates.labels):
            if len(columns) > 1:
                raise table.error_listing_columns(
                    f"Of {listed([table.header[k] for k in columns])}, "
                    "leave all but one out with --ignore_columns."
                )
    unpaired = [table.header[candidates.scores[0]] for candidates in by_tag.values() if not candidates.labels]
    if unpaired or len(by_tag) < 2 or options.class_columns or options.label_columns:
        raise table.error_listing_columns(
            (f"No label column matches {listed(unpaired)}. " if unpaired else "")
            + "--multilabel needs a pair of columns for each tag, such as score_cat and label_cat. "
            "Otherwise list them, in the same order, with both --class_columns and --label_columns."
        )
    return (
        [candidates.scores[0] for candidates in by_tag.values()],
        [candidates.labels[0] for candidates in by_tag.values()],
    )
