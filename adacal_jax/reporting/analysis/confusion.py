"""What a set of decisions got right and wrong."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from adacal_jax.decisions.error_counts import rate_of
from adacal_jax.decisions.rule import REFER, Rule
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.predictions.tasks import MultiLabel, Task

_MAX_CELLS = 200


@dataclasses.dataclass(frozen=True)
class ClassRates:
    """One class or label against the rest, among the cases that were not referred."""

    name: str
    sensitivity: float | None
    specificity: float | None
    precision: float | None
    f1: float | None


@dataclasses.dataclass(frozen=True)
class ConfusionCell:
    true: str
    decided: str | None  # None means referred.
    share: float


@dataclasses.dataclass(frozen=True)
class Confusion:
    """Decisions against true classes. Shares are of all cases, weighted. A multi-label case is one cell.

    Attributes:
      names: the classes of the confusion matrix. For multi-label data, "absent" and "present".
      cells: up to 200 of its non-zero cells: the mistakes, then the others, each from the largest down.
      rates: the rates of each class or label.
      positive: the share decided as positive, if there are two classes.
      cost: the mean cost of a case, if costs were given.
      cases: their number, or None if they are weighted.
      intervals: the "error" of the decided cases and, with two classes, their "recall" and "precision".
        Each is the value and its 95% interval.
    """

    names: list[str]
    cells: list[ConfusionCell]
    rates: list[ClassRates]
    referred: float
    wrong: float
    positive: float | None
    cost: float | None
    cases: int | None
    intervals: dict[str, list[float]]

    @property
    def macro_f1(self) -> float:
        return float(np.mean([rates.f1 or 0 for rates in self.rates]))


def _rates(
    names: Sequence[str], correct: np.ndarray, actual: np.ndarray, predicted: np.ndarray, total: np.ndarray
) -> list[ClassRates]:
    """Returns each class's one-vs-rest sensitivity, specificity, precision and F1.

    The arrays are `[K]` shares of the cases: `correct` is TP, `actual` is TP + FN, `predicted` is TP + FP,
    and `total` is TP + FP + FN + TN. Cases that were referred to a person are in none of them.
    """

    def ratio(numerator: float, denominator: float) -> float | None:
        return float(np.clip(numerator / denominator, 0, 1)) if denominator > 1e-12 else None

    true_negatives = total - actual - predicted + correct
    return [
        ClassRates(
            name=name,
            sensitivity=ratio(correct[k], actual[k]),
            specificity=ratio(true_negatives[k], total[k] - actual[k]),
            precision=ratio(correct[k], predicted[k]),
            f1=ratio(2 * correct[k], actual[k] + predicted[k]),
        )
        for k, name in enumerate(names)
    ]


def _class_rates(
    names: Sequence[str], labels: np.ndarray, decided: np.ndarray, shares: np.ndarray
) -> list[ClassRates]:
    """Returns each class's rates, from `[N]` true and decided classes and each row's share of the weight."""
    is_decided = decided != REFER
    return _rates(  # `bincount(classes, shares)` sums the shares by class.
        names,
        correct=np.bincount(labels, shares * (labels == decided), len(names)),
        actual=np.bincount(labels, shares * is_decided, len(names)),
        predicted=np.bincount(decided[is_decided], shares[is_decided], len(names)),
        total=np.full(len(names), (shares * is_decided).sum()),
    )


def _label_rates(
    names: Sequence[str], is_present: np.ndarray, decided: np.ndarray, row_shares: np.ndarray
) -> list[ClassRates]:
    """Returns each label's rates, from `[N, L]` truths and decisions and each row's share of the weight."""
    is_decided = decided != REFER
    return _rates(  # `row_shares @ mask` is each label's share of the rows in an `[N, L]` mask.
        names,
        correct=row_shares @ ((decided == 1) & is_present),
        actual=row_shares @ (is_decided & is_present),
        predicted=row_shares @ (decided == 1),
        total=row_shares @ is_decided,
    )


def _intervals(cases: Rows, decided: np.ndarray, positive: int | None) -> dict[str, list[float]]:
    """Returns `[value, low, high]` for the "error" and, given a `positive` class, "recall" and "precision".

    `decided` holds a class index or `REFER` for each of the `cases`. An undefined rate is left out.
    """
    is_right, is_decided = decided == cases.labels, decided != REFER
    # `rate_of(a, b, ...)` is the share of the rows in `b` that are also in `a`, with its 95% interval.
    rates = {"error": rate_of(~is_right, is_decided, cases)}
    if positive is not None:
        rates["recall"] = rate_of(is_right, is_decided & (cases.labels == positive), cases)
        rates["precision"] = rate_of(is_right, decided == positive, cases)
    return {name: list(rate) for name, rate in rates.items() if rate}


def _nonzero_cells(
    labels: np.ndarray, columns: np.ndarray, shares: np.ndarray, shape: tuple[int, int]
) -> tuple[np.ndarray, ...]:
    """Builds a sparse matrix of `shape`, to which case i adds `shares[i]` at `[labels[i], columns[i]]`.

    Returns the row, the column and the summed share of each cell that has a case.
    """
    flat_indices, cell_of_case = np.unique(
        np.ravel_multi_index((labels, columns), shape), return_inverse=True
    )
    cell_rows, cell_columns = np.unravel_index(flat_indices, shape)
    return cell_rows, cell_columns, np.bincount(cell_of_case, weights=shares)


def _listed_cells(
    names: Sequence[str], true: np.ndarray, columns: np.ndarray, shares: np.ndarray, is_mistake: np.ndarray
) -> list[ConfusionCell]:
    """Lists up to `_MAX_CELLS` cells of a confusion matrix: the mistakes, then the rest, largest first.

    The arrays have an entry for each non-zero cell. `true` and `columns` are its true and its decided class,
    as indices into `names`. One more column, `len(names)`, holds the cases that were referred to a person.
    """
    # The mistakes come first, so that the correct cells of many classes cannot crowd them out.
    order = np.lexsort((-shares, ~is_mistake))  # `lexsort` sorts by its last key first.
    return [
        ConfusionCell(
            true=names[true[k]],
            decided=None if columns[k] == len(names) else names[columns[k]],
            share=float(shares[k]),
        )
        for k in order[:_MAX_CELLS]
    ]


def confusion(task: Task, rows: Rows, decided: np.ndarray, rule: Rule | None) -> Confusion:
    """Returns the confusion matrix of `decided`, with per-class rates and, if `rule` has costs, the cost.

    `decided` holds class indices, and `REFER` for a case that goes to a person. It is `[N]`, with one case
    for each row. For multi-label data it is `[N, L]`: each entry is a case, of class "absent" or "present".
    """
    multilabel = isinstance(task, MultiLabel)
    matrix_names = ("absent", "present") if multilabel else task.class_names
    true_classes = rows.labels.astype(np.intp).ravel()
    num_classes, num_cases = len(matrix_names), len(true_classes)
    row_shares = (
        np.full(len(rows), 1 / len(rows)) if rows.weights is None else rows.weights / rows.weights.sum()
    )
    cases_per_row = rows.labels.shape[1] if multilabel else 1
    # Each case gets its row's share of the weight, rescaled so that the shares still sum to 1.
    case_shares = row_shares.repeat(cases_per_row) * len(rows) / num_cases
    if multilabel:
        rates = _label_rates(task.class_names, rows.labels == 1, decided, row_shares)
    else:
        rates = _class_rates(task.class_names, true_classes, decided, case_shares)

    # The confusion matrix is `[K, K + 1]`: the true class against the decided one, or "refer" at the end.
    # It is sparse: three arrays give each non-zero cell's true class, its column and its share.
    refer_column = num_classes
    cell_classes, cell_columns, cell_shares = _nonzero_cells(
        true_classes,
        columns=np.where(decided == REFER, refer_column, decided).ravel(),
        shares=case_shares,
        shape=(num_classes, num_classes + 1),
    )
    is_mistake = (cell_columns != cell_classes) & (cell_columns != refer_column)
    cost = None
    if rule is not None and rule.costs is not None:
        # `[K, K + 1]` like the matrix, whose last column gets `rule.referral`, the cost of a referral.
        costs = np.column_stack([rule.costs, np.full(num_classes, rule.referral or 0)])
        cost = float(cell_shares @ costs[cell_classes, cell_columns])
    return Confusion(
        names=list(matrix_names),
        cells=_listed_cells(matrix_names, cell_classes, cell_columns, cell_shares, is_mistake),
        rates=rates,
        referred=float(cell_shares[cell_columns == refer_column].sum()),
        wrong=float(cell_shares[is_mistake].sum()),
        positive=float(cell_shares[cell_columns == task.positive].sum()) if num_classes == 2 else None,
        cost=cost,
        cases=num_cases if rows.weights is None else None,
        # `task.events` gives one row for each case, so it flattens multi-label data.
        intervals=_intervals(task.events(rows), decided.ravel(), task.positive if num_classes == 2 else None),
    )
