"""The page's tables on decisions: the rule beside the default, the confusion matrix, and per-class rates."""

from adacal_jax.reporting.analysis.confusion import ClassRates, Confusion
from adacal_jax.reporting.analysis.decision import Decision
from adacal_jax.reporting.rendering.by_task import VIEWS
from adacal_jax.reporting.rendering.sections import Row, Section, optional, shortened
from adacal_jax.reporting.rendering.tables import per_thousand
from adacal_jax.reporting.results import Results

_MAX_MATRIX = 12  # With more classes, the most frequent mistakes are listed instead.
_RATES = ["Sensitivity", "Specificity", "Precision"]


def _rate_cells(rates: ClassRates) -> list[str]:
    return [optional("{:.1%}".format, x) for x in (rates.sensitivity, rates.specificity, rates.precision)]


def _beside_default(results: Results, decision: Decision) -> Section:
    view, pair = VIEWS[results.task], (decision.outcome, decision.default)
    figures: dict[str, list[float | None]] = {
        "Decided": [1 - x.referred for x in pair],
        "Decided as positive": [x.positive for x in pair],
        "Referred to a person": [x.referred for x in pair],
        "Wrong": [x.wrong for x in pair],
        "Cost": [x.cost for x in pair],
    }
    rows = [
        Row([name, *(optional(per_thousand, x) for x in xs)])
        for name, xs in figures.items()
        if xs[0] is not None
    ]
    if results.positive_label:
        positive = decision.outcome.names.index(results.positive_label)
        rows += [
            Row(list(cells))
            for cells in zip(_RATES, *(_rate_cells(x.rates[positive]) for x in pair), strict=True)
        ]
    text = "Both use the calibrated probabilities."
    if not decision.held_out:
        text += " The threshold was chosen on these rows, so these figures may be a little optimistic."
    if decision.guaranteed:
        text += " The guarantee is for new cases from the same distribution."
    return Section(
        "decision", "Decisions", text, [f"Per 1,000 {view.cases}", "The rule", view.default_rule], rows
    )


def _matrix(confusion: Confusion, text: str) -> Section:
    if len(confusion.names) > _MAX_MATRIX:
        mistakes = [x for x in confusion.cells if x.decided not in (None, x.true)][:10]
        rows = [Row([x.true, str(x.decided), per_thousand(x.share)]) for x in mistakes]
        return Section(
            "confusion", "Most frequent mistakes", text, ["True class", "Decided as", "Cases"], rows
        )
    shares = {(cell.true, cell.decided): cell.share for cell in confusion.cells}
    prefix = "Decided " if len(confusion.names) == 2 else ""
    columns: dict[str | None, str] = {name: prefix + name for name in confusion.names}
    columns |= {None: "Referred"} if confusion.referred else {}
    rows = [
        Row([name, *(per_thousand(shares.get((name, column), 0)) for column in columns)])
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
    return Section(
        "rates", "Sensitivity, specificity and precision", text, headings, rows, len(rows) > _MAX_MATRIX
    )


def decision_sections(results: Results) -> list[Section]:
    """Returns the sections on the decision rule or, without one, on the default threshold."""
    decision, view = results.decision, VIEWS[results.task]
    if (confusion := decision.outcome if decision else results.confusion) is None:
        return []
    by = "The rule" if decision else view.default_rule
    after = ", after calibration" if results.calibrated_verdict else ""
    matrix = _matrix(confusion, f"{by}{after}, per 1,000 {view.cases}.")
    if decision is None:
        return [matrix, _rates(confusion, None)]
    rates = [] if results.positive_label else [_rates(confusion, decision)]
    return [_beside_default(results, decision), matrix, *rates]
