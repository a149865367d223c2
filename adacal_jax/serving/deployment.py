"""What is deployed: a calibrator, alone or behind a run's network."""

import collections
import dataclasses
import itertools
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from adacal_jax.errors import UserError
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
        familiarity, counts = model.familiarity, collections.Counter[str]()

        def answer(columns: list[pa.Array], x: np.ndarray) -> Answer:
            logits, features = model.outputs(x)
            unfamiliar = None if familiarity is None else familiarity.is_unfamiliar(features)
            counts.update(rows=len(x), unfamiliar=0 if unfamiliar is None else int(unfamiliar.sum()))
            return Answer(columns, np.asarray(calibrator.predict(logits)), unfamiliar=unfamiliar)

        def notes() -> list[str]:
            lines = [f"Calibrator: {calibrator.method}"]
            if familiarity is not None:
                lines.append(
                    f"{counts['unfamiliar']:,} of {counts['rows']:,} inputs are unfamiliar. Of inputs like "
                    f"the training data, about {familiarity.rate:.1%} would be."
                )
            return lines

        blocks = itertools.starmap(answer, inputs)
        return Answers(header, len(calibrator.class_names), blocks, notes, familiarity is not None)
