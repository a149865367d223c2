"""Building `Predictions` from a table."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from adacal_jax._io.cells import canonical_label
from adacal_jax._io.tables import names as header_names
from adacal_jax._io.tables.contents import Contents
from adacal_jax._io.tables.table import TableReader, as_floats, as_strings, factorize, listed
from adacal_jax._io.tables.typed import with_lists_expanded
from adacal_jax.errors import UserError
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.predictions.assembly import build_predictions, ignored_note, refuse_doubtful_order
from adacal_jax.predictions.columns import Columns, find_columns
from adacal_jax.predictions.label_flags import (
    MISSING_LABEL_ADVICE,
    apply_rename_labels,
    binary_task,
    ignored_rows,
)
from adacal_jax.predictions.labels import USUAL_PAIRS, Labels, known_binary_pair
from adacal_jax.predictions.multilabel import looks_multilabel, tag_of
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.predictions.reading import ReadOptions, check_size
from adacal_jax.predictions.tasks import TopLabel
from adacal_jax.predictions.top_label import compare_labels
from adacal_jax.predictions.values import checked_values


class _Interpreter:
    """Reads a whole table, checks the inferred column roles against all rows, and builds `Predictions`.

    `columns` holds the column indices by role, and `options` the user's flags. `contents.values` are the
    `[N, K]` scores, from the columns called `value_names`. A `Labels` holds a column's distinct labels as
    `names`, and each row's index into them as `codes`.
    """

    def __init__(self, table: TableReader, title: str, options: ReadOptions):
        self.table, self.title, self.options = table, title, options
        self.columns = find_columns(table, options)
        self.value_names = [table.header[i] for i in self.columns.values]
        self.from_logits = options.from_logits or header_names.says_logits(self.value_names)
        self.contents = Contents.read(
            table,
            numeric=self.columns.values,
            others=self.columns.non_value_columns,
            check_size=check_size,  # A callback, which raises if the table is too large.
        )
        num_rows = len(self.contents.values)
        if options.ignore_label and not options.multilabel:  # With --multilabel, it is an error later on.
            is_ignored = ignored_rows(self.read_true_labels(), options)
            self.contents = self.contents.take(np.flatnonzero(~is_ignored))
        self.true_labels = self.read_true_labels()  # Read after the drop, so no ignored label is a class.
        self.notes = (*table.notes, *ignored_note(num_rows - len(self.contents.values), options))
        self.contents.refuse_missing(self.columns.values)

    def describe_value_location(self, row: int, column: int | None) -> str:
        # `column` counts the value columns only, not those of the whole table.
        return self.contents.describe_location(row, None if column is None else self.columns.values[column])

    def cell_texts(self, column: int) -> np.ndarray:
        return as_strings(self.contents.cells[column]).to_numpy(zero_copy_only=False)

    def read_labels(self, column: int) -> Labels:
        label_names, codes = factorize(self.contents.cells[column])
        labels = Labels(
            label_names, codes, describe_location=lambda row: self.contents.describe_location(row, column)
        )
        return apply_rename_labels(labels, self.options)

    def read_true_labels(self) -> Labels:
        """Returns the true labels, from a column per tag, a single column, or one-hot columns."""
        columns = self.columns.labels
        if self.columns.kind == "tags":
            # All cells are read as one long column, row by row.
            cells = np.column_stack([self.cell_texts(column) for column in columns]).ravel()
            return Labels.of_array(
                cells,
                lambda cell: self.contents.describe_location(
                    cell // len(columns), columns[cell % len(columns)]
                ),
            )
        return self.read_labels(columns[0]) if len(columns) == 1 else self.one_hot_labels()

    def one_hot_labels(self) -> Labels:
        """Returns each row's class index: the position of its 1 among the one-hot label columns."""
        # Any cell other than 0 or 1 counts as 2, so that its row fails the check below.
        one_hot = np.column_stack(
            [
                self.read_labels(column).encode(lambda name: {"0": 0, "1": 1}.get(name, 2))
                for column in self.columns.labels
            ]
        )
        if (wrong := one_hot.sum(1) != 1).any():
            raise UserError(
                f"{self.contents.describe_location(int(wrong.argmax()))}: of --label_columns, "
                "one must be 1 and the others 0."
            )
        return Labels.of_array(one_hot.argmax(1), self.contents.describe_location)

    def refuse_ambiguous_columns(self) -> None:
        """Raises if an unused column may be the labels or sample weights, and would change the metrics."""
        for column in self.columns.duplicate_labels:  # So far, they were compared only on the first rows.
            if (self.read_labels(column).name_of_each_row() != self.true_labels.name_of_each_row()).any():
                rivals = [self.table.header[i] for i in (*self.columns.labels, column)]
                raise self.table.error_listing_columns(
                    f"Choose between {listed(rivals)} with --label_column."
                )
        for column in self.columns.maybe_weights:
            if len(np.unique(as_floats(self.contents.cells[column]))) > 1:  # A constant weight is harmless.
                raise self.table.error_listing_columns(
                    f"If {self.table.header[column]!r} holds sample weights, name it with --weight_column; "
                    "if not, with --ignore_columns."
                )

    def settle_score_or_confidence(self) -> None:
        """Decides whether a single score next to predicted labels is P(positive) or a top-1 confidence.

        For a confidence, `self.columns.kind` changes from "score" to "confidence". For P(positive) it stays,
        and the predicted labels serve only to show which label is positive. Raises if it is unclear.
        """
        predicted = self.read_labels(self.columns.predicted_label[0])
        # With more than two classes, it cannot be a binary score.
        if len({name.casefold() for name in self.true_labels.names}) > 2 and len(predicted.names) > 2:
            self.columns = dataclasses.replace(self.columns, kind="confidence")
            return
        # With two classes, a confidence is at least 0.5. If every probability is, it could be either.
        if self.contents.values.min() >= 0.5 and not self.from_logits:
            raise self.table.error_listing_columns(
                f"If {self.value_names[0]!r} is the confidence in the predicted label, name it with "
                "--confidence_column; if it is the probability of the positive class, with --score_column."
            )
        self.columns = dataclasses.replace(self.columns, predicted_label=())  # It is P(positive).
        if self.options.positive_label is None and len(predicted.names) > 1:
            self.options = dataclasses.replace(
                self.options, positive_label=self.inferred_positive_label(predicted)
            )

    def inferred_positive_label(self, predicted: Labels) -> str | None:
        """Infers the positive class of a binary score: the label that is predicted at the highest scores.

        Returns None for a usual pair such as no and yes, whose positive class is known. Raises if the
        predicted labels are not a threshold on the score, or if high scores predict the pair's negative.
        """
        scores = self.contents.values[:, 0]
        positive_code = predicted.codes[scores.argmax()]
        predicts_positive = predicted.codes == positive_code
        if scores[predicts_positive].min() < scores[~predicts_positive].max():  # The two ranges overlap.
            raise self.table.error_listing_columns(
                f"The predicted labels do not follow {self.value_names[0]!r}. If it is the probability of "
                "the positive class, name it with --score_column; if it is a confidence, with "
                "--confidence_column."
            )
        positive = predicted.names[positive_code]
        pair = known_binary_pair(predicted.names)  # Such as ("no", "yes"), or empty.
        if pair and positive.casefold() == pair[0]:
            raise self.table.error_listing_columns(
                f"{self.value_names[0]!r} seems to score the negative class. "
                f"Say so with --positive_label={positive}."
            )
        return None if pair else positive

    def build(self, class_names: Sequence[str]) -> Predictions:
        return build_predictions(
            source=self.title,
            values=self.contents.values,
            labels=self.true_labels,
            from_logits=self.from_logits,
            describe_location=self.describe_value_location,
            source_class_names=class_names,
            options=self.options,
        )

    def from_multilabel_columns(self) -> Predictions:
        return self.build([tag_of(name) for name in self.value_names])

    def from_score(self) -> Predictions:
        """Builds the predictions from a binary score, whose name may give the positive label, as `p_spam`."""
        if self.options.positive_label is None:
            scored_class = canonical_label(header_names.class_in_name(self.value_names[0])).casefold()
            if scored_class in (negative for negative, _ in USUAL_PAIRS):
                raise UserError(
                    f"{self.table.name}: column {self.value_names[0]!r} seems to score the negative class. "
                    "Say which label it is the probability of with --positive_label."
                )
            # A usual pair of labels, such as no and yes, already says which is positive.
            if scored_class in map(str.casefold, self.true_labels.names) and not known_binary_pair(
                self.true_labels.names
            ):
                self.options = dataclasses.replace(self.options, positive_label=scored_class)
        return self.build(class_names=())

    def class_names(self) -> Sequence[str]:
        """Returns a class name for each value column: `prob_cat` or `cat`, whichever the labels use."""
        labels = {name.casefold() for name in self.true_labels.names}
        without_prefix = [header_names.class_in_name(header) for header in self.value_names]
        for spelling in (self.value_names, without_prefix):
            if any(canonical_label(name).casefold() in labels for name in spelling):
                return spelling
        return header_names.class_names(self.value_names)  # None matches a label, so strip the prefixes.

    def from_class_columns(self) -> Predictions:
        predictions = self.build(self.class_names())
        refuse_doubtful_order(predictions, self.true_labels, self.options)
        num_rows, num_classes = self.contents.values.shape
        absent_classes = np.setdiff1d(np.arange(num_classes), predictions.test.labels)
        # Logits need not sum to 1, so a stray column shows only as a class that no row has, in ample data.
        should_have_every_class = num_classes > 2 and num_rows >= 30 * num_classes
        if (
            self.from_logits
            and not self.options.class_columns
            and len(absent_classes) == 1
            and should_have_every_class
        ):
            raise UserError(
                f"{self.table.name}: no row's label is the class of column "
                f"{self.value_names[absent_classes[0]]!r}. Leave it out with "
                "--ignore_columns, or if it is a class, list all with --class_columns."
            )
        return predictions

    def from_confidence(self) -> Predictions:
        """Builds the predictions from a column of top-1 confidences, and whether each was correct."""
        if self.options.from_logits or self.options.positive_label is not None:
            raise UserError(
                f"{self.table.name} holds top-1 confidences only, "
                "so --from_logits and --positive_label do not apply."
            )
        values, _notes = checked_values(
            self.contents.values, logits=False, place=self.describe_value_location
        )
        confidence = values[:, 0]
        self.true_labels.refuse_missing(MISSING_LABEL_ADVICE)
        if not self.columns.predicted_label:  # Then the label column is one such as `is_correct`.
            no_or_yes = binary_task(self.true_labels, positive_label=None)
            correct = no_or_yes.encode_labels(self.true_labels)  # 0 or 1.
            return Predictions(self.title, TopLabel(class_names=()), Rows(confidence, correct))
        predicted = self.read_labels(self.columns.predicted_label[0])
        predicted.refuse_missing(MISSING_LABEL_ADVICE)
        correct, true_classes, class_names = compare_labels(self.true_labels, predicted, self.options)
        # The limit is 0.5, with a margin for rounding.
        if len(class_names) == 2 and confidence.min() < 0.495 and not self.options.confidence_column:
            raise UserError(
                f"{self.describe_value_location(int(confidence.argmin()), 0)}: "
                "with two classes, a top-1 confidence cannot be under 50%. "
                "If this is the probability of the positive class, name the column with "
                "--score_column; if it really is the confidence, with --confidence_column."
            )
        return Predictions(
            self.title, TopLabel(class_names), Rows(confidence, correct, true_classes=true_classes)
        )

    def with_weights_groups_segments_and_ids(self, rows: Rows) -> Rows:
        columns, contents = self.columns, self.contents
        categorical = {
            self.table.column_index(name, "--categorical_columns")
            for name in self.options.categorical_columns or ()
        }
        return dataclasses.replace(
            rows,
            weights=contents.weights(columns.weight[0]) if columns.weight else None,
            groups=contents.groups(columns.group[0]) if columns.group else None,
            segments={self.table.header[i]: contents.segments(i, i in categorical) for i in columns.segments},
            ids=self.cell_texts(columns.identifiers[0]) if columns.identifiers else None,
        )

    def predictions(self) -> Predictions:
        """Builds the predictions, with an account of how the table was read."""
        self.refuse_ambiguous_columns()
        # One score beside a column of predicted labels may be P(positive), or the confidence in that label.
        if self.columns.kind == "score" and self.columns.predicted_label:
            self.settle_score_or_confidence()  # May change `self.columns.kind` to "confidence".
        builders = {
            "classes": self.from_class_columns,
            "tags": self.from_multilabel_columns,
            "score": self.from_score,
            "confidence": self.from_confidence,
        }
        predictions = builders[self.columns.kind]()
        return dataclasses.replace(
            predictions,
            # `test` is the test set, which holds the table's rows.
            test=self.with_weights_groups_segments_and_ids(predictions.test),
            notes=(*self.notes, *predictions.notes),
            read_summary=_read_summary(self.table.header, self.columns, predictions),
            columns=tuple(self.value_names),
            # Rows that share an ID are not independent, which needs a warning unless groups allow for it.
            repeated_id_column=None
            if self.columns.group
            else self.contents.repeated_id(self.columns.identifiers),
            label_column=self.table.header[self.columns.labels[0]] if len(self.columns.labels) == 1 else None,
        )


