"""Inferring the role of each column of a table, from its header and first rows."""

import dataclasses
import enum
import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

from adacal_jax._io.cells import canonical, is_missing, key, number
from adacal_jax._io.tables import names
from adacal_jax._io.tables.table import TableReader, listed
from adacal_jax.metrics.arguments import MIN_ROWS_TO_GUESS
from adacal_jax.predictions.reading import ReadOptions


class Kind(enum.Enum):
    CLASSES = "one column per class"
    SCORE = "a binary score"
    TOP_LABEL = "a confidence"
    UNSETTLED = "a binary score or a confidence, to be decided from the predicted labels"


@dataclasses.dataclass(frozen=True)
class Columns:
    """Column indices by role.

    For top-1 data without a `prediction` column, `truth` holds whether each prediction was correct.
    """

    kind: Kind
    truth: list[int]  # Several for one-hot labels.
    values: list[int]
    prediction: int | None = None
    twins: Sequence[int] = ()  # Other label-like columns that equal `truth` in the first rows.
    weight: int | None = None
    group: int | None = None
    segments: Sequence[int] = ()
    identifiers: Sequence[int] = ()
    maybe_weights: Sequence[int] = ()

    @property
    def used(self) -> set[int | None]:
        return {*self.truth, *self.values, self.prediction, self.weight, self.group, *self.segments}

    @property
    def others(self) -> list[int | None]:
        """The columns to read besides the values and the true labels."""
        return [
            self.prediction,
            self.weight,
            self.group,
            *self.identifiers,
            *self.twins,
            *self.segments,
            *self.maybe_weights,
        ]


def _without(columns: Sequence[int], excluded: Iterable[int | None]) -> list[int]:
    unwanted = set(excluded)
    return [column for column in columns if column not in unwanted]


