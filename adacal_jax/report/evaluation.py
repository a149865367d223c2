"""A report from a file or a run folder, or from arrays or a DataFrame."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jax.typing import ArrayLike

from adacal_jax._io import file_names
from adacal_jax._io.errors import UserError
from adacal_jax._io.files import Json, local_path, make_folder, refuse_to_replace, write_json
from adacal_jax._io.tables.typed import is_frame, open_frame
from adacal_jax.posthoc.segments import Segments, named_columns
from adacal_jax.predictions.arrays import from_arrays
from adacal_jax.predictions.files import RunReader, read_file
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.predictions.reading import ReadOptions
from adacal_jax.predictions.tables import from_table
from adacal_jax.predictions.validation import with_validation
from adacal_jax.report.analysis.analysis import analyse
from adacal_jax.report.export import check_export, export
from adacal_jax.report.flags import INPUTS, EvaluateFlags
from adacal_jax.report.rendering.ownership import foreign_files
from adacal_jax.report.rendering.report import render_report
from adacal_jax.report.results import Analysis, RunFacts


def _prepare_output(output: Path) -> None:
    if file_names.is_run_folder(output):
        raise UserError(f"{output} is a run folder, whose own report would be lost. Choose another --output.")
    if (output / "runs.csv").exists() and (output / file_names.REPORT).exists():
        raise UserError(
            f"{output} is a sweep's folder, whose own report would be lost. Choose another --output."
        )
    refuse_to_replace(foreign_files(output), "--output")
    make_folder(output, "--output")


def _save(output: Path, results: Analysis, request: EvaluateFlags) -> Json:
    """The figures come first, so that nothing that fails after them costs them."""
    saved = results.to_json()
    if results.calibrator is not None:
        results.calibrator.save(output / file_names.CALIBRATOR)
    else:  # An earlier report's must not pass for this one's.
        (output / file_names.CALIBRATOR).unlink(missing_ok=True)
    write_json(output / file_names.RESULTS, saved)
    if request.report:
        render_report(output, results)
    else:
        (output / file_names.REPORT).unlink(missing_ok=True)
    if (path := request.path("export")) is not None:
        saved["export"] = export(path, results, request)
        write_json(output / file_names.RESULTS, saved)
    return saved


def _read_baseline(
    path: Path, request: EvaluateFlags, predictions: Predictions, read_run: RunReader
) -> Predictions:
    found = read_file(
        path,
        request,
        request.path("labels") if path.suffix.lower() == ".npy" else None,
        is_baseline=True,
        read_run=read_run,
    )
    return dataclasses.replace(found, name=str(path) if found.name == predictions.name else found.name)


def evaluate(
    request: EvaluateFlags, read_run: RunReader, run: RunFacts | None = None
) -> tuple[Analysis, Json]:
    """What `python -m adacal_jax.evaluate` does. Returns the results, and the content of `results.json`."""
    source, labels, val, val_labels, baseline = map(request.path, INPUTS)
    output = local_path(request.output, "--output")
    if source is None:
        raise UserError("Say what to evaluate: --predictions=FILE_OR_RUN_FOLDER.")
    if val is None and val_labels is not None:
        raise UserError("--val_labels needs --val_predictions.")
    predictions = read_file(source, request, labels, read_run=read_run)
    if val is not None:
        predictions = with_validation(
            predictions, read_file(val, request, val_labels, "--val_labels", read_run=read_run)
        )
    other = None if baseline is None else _read_baseline(baseline, request, predictions, read_run)
    if (path := request.path("export")) is not None:
        check_export(path, output, request, predictions)
    _prepare_output(output)
    results = analyse(predictions, request, other, run, progress=True)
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
            f"Give {name} as arrays with their labels, or as one DataFrame whose columns the keywords name."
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
    """Writes `report.html`, `results.json` and `calibrator.json` into `output`, and returns the results.

    Args:
      probs: `[N, K]`, or `[N]` for a binary score. Without `labels`, a DataFrame, which is read as a file is.
      val_probs, val_labels: rows in the same form to fit on. Without them the figures are cross-fitted.
      weights, groups, segments: a value a row, as for `posthoc.calibrate`. With validation data, use
          DataFrames.
      baseline: another model's `probs` for the same rows.
      flags: any other flag of `evaluate`, such as `weight_column="w"`, `ignore_label=-100` or
          `calibrator="beta"`.
    """
    if labels is not None and (val_probs is None) != (val_labels is None):
        raise UserError("Give both val_probs and val_labels, or neither.")
    if refused := flags.keys() & {*INPUTS, "output", "fail_if"}:
        raise UserError(f"{min(refused)} is a flag of the evaluate command alone.")
    lists = {
        field.name for field in dataclasses.fields(EvaluateFlags) if "list" in str(field.type)
    } & flags.keys()
    flags |= {
        key: list(map(str, flags[key] if isinstance(flags[key], list | tuple) else [flags[key]]))
        for key in lists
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
    predictions = _from_python(name, probs, labels, request, names, columns)
    if val_probs is not None:
        predictions = with_validation(
            predictions, _from_python("the validation data", val_probs, val_labels, request, names, {})
        )
    other = None
    if baseline is not None:
        reading = request.for_baseline(map(str, getattr(baseline, "columns", ())))
        other = _from_python("the baseline", baseline, labels, reading, names, {})
    if (path := request.path("export")) is not None:
        check_export(path, folder, request, predictions)
    _prepare_output(folder)
    return _save(folder, analyse(predictions, request, other), request)
