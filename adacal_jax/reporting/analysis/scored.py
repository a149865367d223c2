"""Predictions with their metrics. The class used for each task defines how its calibration is judged."""

import dataclasses
import functools

import numpy as np

from adacal_jax.metrics.offline.outcomes import Binning, Outcomes
from adacal_jax.metrics.offline.resampling import Resampler
from adacal_jax.metrics.offline.summary import MetricSet, compute_metrics
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.predictions.tasks import Binary
from adacal_jax.reporting.analysis import multilabel, verdict
from adacal_jax.reporting.analysis.binary import BinaryMetrics, positive_class_metrics
from adacal_jax.reporting.analysis.classes import BaseRate, ClassRow, class_table
from adacal_jax.reporting.analysis.verdict import Verdict

_MIN_VOCABULARY = 2000  # From this many classes on, perplexity is reported too.


class ScoredPredictions:
    """Predictions with their metrics. Calibration is judged on the top label, in equal-width bins.

    Attributes:
      row_scores: the per-row scores.
      outcomes: the probabilities and 0/1 outcomes on which calibration is judged.
      top_label_metrics: the top-label metrics, with their intervals and noise floors.
      top_label_ece_and_floor: their ECE, and its noise floor.
      ece_and_floor: the ECE that the report shows, and its noise floor.
      losses: the `[N]` values of each loss, by its name, for paired comparisons.
      binary: the metrics of the positive class, for a binary task.
      auroc_terms: each row's contribution to the AUROC's sampling error, for a binary task.
    """

    binary: BinaryMetrics | None = None
    auroc_terms: np.ndarray | None = None

    def __init__(self, predictions: Predictions, num_bins: int, resampler: Resampler):
        """Scores each test row, and then computes the metrics over all the rows."""
        self.predictions = predictions
        # Each row's top-1 confidence, whether it is correct, and its losses.
        self.row_scores = predictions.task.score(predictions.test, predictions.from_logits, num_bins)
        # What calibration is judged on. It is `row_scores.top_label`, except that a binary task uses
        # P(positive) and whether the row is positive.
        self.outcomes = predictions.task.outcomes(predictions.test, predictions.from_logits, self.row_scores)
        self.top_label_metrics = self._metrics(resampler)
        # The noise floor is the ECE that a perfectly calibrated model would score by chance.
        self.top_label_ece_and_floor = (
            self.top_label_metrics.values["ece"],
            self.top_label_metrics.floors["ece"],
        )
        # The pair that the report shows. `ScoredBinary` replaces it with the positive class's.
        self.ece_and_floor = self.top_label_ece_and_floor
        top1 = self.row_scores.top_label  # The top-1 confidences (`probs`), and which are correct (`hits`).
        # Data with only top-1 confidences has no NLL or class-summed Brier score, so its `losses` are empty.
        self.losses = self.row_scores.losses or {"top_label_brier": (top1.probs - top1.hits) ** 2}

    def _metrics(self, resampler: Resampler) -> MetricSet:
        """Computes the top-label metrics, with perplexity if the predictions may be a language model's."""
        metrics = compute_metrics(self.row_scores, resampler)
        # Only the reader for logits that do not fit in memory, typically a language model's, sets `scaled`.
        was_read_in_blocks = self.predictions.scaled is not None
        may_be_language_model = was_read_in_blocks or len(self.predictions.class_names) >= _MIN_VOCABULARY
        if may_be_language_model:
            metrics.values["perplexity"] = float(np.exp(metrics.values["nll"]))
            metrics.intervals["perplexity"] = tuple(np.exp(metrics.intervals["nll"]).tolist())
        return metrics

    @functools.cached_property
    def classes(self) -> list[ClassRow]:
        return class_table(self.predictions, self.row_scores)

    @property
    def is_correct(self) -> np.ndarray:
        return self.row_scores.top_label.hits

    @property
    def predicted(self) -> np.ndarray | None:
        """Each row's top class, or None if the data does not say."""
        return self.row_scores.predicted

    @property
    def bins(self) -> Binning:
        """The bins of the ECE that the report shows."""
        return self.outcomes.equal_width_bins

    def verdict(self) -> Verdict:
        """Returns the top-label verdict, with any per-class miscalibration added to its text."""
        top_label = verdict.top_label_verdict(self.top_label_metrics)
        return dataclasses.replace(
            top_label, text=top_label.text + verdict.beyond_top_label(self.top_label_metrics, self.classes)
        )

    def why_uninformative(self, base: BaseRate, best_nll: float) -> str | None:
        """Explains why the model is no better than predicting the class frequencies. None if it is better.

        `base` holds the scores of doing that. `best_nll` is the lower of the model's NLLs before and after
        calibration.
        """
        values, predicted = self.top_label_metrics.values, self.row_scores.predicted
        accuracies = (
            f"Accuracy is {verdict.percent(values['accuracy'])}, and always predicting the most common class "
            f"gives {verdict.percent(base.accuracy)}."
        )
        if predicted is not None and predicted.min() == predicted.max():
            return f"It predicts the same class for every row. {accuracies}"
        accuracy_low, _ = self.top_label_metrics.intervals["accuracy"]  # Its 95% confidence interval.
        is_within_noise = accuracy_low <= base.accuracy + 1e-9
        # The gain must also be small: at most 2 points of accuracy, and 1% of the NLL.
        if is_within_noise and values["accuracy"] <= base.accuracy + 0.02 and best_nll >= 0.99 * base.nll:
            return accuracies
        return None


