"""Inferring the role of each column of a table, from its header and first rows."""

import dataclasses
import math
import re
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

from adacal_jax._io.cells import canonical_label, is_missing, normalised_name, parse_number
from adacal_jax._io.tables import names
from adacal_jax._io.tables.table import TableReader, listed
from adacal_jax.metrics.arguments import MIN_ROWS_TO_GUESS
from adacal_jax.predictions.multilabel import find_tags
from adacal_jax.predictions.reading import ReadOptions


@dataclasses.dataclass(frozen=True)
class Columns:
    """Column indices by role. A role without a column is empty.

    `kind` says what the `values` are: one column per class, one per tag of multi-label data, a binary score
    or a top-1 confidence. A "score" next to a `prediction` column may still turn out to be a confidence.
    For a "confidence" without a `prediction` column, `truth` holds whether each prediction was correct.
    """

    kind: Literal["classes", "tags", "score", "confidence"]
    truth: list[int]  # Several for one-hot labels, or for tags.
    values: list[int]
    prediction: Sequence[int] = ()  # At most one, as for `weight` and `group`.
    twins: Sequence[int] = ()  # Other label-like columns that equal `truth` in the first rows.
    weight: Sequence[int] = ()
    group: Sequence[int] = ()
    segments: Sequence[int] = ()
    identifiers: Sequence[int] = ()
    maybe_weights: Sequence[int] = ()  # Unused columns that are named like sample weights.

    @property
    def besides_values(self) -> list[int]:
        """The columns to read besides the values."""
        used = [*self.truth, *self.prediction, *self.weight, *self.group, *self.segments]
        return [*used, *self.identifiers, *self.twins, *self.maybe_weights]


def _without(columns: Sequence[int], excluded: Iterable[int]) -> list[int]:
    unwanted = set(excluded)
    return [column for column in columns if column not in unwanted]


