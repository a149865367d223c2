"""The test rows in one state, such as before or after calibration, with all their figures."""

import dataclasses

from adacal_jax.analysis.binary import PositiveClass, positive_class_metrics
from adacal_jax.metrics.offline.outcomes import Outcomes
from adacal_jax.metrics.offline.resampling import Resampler
from adacal_jax.metrics.offline.row_scores import RowScores
from adacal_jax.metrics.offline.summary import MetricSet, compute_metrics
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.tasks.task import Binary


@dataclasses.dataclass(frozen=True, eq=False)
class ScoredPredictions:
    scored: RowScores
    figures: MetricSet
    positive: PositiveClass | None  # For two classes.

    @classmethod
    def of(cls, predictions: Predictions, num_bins: int, resampler: Resampler) -> "ScoredPredictions":
        task, rows, from_logits = predictions.task, predictions.test, predictions.from_logits
        scored, positive = task.score(rows, from_logits, num_bins), None
        if isinstance(task, Binary):
            positive = positive_class_metrics(
                task, rows, from_logits, task.outcomes(rows, from_logits, scored), resampler
            )
        return cls(scored, compute_metrics(scored, resampler), positive)

    @property
    def outcomes(self) -> Outcomes:
        """What the verdict is about: the positive class if there are two, else the top label."""
        return self.scored.top if self.positive is None else self.positive.outcomes
