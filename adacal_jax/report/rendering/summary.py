"""The advice, and the report as console text."""

import shlex
import textwrap
from pathlib import Path

from adacal_jax._io import file_names
from adacal_jax.report.rendering.by_task import metric_tables, usual_scaling
from adacal_jax.report.rendering.tables import aligned, changes_anything
from adacal_jax.report.results import Fit, Results

_TO_APPLY = "To apply it:"


def _with_fitting_note(fit: Fit) -> str:
    if fit.fitted_on == "validation":
        return f"{fit.text} It was fitted on the validation data."
    return f"{fit.text} These metrics use five-fold cross-validation, including the choice of calibrator."


def advice(results: Results, is_run: bool, output: Path = Path()) -> list[str]:
    """Returns sentences on what to do next. `output` is the report's folder, as the user would type it."""
    if (fit := results.fit("calibrated")) is None:
        scaling = results.fit(usual_scaling(results, is_run))
        return [_with_fitting_note(scaling)] if scaling else []
    sentences = [_with_fitting_note(fit) if changes_anything(results) else fit.text]
    if is_run:
        default = "temperature-scaled" if results.tested == "temperature" else "uncalibrated"
        sentences.append(
            f"run.predict(x) is {default}, and scaled=True applies the temperature. calibrated=True, "
            "run.export and the predict command apply the calibrator."
        )
    elif fit.helped:
        flag = shlex.quote(f"--calibrator={output / file_names.CALIBRATOR}")
        sentences.append(f"{_TO_APPLY} python -m adacal_jax.predict {flag} --input=NEW --output=OUT.csv")
    return sentences


def closing_table(results: Results, is_run: bool = False, output: Path = Path()) -> str:
    """Formats the metrics, the verdict, the advice and the notes for the console."""
    lines = [f"Read as: {results.reading}", ""] if results.reading else []
    lines.append(
        f"{results.count:,} test rows."
        + (f" The positive class is {results.positive_label!r}." if results.positive_label else "")
    )
    for title, table in metric_tables(results, is_run):
        lines += aligned(title, table)
    sentences = [f"{results.verdict.headline}. {results.verdict.text}", *advice(results, is_run, output)]
    sentences += [results.comparison.text] if results.comparison else []
    for text in (*sentences, *results.notes):
        is_command = text.startswith(_TO_APPLY)
        lines.append(text if is_command else textwrap.fill(text, 110, break_on_hyphens=False))
    return "\n".join(lines)
