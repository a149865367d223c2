"""What is deployed: a calibrator, alone or behind a run's network."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from adacal_jax._io.errors import UserError
from adacal_jax.posthoc import Calibrator
from adacal_jax.serving.answers import Answer, Answers
from adacal_jax.serving.calibrating import calibrated_file
from adacal_jax.serving.flags import InputFlags

if TYPE_CHECKING:  # A calibrator alone must not wait for Flax.
    from adacal_jax.serving.model import ServedModel


@dataclasses.dataclass(frozen=True)
class Deployment:
    """A calibrator, and for a run the network that makes its input.

    Attributes:
      label_column: the column that held the labels of a run's training table.
      has_sample_weights: whether the run's training rows were weighted.
    """

    calibrator: Calibrator
    model: "ServedModel | None" = None
    label_column: str | None = None
    has_sample_weights: bool = False

    def answers(
        self, path: Path, request: InputFlags, allow_unusual: bool = False, other_arrays: bool = False
    ) -> Answers:
        """Computes the calibrated probabilities of a file's rows, a block at a time."""
        model, calibrator = self.model, self.calibrator
        if model is None:
            return calibrated_file(path, calibrator, request, other_arrays)
        if request.score_column or request.class_columns or request.from_logits is not None:
            raise UserError(
                "--score_column, --class_columns and --from_logits are for --calibrator, not for --workdir."
            )
        header, inputs = model.encode(path, request.dialect, allow_unusual)
        blocks = (Answer(columns, np.asarray(calibrator.predict(model.logits(x)))) for columns, x in inputs)
        return Answers(
            header, len(calibrator.class_names), blocks, lambda: [f"Calibrator: {calibrator.method}"]
        )
