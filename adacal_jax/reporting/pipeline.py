"""The one way to a report: from a file, a run folder, arrays or a DataFrame to a `Report`."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from adacal_jax._io.tables.typed import is_frame, open_frame
from adacal_jax.errors import UserError
from adacal_jax.predictions.arrays import from_arrays
from adacal_jax.predictions.files import RunReader, header_of, read_file
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.predictions.reading import ReadOptions
from adacal_jax.predictions.tables import from_table
from adacal_jax.predictions.validation import with_validation
from adacal_jax.reporting.analysis.analysis import analyse
from adacal_jax.reporting.flags import EvaluateFlags
from adacal_jax.reporting.report import Report
from adacal_jax.reporting.results import RunFacts
from adacal_jax.reporting.saved_calibrator import (
    in_calibrator_order,
    load_saved_calibrator,
    with_calibrator_defaults,
)
from adacal_jax.reporting.tokens import is_too_large, read_tokens


class Source(NamedTuple):
    """One model's predictions for some rows.

    Attributes:
      data: a path, an array or a DataFrame.
      labels: the path or the array of their labels, unless `data` holds those too.
      name: what titles and messages call data in memory. For a path, the flag that names `labels`.
      columns: beside an array, its sample weights, groups and segments, by name.
    """

    data: Any
    labels: Any
    name: str
    columns: Mapping[str, Any] = {}

    def header(self, reading: ReadOptions) -> list[str]:
        """Returns the names of its columns. Empty unless it is a table."""
        if isinstance(self.data, Path):
            return header_of(self.data, reading)
        # A DataFrame that comes with separate labels is read as a plain array, so its column names go unused.
        return open_frame(self.data, self.name).header if self.labels is None and is_frame(self.data) else []

    def read(self, reading: ReadOptions, read_run: RunReader | None) -> Predictions:
        """Reads and validates the path, the arrays or the DataFrame. `read_run` reads a run folder."""
        if isinstance(self.data, Path):
            return read_file(self.data, reading, self.labels, self.name, read_run)
        if self.labels is not None:  # In memory, only arrays come with separate labels.
            return from_arrays(self.name, self.data, self.labels, reading, columns=self.columns)
        if not is_frame(self.data) or self.columns:
            raise UserError(
                f"Give {self.name} as arrays with their labels, "
                "or as one DataFrame with keywords naming its columns."
            )
        return from_table(open_frame(self.data, self.name), self.name, reading)


def build_report(
    request: EvaluateFlags,
    test: Source,
    val: Source,
    baseline: Source,
    read_run: RunReader | None = None,
    run: RunFacts | None = None,
) -> Report:
    """Reads the predictions and analyses them. It writes nothing.

    Args:
      request: the flags of `evaluate`: how to read the predictions, and what to compute.
      test: the rows to score.
      val: the rows to fit the calibrator on, unless its `data` is None.
      baseline: another model's predictions for the test rows, unless its `data` is None.
      read_run: reads the predictions saved in a run folder.
      run: the training run that made the predictions, if any.
    """
    if val.data is None and val.labels is not None:
        raise UserError("The validation labels need validation predictions too.")
    # `--calibrator` may name a saved file to score, in place of a method to fit.
    if saved := load_saved_calibrator(request, has_validation=val.data is not None):
        request = with_calibrator_defaults(request, saved, test.header(request))
    if isinstance(test.data, Path) and is_too_large(test.data, val.data):
        # Logits that do not fit in memory, such as a language model's, are scored in blocks.
        predictions = read_tokens(test.data, test.labels, val.data, val.labels, request)
    else:
        predictions = test.read(request, read_run)
        predictions = in_calibrator_order(predictions, saved, request) if saved else predictions
        if val.data is not None:
            predictions = with_validation(predictions, val.read(request, read_run))
    if request.export and not predictions.task.can_be_calibrated:
        raise UserError(
            "--export needs every class's probability, and this table has top-1 confidences only."
        )
    baseline_predictions = None
    if baseline.data is not None:
        # `for_baseline` ignores its columns of weights, groups and segments: the test rows supply those.
        baseline_predictions = baseline.read(request.for_baseline(baseline.header(request)), read_run)
        if baseline_predictions.name == predictions.name:  # The full path tells two such files apart.
            baseline_predictions = dataclasses.replace(baseline_predictions, name=str(baseline.data))
    analysis = analyse(
        predictions, request, baseline_predictions, run, progress=isinstance(test.data, Path), saved=saved
    )
    return Report(analysis, predictions, request)
