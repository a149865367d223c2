"""The one path from new rows to answers: encode, run the network, calibrate, check familiarity, and decide.

`predict`, `monitor`, `Calibrator.decide` and `Run.decide` all take it.
"""

import collections
import dataclasses
import itertools
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from adacal_jax._io.settings import from_keywords
from adacal_jax._io.tables.table import Block, TableReader, listed
from adacal_jax.errors import UserError
from adacal_jax.posthoc import Calibrator
from adacal_jax.serving.answers import Answer, Answers
from adacal_jax.serving.calibrating import calibrated
from adacal_jax.serving.flags import InputFlags

if TYPE_CHECKING:  # A calibrator alone must not wait for Flax.
    import pandas as pd

    from adacal_jax.serving.model import ServedModel


@dataclasses.dataclass(frozen=True)
class Deployment:
    """A calibrator, and for a run the network that makes its input."""

    calibrator: Calibrator
    model: "ServedModel | None" = None

    def decide(self, source: Any, allow_unusual: bool = False, **flags: Any) -> "pd.DataFrame":
        """Returns each row's calibrated probabilities and, if they apply, `decision`, `refer`, `unfamiliar`.

        The DataFrame keeps the index of a pandas `source`.
        """
        import pandas as pd

        if self.model is not None:
            source = self.model.input_type.as_batch(source)
        answers = self.answers(source, from_keywords(InputFlags, **flags), allow_unusual)
        # A dict of columns for each block of rows.
        blocks = [answer.added_columns(self.calibrator) for answer in answers.blocks]
        for note in answers.notes():
            if note.startswith("Warning: "):
                warnings.warn(note.removeprefix("Warning: "), stacklevel=3)
        index = source.index if isinstance(source, pd.DataFrame | pd.Series) else None
        return pd.DataFrame(
            {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}, index
        )

    def fitted_column(self, flag: str, table: TableReader) -> str | None:
        """Returns the name of the table's column that played this role when the calibrator was fitted.

        `flag` is "label_column", "weight_column" or "group_column". The result is None if the fit or the
        table has no such column. It raises if several columns match equally well.
        """
        name_in_fit = getattr(self.calibrator.reference, flag, None)
        matches = [table.header[i] for i in table.find(name_in_fit)] if name_in_fit else []
        if len(matches) > 1:
            raise table.error_listing_columns(
                f"{listed(matches)} all match the calibrator's {flag}, {name_in_fit!r}. Rename all but one."
            )
        return matches[0] if matches else None

    def answers(
        self, source: object, request: InputFlags, allow_unusual: bool = False, other_arrays: bool = False
    ) -> Answers:
        """Computes the calibrated probabilities of a file's rows, or of data in memory, a block at a time.

        Args:
          source: another model's scores if there is only a calibrator. If there is a network too, its inputs,
            such as images.
          request: how to read `source`.
          allow_unusual: with a network, warn instead of raising if the inputs are unlike its training data.
          other_arrays: without a network, also return an .npz file's other per-row arrays, such as dates.
        """
        model, calibrator = self.model, self.calibrator
        if model is None:  # There is no network to run: `source` holds the scores.
            return calibrated(source, calibrator, request, other_arrays)
        if request.score_column or request.class_columns or request.from_logits is not None:
            raise UserError(
                "--score_column, --class_columns and --from_logits are for --calibrator, not for --workdir."
            )
        table, input_blocks = model.encode(source, request.dialect, allow_unusual)
        familiarity = model.familiarity  # The out-of-distribution detector, or None.
        counts = collections.Counter[str]()  # Filled as the blocks are read, for `notes`.

        def answer(rows: Block, inputs: np.ndarray) -> Answer:
            logits, features = model.outputs(inputs)
            unfamiliar = None if familiarity is None else familiarity.is_unfamiliar(features)
            counts.update(rows=len(inputs), unfamiliar=0 if unfamiliar is None else int(unfamiliar.sum()))
            return Answer(rows, np.asarray(calibrator.predict(logits)), unfamiliar)

        def notes() -> list[str]:
            messages = [f"Calibrator: {calibrator.method}"]
            if familiarity is not None:
                messages.append(
                    f"{counts['unfamiliar']:,} of {counts['rows']:,} inputs are unfamiliar. Of inputs like "
                    f"the training data, about {familiarity.rate:.1%} would be."
                )
            return messages

        return Answers(table, score_columns=[], blocks=itertools.starmap(answer, input_blocks), notes=notes)
