"""Applying a finished run to new inputs, a block at a time."""

import numpy as np

from adacal_jax._io.errors import UserError
from adacal_jax.posthoc import Calibrator
from adacal_jax.serving.flags import PredictFlags
from adacal_jax.serving.model import ServedModel
from adacal_jax.serving.output import Answer, write_answers


def apply_model(request: PredictFlags, model: ServedModel, calibrator: Calibrator) -> list[str]:
    """Writes the calibrated probabilities of `--input` to `--output`. Returns the lines to print."""
    if request.score_column or request.class_columns or request.from_logits is not None:
        raise UserError(
            "--score_column, --class_columns and --from_logits are for --calibrator, and not for --workdir."
        )
    source = request.path("input")
    with request.claimed_output(source) as output:
        header, blocks = model.encode(source, request.dialect, request.allow_unusual)
        answers = (Answer(columns, np.asarray(calibrator.predict(model.logits(x)))) for columns, x in blocks)
        written = write_answers(
            output, header, calibrator.output_columns(len(calibrator.class_names)), answers, calibrator
        )
    return [
        f"Calibrator: {calibrator.method}",
        *(calibrator.rule.warnings if calibrator.rule else ()),
        written,
    ]
