"""Writes a calibrator, with its decision rule, as a SQL query or an ONNX model.

adacal export --calibrator=report/calibrator.json --output=calibrator.sql --dialect=postgres
adacal export --calibrator=report/calibrator.json --output=calibrator.onnx
"""

import dataclasses
import os
from collections.abc import Sequence

from adacal_jax._cli import flags, process
from adacal_jax._io.files import local_path, make_folder
from adacal_jax._io.settings import setting
from adacal_jax.errors import UserError

_HELP_SECTIONS = {
    "Most used": "calibrator output overwrite",
    "SQL": "dialect table keep_columns score_column class_columns",
}


@dataclasses.dataclass(frozen=True)
class ExportFlags:
    calibrator: str | None = setting(None, "The calibrator.json of a report or a run.")
    output: str | None = setting(None, "The file to write: .sql or .onnx.")
    overwrite: bool = setting(False, "Replace --output if it exists.")
    dialect: str = setting("duckdb", "duckdb, postgres, sqlite, spark, databricks, bigquery or snowflake.")
    table: str = setting("scores", "The table or view that the query reads, such as risk.scores.")
    score_column: str | None = setting(None, "The column of a binary score. Default: as when fitted.")
    class_columns: list[str] | None = setting(None, "One column per class, in the calibrator's class order.")
    keep_columns: list[str] | None = setting(None, "The table's columns to return. Default: all.")


def main(argv: Sequence[str]) -> int:
    from adacal_jax import posthoc  # Slow: import after Ctrl-C handling is set up.

    request = ExportFlags(**flags.parse(argv, __doc__, _HELP_SECTIONS, ExportFlags)[0])
    if request.calibrator is None or request.output is None:
        raise UserError("Give --calibrator=calibrator.json, and --output=FILE.sql or FILE.onnx.")
    calibrator = posthoc.load(local_path(request.calibrator, "--calibrator"))
    output = local_path(request.output, "--output")
    if os.path.lexists(output) and not request.overwrite:
        raise UserError(f"{output} exists. Choose another --output, or pass --overwrite.")
    make_folder(output.parent, "--output")
    columns = [request.score_column] if request.score_column else request.class_columns or []
    summary = calibrator.export(
        output,
        dialect=request.dialect,
        table=request.table,
        columns=columns,
        keep_columns=request.keep_columns or [],
    )
    print(summary)
    return 0


def run() -> None:
    process.run(main)


if __name__ == "__main__":
    run()
