"""The page's tables on decisions: the rule beside the default, the confusion matrix, and per-class rates."""

from adacal_jax.reporting.analysis.confusion import ClassRates, Confusion
from adacal_jax.reporting.analysis.decision import Decision
from adacal_jax.reporting.rendering.by_task import VIEWS
from adacal_jax.reporting.rendering.sections import Row, Section, optional, shortened
from adacal_jax.reporting.rendering.tables import Cell, MetricTable, counted
from adacal_jax.reporting.results import Results

_MAX_MATRIX = 12  # With more classes, the most frequent mistakes are listed instead.
_RATES = ["Sensitivity", "Specificity", "Precision", "F1"]


def _rate_cells(rates: ClassRates) -> list[str]:
    return [
        optional("{:.1%}".format, x)
        for x in (rates.sensitivity, rates.specificity, rates.precision, rates.f1)
    ]


def _outcome_cells(outcome: Confusion, results: Results, refers: bool) -> dict[str, Cell]:
    def wrong(true_is_positive: bool) -> float:
        positive = results.positive_label or "present"
        mistakes = (x for x in outcome.cells if x.decided not in (None, x.true))
        return sum(x.share for x in mistakes if (x.true == positive) == true_is_positive)

    shares = {"Wrong": outcome.wrong}
    if outcome.positive is not None:
        shares = {"Flagged": outcome.positive, "Missed": wrong(True), "False alarms": wrong(False)}
    shares |= {"Referred": outcome.referred} if refers else {}
    cells = {title: Cell(counted(share, outcome.cases)) for title, share in shares.items()}
    rates = ("recall", "precision") if outcome.positive is not None else ()
    for name in (*rates, "error") if refers or not rates else rates:
        value, *ends = [f"{x:.1%}" for x in outcome.intervals.get(name, ())] or ["n/a"]
        cells[name.capitalize()] = Cell(value, " to ".join(ends))
    if results.task == "multilabel":
        cells["Macro-F1"] = Cell(f"{outcome.macro_f1:.3f}")
    if outcome.cost is not None and outcome.cases is not None:
        cells["Cost"] = Cell(f"{outcome.cost * outcome.cases:,.10g}")
    elif outcome.cost is not None:
        cells["Cost per case"] = Cell(f"{outcome.cost:.4g}")
    return cells


def decision_table(results: Results) -> MetricTable | None:
    """Returns what the model does today, beside what it would do with the rule. None without a rule."""
    if (decision := results.decision) is None:
        return None
    today, with_rule = (
        _outcome_cells(x, results, decision.outcome.referred > 0)
        for x in (decision.default, decision.outcome)
    )
    rows = {f"Today ({VIEWS[results.task].default_rule})": today, "With the rule": with_rule}
    return MetricTable(list(today), {title: list(cells.values()) for title, cells in rows.items()})


def _matrix(confusion: Confusion, text: str) -> Section:
    if len(confusion.names) > _MAX_MATRIX:
        mistakes = [x for x in confusion.cells if x.decided not in (None, x.true)][:10]
        rows = [Row([x.true, str(x.decided), counted(x.share, confusion.cases)]) for x in mistakes]
        return Section(
            "confusion", "Most frequent mistakes", text, ["True class", "Decided as", "Cases"], rows
        )
    shares = {(cell.true, cell.decided): cell.share for cell in confusion.cells}
    prefix = "Decided " if len(confusion.names) == 2 else ""
    columns: dict[str | None, str] = {name: prefix + name for name in confusion.names}
    columns |= {None: "Referred"} if confusion.referred else {}
    rows = [
        Row([name, *(counted(shares.get((name, column), 0), confusion.cases) for column in columns)])
        for name in confusion.names
    ]
    return Section(
        "confusion",
        "Confusion matrix",
        f"{text} Columns are decisions.",
        ["True class", *columns.values()],
        rows,
    )


def _rates(confusion: Confusion, decision: Decision | None) -> Section:
    thresholds = decision.label_thresholds if decision else {}
    counted_rows = []
    for x in confusion.rates:
        threshold = [optional(repr, thresholds[x.name])] if thresholds else []
        counted_rows.append((0, Row([x.name, *_rate_cells(x), *threshold])))
    rows, note = shortened(counted_rows, "classes")
    among = ", among the cases that were decided" if confusion.referred else ""
    text = f"Each class against the rest{among}.{note}"
    if decision and thresholds:
        text = " ".join([text, *decision.warnings[:20]])
    headings = ["Class", *_RATES, *(["Threshold"] if thresholds else [])]
    return Section("rates", "Results by class", text, headings, rows, len(rows) > _MAX_MATRIX)


def decision_sections(results: Results) -> list[Section]:
    """Returns the sections on the decision rule or, without one, on the default threshold."""
    decision, view = results.decision, VIEWS[results.task]
    if (confusion := decision.outcome if decision else results.confusion) is None:
        return []
    by = "The rule's decisions" if decision else f"Decisions by {view.default_rule}"
    after = ", after calibration" if results.calibrated_verdict else ""
    unit = "as weighted shares of all" if confusion.cases is None else "in numbers of"
    matrix = _matrix(confusion, f"{by}{after}, {unit} {view.cases}.")
    return [matrix] if results.positive_label and decision else [matrix, _rates(confusion, decision)]
