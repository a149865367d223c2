"""Building `Predictions` from a table."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from adacal_jax._io.cells import canonical, key
from adacal_jax._io.tables import names
from adacal_jax._io.tables.contents import Contents
from adacal_jax._io.tables.table import TableReader, distinct, listed, numbers, texts
from adacal_jax._io.tables.typed import with_lists_expanded
from adacal_jax.errors import UserError
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.predictions.assembly import assemble, ignored_note, refuse_doubtful_order
from adacal_jax.predictions.columns import Columns, Kind, find_columns, with_other_roles
from adacal_jax.predictions.label_flags import IGNORE_MISSING, binary_task, ignored_rows, renamed
from adacal_jax.predictions.labels import Labels, usual_pair
from adacal_jax.predictions.multilabel import assemble_multilabel, find_tags, looks_multilabel
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.predictions.reading import ReadOptions, check_size
from adacal_jax.predictions.tasks import TopLabel
from adacal_jax.predictions.top_label import compare
from adacal_jax.predictions.values import checked_values


def _refuse_unnamed_weights(contents: Contents, columns: Columns) -> None:
    """Raises if an unused column is named like sample weights, unless it is constant and so harmless."""
    for column in columns.maybe_weights:
        if len(np.unique(numbers(contents.cells[column]))) > 1:
            raise contents.table.fail(
                f"If {contents.table.header[column]!r} holds sample weights, "
                "name it with --weight_column; "
                "if not, with --ignore_columns."
            )


class _Interpreter:
    """Reads a whole table, checks the inferred column roles against all rows, and builds `Predictions`.

    `columns` holds the column indices by role, and `reading` the user's flags. `contents.values` are the
    `[N, K]` scores, from the columns called `value_names`. A `Labels` holds a column's distinct labels as
    `names`, and each row's index into them as `codes`.
    """

    def __init__(self, table: TableReader, title: str, reading: ReadOptions):
        self.table, self.title, self.reading = table, title, reading
        self.columns = find_columns(table, reading)
        self.value_names = [table.header[i] for i in self.columns.values]
        self.from_logits = reading.from_logits or names.says_logits(self.value_names)
        self.contents = Contents.read(
            table,
            numeric=self.columns.values,
            others=[*self.columns.truth, *self.columns.others],
            check_size=check_size,
        )
        ignored = ignored_rows(self.truth(), reading)
        if ignored.any():
            self.contents = self.contents.take(np.flatnonzero(~ignored))
        self.notes = (*table.notes, *ignored_note(ignored.sum(), reading))
        self.contents.refuse_gaps(self.columns.values)

    def place(self, row: int, column: int | None) -> str:
        # `column` counts the value columns only, not those of the whole table.
        return self.contents.place(row, None if column is None else self.columns.values[column])

    def labels(self, column: int) -> Labels:
        label_names, codes = distinct(self.contents.cells[column])
        labels = Labels(label_names, codes, place=lambda row: self.contents.place(row, column))
        return renamed(labels, self.reading)

    def truth(self) -> Labels:
        """Returns the true labels, decoding one-hot columns if there are several."""
        if len(self.columns.truth) == 1:
            return self.labels(self.columns.truth[0])
        # Any cell other than 0 or 1 counts as 2, so that its row fails the check below.
        one_hot = np.column_stack(
            [
                self.labels(column).encode(lambda name: {"0": 0, "1": 1}.get(name, 2))
                for column in self.columns.truth
            ]
        )
        if (wrong := one_hot.sum(1) != 1).any():
            raise UserError(
                f"{self.contents.place(int(wrong.argmax()))}: of --label_columns, "
                "one must be 1 and the others 0."
            )
        present, codes = np.unique(one_hot.argmax(1), return_inverse=True)
        return Labels(list(map(str, present)), codes, self.contents.place, positional=True)

    def refuse_rivals(self) -> None:
        """Raises if an unused column may be the labels or sample weights, and would change the metrics."""
        truth = self.truth()
        for column in self.columns.twins:  # Those that equal the label column in the table's first rows.
            twin = self.labels(column)
            if (np.array(twin.names)[twin.codes] != np.array(truth.names)[truth.codes]).any():
                rivals = [self.table.header[i] for i in (*self.columns.truth, column)]
                raise self.table.fail(f"Choose between {listed(rivals)} with --label_column.")
        _refuse_unnamed_weights(self.contents, self.columns)

    def settle_score_or_confidence(self) -> None:
        """Decides whether a single score next to predicted labels is P(positive) or a top-1 confidence.

        Sets `self.columns.kind`, and the positive label if the predictions show it. Raises if it is unclear.
        """
        assert self.columns.prediction is not None
        scores = self.contents.values[:, 0]
        predicted = self.labels(self.columns.prediction)
        # With more than two classes, it cannot be a binary score.
        if len({name.casefold() for name in self.truth().names}) > 2 and len(predicted.names) > 2:
            self.columns = dataclasses.replace(self.columns, kind=Kind.TOP_LABEL)
            return
        if scores.min() >= 0.5 and not self.from_logits:  # Only a score below 0.5 rules out a confidence.
            raise self.table.fail(
                f"If {self.value_names[0]!r} is the confidence in the predicted label, "
                "name it with --confidence_column; if it "
                "is the probability of the positive class, with --score_column."
            )
        # The label predicted at the highest score is the one that the score is for.
        favoured_code = predicted.codes[scores.argmax()]
        predicts_favoured = predicted.codes == favoured_code
        if not predicts_favoured.all() and self.reading.positive_label is None:
            favoured = predicted.names[favoured_code]
            pair = usual_pair(predicted.names)  # (negative, positive), such as ("no", "yes"), or empty.
            # No threshold on the score gives these predictions.
            if scores[predicts_favoured].min() < scores[~predicts_favoured].max():
                raise self.table.fail(
                    f"The predicted labels do not follow {self.value_names[0]!r}. "
                    "If it is the probability of the positive "
                    "class, name it with --score_column; if it is a confidence, with --confidence_column."
                )
            if pair and favoured.casefold() == pair[0]:
                raise self.table.fail(
                    f"{self.value_names[0]!r} seems to score the negative class. "
                    f"Say so with --positive_label={favoured}."
                )
            # A pair such as no and yes already says which label is positive.
            self.reading = dataclasses.replace(self.reading, positive_label=None if pair else favoured)
        self.columns = dataclasses.replace(self.columns, kind=Kind.SCORE, prediction=None)

    def from_score(self) -> Predictions:
        truth = self.truth()
        reading = self.reading
        scored_class = canonical(names.subject(self.value_names[0])).casefold()  # "p_spam" gives "spam".
        pair = usual_pair([scored_class])  # (negative, positive), such as ("no", "yes"), or empty.
        if reading.positive_label is None and pair and scored_class == pair[0]:
            raise UserError(
                f"{self.table.name}: column {self.value_names[0]!r} seems to score the negative class. "
                "Say which label it is "
                "the probability of with --positive_label."
            )
        # If the column is named after a label, that is the positive one, unless the labels are such a pair.
        if (
            reading.positive_label is None
            and scored_class in map(str.casefold, truth.names)
            and not usual_pair(truth.names)
        ):
            reading = dataclasses.replace(reading, positive_label=scored_class)
        return assemble(
            self.title, self.contents.values, truth, self.from_logits, self.place, names=(), reading=reading
        )

    def class_names(self, truth: Labels) -> Sequence[str]:
        """Names the columns' classes as the labels do: by the whole header, or `cat` for `prob_cat`."""
        labels = {name.casefold() for name in truth.names}
        without_prefix = [names.subject(header) for header in self.value_names]
        for spelling in (self.value_names, without_prefix):
            if any(canonical(name).casefold() in labels for name in spelling):
                return spelling
        return names.class_names(self.value_names)  # No header matches a label, so just strip the prefixes.

    def from_class_columns(self) -> Predictions:
        truth = self.truth()
        values = self.contents.values
        class_names = self.class_names(truth)
        predictions = assemble(
            self.title, values, truth, self.from_logits, self.place, class_names, self.reading
        )
        refuse_doubtful_order(predictions, truth, self.reading)
        num_rows, num_classes = values.shape
        absent_classes = np.setdiff1d(np.arange(num_classes), predictions.test.labels)
        should_have_every_class = num_classes > 2 and num_rows >= 30 * num_classes
        if (
            self.from_logits
            and not self.reading.class_columns
            and len(absent_classes) == 1
            and should_have_every_class
        ):
            raise UserError(  # Logits need not sum to 1, so only the labels can reveal a stray column.
                f"{self.table.name}: no row's label is the class of column "
                f"{self.value_names[absent_classes[0]]!r}. Leave it out with "
                "--ignore_columns, or if it is a class, list all with --class_columns."
            )
        return predictions

    def from_confidence(self) -> Predictions:
        """Builds the predictions from a top-1 confidence column."""
        if self.reading.from_logits or self.reading.positive_label is not None:
            raise UserError(
                f"{self.table.name} holds top-1 confidences only, "
                "so --from_logits and --positive_label do not apply."
            )
        values, _notes = checked_values(self.contents.values, logits=False, place=self.place)
        confidence = values[:, 0]
        truth = self.truth()
        truth.refuse_missing(IGNORE_MISSING)
        if self.columns.prediction is None:  # Then `truth` says whether each prediction was correct.
            correct = binary_task(truth, positive_label=None).encode_labels(truth)
            return Predictions(self.title, TopLabel(class_names=()), Rows(confidence, correct))
        predicted = self.labels(self.columns.prediction)
        predicted.refuse_missing(IGNORE_MISSING)
        correct, true_classes, class_names = compare(truth, predicted, self.reading)
        # The limit is 0.5, with a margin for rounding.
        if len(class_names) == 2 and confidence.min() < 0.495 and not self.reading.confidence_column:
            raise UserError(
                f"{self.place(int(confidence.argmin()), 0)}: with two classes, a top-1 confidence cannot be "
                "under 50%. If this is the probability of the positive class, name the column with "
                "--score_column; if it really is the confidence, with --confidence_column."
            )
        return Predictions(
            self.title, TopLabel(class_names), Rows(confidence, correct, true_classes=true_classes)
        )

    def predictions(self) -> Predictions:
        self.refuse_rivals()
        if self.columns.kind is Kind.UNSETTLED:
            self.settle_score_or_confidence()
        builders = {
            Kind.SCORE: self.from_score,
            Kind.CLASSES: self.from_class_columns,
            Kind.TOP_LABEL: self.from_confidence,
        }
        predictions = builders[self.columns.kind]()
        return _with_other_columns(predictions, self.contents, self.columns, self.reading, self.notes)


