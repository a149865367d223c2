"""Checks a model's saved predictions, fits a calibrator, and writes a report.

adacal evaluate --predictions=scores.csv --output=report
adacal evaluate --predictions=scores.csv --cost_false_negative=5 --cost_false_positive=1
"""

import os
from collections.abc import Sequence
from pathlib import Path

from adacal_jax._cli import flags, process, sections

_HELP_SECTIONS = {
    "Most used": "predictions output val_predictions label_column score_column from_logits positive_label",
    "Other inputs": "labels val_labels baseline",
    "Scores and labels": "multilabel class_columns class_names label_columns prediction_column "
    "confidence_column first_label ignore_label rename_labels",
    "Other columns": "weight_column group_column segment_columns calibrate_by "
    "categorical_columns ignore_columns",
    **sections.TABLE_FORMAT,
    **sections.DECISIONS,
    "Calibration": "calibrator num_bins coverage",
    "Output": "fail_if export overwrite report",
}


def main(argv: Sequence[str]) -> int:
    """Writes the report and prints its summary. Returns 3 if a `--fail_if` condition holds, else 0."""
    from adacal_jax._io import file_names
    from adacal_jax.errors import UserError
    from adacal_jax.reporting import gate  # Slow to import, so wait until Ctrl-C is handled.
    from adacal_jax.reporting.flags import INPUTS, EvaluateFlags
    from adacal_jax.reporting.pipeline import Source, build_report
    from adacal_jax.reporting.report import output_folder
    from adacal_jax.runs.saved_predictions import read_run_predictions

    request = EvaluateFlags(**flags.parse(argv, __doc__, _HELP_SECTIONS, EvaluateFlags)[0])
    conditions = gate.parse_conditions(request.fail_if or ())
    paths = {flag: request.path(flag) for flag in INPUTS}  # None for a flag that was not given.
    if (predictions := paths["predictions"]) is None:
        raise UserError("Say what to evaluate: --predictions=FILE_OR_RUN_FOLDER.")
    if os.path.lexists(request.output):
        output_folder(request.output, request)  # Raises now, not after the analysis, if it cannot be written.
    run_facts = None  # What a training run's folder records about the run.
    if file_names.is_run_folder(predictions):
        from adacal_jax.runs.stored import stored_facts

        run_facts = stored_facts(predictions)
    # The baseline is another model's predictions. As a .npy file it has no labels, so it uses `--labels`.
    baseline_labels = paths["labels"] if str(paths["baseline"]).lower().endswith(".npy") else None
    report = build_report(
        request,
        test=Source(predictions, paths["labels"], name="--labels"),  # `name` is the labels' flag, for errors.
        val=Source(paths["val_predictions"], paths["val_labels"], name="--val_labels"),
        baseline=Source(paths["baseline"], baseline_labels, name="--labels"),
        read_run=read_run_predictions,  # Reads a source that is a run's folder.
        run=run_facts,
    )
    saved = report.save(request.output)
    print(report.summary(request.output))
    if "export" in saved:  # `--export` wrote a file, which this text describes.
        print(saved["export"]["text"])
    print(f"Report: {Path(request.output, file_names.REPORT if request.report else file_names.RESULTS)}")
    failures = gate.failures(conditions, gate.report_metrics(report._analysis))
    for line in failures:
        print(line)
    return gate.FAILED_STATUS if failures else 0


if __name__ == "__main__":
    process.run(main)
