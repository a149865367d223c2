"""Applying a finished run to new inputs, a block at a time."""

import numpy as np

from adacal_jax._io.errors import UserError
from adacal_jax.runs.run import load
from adacal_jax.serving.output import Answer, write_answers
from adacal_jax.serving.request import PredictFlags


def apply_run(request: PredictFlags) -> list[str]:
    """Returns the lines to show."""
    if request.score_column or request.class_columns or request.from_logits is not None:
        raise UserError(
            "--score_column, --class_columns and --from_logits are for --calibrator, and not for --workdir."
        )
    run, source = load(request.path("workdir")), request.path("input")
    output = request.checked_output(source)
    header, blocks = run.rows(source, request.dialect)
    answers = (
        Answer(columns, np.asarray(run.calibrator.predict(run.network_logits(x)))) for columns, x in blocks
    )
    written = write_answers(output, header, [f"p_{name}" for name in run.class_names], answers)
    return [f"Calibrator: {run.calibrator.method}", written]