def _with_other_columns(
    predictions: Predictions, contents: Contents, columns: Columns, reading: ReadOptions, notes: Sequence[str]
) -> Predictions:
    """Adds the rows' weights, groups, segments and IDs, and the account of how the table was read."""
    table = contents.table
    categorical = {table.column(name, "--categorical_columns") for name in reading.categorical_columns or ()}
    rows = dataclasses.replace(
        predictions.test,
        weights=None if columns.weight is None else contents.weights(columns.weight),
        groups=None if columns.group is None else contents.groups(columns.group),
        segments={
            table.header[column]: contents.segments(column, column in categorical)
            for column in columns.segments
        },
        ids=(
            texts(contents.cells[columns.identifiers[0]]).to_numpy(zero_copy_only=False)
            if columns.identifiers
            else None
        ),
    )
    return dataclasses.replace(
        predictions,
        test=rows,
        notes=(*notes, *predictions.notes),
        reading=_description(table, columns, predictions),
        columns=tuple(table.header[k] for k in columns.values),
        repeated_id=contents.repeated_id(columns.identifiers) if columns.group is None else None,
        label_column=table.header[columns.truth[0]] if len(columns.truth) == 1 else None,
    )


def _from_multilabel_table(table: TableReader, title: str, reading: ReadOptions) -> Predictions:
    tags, score_columns, label_columns = find_tags(table, reading)
    columns = with_other_roles(
        table, reading, Columns(Kind.CLASSES, truth=label_columns, values=score_columns)
    )
    contents = Contents.read(table, score_columns, [*label_columns, *columns.others], check_size)
    contents.refuse_gaps(score_columns)
    _refuse_unnamed_weights(contents, columns)
    labels = np.column_stack([texts(contents.cells[k]).to_numpy(zero_copy_only=False) for k in label_columns])
    logits = reading.from_logits or names.says_logits([table.header[k] for k in score_columns])
    # For error messages: where the score, and the label, of a row and tag index are in the file.
    # An error about a whole row has the tag None, and points to the first score column.
    places = (
        lambda row, tag: contents.place(row, score_columns[tag or 0]),
        lambda row, tag: contents.place(row, label_columns[tag]),
    )
    predictions = assemble_multilabel(title, contents.values, labels, logits, places, tags, reading)
    return _with_other_columns(predictions, contents, columns, reading, table.notes)


