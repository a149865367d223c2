"""Builds the optional sections of the report page from `Results`, as text cells."""

import textwrap
from collections.abc import Callable
from typing import NamedTuple

from adacal_jax._io.files import Json
from adacal_jax.report.analysis.classes import ClassRow
from adacal_jax.report.analysis.comparison import Comparison
from adacal_jax.report.analysis.guarantees import AbstentionResult, Guarantees
from adacal_jax.report.analysis.segments import Segment
from adacal_jax.report.analysis.verdict import beside_floor, percent
from adacal_jax.report.rendering.by_task import VIEWS
from adacal_jax.report.rendering.tables import NAMES, Cell, MetricTable, aligned, decimal
from adacal_jax.report.results import Results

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
        return "\n".join([*aligned(self.title, table), textwrap.fill(self.text, 110)])


def _format_optional(show: Callable[[float], str], value: float | None) -> str:
    return "n/a" if value is None else show(value)


def _shortened(rows: list[tuple[int, Row]], what: str) -> tuple[list[Row], str]:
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


def _segments(results: Results) -> Section:
    def row(name: str, segment: Segment) -> Row:
        ratios = (
            _format_optional("{:.2f}".format, ratio)
            for ratio in (segment.predicted_over_observed, segment.calibrated_over_observed)
        )
        cells = [
            name,
            f"{segment.count:,}",
            percent(segment.predicted),
            percent(segment.observed),
            *ratios,
        ]
        return Row(cells, "flagged" if segment.flagged else "")

    counted_rows = [
        (x.count, row(f"{column}: {value}", x))
        for column, rows in results.segments.items()
        for value, x in rows.items()
    ]
    rows, shortened = _shortened(counted_rows, "segments")
    text = (
        "A segment is flagged only if its miscalibration is significant "
        "at the 5% level, with a Bonferroni correction over all segments."
    )
    axis_names = VIEWS[results.task].axes
    return Section(
        "segments",
        "Segments",
        text + shortened,
        ["Segment", "Rows", *axis_names, "Ratio", "Calibrated ratio"],
        rows,
    )


def _comparison(results: Results, comparison: Comparison) -> Section:
    names = (
        NAMES
        | {"squared_error": "Mean squared error", "auroc": "AUROC"}
        | {"ece": VIEWS[results.task].ece_title}
    )
    rows = []
    for name, metric in comparison.differences.items():
        show = percent if name in ("accuracy", "ece") else decimal
        change = f"{show(metric.difference)} [{show(metric.low)} to {show(metric.high)}]"
        better = {"model": "This model", "baseline": "The baseline", None: "Not significant"}[metric.better]
        rows.append(Row([names[name], show(metric.model), show(metric.baseline), change, better]))
    text = "Both models as predicted, on the same rows. Brackets are paired 95% confidence intervals."
    return Section(
        "comparison",
        "Comparison with the baseline",
        text,
        ["", "This model", "Baseline", "Difference", "Better"],
        rows,
    )


def _abstention(abstention: AbstentionResult) -> str:
    limit = f"{100 * abstention.max_error:g}%"
    if abstention.threshold is None:
        return f"No confidence threshold can be shown to keep the error rate under {limit}."
    return (
        f"If the model abstains below a confidence of {abstention.threshold!r}, "
        f"then with {abstention.certainty:.0%} certainty the error "
        f"rate among its answers is under {limit}. Here it answered {percent(abstention.answered)} of "
        "the rows, with "
        f"{_format_optional(percent, abstention.error)} wrong."
    )


def _guarantees(guarantees: Guarantees) -> Section:
    rows = [
        Row(
            [
                title,
                percent(sets.coverage),
                _format_optional(percent, sets.lowest_class_coverage),
                f"{sets.size:.2f}",
            ]
        )
        for sets, title in (
            (guarantees.overall, "One threshold"),
            (guarantees.per_class, "Per-class thresholds"),
        )
        if sets
    ]
    text = _abstention(guarantees.abstention)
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
    text += "" if guarantees.exact else " With weights or groups the guarantees are approximate."
    text = " ".join([text, *guarantees.warnings])
    headings = ["Sets", "Coverage", "Worst-class coverage", "Mean size"]
    return Section(
        "guarantees", "Abstention and conformal prediction sets", text, headings, rows, folded=True
    )


def _classes(results: Results) -> Section:
    def row(entry: ClassRow) -> Row:
        ratio = _format_optional("{:.2f}".format, entry.predicted_over_observed)
        return Row(
            [entry.name, f"{entry.count:,}", _format_optional("{:.1%}".format, entry.recall), ratio],
            entry.flag or "",
        )

    rows, shortened = _shortened([(entry.count, row(entry)) for entry in results.classes], "classes")
    text = (
        "Predicted / observed is a class's summed probability divided by its count, "
        "and needs every class's probability. A class is flagged only if this ratio differs "
        "significantly from 1, at the 5% level with a Bonferroni correction over all classes."
    )
    headings = ["Class", "Count", "Recall", "Predicted / observed"]
    return Section(
        "classes", "Classes", text + shortened, headings, rows, folded=not any(row.flag for row in rows)
    )


def shift_section(shift: Json) -> Section:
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
    return Section(
        "shift",
        "Distribution shift",
        text,
        ["Data", "Accuracy", "NLL", "ECE", "Temperature-scaled ECE"],
        rows,
    )


def all_sections(results: Results) -> list[Section]:
    """Returns the sections that these results have content for, in the page's order."""
    sections = [_segments(results)] if results.segments else []
    if results.comparison:
        sections.append(_comparison(results, results.comparison))
    if results.shift:
        sections.append(shift_section(results.shift))
    if results.classes and VIEWS[results.task].lists_classes:
        sections.append(_classes(results))
    if results.guarantees:
        sections.append(_guarantees(results.guarantees))
    return sections
