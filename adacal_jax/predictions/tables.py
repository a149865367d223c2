"""From a table to `Predictions`."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from adacal_jax._io.cells import canonical
from adacal_jax._io.errors import UserError
from adacal_jax._io.tables import names
from adacal_jax._io.tables.contents import Contents
from adacal_jax._io.tables.table import TableReader, distinct, listed, numbers
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.predictions.assembly import assemble, ignored_note, refuse_doubtful_order
from adacal_jax.predictions.columns import Columns, Kind, find_columns
from adacal_jax.predictions.labels import IGNORE_MISSING, binary_task, ignored_rows, renamed
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.predictions.reading import ReadOptions, check_size
from adacal_jax.predictions.top_label import compare
from adacal_jax.tasks.labels import Labels, usual_pair
from adacal_jax.tasks.task import TopLabel
from adacal_jax.tasks.values import checked_values


class _Interpreter:
    """What the columns of one table mean, now that all of their rows are known."""

    def __init__(self, table: TableReader, title: str, reading: ReadOptions):
        self.table, self.title, self.reading = table, title, reading
        self.columns = found = find_columns(table, reading)
        self.headers = [table.header[i] for i in found.values]
        self.logits = reading.from_logits or names.says_logits(self.headers)
        beside = [
            found.prediction,
            found.weight,
            found.group,
            found.identifier,
            *found.segments,
            *found.maybe_weights,
        ]
        self.contents = Contents.read(table, found.values, [*found.truth, *found.twins, *beside], check_size)
        ignored = ignored_rows(self.truth(), reading)
        if ignored.any():
            self.contents = self.contents.take(np.flatnonzero(~ignored))
        self.notes = (*table.notes, *ignored_note(ignored.sum(), reading))
        self.contents.refuse_gaps(found.values)

    def place(self, row: int, column: int | None) -> str:
        return self.contents.place(row, None if column is None else self.columns.values[column])

    def labels(self, column: int) -> Labels:
        labels = Labels(*distinct(self.contents.texts[column]), lambda row: self.contents.place(row, column))
        return renamed(labels, self.reading)

    def truth(self) -> Labels:
        if len(self.columns.truth) == 1:
            return self.labels(self.columns.truth[0])
        flags = np.column_stack(
            [
                self.labels(column).encode(lambda name: {"0": 0, "1": 1}.get(name, 2))
                for column in self.columns.truth
            ]
        )
        if (wrong := flags.sum(1) != 1).any():
            raise UserError(
                f"{self.contents.place(int(wrong.argmax()))}: of --label_columns, "
                "one must be 1 and the others 0."
            )
        present, codes = np.unique(flags.argmax(1), return_inverse=True)
        return Labels(list(map(str, present)), codes, self.contents.place, positional=True)

    def refuse_rivals(self) -> None:
        """Columns that were passed over, and would give other figures."""
        truth = self.truth()
        for column in self.columns.twins:
            twin = self.labels(column)
            if (np.array(twin.names)[twin.codes] != np.array(truth.names)[truth.codes]).any():
                rivals = [self.table.header[i] for i in (*self.columns.truth, column)]
                raise self.table.fail(f"Choose between {listed(rivals)} with --label_column.")
        for column in self.columns.maybe_weights:
            if len(np.unique(numbers(self.contents.texts[column]))) > 1:
                raise self.table.fail(
                    f"If {self.table.header[column]!r} says how much each row stands for, "
                    "name it with --weight_column; "
                    "if not, with --ignore_columns."
                )

    def settle(self) -> None:
        """Whether a lone score beside predicted labels is P(positive), or the confidence in them."""
        assert self.columns.prediction is not None
        scores = self.contents.values[:, 0]
        predicted = self.labels(self.columns.prediction)
        if len({name.casefold() for name in self.truth().names}) > 2 and len(predicted.names) > 2:
            self.columns = dataclasses.replace(self.columns, kind=Kind.TOP_LABEL)
            return
        if scores.min() >= 0.5 and not self.logits:
            raise self.table.fail(
                f"If {self.headers[0]!r} is the confidence in the predicted label, "
                "name it with --confidence_column; if it "
                "is the probability of the positive class, with --score_column."
            )
        highest = predicted.codes == predicted.codes[scores.argmax()]
        if not highest.all() and self.reading.positive_label is None:
            favoured = predicted.names[predicted.codes[scores.argmax()]]
            pair = usual_pair(predicted.names)
            if scores[highest].min() < scores[~highest].max():
                raise self.table.fail(
                    f"The predicted labels do not follow {self.headers[0]!r}. "
                    "If it is the probability of the positive "
                    "class, name it with --score_column; if the confidence in them, with --confidence_column."
                )
            if pair and favoured.casefold() == pair[0]:
                raise self.table.fail(
                    f"{self.headers[0]!r} seems to score the negative class. "
                    f"Say so with --positive_label={favoured}."
                )
            self.reading = dataclasses.replace(self.reading, positive_label=None if pair else favoured)
        self.columns = dataclasses.replace(self.columns, kind=Kind.SCORE, prediction=None)

    def score(self) -> Predictions:
        truth = self.truth()
        subject = canonical(names.subject(self.headers[0])).casefold()
        reading, pair = self.reading, usual_pair([subject])
        if reading.positive_label is None and pair and subject == pair[0]:
            raise UserError(
                f"{self.table.name}: column {self.headers[0]!r} seems to score the negative class. "
                "Say which label it is "
                "the probability of with --positive_label."
            )
        if (
            reading.positive_label is None
            and subject in map(str.casefold, truth.names)
            and not usual_pair(truth.names)
        ):
            reading = dataclasses.replace(reading, positive_label=subject)
        return assemble(self.title, self.contents.values, truth, self.logits, self.place, (), reading)

    def classes(self) -> Predictions:
        truth, values = self.truth(), self.contents.values
        spellings = (self.headers, list(map(names.subject, self.headers)))
        labels = {name.casefold() for name in truth.names}
        named = (own for own in spellings if labels & {canonical(name).casefold() for name in own})
        class_names = next(named, names.class_names(self.headers))
        found = assemble(self.title, values, truth, self.logits, self.place, class_names, self.reading)
        refuse_doubtful_order(found, truth, self.reading)
        unused = np.setdiff1d(np.arange(values.shape[1]), found.test.labels)
        if (
            self.logits
            and not self.reading.class_columns
            and len(unused) == 1
            and len(values) >= 30 * values.shape[1] > 60
        ):
            raise UserError(  # Logits have no sum to give a stray column away.
                f"{self.table.name}: no row's label is the class of column {self.headers[unused[0]]!r}. "
                "Leave it out with "
                "--ignore_columns, or if it is a class, list all with --class_columns."
            )
        return found

    def top_label(self) -> Predictions:
        if self.reading.from_logits or self.reading.positive_label is not None:
            raise UserError(
                f"{self.table.name} holds top-1 confidences only, "
                "so --from_logits and --positive_label do not apply."
            )
        confidence = checked_values(self.contents.values, False, self.place)[0][:, 0]
        truth = self.truth()
        truth.refuse_missing(IGNORE_MISSING)
        if self.columns.prediction is None:
            correct = binary_task(truth, None).encode_labels(truth)
            return Predictions(self.title, TopLabel(()), Rows(confidence, correct))
        predicted = self.labels(self.columns.prediction)
        predicted.refuse_missing(IGNORE_MISSING)
        correct, true_classes, class_names = compare(truth, predicted, self.reading)
        if len(class_names) == 2 and confidence.min() < 0.495 and not self.reading.confidence_column:
            raise UserError(
                f"{self.place(int(confidence.argmin()), 0)}: of two classes, "
                "the predicted one cannot have under 50%. If "
                "this is the probability of the positive class, name the column with --score_column; "
                "if it is the "
                "confidence all the same, with --confidence_column."
            )
        return Predictions(
            self.title, TopLabel(class_names), Rows(confidence, correct, true_classes=true_classes)
        )

    def predictions(self) -> Predictions:
        self.refuse_rivals()
        if self.columns.kind is Kind.UNSETTLED:
            self.settle()
        found = {Kind.SCORE: self.score, Kind.CLASSES: self.classes, Kind.TOP_LABEL: self.top_label}[
            self.columns.kind
        ]()
        columns, contents = self.columns, self.contents
        rows = dataclasses.replace(
            found.test,
            weights=None if columns.weight is None else contents.weights(columns.weight),
            groups=None if columns.group is None else contents.groups(columns.group),
            segments={self.table.header[column]: contents.segments(column) for column in columns.segments},
            ids=None
            if columns.identifier is None
            else contents.texts[columns.identifier].to_numpy(zero_copy_only=False),
        )
        return dataclasses.replace(
            found,
            test=rows,
            notes=(*self.notes, *found.notes),
            reading=_description(self.table, columns, found),
            columns=tuple(self.headers),
        )


def _description(table: TableReader, columns: Columns, found: Predictions) -> str:
    if columns.kind is Kind.SCORE:
        values = f"{'log-odds of ' if found.from_logits else 'P'}({found.class_names[1]!r})"
    elif columns.kind is Kind.CLASSES:
        values = "logits" if found.from_logits else "probabilities"
    else:
        values = "confidence"
    roles: dict[str, Sequence[int | None] | None] = {
        "correct"
        if columns.kind is Kind.TOP_LABEL and columns.prediction is None
        else "truth": columns.truth,
        "predicted": [columns.prediction],
        values: columns.values,
        "weights": [columns.weight],
        "groups": [columns.group],
        "segments": columns.segments,
    }
    parts = [
        f"{role}: {listed([table.header[i] for i in own if i is not None], 5)}"
        for role, own in roles.items()
        if own and None not in own
    ]
    parts.append(f"{len(found.test):,} rows")
    used = columns.used
    if unused := [name for i, name in enumerate(table.header) if i not in used and name]:
        parts.append(f"not used: {listed(unused)}")
    return "; ".join(parts)


def from_table(table: TableReader, title: str, reading: ReadOptions) -> Predictions:
    return _Interpreter(table, title, reading).predictions()