def _read_summary(header: Sequence[str], columns: Columns, predictions: Predictions) -> str:
    """Returns one line that says which column was read in which role."""
    if columns.kind == "score":
        values_role = f"{'log-odds of ' if predictions.from_logits else 'P'}({predictions.class_names[1]!r})"
    elif columns.kind == "confidence":
        values_role = "confidence"
    else:
        values_role = "logits" if predictions.from_logits else "probabilities"
    truth_role = "correct" if columns.kind == "confidence" and not columns.predicted_label else "truth"
    roles = {
        truth_role: columns.labels,
        "predicted": columns.predicted_label,
        values_role: columns.values,
        "weights": columns.weight,
        "groups": columns.group,
        "segments": columns.segments,
    }
    parts = [
        f"{role}: {listed([header[i] for i in indices], most=5)}"
        for role, indices in roles.items()
        if indices
    ]
    parts.append(f"{len(predictions.test):,} rows")
    used = {i for indices in roles.values() for i in indices}
    if unused := [name for i, name in enumerate(header) if i not in used and name]:
        parts.append(f"not used: {listed(unused)}")
    return "; ".join(parts)


def from_table(table: TableReader, title: str, options: ReadOptions) -> Predictions:
    """Reads `Predictions` named `title` from a table, inferring the column roles that `options` omits."""
    list_column_names = f"{header_names.SCORE}|{header_names.PREDICTION}|probabilities"
    # A column of lists, such as `probs`, becomes `probs_0`, `probs_1` and so on.
    table = with_lists_expanded(table, lambda name: header_names.is_named_like(name, list_column_names))
    try:
        return _Interpreter(table, title, options).predictions()
    except UserError as error:
        # A multi-label table fails in some way as a single-label one, and the missing flag is the real cause.
        if options.multilabel or options.score_column or not looks_multilabel(table):
            raise
        raise table.error_listing_columns(
            "They look like a score and a label for each tag. If so, pass --multilabel."
        ) from error
