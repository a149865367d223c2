"""The summary in plain words that opens a report, the instructions that end it, and the console text."""

import shlex
import textwrap
from pathlib import Path
from typing import NamedTuple

from adacal_jax._io import file_names
from adacal_jax.decisions.rule import joined_warnings
from adacal_jax.reporting.analysis.decision import Decision
from adacal_jax.reporting.rendering.by_task import VIEWS
from adacal_jax.reporting.rendering.decision_sections import decision_table
from adacal_jax.reporting.rendering.sections import abstention_text
from adacal_jax.reporting.rendering.tables import MetricTable, aligned, changes_anything, metric_table
from adacal_jax.reporting.results import SAVED, Results

_FITTING_NOTES = {  # By `FitSummary.fitted_on`.
    SAVED: "This is the saved calibrator: nothing was fitted on these rows.",
    "validation": "It was fitted on the validation data.",
    "cross-fitted": "These metrics use five-fold cross-validation, including the choice of calibrator.",
}


class Finding(NamedTuple):
    """One paragraph of the summary. `is_problem` marks it as needing attention."""

    topic: str
    headline: str
    text: str
    is_problem: bool = False

    def __str__(self) -> str:
        return (
            f"{self.topic}: {self.headline}. {self.text}" if self.headline else f"{self.topic}: {self.text}"
        )


class Instruction(NamedTuple):
    text: str
    code: str = ""


def _findings_after_calibration(results: Results) -> list[Finding]:
    """Returns the finding on what calibration achieved, or none if the calibrator changes nothing."""
    verdict = results.calibrated_verdict
    if verdict is None or not changes_anything(results):
        return []
    if verdict.kind == "undetected":  # No miscalibration is left.
        return [Finding("After calibration", verdict.headline, text="")]
    # The text of a verdict on segments already says what its headline does.
    text = verdict.text if verdict.kind == "segments" else f"{verdict.headline}. {verdict.text}"
    return [Finding("After calibration", "Still measurably miscalibrated", text, is_problem=True)]


def _decision_finding(decision: Decision) -> Finding:
    if decision.guaranteed is not False:  # None means that the rule has no target to guarantee.
        return Finding("Decision rule", headline="", text=decision.text)
    headline = f"The target cannot be guaranteed{' for every label' if decision.label_thresholds else ''}"
    return Finding(
        "Decision rule", headline, f"{joined_warnings(decision.warnings)} {decision.text}", is_problem=True
    )


def findings(results: Results) -> list[Finding]:
    """Says whether the model is calibrated, before and after, and what the rule is."""
    verdict = results.verdict
    is_recalibrated = changes_anything(results)
    topic = "Before calibration" if is_recalibrated else "Probabilities"
    # Miscalibration, which is any kind but "undetected", needs action only if no calibrator corrects it.
    is_problem = verdict.kind != "undetected" and not is_recalibrated
    summary = [
        Finding(topic, verdict.headline, verdict.text, is_problem),
        *_findings_after_calibration(results),
    ]
    if results.decision:
        summary.append(_decision_finding(results.decision))
    elif results.task == "top_label" and results.guarantees:  # Top-1 confidences get no decision rule.
        summary.append(
            Finding("Abstention", headline="", text=abstention_text(results.guarantees.abstention))
        )
    return summary


def details(results: Results) -> list[Finding]:
    """Says how good the model is, what the calibrator does, and how a baseline compares."""
    paragraphs = [Finding("Model", headline="", text=VIEWS[results.task].describe_quality(results))]
    # Logits that are too large for memory get only a temperature, and no calibrator.
    if fit := results.fit_summary("calibrated") or results.fit_summary("temperature"):
        changes_nothing = fit.method == "identity" and not fit.segment_columns
        text = fit.text if changes_nothing else f"{fit.text} {_FITTING_NOTES[fit.fitted_on]}"
        paragraphs.append(Finding("Calibrator", headline="", text=text))
    if results.comparison:
        paragraphs.append(Finding("Baseline", headline="", text=results.comparison.text))
    return paragraphs


def instructions(results: Results, is_run: bool, output: Path | None = Path()) -> list[Instruction]:
    """Says how to apply the calibrator. `output` is the report's folder, or None if it is not saved."""
    if is_run:
        return [Instruction("To use it in Python:", "adacal_jax.load(FOLDER).decide(x)")]
    if results.uses_saved_calibrator or not (results.decision or changes_anything(results)):
        return []  # There is no new calibrator or rule to apply.
    if output is None:
        return [Instruction("To apply it:", "report.calibrator.decide(frame)")]
    flag = shlex.quote(f"--calibrator={output / file_names.CALIBRATOR}")
    return [Instruction("To apply it:", f"adacal predict {flag} --input=NEW --output=OUT.csv")]


def _headline_table(results: Results, is_run: bool) -> MetricTable:
    """Returns the console's table: the headline metrics as columns, before and after calibration as rows."""
    table = metric_table(results, is_run)  # The page's table, with a row for each metric.
    metric_names = [name for name in VIEWS[results.task].headline_metrics if name in table.rows]
    by_variant = {
        variant: [table.rows[name][column] for name in metric_names]
        for column, variant in enumerate(table.headings)
        if variant != "Base rate"
    }
    return MetricTable(headings=metric_names, rows=by_variant)


def console_text(results: Results, is_run: bool = False, output: Path | None = Path()) -> str:
    """Formats the summary for the console. What needs action comes first, and the page has the rest."""
    lines = [f"Read as: {results.reading}"] if results.reading else []
    for finding in sorted(findings(results), key=lambda finding: not finding.is_problem):
        # A problem is printed in full. Any other finding is cut to its headline, if it has one.
        is_brief = finding.headline and not finding.is_problem
        lines.append(f"{finding.topic}: {finding.headline}." if is_brief else str(finding))
    lines += [results.comparison.text] if results.comparison else []
    lines = [textwrap.fill(line, 110, break_on_hyphens=False) for line in (*lines, *results.notes)]
    lines += ["", *aligned(corner=f"{results.count:,} test rows", table=_headline_table(results, is_run))]
    if outcomes := decision_table(results):
        lines += ["", *aligned(corner="Decisions", table=outcomes)]
    steps = [] if is_run else instructions(results, is_run, output)
    return "\n".join([*lines, "", *(f"{text} {code}" for text, code in steps)]).rstrip("\n")
