"""The sections of a page that only some inputs call for, as text cells, from `Results`."""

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

_MOST_ROWS = 100


class Row(NamedTuple):
    cells: list[str]
    flag: str = ""


class Section(NamedTuple):
    """`name` is also that of its picture, if it has one. A `folded` section opens on a click."""

    name: str
    title: str
    text: str
    headings: list[str]
    rows: list[Row]
    folded: bool = False

    def as_text(self) -> str:
        table = MetricTable(
            self.headings[1:], {row.cells[0]: list(map(Cell, row.cells[1:])) for row in self.rows}
        )
        return "\n".join([*aligned(self.title, table), textwrap.fill(self.text, 110)])


def _shown(show: Callable[[float], str], value: float | None) -> str:
    return "n/a" if value is None else show(value)


def _shortened(rows: list[tuple[int, Row]], what: str) -> tuple[list[Row], str]:
    """The flagged rows first. Of many, only those and the ones with the highest counts."""
    if len(rows) <= _MOST_ROWS:
        return [row for _, row in sorted(rows, key=lambda item: not item[1].flag)], ""
    ordered = [row for _, row in sorted(rows, key=lambda item: (not item[1].flag, -item[0]))]
    return (
        ordered[:_MOST_ROWS],
        f" These are {_MOST_ROWS} of the {len(rows):,} {what}: the flagged, then the commonest. "
        "results.json has all.",
    )


def _segments(results: Results) -> Section:
    def row(name: str, found: Segment) -> Row:
        ratios = (
            _shown("{:.2f}".format, ratio)
            for ratio in (found.predicted_over_observed, found.calibrated_over_observed)
        )
        cells = [
            name,
            f"{found.count:,}",
            percent(found.predicted),
            percent(found.observed),
            *ratios,
        ]
        return Row(cells, "flagged" if found.flagged else "")

    every = [
        (x.count, row(f"{column}: {value}", x))
        for column, rows in results.segments.items()
        for value, x in rows.items()
    ]
    rows, shortened = _shortened(every, "segments")
    text = (
        "A segment is flagged only where its error exceeds noise, "
        "at the 5% level over all the segments together."
    )
    pair = VIEWS[results.task].axes
    return Section(
        "segments",
        "Segments",
        text + shortened,
        ["Segment", "Rows", *pair, "Their ratio", "Ratio when calibrated"],
        rows,
    )


def _comparison(results: Results, comparison: Comparison) -> Section:
    names = (
        NAMES
        | {"squared_error": "Mean squared error", "auroc": "AUROC"}
        | {"ece": VIEWS[results.task].ece_title}
    )
    rows = []
    for name, found in comparison.differences.items():
        show = percent if name in ("accuracy", "ece") else decimal
        change = f"{show(found.difference)} [{show(found.low)} to {show(found.high)}]"
        better = {"model": "This model", "baseline": "The baseline", None: "Within noise"}[found.better]
        rows.append(Row([names[name], show(found.model), show(found.baseline), change, better]))
    text = "Both models as predicted, on the same rows. Each difference has a paired 95% interval."
    return Section(
        "comparison",
        "Against the baseline",
        text,
        ["", "This model", "Baseline", "Difference", "Better"],
        rows,
    )


def _abstention(found: AbstentionResult) -> str:
    limit = f"{100 * found.max_error:g}%"
    if found.threshold is None:
        return f"No threshold of confidence can be shown to keep the error rate under {limit}."
    return (
        f"Answer only at a confidence of {found.threshold:.6g} or more, "
        f"and with {found.certainty:.0%} certainty the error "
        f"rate among those answers is under {limit}. Here that answered {percent(found.answered)} of "
        "the rows, with "
        f"{_shown(percent, found.error)} wrong."
    )


def _guarantees(found: Guarantees) -> Section:
    rows = [
        Row(
            [
                title,
                percent(sets.coverage),
                _shown(percent, sets.lowest_class_coverage),
                f"{sets.size:.2f}",
            ]
        )
        for sets, title in ((found.overall, "One threshold"), (found.per_class, "Per-class thresholds"))
        if sets
    ]
    text = _abstention(found.abstention)
    if rows:
        text += f" The sets below hold the true class with a probability of at least {100 * found.target:g}%."
    text += (
        " The thresholds are for the probabilities "
        f"{'after calibration' if found.probabilities == 'calibrated' else 'as predicted'}, "
        "were fitted on half of the rows and measured on the rest, "
        "and hold for new rows that are drawn as these were."
    )
    text += "" if found.exact else " With weights or groups the guarantees are approximate."
    headings = ["Sets", "Coverage", "In the worst class", "Mean size"]
    return Section("guarantees", "Abstaining, and sets of classes", text, headings, rows, folded=True)


def _classes(results: Results) -> Section:
    def row(found: ClassRow) -> Row:
        ratio = _shown("{:.2f}".format, found.predicted_over_observed)
        return Row(
            [found.name, f"{found.count:,}", _shown("{:.1%}".format, found.recall), ratio],
            found.flag or "",
        )

    rows, shortened = _shortened([(found.count, row(found)) for found in results.classes], "classes")
    text = (
        "Predicted over observed is a class's summed probability over its count, "
        "and needs every class's probability. A class "
        "is flagged only where that differs from 1 beyond noise, at the 5% level over all classes together."
    )
    headings = ["Class", "Count", "Recall", "Predicted / observed"]
    return Section(
        "classes", "Classes", text + shortened, headings, rows, folded=not any(row.flag for row in rows)
    )


def shift_section(shift: Json) -> Section:
    sets = {"The clean test split": shift["clean"]}
    sets |= {
        f"Corrupted, severity {level}": found for level, found in enumerate(shift.get("by_severity", ()), 1)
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
    text = "The temperature is that of clean validation."
    if "source" in shift:
        source = (
            "made anew with CIFAR-C's constants"
            if shift["source"] == "made anew"
            else f"from the published {shift['source']}"
        )
        text += f" A severity is the mean over {len(shift['corruptions'])} corruptions, {source}."
    for name, found in shift.get("ood", {}).items():
        text += (
            f" Low confidence tells the foreign set {name} from the test split with an AUROC of "
            f"{found['auroc']:.3f} ({found['scaled_auroc']:.3f} at the temperature)."
        )
    return Section(
        "shift", "Under shift", text, ["Data", "Accuracy", "NLL", "ECE", "ECE at the temperature"], rows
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
