"""The `monitor` command: reads new rows, and writes `monitor.json` and a page."""

import textwrap
from pathlib import Path

import numpy as np

from adacal_jax._io import file_names
from adacal_jax._io.claim import claim_output
from adacal_jax._io.files import make_folder, refuse_to_replace, write_json, write_text
from adacal_jax._io.tables.table import listed
from adacal_jax.errors import UserError
from adacal_jax.reporting import gate
from adacal_jax.reporting.rendering.ownership import is_our_page
from adacal_jax.serving.deployment import Deployment
from adacal_jax.serving.monitor import summary
from adacal_jax.serving.monitor.flags import MonitorFlags
from adacal_jax.serving.monitor.reading import read_baseline, read_new_data
from adacal_jax.serving.monitor.series import Period, by_class, series

KIND = "adacal_jax monitor"


def _prepare_output(output: Path) -> None:
    results, page = output / file_names.MONITOR, output / file_names.REPORT
    if not (results.is_file() and f'"{KIND}"'.encode() in results.read_bytes()):
        if is_our_page(page):
            raise UserError(f"{output} holds another report, which would be lost. Choose another --output.")
        refuse_to_replace([results, page], "--output")
    elif not is_our_page(page):
        refuse_to_replace([page], "--output")
    make_folder(output, "--output")


def _failures(conditions: list[gate.Condition], periods: list[Period]) -> list[str]:
    """Checks each condition in every period that has its metric. One that no period has raises."""
    failures = []
    for condition in conditions:
        name = condition.name.removeprefix("latest.")
        known = [period for period in periods if name in period.gate_metrics()]
        if not known:
            names = dict.fromkeys(name for period in periods for name in period.gate_metrics())
            raise UserError(f"--fail_if names {name!r}, which no period has. They have {', '.join(names)}.")
        for period in known if name == condition.name else known[-1:]:
            lines = gate.failures([condition._replace(name=name)], period.gate_metrics())
            failures += [f"{period.name}: {line}" for line in lines]
    return failures


def monitor(deployment: Deployment, request: MonitorFlags) -> tuple[list[str], list[str]]:
    """Writes the results and the page. Returns the lines of the summary and of failed conditions."""
    conditions, output = gate.parse_conditions(request.fail_if or ()), request.path("output")
    calibrator, baseline = deployment.calibrator, read_baseline(deployment, request)
    _prepare_output(output)
    data = read_new_data(deployment, request, baseline)
    periods = series(data, calibrator, baseline)
    old_priors = by_class(np.array(baseline.reference.priors), calibrator)
    findings = summary.findings(periods, calibrator, baseline, old_priors)
    advice = summary.advice(periods, calibrator, data, request)
    notes = [*data.notes, *([f"Labels: {listed(data.label_columns)}"] if data.label_columns else [])]
    if deployment.model and deployment.model.input_type.columns and not baseline.inputs:
        notes.append("The run has no usable summary of its input columns. To watch them, give --reference.")

    from adacal_jax.reporting.rendering.page import render
    from adacal_jax.serving.monitor.plots import pictures  # Imported late, with matplotlib.

    shown = {name: old_priors[name] for name in summary.moved_classes(periods, calibrator, old_priors)}
    page = render(
        "monitor.html",
        title=f"Monitoring of {request.path('input').name}",
        findings=findings,
        advice=advice,
        notes=notes,
        periods=periods,
        pictures=list(pictures(periods, shown, baseline.reference.accuracy)),
    )
    content = {
        "kind": KIND,
        "format_version": 1,
        "reference": {
            "rows": baseline.reference.rows,
            "priors": old_priors,
            "accuracy": baseline.reference.accuracy,
        },
        "periods": [period.to_json() for period in periods],
        "advice": advice,
        "notes": notes,
    }
    with claim_output(output / file_names.MONITOR, wait=True):
        write_json(output / file_names.MONITOR, content)
        write_text(output / file_names.REPORT, page)
    lines = [
        *notes,
        "",
        *(textwrap.fill(str(finding), 110, break_on_hyphens=False) for finding in findings),
        "",
    ]
    lines += [f"{advice.text} {advice.code}".strip(), f"Report: {output / file_names.REPORT}"]
    return lines, _failures(conditions, periods)
