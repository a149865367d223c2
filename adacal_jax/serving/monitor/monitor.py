"""Monitoring new rows: the results in memory, their page, and `monitor.json`."""

import dataclasses
import os
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from adacal_jax._io import file_names
from adacal_jax._io.files import json_text, local_path
from adacal_jax._io.outputs import OutputFolder
from adacal_jax._io.settings import from_keywords
from adacal_jax.errors import UserError
from adacal_jax.posthoc import Calibrator
from adacal_jax.posthoc.reference import Reference
from adacal_jax.reporting import gate
from adacal_jax.reporting.rendering.summary import Finding, Instruction
from adacal_jax.serving.deployment import Deployment
from adacal_jax.serving.monitor import summary
from adacal_jax.serving.monitor.flags import MonitorFlags
from adacal_jax.serving.monitor.reading import Sources, read_rows
from adacal_jax.serving.monitor.series import Period, series, shares_by_name

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Monitoring:
    """The results of `Calibrator.monitor`. A notebook shows their page, and `print` their summary."""

    _title: str
    _calibrator: Calibrator
    _reference: Reference
    _reference_priors: dict[str, float]
    _periods: list[Period]
    _findings: list[Finding]
    _advice: Instruction
    _notes: list[str]

    @property
    def periods(self) -> "pd.DataFrame":
        """A row for each period, oldest first: what `drifted`, and the metrics that `--fail_if` can name."""
        import pandas as pd

        rows = [
            {"period": period.name, "drifted": period.drifted, **period.gate_metrics()}
            for period in self._periods
        ]
        return pd.DataFrame(rows).set_index("period")

    def save(self, output: str | os.PathLike) -> None:
        """Writes `report.html` and `monitor.json`. Earlier ones are replaced together, or not at all.

        Args:
          output: the folder to write into.
        """
        content = {
            "kind": "adacal_jax monitor",
            "format_version": 1,
            "reference": {
                "rows": self._reference.rows,
                "priors": self._reference_priors,
                "accuracy": self._reference.accuracy,
            },
            "periods": [period.to_json() for period in self._periods],
            "advice": self._advice,
            "notes": self._notes,
        }
        folder = OutputFolder(local_path(output, "--output"), "monitor", "--output")
        folder.replace({file_names.MONITOR: json_text(content), file_names.REPORT: self._page()})

    def _page(self) -> str:
        from adacal_jax.reporting.rendering.page import render
        from adacal_jax.serving.monitor.plots import pictures  # Imported late, with matplotlib.

        plotted_priors = summary.moved_classes(self._periods, self._calibrator, self._reference_priors)
        return render(
            "monitor.html",
            title=self._title,
            findings=self._findings,
            advice=self._advice,
            notes=self._notes,
            periods=self._periods,
            pictures=list(pictures(self._periods, plotted_priors, self._reference.accuracy)),
        )

    def _repr_html_(self) -> str:
        from adacal_jax.reporting.rendering.page import in_notebook

        return in_notebook(self._page())

    def __repr__(self) -> str:
        # The fourth finding, on the class priors, is only on the page.
        lines = (
            textwrap.fill(str(paragraph), 110, break_on_hyphens=False)
            for paragraph in (*self._notes, *self._findings[:3])
        )
        return "\n".join([*lines, f"{self._advice.text} {self._advice.code}".strip()])


def failures(results: Monitoring, conditions: list[gate.Condition]) -> list[str]:
    """Returns a line for each `--fail_if` condition and period in which it holds.

    It checks the periods that have the condition's metric, or with the prefix `latest.` the last of them.
    """
    failed = []
    for condition in conditions:
        metric = condition.name.removeprefix("latest.")
        with_metric = [period for period in results._periods if metric in period.gate_metrics()]
        if not with_metric:
            names = dict.fromkeys(name for period in results._periods for name in period.gate_metrics())
            raise UserError(f"--fail_if names {metric!r}, which no period has. They have {', '.join(names)}.")
        checked = with_metric[-1:] if condition.name.startswith("latest.") else with_metric
        for period in checked:
            lines = gate.failures([condition._replace(name=metric)], period.gate_metrics())
            failed += [f"{period.name}: {line}" for line in lines]
    return failed


def monitor(deployment: Deployment, request: MonitorFlags, sources: Sources) -> Monitoring:
    """Reads the rows, and computes the results of each period. It writes nothing."""
    calibrator = deployment.calibrator
    baseline, data = read_rows(deployment, request, sources)
    periods = series(data, calibrator, baseline)
    # A network with input columns, none of which is being watched for drift.
    if deployment.model and deployment.model.input_type.columns and not baseline.inputs:
        data.notes.append(
            "The run has no usable summary of its input columns. To watch them, give --reference."
        )
    priors = shares_by_name(np.array(baseline.reference.priors), calibrator)
    subject = sources.input.name if isinstance(sources.input, Path) else "your predictions"
    return Monitoring(
        _title=f"Monitoring of {subject}",
        _calibrator=calibrator,
        _reference=baseline.reference,
        _reference_priors=priors,
        _periods=periods,
        _findings=summary.findings(periods, calibrator, priors, watches_inputs=bool(baseline.inputs)),
        _advice=summary.advice(periods, calibrator, data.request),
        _notes=data.notes,
    )


def monitor_frame(
    calibrator: Calibrator, frame: object, reference: object = None, labels: object = None, **flags: Any
) -> Monitoring:
    """Implements `Calibrator.monitor`."""
    if refused := flags.keys() & {"calibrator", "workdir", "input", "output", "fail_if"}:
        raise UserError(f"{min(refused)} is only available in the monitor command.")
    sources = (
        Path(source).expanduser() if isinstance(source, str) else source
        for source in (frame, reference, labels)
    )
    return monitor(Deployment(calibrator), from_keywords(MonitorFlags, **flags), Sources(*sources))
