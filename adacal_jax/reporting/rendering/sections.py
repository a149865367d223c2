"""Builds the optional sections of the report page from `Results`, as text cells."""

import textwrap
from collections.abc import Callable
from typing import NamedTuple

from adacal_jax._io.files import Json
from adacal_jax.reporting.analysis.classes import ClassRow
from adacal_jax.reporting.analysis.comparison import Comparison
from adacal_jax.reporting.analysis.guarantees import AbstentionResult, Guarantees
from adacal_jax.reporting.analysis.segments import Segment
from adacal_jax.reporting.analysis.verdict import beside_floor, percent
from adacal_jax.reporting.rendering.by_task import VIEWS
from adacal_jax.reporting.rendering.tables import NAMES, Cell, MetricTable, aligned, decimal
from adacal_jax.reporting.results import Results

_MAX_ROWS = 100


class Row(NamedTuple):
    cells: list[str]
    flag: str = ""


class Section(NamedTuple):
    """A titled table with explanatory text.

    The plot called `name`, if there is one, is shown with it. A `folded` section is collapsed until clicked.
    """

    name: str
    title: str
    text: str
    headings: list[str]
    rows: list[Row]
    folded: bool = False

    def as_text(self) -> str:
        """Formats the section for the console."""
        table = MetricTable(
            self.headings[1:], {row.cells[0]: list(map(Cell, row.cells[1:])) for row in self.rows}
        )
        return "\n".join([*aligned(self.title, table), "", textwrap.fill(self.text, 110)])


def optional(show: Callable[[float], str], value: float | None) -> str:
    return "n/a" if value is None else show(value)


def shortened(rows: list[tuple[int, Row]], what: str) -> tuple[list[Row], str]:
    """Sorts (count, row) pairs with flagged rows first, and truncates a long table to the largest counts.

    Returns the rows to show, and a note on the truncation or "".
    """
    if len(rows) <= _MAX_ROWS:
        return [row for _, row in sorted(rows, key=lambda item: not item[1].flag)], ""
    ordered = [row for _, row in sorted(rows, key=lambda item: (not item[1].flag, -item[0]))]
    return (
        ordered[:_MAX_ROWS],
        f" These are {_MAX_ROWS} of the {len(rows):,} {what}: flagged ones first, then the largest. "
        "results.json lists them all.",
    )


def _when(results: Results) -> str:
    return " after calibration" if results.calibrated_verdict else ""


def _segments(results: Results) -> Section:
    def row(name: str, segment: Segment) -> Row:
        ratios = (
            optional("{:.2f}".format, ratio)
            for ratio in (segment.predicted_over_observed, segment.calibrated_over_observed)
        )
        cells = [
            name,
            f"{segment.count:,}",
            percent(segment.predicted),
            percent(segment.observed),
            *ratios,
            *map(percent, segment.decisions.values()),
        ]
        return Row(cells, "miscalibrated" if segment.is_still_flagged else "")

    counted_rows = [
        (x.count, row(f"{column}: {value}", x))
        for column, rows in results.segments.items()
        for value, x in rows.items()
    ]
    rows, note = shortened(counted_rows, "segments")
    text = (
        "A ratio is predicted over observed, and is 1 for a calibrated model. A segment is marked if its "
        f"miscalibration{_when(results)} is significant at the 5% level, with a Bonferroni correction over "
        "all segments."
    )
    axis_names = VIEWS[results.task].axes
    first = next(segment for rows in results.segments.values() for segment in rows.values())
    decisions = [{"positive": "Flagged"}.get(name, name.capitalize()) for name in first.decisions]
    return Section(
        "segments",
        "Segments",
        text + note,
        ["Segment", "Rows", *axis_names, "Ratio before", "Ratio after", *decisions],
        rows,
    )


def _comparison(results: Results, comparison: Comparison) -> Section:
    names = NAMES | {"squared_error": "Mean squared error"}
    rows = []
    for name, metric in comparison.differences.items():
        show = percent if name in ("accuracy", "ece") else decimal
        change = f"{show(metric.difference)} [{show(metric.low)} to {show(metric.high)}]"
        better = {"model": "This model", "baseline": "The baseline", None: "Not significant"}[metric.better]
        rows.append(Row([names[name], show(metric.model), show(metric.baseline), change, better]))
    text = "Both models as predicted, on the same rows."
    if results.tested == "temperature":
        text = "This model temperature-scaled and the baseline as predicted, on the same rows."
    text += " Brackets are paired 95% confidence intervals."
    return Section(
        "comparison",
        "Comparison with the baseline",
        text,
        ["", "This model", "Baseline", "Difference", "Better"],
        rows,
    )


