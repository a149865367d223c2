"""Telling which of a table's columns is which."""

import math
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from adacal_jax.errors import UserError
from adacal_jax.reporting.reading.labels import Labels, canonical, usual_pair
from adacal_jax.reporting.reading.request import Request
from adacal_jax.reporting.reading.text import MISSING, Table, number

_LABEL = "labels?|true_?(label|class)|y_?true|ground_?truth"
_LABEL_TOO = "y|y_test|target|true|truth|actual|class|outcome|observed|gt|(actual|gold)_(label|class)"
_PREDICTION = "(y_?)?pred(icted|iction|s)?(_?(label|class))?"
_CONFIDENCE = "conf(idence)?s?|max_prob|top_?1_prob"
_CORRECT = "(is_)?correct"
_SCORE = "(y_|pred(icted)?_)?(score|prob|proba|probability|risk|logit|log_odds)s?|p|p_?hat|p_?ctr"
_IDENTIFIER = (
    r"|unnamed_\d+|index|idx|level_0|row|no|nr|n|(.*_)?id(_.*)?|fold|file(_?name)?|path|image|sample"
)
_CLASS_PREFIX = re.compile(
    r"(p|pr|probs?|proba|probability|logits?|scores?|class)(?:[\W_]+|(?=\d))(.+?)[)\]]?", re.I
)


class Columns(NamedTuple):
    """`kind` is "classes", "score" or "top_label". In the last, `label` may hold correctness."""

    kind: str
    label: int
    values: list[int]
    prediction: int | None = None
    class_names: tuple[str, ...] = ()
    logits: bool = False


def _key(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:8])) + (", ..." if len(names) > 8 else "")


def _class_names(names: list[str]) -> tuple[str, ...]:
    """The columns' names without what they share: `prob_cat` stands for cat, and `c3` for 3."""
    matches = [_CLASS_PREFIX.fullmatch(name) for name in names]
    if all(matches):
        return tuple(match[2] for match in matches if match)
    shared = os.path.commonprefix(names).rstrip("0123456789")
    rest = tuple(name[len(shared) :] for name in names)
    return rest if all(text.isdecimal() for text in rest) else tuple(names)


