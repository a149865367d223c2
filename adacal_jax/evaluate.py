"""Reports on predictions: python -m adacal_jax.evaluate --predictions=FILE_OR_RUN_FOLDER --output=DIR"""

from collections.abc import Sequence
from pathlib import Path

from adacal_jax import cli


def main(argv: Sequence[str]) -> int:
    from adacal_jax.reporting import report, run_files, summary  # Slow, so only once Ctrl-C is being handled.
    from adacal_jax.reporting.reading.request import Request

    request = Request(**cli.parse(argv, __doc__, Request)[0])
    print(summary.closing_table(report.evaluate(request)))
    print(f"Report: {Path(request.output, run_files.REPORT)}")
    return 0


if __name__ == "__main__":
    cli.run(main)