def abstention_text(abstention: AbstentionResult) -> str:
    limit = f"{100 * abstention.max_error:g}%"
    if abstention.threshold is None:
        return f"No confidence threshold can be shown to keep the error rate under {limit}."
    return (
        f"If the model abstains below a confidence of {abstention.threshold!r}, then with "
        f"{abstention.certainty:.0%} certainty the error rate among its answers is under {limit}. Here it "
        f"answered {percent(abstention.answered)} of the rows, with {optional(percent, abstention.error)} "
        "wrong."
    )


def _guarantees(guarantees: Guarantees, has_rule: bool) -> Section:
    rows = [
        Row(
            [
                title,
                percent(sets.coverage),
                optional(percent, sets.lowest_class_coverage),
                f"{sets.size:.2f}",
            ]
        )
        for sets, title in (
            (guarantees.overall, "One threshold"),
            (guarantees.per_class, "Per-class thresholds"),
        )
        if sets
    ]
    text = "" if has_rule else abstention_text(guarantees.abstention)
    if rows:
        text += (
            f" The sets below contain the true class with probability at least {100 * guarantees.target:g}%."
        )
    text += (
        " The thresholds are for the probabilities "
        f"{'after calibration' if guarantees.probabilities == 'calibrated' else 'as predicted'}, "
        "were fitted on half of the rows and measured on the rest, "
        "and are valid for new rows from the same distribution."
    )
    text += (
        ""
        if guarantees.exact
        else " With weights, groups or a cross-validated calibrator, that is approximate."
    )
    text = " ".join([text, *guarantees.warnings])
    headings = ["Sets", "Coverage", "Worst-class coverage", "Mean size"]
    title = "Conformal prediction sets" if has_rule else "Abstention and conformal prediction sets"
    return Section("guarantees", title, text.strip(), headings, rows, folded=True)


def _classes(results: Results) -> Section:
    def row(before: ClassRow, after: ClassRow) -> Row:
        ratios = (optional("{:.2f}".format, x.predicted_over_observed) for x in (before, after))
        return Row(
            [before.name, f"{before.count:,}", optional("{:.1%}".format, after.recall), *ratios],
            after.flag or "",
        )

    pairs = zip(results.classes, results.calibrated_classes or results.classes, strict=True)
    rows, note = shortened([(before.count, row(before, after)) for before, after in pairs], "classes")
    text = (
        "A ratio is a class's summed probability over its count, and needs every class's probability. "
        f"A class is flagged if its miscalibration{_when(results)} is significant at the 5% level, "
        "with a Bonferroni correction over all classes."
    )
    headings = ["Class", "Count", "Recall", "Ratio before", "Ratio after"]
    return Section(
        "classes",
        "Calibration by class",
        text + note,
        headings,
        rows,
        folded=not any(row.flag for row in rows),
    )


def shift_section(shift: Json, task: str) -> Section:
    """Builds the section on distribution shift from a run's `shift` results."""
    sets = {"The clean test split": shift["clean"]}
    sets |= {
        f"Corrupted, severity {level}": metrics
        for level, metrics in enumerate(shift.get("by_severity", ()), 1)
    }
    rows = [
        Row(
            [
                name,
                percent(x["accuracy"]),
                decimal(x["nll"]),
                beside_floor(x["ece"], x["noise_floor"]),
                percent(x["scaled_ece"]),
            ]
        )
        for name, x in (*sets.items(), *shift.get("test_sets", {}).items())
    ]
    text = "The temperature was fitted on clean validation data."
    if "source" in shift:
        source = (
            "regenerated with CIFAR-C's parameters"
            if shift["source"] == "made anew"
            else f"from the published {shift['source']}"
        )
        text += f" Each severity is the mean over {len(shift['corruptions'])} corruptions, {source}."
    for name, metrics in shift.get("ood", {}).items():
        text += (
            f" Low confidence separates the out-of-distribution set {name} from the test split with AUROC "
            f"{metrics['auroc']:.3f} ({metrics['scaled_auroc']:.3f} after temperature scaling)."
        )
        if "unfamiliar" in metrics:
            text += (
                f" The unfamiliarity score has AUROC {metrics['unfamiliarity_auroc']:.3f}, and flags "
                f"{metrics['unfamiliar']:.1%} of that set and "
                f"{metrics['test_unfamiliar']:.1%} of the test split."
            )
    return Section(
        "shift",
        "Distribution shift",
        text,
        [
            "Data",
            "Accuracy",
            "NLL",
            "Top-label ECE" if task == "binary" else "ECE",
            "After temperature scaling",
        ],
        rows,
    )


def all_sections(results: Results) -> list[Section]:
    """Returns the sections that these results have content for, in the page's order."""
    sections = [_segments(results)] if results.segments else []
    if results.comparison:
        sections.append(_comparison(results, results.comparison))
    if results.shift:
        sections.append(shift_section(results.shift, results.task))
    if results.classes and VIEWS[results.task].lists_classes:
        sections.append(_classes(results))
    if results.guarantees:
        sections.append(_guarantees(results.guarantees, results.decision is not None))
    return sections
