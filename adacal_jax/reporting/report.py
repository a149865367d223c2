"""Making a report: from a run folder, from a file, or from arrays."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from adacal_jax.arrays import stored_array
from adacal_jax.errors import UserError
from adacal_jax.files import atomic, make_folder, write_json, write_text
from adacal_jax.reporting import run_files, summary
from adacal_jax.reporting.analysis import Analysis, analyse
from adacal_jax.reporting.export import check_export, export_calibrated
from adacal_jax.reporting.page import render
from adacal_jax.reporting.pictures import prediction_pictures, run_pictures
from adacal_jax.reporting.predictions import Predictions
from adacal_jax.reporting.reading.files import from_arrays, read_predictions, read_run, with_validation
from adacal_jax.reporting.reading.request import Request

_MOST_BINS = 1000
_UNSHOWN = ("data_dir", "mirror", "workdir", "compile_cache", "progress", "tensorboard")


def _write(output: Path, predictions: Predictions, num_bins: int, run: Path | None = None) -> Analysis:
    """Writes the pictures, the page, and last of all `results.json`."""
    description = run_files.read_config(run) if run else {}
    analysis = analyse(predictions, num_bins, run is not None and description["method"]["scaled"])
    results, pictures, settings = analysis.results, list(prediction_pictures(predictions, analysis)), {}
    summaries = {"The positive class": summary.binary_summary(results)} if predictions.binary else {}
    if run or not predictions.binary:
        summaries["The top label" if predictions.binary else "Figures"] = summary.top_label_summary(results)
    if run:
        history, learned = run_files.read_history(run), run / run_files.LEARNED_EPOCHS
        results["strength"] = history[-1]["strength"]
        spent = description["method"]["steered"] and results["strength"] == 0
        if spent and results["verdict"]["kind"] == "underconfident":
            results["notes"].append(
                "The strength ended at 0, so steering could raise the confidence no further. Train for "
                "longer, or use temperature scaling."
            )
        pictures += run_pictures(history, stored_array(learned).read() if learned.exists() else None)
        settings = {name: value for name, value in description["config"].items() if name not in _UNSHOWN}
        settings["dataset"] = Path(settings["dataset"]).name
    for picture in pictures:
        with atomic(output / f"{picture.name}.png") as file:
            file.write(picture.png)
    page = render(
        "report.html",
        title=f"Calibration of {predictions.name}",
        results=results,
        scaling=results.get("platt" if predictions.binary else "scaling"),
        fitted_how=summary.fitted_how,
        summaries=summaries,
        pictures=pictures,
        top_label_only=predictions.top_label_only,
        run=settings,
    )
    write_text(output / run_files.REPORT, page)
    write_json(output / run_files.RESULTS, results)
    return analysis


def report_on_run(folder: Path) -> None:
    """Finishes a run folder that has its predictions."""
    _write(folder, read_run(folder, Request()), run_files.read_config(folder)["config"]["num_bins"], folder)


def _prepare_output(output: Path, num_bins: int) -> None:
    if not 1 <= num_bins <= _MOST_BINS:
        raise UserError(f"num_bins must be from 1 to {_MOST_BINS}, not {num_bins}.")
    if (output / run_files.CONFIG).exists() and (output / run_files.HISTORY).exists():
        raise UserError(f"{output} is a run folder, whose own report would be lost. Choose another --output.")
    results = output / run_files.RESULTS
    if results.is_file() and b'"format_version"' not in results.read_bytes():
        raise UserError(f"{results} is not ours, and would be lost. Choose another --output.")
    make_folder(output, "--output")


def evaluate(request: Request) -> dict[str, Any]:
    """What `python -m adacal_jax.evaluate` does. Returns the content of `results.json`."""
    predictions = read_predictions(request)
    source, output = Path(str(request.predictions)).expanduser(), Path(request.output).expanduser()
    _prepare_output(output, request.num_bins)
    export = Path(request.export).expanduser() if request.export else None
    if export:
        others = (request.labels, request.val_predictions, request.val_labels)
        check_export(
            export, predictions, [source, source / run_files.PREDICTIONS, *(Path(p) for p in others if p)]
        )
    analysis = _write(output, predictions, request.num_bins, source if source.is_dir() else None)
    if export:
        export_calibrated(export, predictions, analysis)
    return analysis.results


def write_report(
    output: str | os.PathLike,
    probs: Any,
    labels: Any,
    *,
    from_logits: bool = False,
    val_probs: Any = None,
    val_labels: Any = None,
    class_names: Sequence[str] = (),
    positive_label: Any = None,
    num_bins: int = 15,
    name: str = "your predictions",
) -> dict[str, Any]:
    """Writes `report.html` and `results.json` for arrays into the folder `output`, and returns the results.

    `probs` is `[N, K]`, or `[N]` for a binary score. The scaling is fitted on `val_probs` and
    `val_labels` where they are given, and is cross-fitted otherwise.
    """
    if (val_probs is None) != (val_labels is None):
        raise UserError("Give both val_probs and val_labels, or neither.")
    request, names = (
        Request(positive_label=None if positive_label is None else str(positive_label)),
        list(map(str, class_names)),
    )
    predictions = from_arrays(name, probs, labels, from_logits, request, names)
    if val_probs is not None:
        predictions = with_validation(
            predictions,
            from_arrays("the validation data", val_probs, val_labels, from_logits, request, names),
        )
    _prepare_output(Path(output).expanduser(), num_bins)
    return _write(Path(output).expanduser(), predictions, num_bins).results
