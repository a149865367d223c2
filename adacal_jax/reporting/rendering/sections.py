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
    size: int = 0  # A long table keeps its largest rows.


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
            headings=self.headings[1:],  # The first column holds the rows' titles.
            rows={row.cells[0]: list(map(Cell, row.cells[1:])) for row in self.rows},
        )
        return "\n".join([*aligned(corner=self.title, table=table), "", textwrap.fill(self.text, 110)])


def format_or_na(format_value: Callable[[float], str], value: float | None) -> str:
    return "n/a" if value is None else format_value(value)


def truncate_with_note(rows: list[Row], plural_noun: str) -> tuple[list[Row], str]:
    """Puts the flagged rows first, and truncates a long table to those and the largest.

    Returns the rows to show, and a note on the truncation (which calls them `plural_noun`) or "".
    """
    if len(rows) <= _MAX_ROWS:
        return sorted(rows, key=lambda row: not row.flag), ""
    note = (
        f" These are {_MAX_ROWS} of the {len(rows):,} {plural_noun}: flagged ones first, then the largest. "
        "results.json lists them all."
    )
    return sorted(rows, key=lambda row: (not row.flag, -row.size))[:_MAX_ROWS], note


def _after_calibration_if_any(results: Results) -> str:
    return " after calibration" if results.calibrated_verdict else ""


def _segments_section(results: Results) -> Section:
    def row(name: str, segment: Segment) -> Row:
        cells = [
            name,
            f"{segment.count:,}",
            percent(segment.predicted),
            percent(segment.observed),
            format_or_na("{:.2f}".format, segment.predicted_over_observed),
            format_or_na("{:.2f}".format, segment.calibrated_over_observed),
            *map(percent, segment.decisions.values()),  # With a rule, the share of each kind of decision.
        ]
        return Row(cells, flag="miscalibrated" if segment.is_miscalibrated else "", size=segment.count)

    all_rows = [
        row(f"{column}: {value}", segment)
        for column, by_value in results.segments.items()
        for value, segment in by_value.items()
    ]
    rows, note = truncate_with_note(all_rows, "segments")
    text = (
        "A ratio is predicted over observed, and is 1 for a calibrated model. A segment is marked if its "
        f"miscalibration{_after_calibration_if_any(results)} is significant at the 5% level, "
        "with a Bonferroni correction over all segments."
    )
    # Every segment has the same kinds of decision, so any one of them gives the headings.
    any_segment = next(segment for by_value in results.segments.values() for segment in by_value.values())
    decision_headings = [
        "Flagged" if name == "positive" else name.capitalize() for name in any_segment.decisions
    ]
    return Section(
        name="segments",
        title="Segments",
        text=text + note,
        headings=[
            "Segment",
            "Rows",
            *VIEWS[results.task].axes,  # "Confidence" and "Accuracy", or "Predicted" and "Observed".
            "Ratio before",
            "Ratio after",
            *decision_headings,
        ],
        rows=rows,
    )


def _comparison_section(results: Results, comparison: Comparison) -> Section:
    titles = NAMES | {"squared_error": "Mean squared error"}
    rows = []
    for name, metric in comparison.differences.items():
        fmt = percent if name in ("accuracy", "ece") else decimal
        difference = f"{fmt(metric.difference)} [{fmt(metric.low)} to {fmt(metric.high)}]"
        better = {"model": "This model", "baseline": "The baseline", None: "Not significant"}[metric.better]
        rows.append(Row([titles[name], fmt(metric.model), fmt(metric.baseline), difference, better]))
    text = "Both models as predicted, on the same rows."
    if results.tested == "temperature":
        text = "This model temperature-scaled and the baseline as predicted, on the same rows."
    text += " Brackets are paired 95% confidence intervals."
    return Section(
        name="comparison",
        title="Comparison with the baseline",
        text=text,
        headings=["", "This model", "Baseline", "Difference", "Better"],
        rows=rows,
    )


def abstention_text(abstention: AbstentionResult) -> str:
    limit = f"{100 * abstention.max_error:g}%"
    if abstention.threshold is None:
        return f"No confidence threshold can be shown to keep the error rate under {limit}."
    return (
        f"If the model abstains below a confidence of {abstention.threshold!r}, then with "
        f"{abstention.certainty:.0%} certainty the error rate among its answers is under {limit}. Here it "
        f"answered {percent(abstention.answered)} of the rows, "
        f"with {format_or_na(percent, abstention.error)} wrong."
    )


