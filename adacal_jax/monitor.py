"""Checks new rows for drift: python -m adacal_jax.monitor --calibrator=FILE --input=NEW --time_column=date"""

from collections.abc import Sequence

from adacal_jax._cli import flags, process


def main(argv: Sequence[str]) -> int:
    """Writes the page and prints its summary. Returns 3 if a `--fail_if` condition holds, else 0."""
    from adacal_jax._cli.deployed import open_deployment  # Slow: import after Ctrl-C handling is set up.
    from adacal_jax.monitoring.flags import MonitorFlags
    from adacal_jax.monitoring.monitor import monitor
    from adacal_jax.report.gate import FAILED_STATUS

    request = MonitorFlags(**flags.parse(argv, __doc__, MonitorFlags)[0])
    lines, failures = monitor(open_deployment(request), request)
    print("\n".join([*lines, *failures]))
    return FAILED_STATUS if failures else 0


if __name__ == "__main__":
    process.run(main)
