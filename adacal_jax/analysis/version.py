"""The test rows in one state, such as before or after calibration, with all their figures."""

import dataclasses

from adacal_jax.analysis.binary import PositiveClass, positive_class_figures
from adacal_jax.analysis.draws import Resampler
from adacal_jax.analysis.figures import Figures, compute_figures
from adacal_jax.analysis.outcomes import Outcomes
from adacal_jax.analysis.scores import Scored, score_rows
from adacal_jax.predictions.predictions import Predictions


@dataclasses.dataclass(frozen=True, eq=False)
class Version:
    scored: Scored
    figures: Figures
    positive: PositiveClass | None  # For two classes.

    @classmethod
    def of(cls, predictions: Predictions, num_bins: int, resampler: Resampler) -> "Version":
        rows, from_logits = predictions.test, predictions.from_logits
        scored, positive = score_rows(rows, from_logits, num_bins), None
        if predictions.binary:
            positive = positive_class_figures(rows, from_logits, predictions.positive, num_bins, resampler)
        return cls(scored, compute_figures(scored, resampler), positive)

    @property
    def outcomes(self) -> Outcomes:
        """What the verdict is about: the positive class if there are two, else the top label."""
        return self.scored.top if self.positive is None else self.positive.outcomes
