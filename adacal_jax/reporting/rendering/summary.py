"""The summary in plain words that opens a report, the instructions that end it, and the console text."""

import shlex
import textwrap
from pathlib import Path
from typing import NamedTuple

from adacal_jax._io import file_names
from adacal_jax.reporting.analysis.confusion import Confusion
from adacal_jax.reporting.analysis.decision import Decision
from adacal_jax.reporting.rendering.by_task import VIEWS, metric_tables, usual_scaling
from adacal_jax.reporting.rendering.tables import MetricTable, aligned, changes_anything, per_thousand
from adacal_jax.reporting.results import SAVED, Fit, Results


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


def _with_fitting_note(fit: Fit) -> str:
    if fit.fitted_on == SAVED:
        return f"{fit.text} This is the saved calibrator: nothing was fitted on these rows."
    if fit.fitted_on == "validation":
        return f"{fit.text} It was fitted on the validation data."
    return f"{fit.text} These metrics use five-fold cross-validation, including the choice of calibrator."


def _after(results: Results, is_run: bool) -> list[Finding]:
    fit, verdict = results.fit("calibrated"), results.calibrated_verdict
    if fit is None:
        scaling = results.fit(usual_scaling(results, is_run))
        return [Finding("After scaling", "", _with_fitting_note(scaling))] if scaling else []
    if not changes_anything(results):
        return [Finding("Calibrator", "", fit.text)]
    if verdict is None:
        return [Finding("After calibration", "", _with_fitting_note(fit))]
    if verdict.kind == "undetected":
        return [Finding("After calibration", verdict.headline, _with_fitting_note(fit))]
    text = f"{verdict.headline}. {verdict.text} {_with_fitting_note(fit)}"
    return [Finding("After calibration", "Still measurably miscalibrated", text, True)]


def _counts(outcome: Confusion) -> str:
    text = f"{per_thousand(1 - outcome.referred)} decided"
    if outcome.positive is not None:
        text += f" ({per_thousand(outcome.positive)} as positive)"
    text += f", {per_thousand(outcome.referred)} referred and {per_thousand(outcome.wrong)} wrong"
    return text if outcome.cost is None else f"{text}, at a cost of {per_thousand(outcome.cost)}"


def _decision(results: Results, decision: Decision) -> Finding:
    view, outcome, default = VIEWS[results.task], decision.outcome, decision.default
    text = (
        f"{decision.text} Per 1,000 {view.cases}: {_counts(outcome)}. "
        f"{view.default_rule} gets {per_thousand(default.wrong)} wrong"
    )
    if default.cost is not None and outcome.cost is not None:
        text += f", at a cost of {per_thousand(default.cost)}"
        if outcome.cost > 0 and default.cost >= 1.005 * outcome.cost:
            text += f", which is {default.cost / outcome.cost - 1:.0%} more"
    if decision.guaranteed is False:
        headline = f"The target cannot be guaranteed{' for every label' if decision.label_thresholds else ''}"
        return Finding("Decision rule", headline, f"{text}.", True)
    return Finding("Decision rule", "", f"{text}.")


def findings(results: Results, is_run: bool) -> list[Finding]:
    """Says how good the model is, whether it is calibrated before and after, and what the rule will do."""
    verdict = results.verdict
    is_final = not changes_anything(results)
    topic = "Probabilities" if is_final else "Before calibration"
    summary = [
        Finding("Model", "", VIEWS[results.task].quality(results)),
        Finding(topic, verdict.headline, verdict.text, is_final and verdict.kind != "undetected"),
        *_after(results, is_run),
    ]
    if results.decision:
        summary.append(_decision(results, results.decision))
    if results.comparison:
        summary.append(Finding("Baseline", "", results.comparison.text))
    return summary


def instructions(results: Results, is_run: bool, output: Path = Path()) -> list[Instruction]:
    """Says how to apply the calibrator. `output` is the report's folder, as the user would type it."""
    fit = results.fit("calibrated")
    if results.scores_saved_calibrator:
        return []
    if is_run and fit is not None:
        default = "temperature-scaled" if results.tested == "temperature" else "uncalibrated"
        text = (
            f"In Python, with run = adacal_jax.load(FOLDER), run.predict(x) is {default}, and scaled=True "
            "applies the temperature. calibrated=True, run.export and the predict command apply the "
            "calibrator."
        )
        decide = Instruction(
            "To decide in Python:", "run.calibrator.rule.decide(run.predict(x, calibrated=True))"
        )
        return [Instruction(text), decide] if results.decision else [Instruction(text)]
    if results.decision or (fit and fit.helped):
        flag = shlex.quote(f"--calibrator={output / file_names.CALIBRATOR}")
        return [
            Instruction("To apply it:", f"python -m adacal_jax.predict {flag} --input=NEW --output=OUT.csv")
        ]
    return []


def closing_table(results: Results, is_run: bool = False, output: Path = Path()) -> str:
    """Formats the summary, the headline metrics, the notes and the instructions for the console."""

    def wrapped(text: str) -> str:
        return textwrap.fill(text, 110, break_on_hyphens=False)

    lines = [f"Read as: {results.reading}", ""] if results.reading else []
    lines += [wrapped(str(finding)) for finding in findings(results, is_run)]
    table = metric_tables(results, is_run)[0][1]
    rows = {name: table.rows[name] for name in VIEWS[results.task].headline_metrics if name in table.rows}
    lines += ["", *aligned(f"{results.count:,} test rows", MetricTable(table.headings, rows))]
    lines += map(wrapped, results.notes)
    lines += [
        f"{text} {code}" if code else wrapped(text) for text, code in instructions(results, is_run, output)
    ]
    return "\n".join(lines)
