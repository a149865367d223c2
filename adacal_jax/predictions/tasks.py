"""The tasks: binary, multi-class, top-label and multi-label."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from scipy import special

from adacal_jax._io.cells import canonical_label
from adacal_jax._io.tables.table import listed
from adacal_jax.errors import UserError
from adacal_jax.metrics.log_space import binary_nll, probabilities, to_log_space
from adacal_jax.metrics.offline.outcomes import Outcomes
from adacal_jax.metrics.offline.row_scores import RowScores, score_rows
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.predictions.labels import Labels, case_normaliser, known_binary_pair


@dataclasses.dataclass(frozen=True)
class Task:
    """A kind of classification problem.

    Attributes:
      class_names: the classes, in the order of the probability columns.
      positive: the class that a single score refers to. It only matters with two classes.
      is_positive_known: whether the user or the class names settle `positive`. If not, it is the second.
      scalings: the plain scaling methods that a report compares. The first is the task's usual one.
    """

    name: ClassVar[str]
    scalings: ClassVar[tuple[str, ...]] = ("temperature",)
    can_be_calibrated: ClassVar[bool] = True

    class_names: tuple[str, ...]
    positive: int = 1
    is_positive_known: bool = dataclasses.field(default=True, compare=False)

    def encode_labels(self, labels: Labels, cure: str = "") -> np.ndarray:
        """Returns `[N]` class indices, and raises for a label that is not a class.

        Args:
          labels: class indices if `labels.are_class_indices`, else class names in any usual spelling.
          cure: advice to append to the error.
        """
        num_classes = len(self.class_names)
        names = [str(k) for k in range(num_classes)] if labels.are_class_indices else list(self.class_names)
        fold = case_normaliser([canonical_label(name) for name in names])
        # Labels match loosely: "3.0" is "3", and case is ignored unless it tells two classes apart.
        by_any_spelling = {fold(canonical_label(name)): k for k, name in enumerate(names)}
        by_exact_name = {name: k for k, name in enumerate(names)}
        positions = {  # Each label's class index, or -1 if it has none.
            label: by_exact_name.get(label, by_any_spelling.get(fold(canonical_label(label)), -1))
            for label in labels.names
        }
        expected = f"from 0 to {num_classes - 1}" if labels.are_class_indices else listed(names, 5)
        cure = cure or f"The {num_classes} classes are {expected}."
        labels.refuse(lambda label: positions[label] < 0, f"is not a class. {cure}")
        return labels.encode(lambda label: positions[label])

    def probabilities(self, rows: Rows, from_logits: bool) -> np.ndarray:
        """Returns the rows' values as float64 probabilities of the same shape."""
        values = rows.values.astype(np.float64, copy=False)
        return np.asarray(probabilities(values)) if from_logits else values

    def events(self, rows: Rows) -> Rows:
        """Returns the weights, groups and segments of the events that `outcomes` forms: one per row."""
        return rows

    def true_classes(self, rows: Rows) -> np.ndarray | None:
        """Returns each row's true class index, or None if the data does not say."""
        return rows.labels

    def score(self, rows: Rows, from_logits: bool, num_bins: int) -> RowScores:
        """Computes the per-row scores that the top-label metrics are made from."""
        return score_rows(rows, from_logits, num_bins)

    def outcomes(self, rows: Rows, from_logits: bool, scores: RowScores) -> Outcomes:
        """Returns the binary outcomes to measure calibration on: by default, top-label correctness."""
        return scores.top_label


@dataclasses.dataclass(frozen=True)
class Multiclass(Task):
    """One label among three or more classes, with a probability for each class."""

    name: ClassVar[str] = "multiclass"


@dataclasses.dataclass(frozen=True)
class Binary(Task):
    """Two classes. Calibration is measured on the probability of the positive one."""

    name: ClassVar[str] = "binary"
    scalings: ClassVar[tuple[str, ...]] = ("platt", "temperature")

    def log_odds(self, rows: Rows, from_logits: bool) -> np.ndarray:
        """Returns the positive class's `[N]` log-odds, which are infinite for a probability of 0 or 1."""
        values = rows.values[:, [1 - self.positive, self.positive]].astype(np.float64, copy=False)
        return np.asarray(to_log_space(values, from_logits))[:, 0]  # Two columns give `[N, 1]` log-odds.

    def outcomes(self, rows: Rows, from_logits: bool, scores: RowScores) -> Outcomes:
        """Pairs each row's probability of the positive class with whether that is its label."""
        if from_logits:
            probs = special.expit(self.log_odds(rows, from_logits=True))
        else:
            probs = rows.values[:, self.positive].astype(np.float64)
        return Outcomes(
            probs,
            hits=rows.labels == self.positive,
            num_bins=scores.top_label.num_bins,
            weights=rows.weights,
            groups=rows.groups,
        )


