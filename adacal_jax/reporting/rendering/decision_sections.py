"""The page's tables on decisions: the rule beside the default, the confusion matrix, and per-class rates."""

from adacal_jax.reporting.analysis.confusion import Confusion, ConfusionCell
from adacal_jax.reporting.analysis.decision import Decision
from adacal_jax.reporting.rendering.by_task import VIEWS
from adacal_jax.reporting.rendering.sections import Row, Section, format_or_na, truncate_with_note
from adacal_jax.reporting.rendering.tables import Cell, MetricTable, count_or_percent
from adacal_jax.reporting.results import Results

_MANY_CLASSES = 12  # Above this, a list of mistakes replaces the matrix, and the rates start collapsed.


def _mistakes(confusion: Confusion) -> list[ConfusionCell]:
    """Returns the cells of wrong decisions, largest first. A referral, which is None, is not wrong."""
    return [cell for cell in confusion.cells if cell.decided not in (None, cell.true)]


def _decision_row(confusion: Confusion, results: Results, refers: bool) -> dict[str, Cell]:
    """Formats one row of the decision table, as cells by column heading: counts, then rates, then cost.

    `refers` is whether the rule passes any cases to a person instead of deciding them.
    """
    if confusion.positive is None:  # The share decided as positive exists only for two classes.
        shares = {"Wrong": confusion.wrong}
        rate_names = ["error"]
    else:
        positive_name = results.positive_label or "present"  # A multi-label case is "absent" or "present".
        shares = {
            "Flagged": confusion.positive,
            "Missed": sum(cell.share for cell in _mistakes(confusion) if cell.true == positive_name),
            "False alarms": sum(cell.share for cell in _mistakes(confusion) if cell.true != positive_name),
        }
        rate_names = ["recall", "precision", "error"] if refers else ["recall", "precision"]
    if refers:
        shares["Referred"] = confusion.referred
    cells = {title: Cell(count_or_percent(share, confusion.cases)) for title, share in shares.items()}
    for name in rate_names:
        if name in confusion.intervals:
            value, low, high = confusion.intervals[name]
            cells[name.capitalize()] = Cell(f"{value:.1%}", f"{low:.1%} to {high:.1%}")
        else:  # The rate is undefined.
            cells[name.capitalize()] = Cell("n/a")
    if results.task == "multilabel":
        cells["Macro-F1"] = Cell(f"{confusion.macro_f1:.3f}")
    if confusion.cost is not None and confusion.cases is not None:
        cells["Cost"] = Cell(f"{confusion.cost * confusion.cases:,.10g}")
    elif confusion.cost is not None:  # Weighted cases have no count.
        cells["Cost per case"] = Cell(f"{confusion.cost:.4g}")
    return cells


def decision_table(results: Results) -> MetricTable | None:
    """Returns what the model does today, beside what it would do with the rule. None without a rule."""
    if (decision := results.decision) is None:
        return None
    refers = decision.outcome.referred > 0
    today = _decision_row(decision.default, results, refers)
    with_rule = _decision_row(decision.outcome, results, refers)
    rows = {f"Today ({VIEWS[results.task].default_rule})": today, "With the rule": with_rule}
    return MetricTable(list(today), {title: list(cells.values()) for title, cells in rows.items()})


def _confusion_section(confusion: Confusion, text: str) -> Section:
    """Builds the confusion matrix or, with many classes, a list of the ten most frequent mistakes."""
    if len(confusion.names) > _MANY_CLASSES:
        rows = [
            Row([cell.true, str(cell.decided), count_or_percent(cell.share, confusion.cases)])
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
        Row(
            [
                true,
                *(count_or_percent(shares.get((true, decided), 0), confusion.cases) for decided in headings),
            ]
        )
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
        cells = [rates.name, *(format_or_na("{:.1%}".format, value) for value in values)]
        if thresholds:
            cells.append(format_or_na(repr, thresholds[rates.name]))
        all_rows.append(Row(cells))
    rows, note = truncate_with_note(all_rows, "classes")
    among = ", among the cases that were decided" if confusion.referred else ""
    text = f"Each class against the rest{among}.{note}"
    headings = ["Class", "Sensitivity", "Specificity", "Precision", "F1"]
    if decision and thresholds:
        text = " ".join([text, *decision.warnings[:20]])
        headings.append("Threshold")
    return Section("rates", "Results by class", text, headings, rows, folded=len(rows) > _MANY_CLASSES)


def decision_sections(results: Results) -> list[Section]:
    """Returns the report's confusion matrix and its table of per-class rates.

    They describe the user's decision rule or, without one, the task's default, such as the top class.
    """
    decision, view = results.decision, VIEWS[results.task]
    confusion = decision.outcome if decision else results.confusion
    if confusion is None:
        return []
    subject = "The rule's decisions" if decision else f"Decisions by {view.default_rule}"
    is_calibrated = results.calibrated_verdict is not None
    is_weighted = confusion.cases is None  # Weighted cases have no count.
    when = ", after calibration" if is_calibrated else ""
    unit = f"as weighted shares of all {view.case_noun}" if is_weighted else f"in numbers of {view.case_noun}"
    # Such as "The rule's decisions, after calibration, in numbers of cases."
    matrix = _confusion_section(confusion, f"{subject}{when}, {unit}.")
    is_binary = bool(results.positive_label)
    if is_binary and decision:  # `decision_table` already shows a binary rule's recall and precision.
        return [matrix]
    return [matrix, _class_rates_section(confusion, decision)]
