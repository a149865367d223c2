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
from adacal_jax.serving.monitor.series import Period, by_class, series

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Monitoring:
    """The results of `Calibrator.monitor`. A notebook shows their page, and `print` their summary."""

    _title: str
    _calibrator: Calibrator
    _reference: Reference
    _periods: list[Period]
    _findings: list[Finding]
    _advice: Instruction
    _notes: list[str]

    @property
    def periods(self) -> "pd.DataFrame":
        """A row for each period, oldest first: what `drifted`, and the metrics that `--fail_if` can name."""
        import pandas as pd

        rows = [{"period": x.name, "drifted": x.drifted, **x.gate_metrics()} for x in self._periods]
        return pd.DataFrame(rows).set_index("period")

    def save(self, output: str | os.PathLike) -> None:
        """Writes `report.html` and `monitor.json`. Earlier ones are replaced together, or not at all.

        Args:
          output: the folder to write into.
        """
        reference = self._reference
        content = {
            "kind": "adacal_jax monitor",
            "format_version": 1,
            "reference": {"rows": reference.rows, "priors": self._old_priors, "accuracy": reference.accuracy},
            "periods": [period.to_json() for period in self._periods],
            "advice": self._advice,
            "notes": self._notes,
        }
        folder = OutputFolder(local_path(output, "--output"), "monitor", "--output")
        folder.replace({file_names.MONITOR: json_text(content), file_names.REPORT: self._page()})

    @property
    def _old_priors(self) -> dict[str, float]:
        return by_class(np.array(self._reference.priors), self._calibrator)

    def _page(self) -> str:
        from adacal_jax.reporting.rendering.page import render
        from adacal_jax.serving.monitor.plots import pictures  # Imported late, with matplotlib.

        old = self._old_priors
        shown = {name: old[name] for name in summary.moved_classes(self._periods, self._calibrator, old)}
        return render(
            "monitor.html",
            title=self._title,
            findings=self._findings,
            advice=self._advice,
            notes=self._notes,
            periods=self._periods,
            pictures=list(pictures(self._periods, shown, self._reference.accuracy)),
        )

    def _repr_html_(self) -> str:
        from adacal_jax.reporting.rendering.page import in_notebook

        return in_notebook(self._page())

    def __repr__(self) -> str:
        lines = (
            textwrap.fill(str(x), 110, break_on_hyphens=False) for x in (*self._notes, *self._findings[:3])
        )
        return "\n".join([*lines, f"{self._advice.text} {self._advice.code}".strip()])


def failures(results: Monitoring, conditions: list[gate.Condition]) -> list[str]:
    """Checks each condition in every period that has its metric. One that no period has raises."""
    found, periods = [], results._periods
    for condition in conditions:
        name = condition.name.removeprefix("latest.")
        known = [period for period in periods if name in period.gate_metrics()]
        if not known:
            names = dict.fromkeys(name for period in periods for name in period.gate_metrics())
            raise UserError(f"--fail_if names {name!r}, which no period has. They have {', '.join(names)}.")
        for period in known if name == condition.name else known[-1:]:
            lines = gate.failures([condition._replace(name=name)], period.gate_metrics())
            found += [f"{period.name}: {line}" for line in lines]
    return found


def monitor(deployment: Deployment, request: MonitorFlags, sources: Sources) -> Monitoring:
    """Reads the rows, and computes the results of each period. It writes nothing."""
    calibrator, (baseline, data) = deployment.calibrator, read_rows(deployment, request, sources)
    periods, notes = series(data, calibrator, baseline), data.notes
    if deployment.model and deployment.model.input_type.columns and not baseline.inputs:
        notes.append("The run has no usable summary of its input columns. To watch them, give --reference.")
    return Monitoring(
        f"Monitoring of {sources.input.name if isinstance(sources.input, Path) else 'your predictions'}",
        calibrator,
        baseline.reference,
        periods,
        summary.findings(periods, calibrator, baseline),
        summary.advice(periods, calibrator, data, request),
        notes,
    )


def monitor_frame(
    calibrator: Calibrator, frame: object, reference: object = None, labels: object = None, **flags: Any
) -> Monitoring:
    """Implements `Calibrator.monitor`."""
    if refused := flags.keys() & {"calibrator", "workdir", "input", "output", "fail_if"}:
        raise UserError(f"{min(refused)} is only available in the monitor command.")
    sources = (Path(x).expanduser() if isinstance(x, str) else x for x in (frame, reference, labels))
    return monitor(Deployment(calibrator), from_keywords(MonitorFlags, **flags), Sources(*sources))
