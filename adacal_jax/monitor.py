"""Checks a deployed model for drift and loss of performance, period by period. Labels are optional.

adacal monitor --calibrator=report/calibrator.json --input=quarter.csv --time_column=date
"""

from collections.abc import Sequence

from adacal_jax._cli import flags, process, sections

_HELP_SECTIONS = {
    "Most used": "calibrator workdir input time_column output fail_if",
    "Periods and reference": "period period_rows reference feature_columns",
    "Late labels": "labels id_column",
    "Columns": "score_column class_columns from_logits label_column label_columns weight_column group_column",
    **sections.TABLE_FORMAT,
}


def main(argv: Sequence[str]) -> int:
    """Writes the page and prints its summary. Returns 3 if a `--fail_if` condition holds, else 0."""
    from adacal_jax._cli.deployed import open_deployment  # Slow: import after Ctrl-C handling is set up.
    from adacal_jax._io.file_names import REPORT
    from adacal_jax._io.outputs import OutputFolder
    from adacal_jax.reporting.gate import FAILED_STATUS, parse_conditions
    from adacal_jax.serving.monitor.flags import MonitorFlags
    from adacal_jax.serving.monitor.monitor import failures, monitor
    from adacal_jax.serving.monitor.reading import Sources

    request = MonitorFlags(**flags.parse(argv, __doc__, _HELP_SECTIONS, MonitorFlags)[0])
    conditions = parse_conditions(request.fail_if or ())
    output = request.path("output")
    reference = request.path("reference") if request.reference else None
    labels = request.path("labels") if request.labels else None
    deployment = open_deployment(request.calibrator, request.workdir)
    if output.exists():  # If it cannot be written to, fail before the analysis.
        OutputFolder(output, "monitor", "--output").check()
    results = monitor(deployment, request, Sources(request.path("input"), reference, labels))
    results.save(output)
    failed = failures(results, conditions)
    print("\n".join([repr(results), f"Report: {output / REPORT}", *failed]))
    return FAILED_STATUS if failed else 0


if __name__ == "__main__":
    process.run(main)