def _guarantees_section(guarantees: Guarantees, has_rule: bool) -> Section:
    """Builds the section on conformal prediction sets. Without a decision rule, it also covers abstention."""
    sets_by_title = {"One threshold": guarantees.overall, "Per-class thresholds": guarantees.per_class}
    rows = [
        Row(
            [
                title,
                percent(sets.coverage),
                format_or_na(percent, sets.lowest_class_coverage),
                f"{sets.size:.2f}",
            ]
        )
        for title, sets in sets_by_title.items()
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
    if not guarantees.exact:
        text += " With weights, groups or a cross-validated calibrator, that is approximate."
    return Section(
        name="guarantees",
        title="Conformal prediction sets" if has_rule else "Abstention and conformal prediction sets",
        text=" ".join([text, *guarantees.warnings]).strip(),
        headings=["Sets", "Coverage", "Worst-class coverage", "Mean size"],
        rows=rows,
        folded=True,
    )


def _classes_section(results: Results) -> Section:
    def row(before: ClassRow, after: ClassRow) -> Row:
        cells = [
            before.name,
            f"{before.count:,}",
            format_or_na("{:.1%}".format, after.recall),
            format_or_na("{:.2f}".format, before.predicted_over_observed),
            format_or_na("{:.2f}".format, after.predicted_over_observed),
        ]
        return Row(cells, flag=after.flag or "", size=before.count)

    # Each class before and after calibration. Without a calibrator, the two are the same.
    pairs = zip(results.classes, results.calibrated_classes or results.classes, strict=True)
    rows, note = truncate_with_note([row(before, after) for before, after in pairs], "classes")
    text = (
        "A ratio is a class's summed probability over its count, and needs every class's probability. "
        f"A class is flagged if its miscalibration{_after_calibration_if_any(results)} is significant "
        "at the 5% level, with a Bonferroni correction over all classes."
    )
    return Section(
        name="classes",
        title="Calibration by class",
        text=text + note,
        headings=["Class", "Count", "Recall", "Ratio before", "Ratio after"],
        rows=rows,
        folded=not any(row.flag for row in rows),
    )


def _shift_text(shift: Json) -> str:
    """Says where the corruptions came from, and how well each out-of-distribution set is detected."""
    text = "The temperature was fitted on clean validation data."
    if "source" in shift:
        source = (
            "regenerated with CIFAR-C's parameters"
            if shift["source"] == "made anew"  # Otherwise it is the name of the published data's folder.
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
    return text


def shift_section(shift: Json, task: str) -> Section:
    """Builds the section on distribution shift from a run's `shift` results."""
    named_metrics = [("The clean test split", shift["clean"])]
    for severity, metrics in enumerate(shift.get("by_severity", ()), start=1):
        named_metrics.append((f"Corrupted, severity {severity}", metrics))
    named_metrics += shift.get("test_sets", {}).items()  # Any further test sets, by name.
    rows = [
        Row(
            [
                name,
                percent(metrics["accuracy"]),
                decimal(metrics["nll"]),
                beside_floor(metrics["ece"], metrics["noise_floor"]),
                percent(metrics["scaled_ece"]),
            ]
        )
        for name, metrics in named_metrics
    ]
    return Section(
        name="shift",
        title="Distribution shift",
        text=_shift_text(shift),
        headings=[
            "Data",
            "Accuracy",
            "NLL",
            "Top-label ECE" if task == "binary" else "ECE",
            "After temperature scaling",
        ],
        rows=rows,
    )


def all_sections(results: Results) -> list[Section]:
    """Returns the sections that these results have content for, in the page's order."""
    sections = [_segments_section(results)] if results.segments else []
    if results.comparison:
        sections.append(_comparison_section(results, results.comparison))
    if results.shift:
        sections.append(shift_section(results.shift, results.task))
    if results.classes and VIEWS[results.task].lists_classes:
        sections.append(_classes_section(results))
    if results.guarantees:
        sections.append(_guarantees_section(results.guarantees, has_rule=results.decision is not None))
    return sections