class _Finder:
    """Assigns roles to columns. `free` lists the columns that no flag or earlier choice has taken."""

    def __init__(self, table: TableReader, reading: ReadOptions):
        self.table, self.reading, self.header = table, reading, table.header
        self.numbers = np.array([[number(cell) for cell in row] for row in table.sample])
        self.keys = list(map(key, self.header))
        flags = [field.name for field in dataclasses.fields(ReadOptions) if "_column" in field.name]
        taken = {column for flag in flags for column in self.given(flag)}
        self.free = [i for i in range(len(self.header)) if i not in taken]

    def given(self, flag: str) -> list[int]:
        """Returns the columns that the user named with `--<flag>`."""
        value = getattr(self.reading, flag) or []
        return [
            self.table.column(name, f"--{flag}") for name in ([value] if isinstance(value, str) else value)
        ]

    def listed(self, columns: Sequence[int]) -> str:
        return listed([self.header[i] for i in columns])

    def named(self, pattern: str, among: Sequence[int]) -> list[int]:
        """Returns the columns in `among` whose normalised name matches `pattern`."""
        return [i for i in among if re.fullmatch(pattern, self.keys[i])]

    def cells(self, column: int) -> list[str]:
        """Returns a column's sample cells in canonical, case-folded spelling."""
        return [canonical(row[column]).casefold() for row in self.table.sample]

    def is_fractional(self, column: int) -> bool:
        values = self.numbers[:, column]
        return bool(np.isinf(values).any() or (values[np.isfinite(values)] % 1).any())

    def whole(self, columns: Sequence[int]) -> list[int]:
        """Returns those of `columns` that have no fractional or infinite value in the sample."""
        return [i for i in columns if not self.is_fractional(i)]

    def is_numeric(self, column: int) -> bool:
        return not np.isnan(self.numbers[:, column]).all() or all(
            is_missing(row[column]) for row in self.table.sample
        )

    def sum_to_one(self, columns: Sequence[int]) -> bool:
        return math.isclose(np.median(np.nansum(self.numbers[:, columns], axis=1)), 1, abs_tol=0.05)

    def choose(self, flag: str, candidates: list[int]) -> int | None:
        """Returns the column that `flag` names, else the only candidate or None, and marks it as taken."""
        chosen = self.given(flag) or candidates
        if len(chosen) > 1:
            raise self.table.fail(f"Choose between {self.listed(chosen)} with --{flag}.")
        self.free = [i for i in self.free if i not in chosen]
        return chosen[0] if chosen else None

    def truth(self) -> tuple[list[int], list[int]]:
        """Returns the label column (or one-hot columns), and other candidates that seem to duplicate it."""
        if from_flags := self.given("label_columns") or self.given("label_column"):
            return from_flags, []
        candidates = self.named(names.TRUTH, self.free)
        candidates = self.whole(candidates) or candidates
        twins = [i for i in candidates[1:] if self.cells(i) == self.cells(candidates[0])]
        self.free = [i for i in self.free if i not in twins]
        label = self.choose("label_column", [i for i in candidates if i not in twins])
        return [] if label is None else [label], twins

    def classes(self, truth: list[int], columns: list[int]) -> Columns:
        """Validates `columns` as one column per class, and returns the roles."""
        headers = [self.header[i] for i in columns]
        if len(set(headers)) < len(headers) or len(headers) < 2:
            raise self.table.fail("There must be one column per class, each with a distinct name.")
        unnumbered = [
            i for i, name in zip(columns, names.class_names(headers), strict=True) if not name.isdecimal()
        ]
        if (
            names.says_logits(headers)
            and not self.reading.class_columns
            and 0 < 2 * len(unnumbered) < len(headers)
        ):
            raise self.table.fail(
                f"{self.listed(unnumbered)} is not numbered like the rest. "
                "Use --ignore_columns or --class_columns."
            )
        if len(truth) == 1:
            self.refuse_one_hot(truth[0], columns)
        return Columns(Kind.CLASSES, truth, columns)

    def refuse_one_hot(self, label: int, columns: list[int]) -> None:
        """Raises if the `label` column seems to be just one column of a one-hot encoding."""
        indicators = [
            i for i in _without([label, *self.free], columns) if np.isin(self.numbers[:, i], (0, 1)).all()
        ]
        rest = [
            i
            for i in indicators[1:]
            if self.numbers[:, i].any() and not self.numbers[:, i] @ self.numbers[:, label]
        ]
        if (
            label in indicators
            and len(self.numbers) >= MIN_ROWS_TO_GUESS
            and (self.numbers[:, [label, *rest]].sum(1) == 1).all()
            and rest
        ):
            raise self.table.fail(
                f"{self.listed(sorted([label, *rest]))} look like one-hot labels. "
                "List them in the order of the classes "
                "with --label_columns, or leave the others out with --ignore_columns."
            )

    def class_set(self, truth: list[int], numeric: list[int]) -> list[int]:
        """Returns the per-class columns, or [] if there is no clear set.

        They are recognised by names that match the labels, by a shared prefix, or by summing to 1.
        """
        labels = set(self.cells(truth[0])) if truth else set()
        by_label = [i for i in numeric if canonical(self.header[i]).casefold() in labels]
        if len(by_label) > 1 and np.allclose(self.numbers[:, by_label].sum(1), 1, atol=1e-6):
            others = _without(numeric, by_label)
            return by_label if not self.sum_to_one(numeric) or not others else numeric
        prefixes = {i: prefix for i in numeric if (prefix := names.prefix(self.header[i]))}
        if len(set(prefixes.values())) > 1 or (len(prefixes) > 1 and self.named("input_p_.*", numeric)):
            raise self.table.fail(
                "More than one set of columns could be the classes. Name one with --class_columns."
            )
        if len(prefixes) > 1:
            return list(prefixes)
        unweighted = _without(numeric, _without(self.named(names.WEIGHT, numeric), by_label))
        for candidates in (unweighted, numeric, [i for i in numeric if self.is_fractional(i)]):
            if len(candidates) > 1 and self.sum_to_one(candidates):
                return candidates
        if self.reading.from_logits and len(unweighted) > 1:
            if 0 < len(stray := self.whole(unweighted)) < len(unweighted):
                raise self.table.fail(
                    f"{self.listed(stray)} holds whole numbers, unlike logits. "
                    "Name a binary score with --score_column, "
                    "or use --ignore_columns or --class_columns."
                )
            return unweighted
        return []

    def top_label(self, truth: list[int], prediction: int | None, confidence: int) -> Columns | None:
        """Returns the roles for top-1 data, or None if there are neither labels nor a `correct` column."""
        correct = self.whole(self.named(names.CORRECT, self.free))
        if truth and prediction is None and not correct and self.reading.confidence_column:
            prediction = self.choose("prediction_column", self.whole(self.named(names.TRUTH, self.free)))
        if truth and prediction is not None:
            return Columns(Kind.TOP_LABEL, truth, [confidence], prediction)
        if correct:
            return Columns(Kind.TOP_LABEL, correct[:1], [confidence])
        if truth:
            raise self.table.fail(
                "Name the predicted labels with --prediction_column, or a binary score with --score_column."
            )
        return None

    def score(self, truth: list[int], prediction: int | None, numeric: list[int]) -> Columns:
        """Returns the roles for a table with a single score column, and raises if it is ambiguous."""
        numeric = _without(numeric, self.named(names.WEIGHT, numeric))
        scores = numeric if len(numeric) == 1 else self.named(names.SCORE, numeric)
        if len(scores) != 1:
            raise self.table.fail(
                "Cannot tell which columns hold the predictions. Name a binary score with --score_column, or "
                "one column per class with --class_columns. "
                "Probabilities sum to 1; for logits add --from_logits."
            )
        if prediction is None and np.nanmin(self.numbers[:, scores[0]], initial=1) >= 0.5:
            # A score that is never below 0.5 may be a confidence, so look for a column of predicted labels.
            labels = set(self.cells(truth[0]))
            alike = (i for i in self.free if i not in scores and set(self.cells(i)) == labels)
            prediction = next(alike, None) if len(self.numbers) >= MIN_ROWS_TO_GUESS else None
        return Columns(Kind.SCORE if prediction is None else Kind.UNSETTLED, truth, scores, prediction)

    def predictions(self, truth: list[int]) -> Columns:
        """Finds the columns that hold the predictions: per-class values, a confidence or a binary score."""
        reading = self.reading
        if truth and reading.class_columns:
            return self.classes(truth, self.given("class_columns"))
        if truth and reading.score_column:
            return Columns(Kind.SCORE, truth, self.given("score_column"))
        prediction = self.choose("prediction_column", self.whole(self.named(names.PREDICTION, self.free)))
        confidence = self.choose("confidence_column", self.named(names.CONFIDENCE, self.free))
        non_value_names = f"{names.ROW_NUMBER}|{names.IDENTIFIER}|{names.CORRECT}|{names.TRUTH}"
        others = self.whole(self.named(non_value_names, self.free))
        numeric = [i for i in _without(self.free, others) if self.is_numeric(i)]
        classes = [] if reading.confidence_column else self.class_set(truth, numeric)
        if (
            confidence is not None
            and not (classes and truth)
            and (roles := self.top_label(truth, prediction, confidence))
        ):
            return roles
        if not truth:
            raise self.table.fail("Name the one with the true labels with --label_column.")
        return self.classes(truth, classes) if classes else self.score(truth, prediction, numeric)

    def with_other_roles(self, roles: Columns) -> Columns:
        unused = _without(self.free, roles.used)
        weights = [] if self.reading.weight_column else self.named(names.WEIGHT, unused)
        return dataclasses.replace(
            roles,
            weight=self.choose("weight_column", []),
            group=self.choose("group_column", []),
            segments=self.given("segment_columns"),
            identifiers=[i for i in unused if names.is_identifier(self.header[i])],
            maybe_weights=[i for i in weights if self.is_numeric(i)],
        )


def find_columns(table: TableReader, reading: ReadOptions) -> Columns:
    """Returns the role of each column, from the user's flags or else inferred. Raises if it is ambiguous."""
    finder = _Finder(table, reading)
    truth, twins = finder.truth()
    roles = finder.predictions(truth)
    if len(truth) > 1 and (roles.kind is not Kind.CLASSES or len(truth) != len(roles.values)):
        raise table.fail("--label_columns needs as many --class_columns, in the same order.")
    return finder.with_other_roles(dataclasses.replace(roles, twins=twins))


def with_other_roles(table: TableReader, reading: ReadOptions, roles: Columns) -> Columns:
    """Adds the columns of weights, groups, segments and IDs to those of the values and labels."""
    return _Finder(table, reading).with_other_roles(roles)
