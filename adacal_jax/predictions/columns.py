"""Inferring the role of each column of a table, from its header and first rows."""

import dataclasses
import math
import re
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

from adacal_jax._io.cells import canonical_label, is_missing, normalised_name, parse_number
from adacal_jax._io.tables import names as header_names
from adacal_jax._io.tables.table import TableReader, listed
from adacal_jax.metrics.arguments import MIN_ROWS_TO_GUESS
from adacal_jax.predictions.multilabel import find_tags
from adacal_jax.predictions.reading import ReadOptions


@dataclasses.dataclass(frozen=True)
class Columns:
    """Column indices by role. A role without a column is empty.

    `kind` says what the `values` are: one column per class, one per tag of multi-label data, a binary score
    or a top-1 confidence. A "score" next to a `predicted_label` may still turn out to be a confidence.
    For a "confidence" without a `predicted_label`, `labels` holds whether each prediction was correct.
    """

    kind: Literal["classes", "tags", "score", "confidence"]
    labels: list[int]  # The true labels. Several for one-hot labels, or for tags.
    values: list[int]
    predicted_label: Sequence[int] = ()  # At most one, as for `weight` and `group`.
    duplicate_labels: Sequence[int] = ()  # Other label-like columns that equal `labels` in the first rows.
    weight: Sequence[int] = ()
    group: Sequence[int] = ()
    segments: Sequence[int] = ()
    identifiers: Sequence[int] = ()
    maybe_weights: Sequence[int] = ()  # Unused columns that are named like sample weights.

    @property
    def non_value_columns(self) -> list[int]:
        return [
            *self.labels,
            *self.predicted_label,
            *self.weight,
            *self.group,
            *self.segments,
            *self.identifiers,
            *self.duplicate_labels,
            *self.maybe_weights,
        ]


def _without(columns: Sequence[int], excluded: Iterable[int]) -> list[int]:
    unwanted = set(excluded)
    return [column for column in columns if column not in unwanted]


