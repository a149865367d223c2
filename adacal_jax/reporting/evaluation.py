"""Writes a report from a file, a run folder, arrays or a DataFrame."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jax.typing import ArrayLike

from adacal_jax._io import file_names
from adacal_jax._io.claim import claim_output
from adacal_jax._io.files import Json, local_path, make_folder, refuse_to_replace, write_json
from adacal_jax._io.tables.typed import is_frame, open_frame
from adacal_jax.errors import UserError
from adacal_jax.posthoc.segments import Segments, named_columns
from adacal_jax.predictions.arrays import from_arrays
from adacal_jax.predictions.files import RunReader, header_of, read_file
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.predictions.reading import ReadOptions
from adacal_jax.predictions.tables import from_table
from adacal_jax.predictions.validation import with_validation
from adacal_jax.reporting.analysis.analysis import analyse
from adacal_jax.reporting.export import check_export, export
from adacal_jax.reporting.flags import INPUTS, EvaluateFlags
from adacal_jax.reporting.rendering.ownership import foreign_files, remove_report
from adacal_jax.reporting.rendering.report import render_report
from adacal_jax.reporting.results import Analysis, RunFacts
from adacal_jax.reporting.saved_calibrator import matched, saved_calibrator, with_calibrator_defaults
from adacal_jax.reporting.tokens import is_too_large, read_tokens


def _prepare_output(output: Path) -> None:
    if file_names.is_run_folder(output):
        raise UserError(f"{output} is a run folder, whose own report would be lost. Choose another --output.")
    if (output / "runs.csv").exists() and (output / file_names.REPORT).exists():
        raise UserError(
            f"{output} is a sweep's folder, whose own report would be lost. Choose another --output."
        )
    if (output / file_names.MONITOR).exists():
        raise UserError(
            f"{output} is a monitor's folder, whose report would be lost. Choose another --output."
        )
    refuse_to_replace(foreign_files(output), "--output")
    make_folder(output, "--output")


def _save(output: Path, results: Analysis, request: EvaluateFlags) -> Json:
    """Writes the report's files. The metrics go first, so that a failed plot or export cannot lose them.

    Processes take turns, and each first removes the earlier report, so the folder never mixes two reports.
    """
    saved = results.to_json()
    with claim_output(output / file_names.RESULTS, wait=True):
        remove_report(output)
        if results.calibrator is not None:
            results.calibrator.save(output / file_names.CALIBRATOR)
        write_json(output / file_names.RESULTS, saved)
        if request.report:
            render_report(output, results)
        if (path := request.path("export")) is not None:
            saved["export"] = export(path, results, request)
            write_json(output / file_names.RESULTS, saved)
    return saved


def _read_baseline(
    path: Path, request: EvaluateFlags, predictions: Predictions, read_run: RunReader
) -> Predictions:
    baseline = read_file(
        path,
        request,
        request.path("labels") if path.suffix.lower() == ".npy" else None,
        is_baseline=True,
        read_run=read_run,
    )
    return dataclasses.replace(
        baseline, name=str(path) if baseline.name == predictions.name else baseline.name
    )


def evaluate(
    request: EvaluateFlags, read_run: RunReader, run: RunFacts | None = None
) -> tuple[Analysis, Json]:
    """Runs `python -m adacal_jax.evaluate`: reads the inputs, analyses them and writes the report.

    Args:
      request: the parsed flags.
      read_run: reads the predictions saved in a run folder.
      run: the training run that made the predictions, if any.

    Returns:
      The analysis, and the content of `results.json`.
    """
    source, labels, val, val_labels, baseline = map(request.path, INPUTS)
    output = local_path(request.output, "--output")
    if source is None:
        raise UserError("Say what to evaluate: --predictions=FILE_OR_RUN_FOLDER.")
    if val is None and val_labels is not None:
        raise UserError("--val_labels needs --val_predictions.")
    if saved := saved_calibrator(request, output, val is not None):
        request = with_calibrator_defaults(request, saved, header_of(source, request))
    if is_too_large(source) or (val is not None and is_too_large(val) and source.suffix.lower() == ".npy"):
        predictions = read_tokens(source, labels, val, val_labels, request)
    else:
        predictions = read_file(source, request, labels, read_run=read_run)
    predictions = matched(predictions, saved) if saved else predictions
    if val is not None and predictions.scaled is None:
        predictions = with_validation(
            predictions, read_file(val, request, val_labels, "--val_labels", read_run=read_run)
        )
    baseline_predictions = (
        None if baseline is None else _read_baseline(baseline, request, predictions, read_run)
    )
    if (path := request.path("export")) is not None:
        check_export(path, output, request, predictions)
    request.requested_rule(predictions.task)  # Fails before the folder is made.
    _prepare_output(output)
    results = analyse(predictions, request, baseline_predictions, run, progress=True, saved=saved)
    return results, _save(output, results, request)


def _from_python(
    name: str,
    probs: object,
    labels: ArrayLike | None,
    reading: ReadOptions,
    names: Sequence[str],
    columns: Json,
) -> Predictions:
    if labels is not None:
        return from_arrays(name, probs, labels, reading, names, columns)  # type: ignore[arg-type]
    if not is_frame(probs) or columns:
        raise UserError(
            f"Give {name} as arrays with their labels, or as one DataFrame with keywords naming its columns."
        )
    return from_table(
        open_frame(probs, name), name, dataclasses.replace(reading, class_names=list(names) or None)
    )


def write_report(
    output: str | os.PathLike,
    probs: ArrayLike,
    labels: ArrayLike | None = None,
    *,
    from_logits: bool = False,
    val_probs: ArrayLike | None = None,
    val_labels: ArrayLike | None = None,
    class_names: Sequence[str] = (),
    positive_label: object = None,
    num_bins: int = 15,
    name: str = "your predictions",
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    segments: Segments | None = None,
    baseline: ArrayLike | None = None,
    **flags: Any,
) -> Json:
    """Evaluates the calibration of predictions, fits a calibrator, and writes an HTML report.

    Writes `report.html`, its plots, `results.json` and, if a calibrator can be fitted, `calibrator.json`.

    Args:
      output: the folder to write into.
      probs: `[N, K]` class probabilities, or `[N]` for a binary score. Without `labels`, a DataFrame, which
        is read like a table file.
      labels: the true classes, `[N]`.
      from_logits: whether the predictions are logits (log-odds for a binary score).
      val_probs: validation predictions in the same form as `probs`, to fit the calibrator on. Without them,
        the calibrated metrics come from five-fold cross-validation on the test rows.
      val_labels: the true classes of `val_probs`.
      class_names: the name of each class, in column order.
      positive_label: the label that a binary score is the probability of.
      num_bins: the number of bins for ECE.
      name: what the report's title and error messages call the predictions.
      weights: `[N]` sample weights. `weights`, `groups` and `segments` cannot be combined with `val_probs`.
        In that case, pass both data sets as DataFrames and name the columns in `flags`.
      groups: `[N]` group IDs, for rows that are not independent. A group stays in one fold.
      segments: a column `[N]`, or columns by name. Calibration is also checked within each segment.
      baseline: another model's `probs` for the same rows, to compare with.
      **flags: other flags of the `evaluate` command, such as `weight_column="w"`, `ignore_label=-100` or
        `calibrator="beta"`. Its input paths and `fail_if` are not accepted.

    Returns:
      The content of `results.json`.
    """
    if labels is not None and (val_probs is None) != (val_labels is None):
        raise UserError("Give both val_probs and val_labels, or neither.")
    if refused := flags.keys() & {*INPUTS, "output", "fail_if"}:
        raise UserError(f"{min(refused)} is only available in the evaluate command, not in write_report.")
    list_flags = {
        field.name for field in dataclasses.fields(EvaluateFlags) if "list" in str(field.type)
    } & flags.keys()
    flags |= {
        key: list(map(str, flags[key] if isinstance(flags[key], list | tuple) else [flags[key]]))
        for key in list_flags
    }
    columns: Json = named_columns(segments)
    flags |= {"segment_columns": list(columns)} if columns else {}
    for flag, key, column in (("weight_column", "weights", weights), ("group_column", "groups", groups)):
        if column is not None:
            flags[flag], columns[key] = key, column
    if columns and val_probs is not None:
        raise UserError(
            "The validation rows need weights, groups and segments too. Give both as DataFrames, "
            "and name the columns."
        )
    positive = None if positive_label is None else str(positive_label)
    request = EvaluateFlags(from_logits=from_logits, positive_label=positive, num_bins=num_bins, **flags)
    names = list(map(str, class_names))
    folder = local_path(output, "output")
    if saved := saved_calibrator(request, folder, val_probs is not None):
        header = list(map(str, getattr(probs, "columns", ()))) if labels is None else []
        request = with_calibrator_defaults(request, saved, header)
    predictions = _from_python(name, probs, labels, request, names, columns)
    predictions = matched(predictions, saved) if saved else predictions
    if val_probs is not None:
        predictions = with_validation(
            predictions, _from_python("the validation data", val_probs, val_labels, request, names, {})
        )
    baseline_predictions = None
    if baseline is not None:
        reading = request.for_baseline(map(str, getattr(baseline, "columns", ())))
        baseline_predictions = _from_python("the baseline", baseline, labels, reading, names, {})
    if (path := request.path("export")) is not None:
        check_export(path, folder, request, predictions)
    _prepare_output(folder)
    return _save(folder, analyse(predictions, request, baseline_predictions, saved=saved), request)
