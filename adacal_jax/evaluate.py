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
    # `INPUTS` names these five flags, in this order. One that was not given is None.
    predictions, labels, val_predictions, val_labels, baseline = map(request.path, INPUTS)
    if predictions is None:
        raise UserError("Say what to evaluate: --predictions=FILE_OR_RUN_FOLDER.")
    if os.path.lexists(request.output):  # If it cannot be written to, fail before the analysis.
        output_folder(request.output, request)
    run_facts = None  # What a training run's folder records about the run.
    if file_names.is_run_folder(predictions):
        from adacal_jax.runs.stored import stored_facts

        run_facts = stored_facts(predictions)
    # The baseline is another model's predictions. As a .npy file it has no labels, so it uses `--labels`.
    baseline_labels = labels if str(baseline).lower().endswith(".npy") else None
    report = build_report(
        request,
        test=Source(predictions, labels, name="--labels"),
        val=Source(val_predictions, val_labels, name="--val_labels"),
        baseline=Source(baseline, baseline_labels, name="--labels"),
        read_run=read_run_predictions,
        run=run_facts,
    )
    saved = report.save(request.output)
    print(report.summary(request.output))
    if "export" in saved:
        print(saved["export"]["text"])
    print(f"Report: {Path(request.output, file_names.REPORT if request.report else file_names.RESULTS)}")
    failures = gate.failures(conditions, gate.report_metrics(report._analysis))
    for line in failures:
        print(line)
    return gate.FAILED_STATUS if failures else 0


if __name__ == "__main__":
    process.run(main)
