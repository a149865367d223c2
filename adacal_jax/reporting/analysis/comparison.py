"""Paired comparison of two models on the same rows."""

import dataclasses

import numpy as np

from adacal_jax._io.cells import canonical_label
from adacal_jax.errors import UserError
from adacal_jax.metrics.noise import Z95
from adacal_jax.metrics.offline.resampling import Resampler
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.predictions.tasks import Binary
from adacal_jax.predictions.values import SEEM_PROBABILITIES
from adacal_jax.reporting.analysis.scored import ScoredPredictions

_LOWER_IS_BETTER = ("nll", "brier", "squared_error", "top_label_brier", "ece")
_TITLES = {
    "nll": "NLL",
    "brier": "Brier score",
    "squared_error": "squared error",
    "ece": "ECE",
    "auroc": "AUROC",
}


@dataclasses.dataclass(frozen=True)
class Difference:
    """One metric of both models, and `model - baseline` with its 95% confidence interval.

    `better` is "model" or "baseline", or None if the difference is not significant.
    """

    model: float
    baseline: float
    difference: float
    low: float
    high: float
    better: str | None


@dataclasses.dataclass(frozen=True)
class Comparison:
    baseline: str
    differences: dict[str, Difference]
    better: str | None
    text: str


def _true_class_names(predictions: Predictions) -> np.ndarray | None:
    """Returns each test row's true class name, canonical and case-folded, or None if it is unknown."""
    if (labels := predictions.task.true_classes(predictions.test)) is None:
        return None
    return np.array([canonical_label(name).casefold() for name in predictions.class_names])[labels]


def aligned(baseline: Predictions, predictions: Predictions) -> Predictions:
    """Returns the baseline with the weights and groups of `predictions`. Raises if their rows differ."""
    model_rows = predictions.test
    baseline_rows = baseline.test
    hint = "Save both models' predictions for the same rows, in the same order."
    if len(model_rows) != len(baseline_rows):
        raise UserError(
            f"The baseline {baseline.name} has {len(baseline_rows):,} rows, "
            f"and {predictions.name} {len(model_rows):,}. {hint}"
        )
    if model_rows.values.shape[1:] != baseline_rows.values.shape[1:]:
        raise UserError(
            f"The baseline {baseline.name} must have the same classes and form as {predictions.name}."
        )
    if SEEM_PROBABILITIES in baseline.notes and SEEM_PROBABILITIES not in predictions.notes:
        raise UserError(
            f"{predictions.name} holds log-odds, but the scores of {baseline.name} all lie between 0 and 1, "
            "as probabilities do. Give both models in the same form."
        )
    for what, of_model, of_baseline in (
        ("true labels", _true_class_names(predictions), _true_class_names(baseline)),
        ("IDs", model_rows.ids, baseline_rows.ids),
    ):
        if of_model is not None and of_baseline is not None and (of_model != of_baseline).any():
            row = int((of_model != of_baseline).argmax())
            raise UserError(
                f"The {what} of {baseline.name} and {predictions.name} differ, first in data row {row + 1}: "
                f"{str(of_baseline[row])!r} and {str(of_model[row])!r}. {hint}"
            )
    # Multi-label rows have no single true class, so the loop skipped their `[N, L]` labels.
    if model_rows.labels.ndim == 2 and not np.array_equal(model_rows.labels, baseline_rows.labels):
        raise UserError(f"The true labels of {baseline.name} and {predictions.name} differ. {hint}")
    task = baseline.task
    # If the two models call different classes positive, flip the baseline's. Their true labels match, so
    # checking the first row is enough.
    if isinstance(task, Binary):
        is_positive_for_model = model_rows.labels[0] == predictions.task.positive
        if (baseline_rows.labels[0] == task.positive) != is_positive_for_model:
            task = dataclasses.replace(task, positive=1 - task.positive)
    rows = dataclasses.replace(
        baseline_rows, weights=model_rows.weights, groups=model_rows.groups, segments={}
    )
    return dataclasses.replace(baseline, task=task, test=rows, val=None)


def _difference(name: str, model: float, baseline: float, margin: float) -> Difference:
    """Compares two values of the metric `name`. `margin` is the half-width of the difference's interval."""
    change = model - baseline
    better = None
    if abs(change) > margin + 1e-9:  # The tolerance keeps rounding errors from counting as significant.
        gain = -change if name in _LOWER_IS_BETTER else change
        better = "model" if gain > 0 else "baseline"
    return Difference(model, baseline, change, low=change - margin, high=change + margin, better=better)


