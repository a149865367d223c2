"""Checks a model's saved predictions, fits a calibrator, and writes a report.

adacal evaluate --predictions=scores.csv --output=report
adacal evaluate --predictions=scores.csv --cost_false_negative=5 --cost_false_positive=1
"""

from collections.abc import Sequence
from pathlib import Path

from adacal_jax._cli import flags, process, sections

_HELP_SECTIONS = {
    "Most used": "predictions output val_predictions label_column score_column from_logits positive_label",
    "Other inputs": "labels val_labels baseline",
    "Scores and labels": "multilabel class_columns class_names label_columns prediction_column "
    "confidence_column first_label ignore_label rename_labels",
    "Other columns": "weight_column group_column segment_columns categorical_columns ignore_columns",
    **sections.TABLE_FORMAT,
    **sections.DECISIONS,
    "Calibration": "calibrator num_bins coverage",
    "Output": "fail_if export overwrite report",
}


def main(argv: Sequence[str]) -> int:
    """Writes the report and prints its summary. Returns 3 if a `--fail_if` condition holds, else 0."""
    from adacal_jax._io import file_names
    from adacal_jax.reporting import gate  # Slow to import, so wait until Ctrl-C is handled.
    from adacal_jax.reporting.evaluation import evaluate
    from adacal_jax.reporting.flags import EvaluateFlags
    from adacal_jax.reporting.rendering.summary import closing_table
    from adacal_jax.runs.saved_predictions import read_run_predictions

    request = EvaluateFlags(**flags.parse(argv, __doc__, _HELP_SECTIONS, EvaluateFlags)[0])
    conditions = gate.parse_conditions(request.fail_if or ())
    source = request.path("predictions")
    run = None
    if source is not None and file_names.is_run_folder(source):
        from adacal_jax.runs.stored import stored_facts

        run = stored_facts(source)
    results, saved = evaluate(request, read_run_predictions, run)
    print(closing_table(results, run is not None, Path(request.output)))
    if "export" in saved:
        print(saved["export"]["text"])
    print(f"Report: {Path(request.output, file_names.REPORT if request.report else file_names.RESULTS)}")
    failures = gate.failures(conditions, gate.report_metrics(results))
    for line in failures:
        print(line)
    return gate.FAILED_STATUS if failures else 0


def run() -> None:
    process.run(main)


if __name__ == "__main__":
    run()
