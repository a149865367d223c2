"""Writes a calibrator, with its decision rule, as a SQL query or an ONNX model, or a whole run as ONNX.

adacal export --calibrator=report/calibrator.json --output=calibrator.sql --dialect=postgres
adacal export --calibrator=report/calibrator.json --output=calibrator.onnx
adacal export --workdir=run --output=model.onnx
"""

import dataclasses
from collections.abc import Sequence

from adacal_jax._cli import flags, process
from adacal_jax._io.files import local_path
from adacal_jax._io.outputs import check_output_file
from adacal_jax._io.settings import setting
from adacal_jax.errors import UserError

_HELP_SECTIONS = {
    "Most used": "calibrator workdir output overwrite",
    "SQL": "dialect table keep_columns score_column class_columns",
}


@dataclasses.dataclass(frozen=True)
class ExportFlags:
    calibrator: str | None = setting(None, "The calibrator.json of a report or a run.")
    workdir: str | None = setting(
        None, "Instead of --calibrator: a finished run, to export with its network."
    )
    output: str | None = setting(None, "The file to write: .sql or .onnx, or for a run .onnx or .jax.")
    overwrite: bool = setting(False, "Replace --output if it exists.")
    dialect: str = setting("duckdb", "duckdb, postgres, sqlite, spark, databricks, bigquery or snowflake.")
    table: str = setting("scores", "The table or view that the query reads, such as risk.scores.")
    score_column: str | None = setting(None, "The column of a binary score. Default: as when fitted.")
    class_columns: list[str] | None = setting(None, "One column per class, in the calibrator's class order.")
    keep_columns: list[str] | None = setting(None, "The table's columns to return. Default: all.")


def main(argv: Sequence[str]) -> int:
    from adacal_jax._cli.deployed import open_deployment  # Slow: import after Ctrl-C handling is set up.

    request = ExportFlags(**flags.parse(argv, __doc__, _HELP_SECTIONS, ExportFlags)[0])
    if request.output is None:
        raise UserError("Give --output=FILE.sql or FILE.onnx, with --calibrator or --workdir.")
    deployment = open_deployment(request.calibrator, request.workdir)
    output = local_path(request.output, "--output")
    inputs = [local_path(str(request.calibrator or request.workdir), "--calibrator")]  # Not to overwrite.
    check_output_file(output, "--output", inputs, request.overwrite)
    if deployment.model is not None:  # A run, which is exported with its network.
        from adacal_jax.serving.export import export_model

        export_model(output, deployment.model, deployment.calibrator, overwrite=True)  # Checked above.
        has_tokenizer = deployment.model.input_type.name == "text" and output.suffix.lower() == ".onnx"
        tokenizer_note = ", and tokenizer.json beside it" if has_tokenizer else ""
        print(f"Wrote {output}{tokenizer_note}. It takes 'inputs', as run.inputs(x) gives them.")
        return 0
    columns = [request.score_column] if request.score_column else (request.class_columns or [])
    summary = deployment.calibrator.export(
        output,
        dialect=request.dialect,
        table=request.table,
        columns=columns,
        keep_columns=request.keep_columns or [],
    )
    print(summary)
    return 0


if __name__ == "__main__":
    process.run(main)
