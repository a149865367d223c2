"""The `Report` that `analyze` returns. It lives in memory until it is saved."""

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING

from adacal_jax._io import file_names
from adacal_jax._io.files import Json, jsonable, local_path
from adacal_jax._io.outputs import OutputFolder
from adacal_jax.posthoc import Calibrator
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.reporting import gate
from adacal_jax.reporting.export import check_export, export
from adacal_jax.reporting.flags import EvaluateFlags
from adacal_jax.reporting.rendering.report_files import drawn_files
from adacal_jax.reporting.rendering.summary import console_text
from adacal_jax.reporting.results import Analysis

if TYPE_CHECKING:
    import pandas as pd


def output_folder(output: str | os.PathLike, request: EvaluateFlags) -> OutputFolder:
    """Returns the folder for a report. Raises if it, or the file of `--export`, may not be written."""
    folder = OutputFolder(local_path(output, "--output"), "report", "--output")
    folder.check()
    if (path := request.path("export")) is not None:
        check_export(path, folder.path, request)
    return folder


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Report:
    """A calibration report, as `analyze` returns it. A notebook shows its page, and `print` its summary."""

    _analysis: Analysis
    _predictions: Predictions
    _flags: EvaluateFlags

    @property
    def calibrator(self) -> Calibrator | None:
        """The calibrator, with its rule. None if there were too few rows, or only top-1 confidences."""
        return self._analysis.calibrator

    @property
    def results(self) -> Json:
        """Every number of the report, as in `results.json`."""
        return self._analysis.to_json()

    @property
    def metrics(self) -> "pd.DataFrame":
        """The held-out metrics, one a row, in the columns `before` and `after` calibration."""
        import pandas as pd

        variants = self._analysis.variants  # Without a calibrator, it has no "calibrated" entry.
        columns = {"before": variants["raw"], "after": variants.get("calibrated", variants["raw"])}
        table = pd.DataFrame(
            {title: gate.variant_metrics(variant) for title, variant in columns.items()}, dtype=float
        )
        # The first three do not measure quality, and "squared_error" repeats "brier".
        return table.drop(["count", "positives", "rate_p_value", "squared_error"], errors="ignore")

    def save(self, output: str | os.PathLike) -> Json:
        """Writes `report.html`, its plots, `results.json` and, if there is one, `calibrator.json`.

        An earlier report in the folder is replaced whole, or not at all.

        Args:
          output: the folder to write into.

        Returns:
          The content of `results.json`.
        """
        folder = output_folder(output, self._flags)
        page_and_plots = drawn_files(self._analysis) if self._flags.report else {}  # `--report` is a bool.
        extra_results = {}  # Further entries for `results.json`.
        if (path := self._flags.path("export")) is not None:
            extra_results["export"] = export(path, self._predictions, self._analysis.applied_calibrator)
        folder.replace(self._analysis.files(**extra_results) | page_and_plots)
        return self.results | jsonable(extra_results)

    def summary(self, output: str | os.PathLike | None = None) -> str:
        """Returns the text that the `evaluate` command prints.

        Args:
          output: the folder that it was saved in, for the command that applies the calibrator.
        """
        return console_text(
            self._analysis, is_run=self._analysis.run is not None, output=Path(output) if output else None
        )

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        from adacal_jax.reporting.rendering.page import in_notebook

        return in_notebook(str(drawn_files(self._analysis)[file_names.REPORT]))