def _accuracy_and_losses(scored: ScoredPredictions) -> dict[str, np.ndarray]:
    """Returns each row's correctness and losses, `[N]`, by metric."""
    return {"accuracy": 1.0 * scored.is_correct, **scored.losses}


def differences(
    model: ScoredPredictions, baseline: ScoredPredictions, resampler: Resampler
) -> dict[str, Difference]:
    """Returns the difference in each metric, with a paired 95% confidence interval.

    Accuracy and the losses use a z-interval, ECE the bootstrap, and AUROC DeLong's method. ECE is biased
    upwards by its noise floor, the ECE that a calibrated model scores by chance. So its interval is widened
    by the difference between the two models' floors.
    """
    rows = model.row_scores.top_label  # Used only for the rows' weights and groups, which both models share.
    baseline_scores, by_metric = _accuracy_and_losses(baseline), {}
    for name, scores in _accuracy_and_losses(model).items():
        value, baseline_value = rows.mean(scores), rows.mean(baseline_scores[name])
        if np.isfinite(value) and np.isfinite(baseline_value):
            # The cluster-robust standard error of a weighted mean is the norm of these terms, one for each
            # group (or row, without groups): sum(weight * centred difference) / total weight.
            centred = scores - baseline_scores[name] - (value - baseline_value)
            terms = rows.sum_by_group(rows.weighted(centred)) / rows.total_weight
            by_metric[name] = _difference(name, value, baseline_value, Z95 * float(np.linalg.norm(terms)))

    ece, floor = model.ece_and_floor
    baseline_ece, baseline_floor = baseline.ece_and_floor
    # A paired bootstrap: both models get the same draws. ECE sums the absolute `[draws, bins]` gaps by draw.
    ece_draws = np.abs(resampler.bootstrap_bin_gaps(model.outcomes, model.bins)).sum(1)
    baseline_ece_draws = np.abs(resampler.bootstrap_bin_gaps(baseline.outcomes, baseline.bins)).sum(1)
    margin = Z95 * float((ece_draws - baseline_ece_draws).std()) + abs(floor.mean - baseline_floor.mean)
    by_metric["ece"] = _difference("ece", ece, baseline_ece, margin)

    binary, baseline_binary = model.binary, baseline.binary
    if binary and baseline_binary and binary.auroc and baseline_binary.auroc:  # DeLong's paired test.
        # `auroc_terms` holds each row's term of the standard error, already weighted and normalised.
        assert model.auroc_terms is not None and baseline.auroc_terms is not None
        margin = Z95 * float(np.linalg.norm(rows.sum_by_group(model.auroc_terms - baseline.auroc_terms)))
        by_metric["auroc"] = _difference("auroc", binary.auroc.value, baseline_binary.auroc.value, margin)
    return by_metric


def compare(
    model: ScoredPredictions, baseline: ScoredPredictions, name: str, resampler: Resampler
) -> Comparison:
    """Compares a model with the baseline called `name`, and says which is better.

    NLL decides, since it rewards both ranking and calibration. If NLL is unavailable, accuracy decides.
    """
    by_metric = differences(model, baseline, resampler)
    deciding_metric = "nll" if "nll" in by_metric else "accuracy"
    deciding, title = by_metric[deciding_metric], _TITLES.get(deciding_metric, deciding_metric)
    opening = {
        "model": f"This model is better than {name}",
        "baseline": f"The baseline, {name}, is better than this model",
        None: f"Neither this model nor {name} is significantly better",
    }[deciding.better]
    text = f"{opening}: {title} is {deciding.model:.4f}, against the baseline's {deciding.baseline:.4f}."
    for side, subject in (("model", "This model"), ("baseline", "The baseline")):
        wins = [
            _TITLES.get(metric, metric.replace("_", " "))
            for metric, difference in by_metric.items()
            if difference.better == side and metric != deciding_metric
        ]
        if wins:
            text += f" {subject} {'also ' if side == deciding.better else ''}wins in {', '.join(wins)}."
    return Comparison(name, by_metric, deciding.better, text)
