"""The page's tables on decisions: the rule beside the default, the confusion matrix, and per-class rates."""

from adacal_jax.reporting.analysis.confusion import Confusion, ConfusionCell
from adacal_jax.reporting.analysis.decision import Decision
from adacal_jax.reporting.rendering.by_task import VIEWS
from adacal_jax.reporting.rendering.sections import Row, Section, optional, shortened
from adacal_jax.reporting.rendering.tables import Cell, MetricTable, counted
from adacal_jax.reporting.results import Results

_MAX_MATRIX = 12  # With more classes, the most frequent mistakes are listed instead.


def _mistakes(confusion: Confusion) -> list[ConfusionCell]:
    """Returns the cells of wrong decisions, largest first. A referral, which is None, is not wrong."""
    return [cell for cell in confusion.cells if cell.decided not in (None, cell.true)]


def _outcome_cells(outcome: Confusion, results: Results, refers: bool) -> dict[str, Cell]:
    """Formats one row of the decision table, as cells by column heading: counts, then rates, then cost.

    `refers` is whether the rule passes any cases to a person instead of deciding them.
    """
    if outcome.positive is None:  # There are more than two classes.
        shares = {"Wrong": outcome.wrong}
        rate_names = ["error"]
    else:
        positive = results.positive_label or "present"  # A multi-label case is "absent" or "present".
        shares = {
            "Flagged": outcome.positive,
            "Missed": sum(cell.share for cell in _mistakes(outcome) if cell.true == positive),
            "False alarms": sum(cell.share for cell in _mistakes(outcome) if cell.true != positive),
        }
        rate_names = ["recall", "precision", "error"] if refers else ["recall", "precision"]
    if refers:
        shares["Referred"] = outcome.referred
    # `counted` formats a share as a count, or as a percentage if the cases are weighted (`cases` is None).
    cells = {title: Cell(counted(share, outcome.cases)) for title, share in shares.items()}
    for name in rate_names:
        if name in outcome.intervals:
            value, low, high = outcome.intervals[name]
            cells[name.capitalize()] = Cell(f"{value:.1%}", f"{low:.1%} to {high:.1%}")
        else:  # The rate is undefined.
            cells[name.capitalize()] = Cell("n/a")
    if results.task == "multilabel":
        cells["Macro-F1"] = Cell(f"{outcome.macro_f1:.3f}")
    if outcome.cost is not None and outcome.cases is not None:
        cells["Cost"] = Cell(f"{outcome.cost * outcome.cases:,.10g}")
    elif outcome.cost is not None:  # Weighted cases have no count.
        cells["Cost per case"] = Cell(f"{outcome.cost:.4g}")
    return cells


def decision_table(results: Results) -> MetricTable | None:
    """Returns what the model does today, beside what it would do with the rule. None without a rule."""
    if (decision := results.decision) is None:
        return None
    refers = decision.outcome.referred > 0
    today = _outcome_cells(decision.default, results, refers)
    with_rule = _outcome_cells(decision.outcome, results, refers)
    rows = {f"Today ({VIEWS[results.task].default_rule})": today, "With the rule": with_rule}
    return MetricTable(list(today), {title: list(cells.values()) for title, cells in rows.items()})


def _confusion_section(confusion: Confusion, text: str) -> Section:
    """Builds the confusion matrix or, with many classes, a list of the ten most frequent mistakes."""
    if len(confusion.names) > _MAX_MATRIX:
        rows = [
            Row([cell.true, str(cell.decided), counted(cell.share, confusion.cases)])
            for cell in _mistakes(confusion)[:10]
        ]
        return Section(
            name="confusion",
            title="Most frequent mistakes",
            text=text,
            headings=["True class", "Decided as", "Cases"],
            rows=rows,
        )
    shares = {(cell.true, cell.decided): cell.share for cell in confusion.cells}
    prefix = "Decided " if len(confusion.names) == 2 else ""
    # Each decision's heading. The decision None is a referral.
    headings: dict[str | None, str] = {name: prefix + name for name in confusion.names}
    headings |= {None: "Referred"} if confusion.referred else {}
    rows = [
        Row([true, *(counted(shares.get((true, decided), 0), confusion.cases) for decided in headings)])
        for true in confusion.names
    ]
    return Section(
        name="confusion",
        title="Confusion matrix",
        text=f"{text} Columns are decisions.",
        headings=["True class", *headings.values()],
        rows=rows,
    )


def _class_rates_section(confusion: Confusion, decision: Decision | None) -> Section:
    """Builds the table of each class's rates. A multi-label rule adds each label's threshold."""
    thresholds = decision.label_thresholds if decision else {}
    all_rows = []
    for rates in confusion.rates:
        values = (rates.sensitivity, rates.specificity, rates.precision, rates.f1)
        cells = [rates.name, *(optional("{:.1%}".format, value) for value in values)]
        if thresholds:
            cells.append(optional(repr, thresholds[rates.name]))
        all_rows.append(Row(cells))
    rows, note = shortened(all_rows, "classes")
    among = ", among the cases that were decided" if confusion.referred else ""
    text = f"Each class against the rest{among}.{note}"
    headings = ["Class", "Sensitivity", "Specificity", "Precision", "F1"]
    if decision and thresholds:
        text = " ".join([text, *decision.warnings[:20]])
        headings.append("Threshold")
    return Section("rates", "Results by class", text, headings, rows, folded=len(rows) > _MAX_MATRIX)


def decision_sections(results: Results) -> list[Section]:
    """Returns the sections on the decision rule or, without one, on the default threshold."""
    decision, view = results.decision, VIEWS[results.task]
    confusion = decision.outcome if decision else results.confusion
    if confusion is None:
        return []
    subject = "The rule's decisions" if decision else f"Decisions by {view.default_rule}"
    when = ", after calibration" if results.calibrated_verdict else ""
    # `confusion.cases` is a count, or None for weighted rows. `view.cases` is a plural noun, such as "cases".
    unit = "as weighted shares of all" if confusion.cases is None else "in numbers of"
    matrix = _confusion_section(confusion, f"{subject}{when}, {unit} {view.cases}.")
    # Only a binary task has a positive label. The page shows its rule's rates in another table.
    if results.positive_label and decision:
        return [matrix]
    return [matrix, _class_rates_section(confusion, decision)]