class _Finder:
    """Assigns roles to columns, which are given by their indices. The sample is the table's first rows.

    `unassigned` lists the columns that no flag or earlier choice has taken. `header_names.TRUTH` and the like
    are regexes for a role's usual names, such as "label" or "y_true".
    """

    def __init__(self, table: TableReader, options: ReadOptions):
        self.table, self.options, self.header = table, options, table.header
        # `[rows, columns]`, with NaN where a cell is not a number.
        self.sample_numbers = np.array([[parse_number(cell) for cell in row] for row in table.sample])
        # By column: whether the sample has a fractional or an infinite value.
        self.is_fractional = (
            np.isinf(self.sample_numbers) | (np.floor(self.sample_numbers) < self.sample_numbers)
        ).any(0)
        self.keys = list(map(normalised_name, self.header))
        # The columns that a flag such as --label_column names are taken. The rest may be guessed.
        column_flags = [field.name for field in dataclasses.fields(ReadOptions) if "_column" in field.name]
        taken = {column for flag in column_flags for column in self.from_flag(flag)}
        self.unassigned = [i for i in range(len(self.header)) if i not in taken]

    def from_flag(self, flag: str) -> list[int]:
        """Returns the columns that the user named with `--<flag>`."""
        value = getattr(self.options, flag) or []
        column_names = [value] if isinstance(value, str) else value
        return [self.table.column_index(name, f"--{flag}") for name in column_names]

    def listed(self, columns: Sequence[int]) -> str:
        return listed([self.header[i] for i in columns])

    def named_like(self, pattern: str, among: Sequence[int]) -> list[int]:
        """Returns the columns in `among` whose normalised name matches `pattern`."""
        return [i for i in among if re.fullmatch(pattern, self.keys[i])]

    def sample_cells(self, column: int) -> list[str]:
        """Returns a column's sample cells in canonical, case-folded spelling."""
        return [canonical_label(row[column]).casefold() for row in self.table.sample]

    def drop_fractional(self, columns: Sequence[int]) -> list[int]:
        return [i for i in columns if not self.is_fractional[i]]

    def discrete_named_like(self, pattern: str) -> list[int]:
        """Returns the unassigned columns whose name matches `pattern`, and whose sample has no fractions."""
        return self.drop_fractional(self.named_like(pattern, self.unassigned))

    def is_numeric(self, column: int) -> bool:
        """Whether a column's sample holds at least one number, or only missing cells."""
        return not np.isnan(self.sample_numbers[:, column]).all() or all(
            is_missing(row[column]) for row in self.table.sample
        )

    def sum_to_one(self, columns: Sequence[int]) -> bool:
        """Whether these columns sum to about 1 in the median row of the sample."""
        return math.isclose(np.median(np.nansum(self.sample_numbers[:, columns], axis=1)), 1, abs_tol=0.05)

    def assign_column(self, flag: str, guesses: Sequence[int] = ()) -> list[int]:
        """Assigns and returns the column that `flag` names, else the guess if any. Raises for several."""
        chosen = self.from_flag(flag) or list(guesses)
        if len(chosen) > 1:
            raise self.table.error_listing_columns(f"Choose between {self.listed(chosen)} with --{flag}.")
        self.unassigned = _without(self.unassigned, chosen)
        return chosen

    def find_label_columns(self) -> tuple[list[int], list[int]]:
        """Returns `(label columns, duplicates)`, from a flag or else by name. One-hot labels have several.

        A duplicate is a column with a label-like name and the same cells in the sample, such as `y` beside
        `label`. It is not a rival for the role, but is compared with the labels once all rows are read.
        """
        if from_flags := self.from_flag("label_columns") or self.from_flag("label_column"):
            return from_flags, []
        candidates = self.named_like(header_names.TRUTH, self.unassigned)
        candidates = self.drop_fractional(candidates) or candidates  # Labels are seldom fractions.
        duplicates = [i for i in candidates[1:] if self.sample_cells(i) == self.sample_cells(candidates[0])]
        self.unassigned = _without(self.unassigned, duplicates)
        return self.assign_column("label_column", _without(candidates, duplicates)), duplicates

    def per_class_roles(self, label_columns: list[int], columns: list[int]) -> Columns:
        """Validates `columns` as one column per class, and returns the roles."""
        headers = [self.header[i] for i in columns]
        if len(set(headers)) < len(headers) or len(headers) < 2:
            raise self.table.error_listing_columns(
                "There must be one column per class, each with a distinct name."
            )
        # Logits need not sum to 1, so only its name gives away a stray column such as `logit_max`.
        unnumbered = [
            i
            for i, name in zip(columns, header_names.class_names(headers), strict=True)
            if not name.isdecimal()
        ]
        has_stray_column = 0 < len(unnumbered) < len(headers) / 2  # Most are numbered, but not all.
        if has_stray_column and header_names.says_logits(headers) and not self.options.class_columns:
            raise self.table.error_listing_columns(
                f"{self.listed(unnumbered)} is not numbered like the rest. "
                "Use --ignore_columns or --class_columns."
            )
        if len(label_columns) == 1:
            self.refuse_one_hot(label_columns[0], columns)
        return Columns("classes", labels=label_columns, values=columns)

    def refuse_one_hot(self, label: int, class_columns: list[int]) -> None:
        """Raises if the `label` column seems to be just one column of a one-hot encoding."""
        sample = self.sample_numbers
        zero_one_columns = [
            i
            for i in _without([label, *self.unassigned], class_columns)
            if np.isin(sample[:, i], (0, 1)).all()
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

    def find_class_columns(self, label_columns: list[int], numeric: list[int]) -> list[int]:
        """Guesses which `numeric` columns hold the class probabilities or logits. Empty if none seem to.

        The first of four rules that matches wins. `label_columns` may be empty.
        """
        # 1. Columns that are named after the labels, and sum to 1.
        labels = set(self.sample_cells(label_columns[0])) if label_columns else set()
        named_after_labels = [i for i in numeric if canonical_label(self.header[i]).casefold() in labels]
        if len(named_after_labels) > 1 and np.allclose(
            self.sample_numbers[:, named_after_labels].sum(1), 1, atol=1e-6
        ):
            # If all of `numeric` sum to 1 as well, the others are classes that the sample's labels lack.
            return numeric if self.sum_to_one(numeric) else named_after_labels
        # 2. Columns that share a prefix, such as `prob_`.
        prefix_by_column = {i: prefix for i in numeric if (prefix := header_names.prefix(self.header[i]))}
        has_several_prefixes = len(set(prefix_by_column.values())) > 1
        # This package's own output may keep its input as a second set, named `input_p_*`.
        has_renamed_input = bool(self.named_like(pattern=r"input_p_.*", among=numeric))
        if has_several_prefixes or (len(prefix_by_column) > 1 and has_renamed_input):
            raise self.table.error_listing_columns(
                "More than one set of columns could be the classes. Name one with --class_columns."
            )
        if len(prefix_by_column) > 1:
            return list(prefix_by_column)
        # 3. Columns that sum to 1. First leave out any named like sample weights, but not like a class.
        weights = _without(
            self.named_like(pattern=header_names.WEIGHT, among=numeric), excluded=named_after_labels
        )
        non_weights = _without(numeric, excluded=weights)
        for candidates in (
            non_weights,
            numeric,
            [i for i in numeric if self.is_fractional[i]],  # Leaves out whole numbers, such as counts.
        ):
            if len(candidates) > 1 and self.sum_to_one(candidates):
                return candidates
        # 4. Logits have no fixed sum, so all of the columns are taken.
        if self.options.from_logits and len(non_weights) > 1:
            stray = self.drop_fractional(non_weights)
            if 0 < len(stray) < len(non_weights):
                raise self.table.error_listing_columns(
                    f"{self.listed(stray)} holds whole numbers, unlike logits. "
                    "Name a binary score with --score_column, "
                    "or use --ignore_columns or --class_columns."
                )
            return non_weights
        return []

    def top_label_roles(
        self, label_columns: list[int], predicted_label: list[int], confidence: list[int]
    ) -> Columns | None:
        """Returns the column roles of a table that has only the confidence in each predicted label.

        It needs true and predicted labels, or else a 0/1 column such as `is_correct`. The arguments are the
        columns found so far. Returns None if there are neither true labels nor such a column.
        """
        correct = self.discrete_named_like(header_names.CORRECT)
        # --confidence_column confirms that this is top-1 data, so the predicted labels must be somewhere.
        # If nothing else gives them, take a second column with a label-like name, such as `class`.
        if self.options.confidence_column and label_columns and not (predicted_label or correct):
            predicted_label = self.assign_column(
                "prediction_column", self.discrete_named_like(header_names.TRUTH)
            )
        if label_columns and predicted_label:
            return Columns(
                "confidence", labels=label_columns, values=confidence, predicted_label=predicted_label
            )
        if correct:  # Whether each prediction was correct then stands in for the true labels.
            return Columns("confidence", labels=correct[:1], values=confidence)
        if label_columns:
            raise self.table.error_listing_columns(
                "Name the predicted labels with --prediction_column, or a binary score with --score_column."
            )
        return None

    def score_roles(
        self, label_columns: list[int], predicted_label: list[int], numeric: list[int]
    ) -> Columns:
        """Picks the single score column among the `numeric` ones, and raises if it is ambiguous.

        With a `predicted_label` column in the result, the caller checks whether the score is a confidence.
        """
        numeric = _without(numeric, self.named_like(header_names.WEIGHT, numeric))
        scores = numeric if len(numeric) == 1 else self.named_like(header_names.SCORE, numeric)
        if len(scores) != 1:
            raise self.table.error_listing_columns(
                "Cannot tell which columns hold the predictions. Name a binary score with --score_column, or "
                "one column per class with --class_columns. "
                "Probabilities sum to 1; for logits add --from_logits."
            )
        # A score that is never below 0.5 may be a top-1 confidence, and not P(positive). So look for its
        # predicted labels: another column with the same set of values as the true labels.
        sample = self.sample_numbers[:, scores[0]]
        if not predicted_label and len(sample) >= MIN_ROWS_TO_GUESS and np.nanmin(sample, initial=1) >= 0.5:
            labels = set(self.sample_cells(label_columns[0]))
            predicted_label = [
                i for i in _without(self.unassigned, scores) if set(self.sample_cells(i)) == labels
            ]
        return Columns("score", labels=label_columns, values=scores, predicted_label=predicted_label[:1])

    def find_value_columns(self, label_columns: list[int]) -> Columns:
        """Finds the columns of the model's output: per-class values, a confidence or a binary score."""
        if label_columns and self.options.class_columns:
            return self.per_class_roles(label_columns, self.from_flag("class_columns"))
        if label_columns and self.options.score_column:
            return Columns("score", labels=label_columns, values=self.from_flag("score_column"))
        predicted_label = self.assign_column(
            "prediction_column", self.discrete_named_like(header_names.PREDICTION)
        )
        confidence = self.assign_column(
            "confidence_column", self.named_like(header_names.CONFIDENCE, self.unassigned)
        )
        # A column named like a row number, an ID or a label holds no scores, unless it has fractions.
        non_value_names = (
            f"{header_names.ROW_NUMBER}|{header_names.IDENTIFIER}|{header_names.CORRECT}|{header_names.TRUTH}"
        )
        non_values = self.discrete_named_like(non_value_names)
        numeric = [i for i in _without(self.unassigned, non_values) if self.is_numeric(i)]
        class_columns = (
            [] if self.options.confidence_column else self.find_class_columns(label_columns, numeric)
        )
        # Per-class columns are preferred to a confidence, and that to a single score.
        if label_columns and class_columns:
            return self.per_class_roles(label_columns, class_columns)
        if confidence and (roles := self.top_label_roles(label_columns, predicted_label, confidence)):
            return roles
        if not label_columns:
            raise self.table.error_listing_columns("Name the one with the true labels with --label_column.")
        return self.score_roles(label_columns, predicted_label, numeric)

    def with_other_roles(self, roles: Columns) -> Columns:
        """Adds the columns of weights, groups, segments and IDs to those of the values and labels."""
        unused = _without(self.unassigned, [*roles.labels, *roles.values, *roles.predicted_label])
        named_like_weights = (
            [] if self.options.weight_column else self.named_like(header_names.WEIGHT, unused)
        )
        return dataclasses.replace(
            roles,
            # Weights, groups and segments are never guessed: only a flag names them.
            weight=self.assign_column("weight_column"),
            group=self.assign_column("group_column"),
            segments=self.from_flag("segment_columns"),
            identifiers=[i for i in unused if header_names.is_identifier(self.header[i])],
            maybe_weights=[i for i in named_like_weights if self.is_numeric(i)],
        )


def find_columns(table: TableReader, options: ReadOptions) -> Columns:
    """Returns the role of each column, from the user's flags or else inferred. Raises if it is ambiguous."""
    finder = _Finder(table, options)
    if options.multilabel:
        scores, label_columns = finder.from_flag("class_columns"), finder.from_flag("label_columns")
        if not (scores and label_columns):
            scores, label_columns = find_tags(table, options)  # Pairs the columns by name.
        roles = Columns("tags", labels=label_columns, values=scores)
    else:
        label_columns, duplicates = finder.find_label_columns()
        roles = dataclasses.replace(finder.find_value_columns(label_columns), duplicate_labels=duplicates)
    # Tags and one-hot labels have a label column for each column of values.
    if (options.multilabel or len(label_columns) > 1) and len(label_columns) != len(roles.values):
        raise table.error_listing_columns("--label_columns needs as many --class_columns, in the same order.")
    return finder.with_other_roles(roles)
