"""Writes a calibration report: python -m adacal_jax.evaluate --predictions=FILE_OR_RUN_FOLDER --output=DIR"""

from collections.abc import Sequence
from pathlib import Path

from adacal_jax._cli import flags, process


def main(argv: Sequence[str]) -> int:
    """Writes the report and prints its summary. Returns 3 if a `--fail_if` condition holds, else 0."""
    from adacal_jax._io import file_names
    from adacal_jax.report import gate  # Slow to import, so wait until Ctrl-C is handled.
    from adacal_jax.report.evaluation import evaluate
    from adacal_jax.report.flags import EvaluateFlags
    from adacal_jax.report.rendering.summary import closing_table
    from adacal_jax.runs.saved_predictions import read_run_predictions

    request = EvaluateFlags(**flags.parse(argv, __doc__, EvaluateFlags)[0])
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


if __name__ == "__main__":
    process.run(main)