class ScoredBinary(ScoredPredictions):
    """Calibration is judged on P(positive), in equal-mass bins, which still work when positives are rare."""

    binary: BinaryMetrics

    def __init__(self, predictions: Predictions, num_bins: int, resampler: Resampler):
        super().__init__(predictions, num_bins, resampler)
        assert isinstance(predictions.task, Binary)
        # The metrics of P(positive), then what a paired comparison needs: each test row's losses, and its
        # contribution to the standard error of AUROC.
        self.binary, self.losses, self.auroc_terms = positive_class_metrics(
            task=predictions.task,
            rows=predictions.test,
            from_logits=predictions.from_logits,
            outcomes=self.outcomes,  # Each row's P(positive), and whether it is positive.
            resampler=resampler,
        )
        self.ece_and_floor = (self.binary.equal_mass_ece.value, self.binary.noise_floor)

    @property
    def bins(self) -> Binning:
        return self.outcomes.equal_mass_bins

    def verdict(self) -> Verdict:
        return verdict.binary_verdict(self.binary)

    def why_uninformative(self, base: BaseRate, best_nll: float) -> str | None:
        """Explains why the scores do not separate the classes, or returns None if they do.

        AUROC decides instead of accuracy, since a useful model of a rare event may never predict over 50%.
        """
        auroc = self.binary.auroc
        # Chance lies within the confidence interval, and the estimate itself is close to chance.
        if auroc is not None and auroc.low <= 0.5 <= auroc.high and auroc.value < 0.6:
            return f"Its scores do not separate the classes: AUROC is {auroc.value:.2f}, and chance is 0.50."
        return None


class ScoredMultiLabel(ScoredPredictions):
    """Calibration is judged label by label. `top_label_metrics` holds the means over the labels."""

    @functools.cached_property
    def _per_label(self) -> list[Outcomes]:
        """The `[N]` outcomes of each label, from `outcomes`, which holds the `[N, L]` cells flattened."""
        rows, cells = self.predictions.test, self.outcomes
        probs_by_label = cells.probs.reshape(len(rows), -1).T  # `[L, N]`
        hits_by_label = cells.hits.reshape(len(rows), -1).T
        return [
            Outcomes(probs, hits, cells.num_bins, rows.weights, rows.groups)
            for probs, hits in zip(probs_by_label, hits_by_label, strict=True)
        ]

    def _metrics(self, resampler: Resampler) -> MetricSet:
        return multilabel.label_means(
            self.row_scores, self._per_label, self.predictions.test.values, resampler
        )

    @functools.cached_property
    def classes(self) -> list[ClassRow]:
        return multilabel.label_table(self.predictions.class_names, self._per_label)

    @property
    def is_correct(self) -> np.ndarray:
        return (self.outcomes.probs > 0.5) == self.outcomes.hits

    @property
    def predicted(self) -> np.ndarray:
        """`[N, L]`: 1 where a label's probability is above 50%, and otherwise 0."""
        return (self.outcomes.probs > 0.5).astype(np.intp).reshape(self.predictions.test.labels.shape)

    @property
    def bins(self) -> Binning:
        """Separate equal-width bins for each label.

        ECE is a weighted sum over bins, and each label has 1 / L of the weight. So one ECE over all these
        bins is the mean of the labels' ECEs.
        """
        num_labels, num_bins = len(self._per_label), self.outcomes.num_bins
        # `outcomes` holds the `[N, L]` cells flattened. Bin b of label l gets the index `l * num_bins + b`.
        label_of_cell = np.arange(len(self.outcomes)) % num_labels
        return Binning(
            edges=np.arange(num_labels * num_bins + 1),  # Placeholders: only their number matters.
            index=self.outcomes.equal_width_bins.index + num_bins * label_of_cell,
        )

    def verdict(self) -> Verdict:
        return multilabel.multilabel_verdict(self.top_label_metrics, self.classes)


_BY_TASK = {
    "multilabel": ScoredMultiLabel,
    "binary": ScoredBinary,
    "multiclass": ScoredPredictions,
    "top_label": ScoredPredictions,
}


def score(predictions: Predictions, num_bins: int, resampler: Resampler) -> ScoredPredictions:
    """Computes the metrics of the test rows, with the class that suits the predictions' task."""
    return _BY_TASK[predictions.task.name](predictions, num_bins, resampler)
