"""What a set of decisions got right and wrong."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from adacal_jax.decisions.error_counts import rate_of
from adacal_jax.decisions.rule import REFER, Rule
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.predictions.tasks import MultiLabel, Task

_MAX_CELLS = 200
_PRESENCE = ("absent", "present")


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
      cells: its 200 largest non-zero cells.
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
        return float(np.mean([x.f1 or 0 for x in self.rates]))


def _rates(
    names: Sequence[str], hits: np.ndarray, true: np.ndarray, called: np.ndarray, total: np.ndarray
) -> list[ClassRates]:
    def ratio(part: float, whole: float) -> float | None:
        return float(np.clip(part / whole, 0, 1)) if whole > 1e-12 else None

    return [
        ClassRates(
            name,
            ratio(hit, actual),
            ratio(n - actual - said + hit, n - actual),
            ratio(hit, said),
            ratio(2 * hit, actual + said),
        )
        for name, hit, actual, said, n in zip(names, hits, true, called, total, strict=True)
    ]


def _intervals(events: Rows, decided: np.ndarray, positive: int | None) -> dict[str, list[float]]:
    is_right, is_decided = decided == events.labels, decided != REFER
    rates = {"error": rate_of(~is_right, is_decided, events)}
    if positive is not None:
        rates["recall"] = rate_of(is_right, is_decided & (events.labels == positive), events)
        rates["precision"] = rate_of(is_right, decided == positive, events)
    return {name: list(rate) for name, rate in rates.items() if rate}


def confusion(task: Task, rows: Rows, decided: np.ndarray, rule: Rule | None) -> Confusion:
    """Tallies `decided`, which holds class indices and -1 for "refer". `rule` gives the costs, if any."""
    multilabel = isinstance(task, MultiLabel)
    names = _PRESENCE if multilabel else task.class_names
    count, labels = len(names), rows.labels.astype(np.intp).ravel()
    row_shares = (
        np.full(len(rows), 1 / len(rows)) if rows.weights is None else rows.weights / rows.weights.sum()
    )
    shares = row_shares.repeat(len(labels) // len(rows)) * len(rows) / len(labels)
    is_referred = decided.ravel() == REFER
    actions = np.where(is_referred, count, decided.ravel())
    if multilabel:
        is_decided = decided != REFER
        sums = (
            row_shares @ (is_decided & x)
            for x in ((decided == 1) & (rows.labels == 1), rows.labels == 1, decided == 1, True)
        )
        rates = _rates(task.class_names, *sums)
    else:
        kept = shares * ~is_referred
        true, called = np.bincount(labels, kept, count), np.bincount(actions, kept, count + 1)[:count]
        hits = np.bincount(labels, kept * (labels == actions), count)
        rates = _rates(names, hits, true, called, np.full(count, kept.sum()))

    keys, cell_of = np.unique(labels * (count + 1) + actions, return_inverse=True)
    cell_shares = np.bincount(cell_of, shares)
    true_class, action = np.divmod(keys, count + 1)
    # Mistakes come first, so that with many classes the correct cells do not crowd them out.
    order = np.lexsort((-cell_shares, (action == true_class) | (action == count)))[:_MAX_CELLS]
    cells = [
        ConfusionCell(names[true_class[k]], (*names, None)[action[k]], float(cell_shares[k])) for k in order
    ]
    cost = None
    if rule is not None and rule.costs is not None:
        costs = np.column_stack([rule.costs, np.full(count, rule.referral or 0)])
        cost = float(cell_shares @ costs[true_class, action])
    return Confusion(
        list(names),
        cells,
        rates,
        referred=float(cell_shares[action == count].sum()),
        wrong=float(cell_shares[(action != true_class) & (action != count)].sum()),
        positive=float(cell_shares[action == task.positive].sum()) if count == 2 else None,
        cost=cost,
        cases=len(labels) if rows.weights is None else None,
        intervals=_intervals(task.events(rows), decided.ravel(), task.positive if count == 2 else None),
    )