class _Finder:
    """Assigns roles to columns, which are given by their indices. The sample is the table's first rows.

    `free` lists the columns that no flag or earlier choice has taken. An argument `truth` lists the columns
    of true labels: one, several if they are one-hot, or none if none was found. `named(names.X, columns)`
    keeps the columns with a usual name for the role X, such as "label" or "y_true" for `names.TRUTH`.
    """

    def __init__(self, table: TableReader, reading: ReadOptions):
        self.table, self.reading, self.header = table, reading, table.header
        # `[rows, columns]`, with NaN where a cell is not a number.
        self.sample_numbers = np.array([[parse_number(cell) for cell in row] for row in table.sample])
        # By column: whether the sample has a fractional or an infinite value.
        self.is_fractional = (
            np.isinf(self.sample_numbers) | (np.floor(self.sample_numbers) < self.sample_numbers)
        ).any(0)
        self.keys = list(map(normalised_name, self.header))
        # The columns that a flag such as --label_column names are taken. The rest are `free` to be guessed.
        column_flags = [field.name for field in dataclasses.fields(ReadOptions) if "_column" in field.name]
        taken = {column for flag in column_flags for column in self.from_flag(flag)}
        self.free = [i for i in range(len(self.header)) if i not in taken]

    def from_flag(self, flag: str) -> list[int]:
        """Returns the columns that the user named with `--<flag>`."""
        value = getattr(self.reading, flag) or []
        column_names = [value] if isinstance(value, str) else value
        return [self.table.column_index(name, f"--{flag}") for name in column_names]

    def listed(self, columns: Sequence[int]) -> str:
        return listed([self.header[i] for i in columns])

    def named(self, pattern: str, among: Sequence[int]) -> list[int]:
        """Returns the columns in `among` whose normalised name matches `pattern`."""
        return [i for i in among if re.fullmatch(pattern, self.keys[i])]

    def sample_cells(self, column: int) -> list[str]:
        """Returns a column's sample cells in canonical, case-folded spelling."""
        return [canonical_label(row[column]).casefold() for row in self.table.sample]

    def without_fractions(self, columns: Sequence[int]) -> list[int]:
        """Returns those of `columns` that have no fractional or infinite value in the sample."""
        return [i for i in columns if not self.is_fractional[i]]

    def is_numeric(self, column: int) -> bool:
        """Whether a column's sample holds at least one number, or only missing cells."""
        return not np.isnan(self.sample_numbers[:, column]).all() or all(
            is_missing(row[column]) for row in self.table.sample
        )

    def sum_to_one(self, columns: Sequence[int]) -> bool:
        """Whether these columns sum to about 1 in the median row of the sample."""
        return math.isclose(np.median(np.nansum(self.sample_numbers[:, columns], axis=1)), 1, abs_tol=0.05)

    def choose(self, flag: str, candidates: list[int]) -> list[int]:
        """Returns the column that `flag` names, else the only candidate if any, and marks it as taken."""
        chosen = self.from_flag(flag) or candidates
        if len(chosen) > 1:
            raise self.table.error_listing_columns(f"Choose between {self.listed(chosen)} with --{flag}.")
        self.free = _without(self.free, chosen)
        return chosen

    def find_label_columns(self) -> tuple[list[int], list[int]]:
        """Returns `(label columns, twins)`, from a flag or else by name. Only one-hot labels have several.

        A twin is another column with a label-like name and the same cells in the sample, such as `y` beside
        `label`. It is not a rival for the role, but is compared with the labels once all rows are read.
        """
        if from_flags := self.from_flag("label_columns") or self.from_flag("label_column"):
            return from_flags, []
        candidates = self.named(names.TRUTH, self.free)
        candidates = self.without_fractions(candidates) or candidates  # Labels are seldom fractions.
        twins = [i for i in candidates[1:] if self.sample_cells(i) == self.sample_cells(candidates[0])]
        self.free = _without(self.free, twins)
        return self.choose("label_column", _without(candidates, twins)), twins

    def per_class_roles(self, truth: list[int], columns: list[int]) -> Columns:
        """Validates `columns` as one column per class, and returns the roles."""
        headers = [self.header[i] for i in columns]
        if len(set(headers)) < len(headers) or len(headers) < 2:
            raise self.table.error_listing_columns(
                "There must be one column per class, each with a distinct name."
            )
        # Logits need not sum to 1, so only its name gives away a stray column such as `logit_max`.
        unnumbered = [
            i for i, name in zip(columns, names.class_names(headers), strict=True) if not name.isdecimal()
        ]
        if (
            names.says_logits(headers)
            and not self.reading.class_columns
            and 0 < len(unnumbered) < len(headers) / 2
        ):
            raise self.table.error_listing_columns(
                f"{self.listed(unnumbered)} is not numbered like the rest. "
                "Use --ignore_columns or --class_columns."
            )
        if len(truth) == 1:
            self.refuse_one_hot(truth[0], columns)
        return Columns("classes", truth=truth, values=columns)

    def refuse_one_hot(self, label: int, class_columns: list[int]) -> None:
        """Raises if the `label` column seems to be just one column of a one-hot encoding."""
        sample = self.sample_numbers
        zero_one_columns = [
            i for i in _without([label, *self.free], class_columns) if np.isin(sample[:, i], (0, 1)).all()
        ]
        if label not in zero_one_columns or len(sample) < MIN_ROWS_TO_GUESS:
            return
        # In a one-hot encoding, the other columns are 1 only in rows where `label` is 0, and rows sum to 1.
        siblings = [
            i
            for i in _without(zero_one_columns, [label])
            if sample[:, i].any() and not sample[sample[:, label] == 1, i].any()
        ]
        if siblings and (sample[:, [label, *siblings]].sum(1) == 1).all():
            raise self.table.error_listing_columns(
                f"{self.listed(sorted([label, *siblings]))} look like one-hot labels. "
                "List them in the order of the classes "
                "with --label_columns, or leave the others out with --ignore_columns."
            )

    def find_class_columns(self, truth: list[int], numeric: list[int]) -> list[int]:
        """Guesses which `numeric` columns hold the class probabilities or logits. Empty if none seem to.

        The first of four rules that matches wins. `truth` lists the label columns, and may be empty.
        """
        # 1. Columns that are named after the labels, and sum to 1.
        labels = set(self.sample_cells(truth[0])) if truth else set()
        named_after_labels = [i for i in numeric if canonical_label(self.header[i]).casefold() in labels]
        if len(named_after_labels) > 1 and np.allclose(
            self.sample_numbers[:, named_after_labels].sum(1), 1, atol=1e-6
        ):
            # If all of `numeric` sum to 1 as well, the others are classes that the sample's labels lack.
            return numeric if self.sum_to_one(numeric) else named_after_labels
        # 2. Columns that share a prefix, such as `prob_`.
        prefix_by_column = {i: prefix for i in numeric if (prefix := names.prefix(self.header[i]))}
        has_several_prefixes = len(set(prefix_by_column.values())) > 1
        # This package's own output may have a second set, `input_p_*`, which `names.prefix` does not detect.
        has_renamed_input = bool(self.named(pattern=r"input_p_.*", among=numeric))
        if has_several_prefixes or (len(prefix_by_column) > 1 and has_renamed_input):
            raise self.table.error_listing_columns(
                "More than one set of columns could be the classes. Name one with --class_columns."
            )
        if len(prefix_by_column) > 1:
            return list(prefix_by_column)
        # 3. Columns that sum to 1. Try first without those named like sample weights, unless that is a label.
        weights = _without(self.named(pattern=names.WEIGHT, among=numeric), excluded=named_after_labels)
        non_weights = _without(numeric, excluded=weights)
        for candidates in (
            non_weights,
            numeric,
            [i for i in numeric if self.is_fractional[i]],  # Leaves out whole numbers, such as counts.
        ):
            if len(candidates) > 1 and self.sum_to_one(candidates):
                return candidates
        # 4. Logits have no fixed sum, so all of the columns are taken.
        if self.reading.from_logits and len(non_weights) > 1:
            stray = self.without_fractions(non_weights)
            if 0 < len(stray) < len(non_weights):
                raise self.table.error_listing_columns(
                    f"{self.listed(stray)} holds whole numbers, unlike logits. "
                    "Name a binary score with --score_column, "
                    "or use --ignore_columns or --class_columns."
                )
            return non_weights
        return []

    def top_label_roles(
        self, truth: list[int], prediction: list[int], confidence: list[int]
    ) -> Columns | None:
        """Returns the column roles of a table that has only the confidence in each predicted label.

        It needs true and predicted labels, or else a 0/1 column such as `is_correct`. Each argument lists the
        columns found so far in that role. Returns None if there are neither true labels nor such a column.
        """
        correct = self.without_fractions(self.named(names.CORRECT, self.free))
        # --confidence_column confirms that this is top-1 data, so the predicted labels must be somewhere.
        # If nothing else gives them, take a second column with a label-like name, such as `class`.
        if self.reading.confidence_column and truth and not (prediction or correct):
            prediction = self.choose(
                "prediction_column", self.without_fractions(self.named(names.TRUTH, self.free))
            )
        if truth and prediction:
            return Columns("confidence", truth=truth, values=confidence, prediction=prediction)
        if correct:  # Whether each prediction was correct then stands in for the true labels.
            return Columns("confidence", truth=correct[:1], values=confidence)
        if truth:
            raise self.table.error_listing_columns(
                "Name the predicted labels with --prediction_column, or a binary score with --score_column."
            )
        return None

    def score_roles(self, truth: list[int], prediction: list[int], numeric: list[int]) -> Columns:
        """Returns the roles for a table with a single score column, and raises if it is ambiguous."""
        numeric = _without(numeric, self.named(names.WEIGHT, numeric))
        scores = numeric if len(numeric) == 1 else self.named(names.SCORE, numeric)
        if len(scores) != 1:
            raise self.table.error_listing_columns(
                "Cannot tell which columns hold the predictions. Name a binary score with --score_column, or "
                "one column per class with --class_columns. "
                "Probabilities sum to 1; for logits add --from_logits."
            )
        # A score that is never below 0.5 may be a top-1 confidence, and not P(positive). Its predicted labels
        # would be in another column with the same set of values as the true labels, so look for one.
        sample = self.sample_numbers[:, scores[0]]
        if not prediction and len(sample) >= MIN_ROWS_TO_GUESS and np.nanmin(sample, initial=1) >= 0.5:
            labels = set(self.sample_cells(truth[0]))
            prediction = [i for i in _without(self.free, scores) if set(self.sample_cells(i)) == labels]
        return Columns("score", truth=truth, values=scores, prediction=prediction[:1])

    def prediction_roles(self, truth: list[int]) -> Columns:
        """Finds the columns that hold the predictions: per-class values, a confidence or a binary score."""
        if truth and self.reading.class_columns:
            return self.per_class_roles(truth, self.from_flag("class_columns"))
        if truth and self.reading.score_column:
            return Columns("score", truth=truth, values=self.from_flag("score_column"))
        prediction = self.choose(
            "prediction_column", self.without_fractions(self.named(names.PREDICTION, self.free))
        )
        confidence = self.choose("confidence_column", self.named(names.CONFIDENCE, self.free))
        # A column named like a row number, an ID or a label holds no scores, unless it has fractions.
        non_value_names = f"{names.ROW_NUMBER}|{names.IDENTIFIER}|{names.CORRECT}|{names.TRUTH}"
        non_values = self.without_fractions(self.named(non_value_names, self.free))
        numeric = [i for i in _without(self.free, non_values) if self.is_numeric(i)]
        class_columns = [] if self.reading.confidence_column else self.find_class_columns(truth, numeric)
        # Per-class columns are preferred to a confidence, and that to a single score.
        if truth and class_columns:
            return self.per_class_roles(truth, class_columns)
        if confidence and (roles := self.top_label_roles(truth, prediction, confidence)):
            return roles
        if not truth:
            raise self.table.error_listing_columns("Name the one with the true labels with --label_column.")
        return self.score_roles(truth, prediction, numeric)

    def find_tag_columns(self) -> tuple[list[int], list[int]]:
        """Returns the score columns and the label columns of the tags: from the flags, or else by name."""
        scores, labels = self.from_flag("class_columns"), self.from_flag("label_columns")
        return (scores, labels) if scores and labels else find_tags(self.table, self.reading)

    def with_other_roles(self, roles: Columns) -> Columns:
        """Adds the columns of weights, groups, segments and IDs to those of the values and labels."""
        unused = _without(self.free, [*roles.truth, *roles.values, *roles.prediction])
        named_like_weights = [] if self.reading.weight_column else self.named(names.WEIGHT, unused)
        return dataclasses.replace(
            roles,
            # Weights, groups and segments are never guessed: only a flag names them.
            weight=self.choose("weight_column", candidates=[]),
            group=self.choose("group_column", candidates=[]),
            segments=self.from_flag("segment_columns"),
            identifiers=[i for i in unused if names.is_identifier(self.header[i])],
            maybe_weights=[i for i in named_like_weights if self.is_numeric(i)],
        )


def find_columns(table: TableReader, reading: ReadOptions) -> Columns:
    """Returns the role of each column, from the user's flags or else inferred. Raises if it is ambiguous."""
    finder = _Finder(table, reading)
    if reading.multilabel:
        scores, truth = finder.find_tag_columns()
        roles = Columns("tags", truth=truth, values=scores)
    else:
        truth, twins = finder.find_label_columns()  # The label columns, and any that seem to duplicate them.
        roles = dataclasses.replace(finder.prediction_roles(truth), twins=twins)
    # Tags and one-hot labels have a label column for each column of values.
    if (reading.multilabel or len(truth) > 1) and len(truth) != len(roles.values):
        raise table.error_listing_columns("--label_columns needs as many --class_columns, in the same order.")
    return finder.with_other_roles(roles)