def _description(table: TableReader, columns: Columns, predictions: Predictions) -> str:
    """Returns one line that says which column was read in which role."""
    if columns.kind is Kind.SCORE:
        values_role = f"{'log-odds of ' if predictions.from_logits else 'P'}({predictions.class_names[1]!r})"
    elif columns.kind is Kind.CLASSES:
        values_role = "logits" if predictions.from_logits else "probabilities"
    else:
        values_role = "confidence"
    truth_role = "correct" if columns.kind is Kind.TOP_LABEL and columns.prediction is None else "truth"
    roles: dict[str, Sequence[int | None] | None] = {
        truth_role: columns.truth,
        "predicted": [columns.prediction],
        values_role: columns.values,
        "weights": [columns.weight],
        "groups": [columns.group],
        "segments": columns.segments,
    }
    parts = [
        f"{role}: {listed([table.header[i] for i in indices if i is not None], most=5)}"
        for role, indices in roles.items()
        if indices and None not in indices  # A role without a column is [] or [None].
    ]
    parts.append(f"{len(predictions.test):,} rows")
    used = columns.used
    if unused := [name for i, name in enumerate(table.header) if i not in used and name]:
        parts.append(f"not used: {listed(unused)}")
    return "; ".join(parts)


def from_table(table: TableReader, title: str, reading: ReadOptions) -> Predictions:
    """Reads `Predictions` named `title` from a table, inferring the column roles that `reading` omits."""
    list_column_names = f"{names.SCORE}|{names.PREDICTION}|probabilities"
    # A column of lists, such as `probs`, becomes `probs_0`, `probs_1` and so on.
    table = with_lists_expanded(table, lambda name: re.fullmatch(list_column_names, key(name)))
    if reading.multilabel:
        return _from_multilabel_table(table, title, reading)
    try:
        return _Interpreter(table, title, reading).predictions()
    except UserError as error:
        # A multi-label table fails in some way as a single-label one, and the missing flag is the real cause.
        if reading.score_column or not looks_multilabel(table):
            raise
        raise table.fail(
            "They look like a score and a label for each tag. If so, pass --multilabel."
        ) from error