@dataclasses.dataclass(frozen=True)
class TopLabel(Task):
    """Only the top-1 confidence is known, and whether the prediction was correct."""

    name: ClassVar[str] = "top_label"
    scalings: ClassVar[tuple[str, ...]] = ()
    can_be_calibrated: ClassVar[bool] = False

    def true_classes(self, rows: Rows) -> np.ndarray | None:
        return rows.true_classes

    def score(self, rows: Rows, from_logits: bool, num_bins: int) -> RowScores:
        confidence = rows.values.astype(np.float64)
        return RowScores(Outcomes(confidence, rows.labels == 1, num_bins, rows.weights, rows.groups))


@dataclasses.dataclass(frozen=True)
class Tokens(TopLabel):
    """Logits that were too large to keep. A row's values are `[confidence, NLL]`."""

    def score(self, rows: Rows, from_logits: bool, num_bins: int) -> RowScores:
        top = super().score(rows.with_values(rows.values[:, 0]), from_logits, num_bins).top_label
        return RowScores(top, losses={"nll": rows.values[:, 1]})


@dataclasses.dataclass(frozen=True)
class MultiLabel(Task):
    """Any number of labels per row. Values and labels are both `[N, L]`, and each cell is a binary event."""

    name: ClassVar[str] = "multilabel"
    scalings: ClassVar[tuple[str, ...]] = ()

    def encode_labels(self, labels: Labels, cure: str = "") -> np.ndarray:
        """Returns `[N, L]` zeros and ones, from the labels of all cells in row-major order.

        `cure` is advice for the base class's error message, and unused here, as these errors give their own.
        """
        labels = labels.with_canonical_spellings()
        pair = known_binary_pair(labels.names) or ("0", "1")  # (negative, positive), such as ("no", "yes").
        labels.refuse(
            lambda name: name.casefold() not in pair, "is not 0 or 1, as a multi-label cell must be."
        )
        # (-1, 1) is a usual pair too, so it passes the check above, but here it is ambiguous.
        labels.refuse(lambda name: name == "-1", "may mean absent or unknown. Write 0 for absent.")
        return labels.encode(lambda name: pair.index(name.casefold())).reshape(-1, len(self.class_names))

    def probabilities(self, rows: Rows, from_logits: bool) -> np.ndarray:
        values = rows.values.astype(np.float64, copy=False)
        return special.expit(values) if from_logits else values

    def events(self, rows: Rows) -> Rows:
        """Flattens `[N, L]` rows into `N * L` binary ones, each with its row's weight, group and segments.

        The cells of a row are correlated, so without groups each original row becomes a group.
        """
        row_of_cell = np.arange(len(rows)).repeat(len(self.class_names))
        # `take` repeats each row L times. A placeholder spares it from doing that to the `[N, L]` arrays.
        placeholder = np.empty(len(rows))
        cells = dataclasses.replace(rows, values=placeholder, labels=placeholder, ids=None).take(row_of_cell)
        groups = row_of_cell if cells.groups is None else cells.groups
        return dataclasses.replace(
            cells, values=rows.values.ravel(), labels=rows.labels.ravel(), groups=groups
        )

    def true_classes(self, rows: Rows) -> None:
        return None

    def score(self, rows: Rows, from_logits: bool, num_bins: int) -> RowScores:
        """Scores each of the `N * L` cells as a binary prediction, with its NLL and Brier score."""
        cells = self.events(rows)  # Flattened to `[N * L]`.
        probs, is_present = self.probabilities(cells, from_logits), cells.labels == 1
        log_odds = np.asarray(to_log_space(cells.values[:, None].astype(np.float64), from_logits))[:, 0]
        nll = binary_nll(log_odds, is_present, from_logits)  # Capped if the input was probabilities.
        return RowScores(
            Outcomes(probs, is_present, num_bins, cells.weights, cells.groups),
            losses={"nll": nll, "brier": (probs - is_present) ** 2},
        )


def task_for(class_names: Sequence[str], positive: int = 1) -> Task:
    """Returns the task of a model that gives a probability for each of these classes."""
    return (Binary if len(class_names) == 2 else Multiclass)(tuple(class_names), positive)


def numbered_classes(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def task_with_positive(source: str, names: Sequence[str], positive_label: str | None) -> Task:
    """Returns the task for the classes `names`, and settles which of two is the positive one.

    That is `positive_label` if given, else a class with a name such as "yes" or "1", else the second.
    """
    keys = [canonical_label(name).casefold() for name in names]
    if positive_label is None:
        pair = known_binary_pair(names)  # (negative, positive), such as ("no", "yes"), or empty.
        positive = keys.index(pair[1]) if pair and pair[1] in keys else 1
        return dataclasses.replace(task_for(names, positive), is_positive_known=bool(pair))
    wanted = canonical_label(positive_label).casefold()
    if len(names) > 2 or wanted not in keys:
        raise UserError(f"--positive_label must be one of two classes, but {source} has {listed(names, 5)}.")
    return task_for(names, keys.index(wanted))