class _Finder:
    def __init__(self, table: Table, request: Request):
        self.table, self.request, self.header = table, request, table.header
        ignored = [self.given(name, "ignore_columns") for name in request.ignore_columns or ()]
        self.free = [i for i in range(len(self.header)) if i not in ignored]
        self.numbers = np.array([[number(cell) for cell in row] for row in table.sample])

    def fail(self, what: str) -> UserError:
        return UserError(f"{self.table.path} has the columns {_listed(self.header)}. {what}")

    def given(self, name: str, flag: str) -> int:
        found = [i for i, n in enumerate(self.header) if n == name]
        found = found or [i for i, n in enumerate(self.header) if _key(n) == _key(name)]
        if len(found) != 1:
            raise self.fail(f"--{flag} names {name!r}, which is there {len(found)} times.")
        return found[0]

    def named(self, pattern: str, among: Sequence[int]) -> list[int]:
        return [i for i in among if re.fullmatch(pattern, _key(self.header[i]))]

    def fractional(self, column: int) -> bool:
        values = self.numbers[:, column]
        return bool(np.isinf(values).any() or (values[np.isfinite(values)] % 1).any())

    def numeric(self, column: int) -> bool:
        cells = [row[column].strip().casefold() for row in self.table.sample]
        return all(cell in MISSING for cell in cells) or not np.isnan(self.numbers[:, column]).all()

    def take(self, flag: str, *patterns: str, whole: bool = False) -> int | None:
        """The column that a flag names, or the only one whose name fits; it is then no longer free."""
        name = getattr(self.request, flag)
        among = [i for i in self.free if not (whole and self.fractional(i))]
        found = (
            [self.given(name, flag)]
            if name
            else next(filter(None, (self.named(p, among) for p in patterns)), [])
        )
        if len(found) > 1:
            raise self.fail(f"Choose between {_listed([self.header[i] for i in found])} with --{flag}.")
        self.free = [i for i in self.free if i not in found]
        return found[0] if found else None

    def classes(self, label: int, columns: list[int]) -> Columns:
        names = [self.header[i] for i in columns]
        if len(set(names)) < len(names) or len(names) < 2:
            raise self.fail("There must be one column a class, each with a name of its own.")
        logits = all(_key(name).startswith("logit") for name in names)
        words = [
            name for name, short in zip(names, _class_names(names), strict=True) if not short.isdecimal()
        ]
        if logits and not self.request.class_columns and 0 < 2 * len(words) < len(names):
            raise self.fail(
                f"{_listed(words)} is not numbered like the rest. Use --ignore_columns or --class_columns."
            )
        return Columns("classes", label, columns, class_names=_class_names(names), logits=logits)

    def score(self, label: int, column: int) -> Columns:
        return Columns("score", label, [column], logits=bool(self.named("logits?|log_odds", [column])))

    def find(self) -> Columns:
        request = self.request
        label = self.take("label_column", _LABEL, _LABEL_TOO)
        if label is not None and request.class_columns:
            return self.classes(label, [self.given(name, "class_columns") for name in request.class_columns])
        if label is not None and request.score_column:
            return self.score(label, self.given(request.score_column, "score_column"))
        prediction = self.take("prediction_column", _PREDICTION, whole=True)
        confidence = self.take("confidence_column", _CONFIDENCE)
        correct = next((i for i in self.named(_CORRECT, self.free) if not self.fractional(i)), None)
        identifiers = [i for i in self.named(_IDENTIFIER, self.free) if not self.fractional(i)]
        rest = [i for i in self.free if self.numeric(i) and i not in (*identifiers, correct)]
        rest = self.prefixed(rest) or rest
        whole_rows = len(rest) > 1 and (request.from_logits or self.prefixed(rest) or self.sum_to_one(rest))

        if confidence is not None and (request.confidence_column or not whole_rows or label is None):
            if label is not None and prediction is not None:
                return Columns("top_label", label, [confidence], prediction)
            if correct is not None:
                return Columns("top_label", correct, [confidence])
            if label is not None:
                raise self.fail(
                    "Name the predicted labels with --prediction_column, or a binary score with "
                    "--score_column."
                )
        if label is None:
            raise self.fail("Name the one with the true labels with --label_column.")
        scores = rest if len(rest) == 1 or whole_rows else self.named(_SCORE, rest)
        if len(scores) == 1 and prediction is not None:
            raise self.fail(
                f"If {self.header[scores[0]]!r} is the confidence in the predicted label, name it with "
                "--confidence_column; if it is the probability of the positive class, with --score_column."
            )
        if len(scores) == 1:
            return self.score(label, scores[0])
        if not rest:
            raise self.fail("None holds probabilities. Name them with --class_columns or --score_column.")
        if request.from_logits and not self.prefixed(rest) and len({self.fractional(i) for i in rest}) > 1:
            stray = [self.header[i] for i in rest if not self.fractional(i)]
            raise self.fail(
                f"{_listed(stray)} holds whole numbers, unlike logits. Use --ignore_columns or "
                "--class_columns."
            )
        return self.classes(label, rest)

    def prefixed(self, columns: list[int]) -> list[int]:
        """Those named like `p0` or `logit_cat`, if there are several and they have one prefix."""
        found = {
            i: match[1].casefold() for i in columns if (match := _CLASS_PREFIX.fullmatch(self.header[i]))
        }
        if len(set(found.values())) > 1:
            raise self.fail(
                "More than one set of columns could be the classes. Name one with --class_columns."
            )
        return list(found) if len(found) > 1 else []

    def sum_to_one(self, columns: list[int]) -> bool:
        return math.isclose(np.median(np.nansum(self.numbers[:, columns], axis=1)), 1, abs_tol=0.05)


def find_columns(table: Table, request: Request) -> tuple[Columns, list[str]]:
    """The columns in use, and a note on any that are not."""
    columns = _Finder(table, request).find()
    used = {columns.label, columns.prediction, *columns.values}
    unused = [name for i, name in enumerate(table.header) if i not in used and name]
    return columns, [f"These columns were not used: {_listed(unused)}."] if unused else []


def check_against_labels(table: Table, columns: Columns, labels: Labels, request: Request) -> tuple[str, ...]:
    """The classes' names, now that the labels are known. Refuses a score named after the negatives."""
    headers = tuple(table.header[i] for i in columns.values)
    if columns.kind == "classes":
        whole = {canonical(name).casefold() for name in headers} & {name.casefold() for name in labels.names}
        return headers if whole else columns.class_names
    subject = _key(match[2] if (match := _CLASS_PREFIX.fullmatch(headers[0])) else headers[0])
    if request.positive_label is None and (pair := usual_pair([subject])) and canonical(subject) == pair[0]:
        raise UserError(
            f"{table.path}: column {headers[0]!r} seems to score the negative class. Say which label it is "
            "the probability of with --positive_label."
        )
    return ()
