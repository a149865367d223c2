"""Two models on the same rows."""

import dataclasses

import numpy as np

from adacal_jax._io.cells import canonical
from adacal_jax._io.errors import UserError
from adacal_jax.metrics.noise import Z95
from adacal_jax.metrics.offline.resampling import Resampler
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.report.analysis.scored import ScoredPredictions
from adacal_jax.tasks.task import Binary

_LOWER_IS_BETTER = ("nll", "brier", "squared_error", "top_label_brier", "ece")
_WORDS = {
    "nll": "NLL",
    "brier": "Brier score",
    "squared_error": "squared error",
    "ece": "ECE",
    "auroc": "AUROC",
}


@dataclasses.dataclass(frozen=True)
class Difference:
    """`difference` is this model's figure less the baseline's. `better`: "model", "baseline" or None."""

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


def _truth(predictions: Predictions) -> np.ndarray | None:
    numbers = predictions.task.true_classes(predictions.test)
    return (
        None
        if numbers is None
        else np.array([canonical(name).casefold() for name in predictions.class_names])[numbers]
    )


def aligned(baseline: Predictions, predictions: Predictions) -> Predictions:
    """The baseline with the weights and groups of `predictions`. Refuses it unless the rows are the same."""
    ours = predictions.test
    theirs = baseline.test
    cure = "Save both models' predictions for the same rows, in one order."
    if len(ours) != len(theirs):
        raise UserError(
            f"The baseline {baseline.name} has {len(theirs):,} rows, "
            f"and {predictions.name} {len(ours):,}. {cure}"
        )
    if ours.values.shape[1:] != theirs.values.shape[1:]:
        raise UserError(
            f"The baseline {baseline.name} must be for the classes of {predictions.name}, in the same form."
        )
    for what, one, other in (
        ("true labels", _truth(predictions), _truth(baseline)),
        ("IDs", ours.ids, theirs.ids),
    ):
        if one is not None and other is not None and (differs := one != other).any():
            row = int(differs.argmax())
            raise UserError(
                f"The {what} of {baseline.name} and {predictions.name} differ, first in data row {row + 1}: "
                f"{str(other[row])!r} and {str(one[row])!r}. {cure}"
            )
    task = baseline.task
    if isinstance(task, Binary) and (theirs.labels[0] == task.positive) != (
        ours.labels[0] == predictions.task.positive
    ):
        task = dataclasses.replace(task, positive=1 - task.positive)
    rows = dataclasses.replace(theirs, weights=ours.weights, groups=ours.groups, segments={})
    return dataclasses.replace(baseline, task=task, test=rows, val=None)


def _difference(name: str, model: float, baseline: float, margin: float) -> Difference:
    change = model - baseline
    gain = -change if name in _LOWER_IS_BETTER else change
    better = None if not abs(change) > margin + 1e-9 else "model" if gain > 0 else "baseline"
    return Difference(model, baseline, change, change - margin, change + margin, better)


def _row_scores(scored: ScoredPredictions) -> dict[str, np.ndarray]:
    return {"accuracy": 1.0 * scored.rows.top.hits, **scored.losses}


def _error(scored: ScoredPredictions, resampler: Resampler) -> tuple[float, float, np.ndarray]:
    """Returns the ECE that the report shows, its noise floor, and its value in each bootstrap replicate."""
    ece, floor = scored.ece
    return ece, floor.mean, np.abs(resampler.gaps(scored.outcomes, scored.bins)).sum(1)


def differences(
    model: ScoredPredictions, baseline: ScoredPredictions, resampler: Resampler
) -> dict[str, Difference]:
    """Paired 95% intervals. That of ECE is widened by the difference of the floors, which is bias."""
    top, found, theirs = model.rows.top, {}, _row_scores(baseline)
    for name, scores in _row_scores(model).items():
        ours, other = top.mean(scores), top.mean(theirs[name])
        if np.isfinite(ours) and np.isfinite(other):
            terms = top.by_unit(top.weighted(scores - theirs[name] - (ours - other))) / top.total
            found[name] = _difference(name, ours, other, Z95 * float(np.linalg.norm(terms)))
    (ours, floor, redrawn) = _error(model, resampler)
    (other, other_floor, other_redrawn) = _error(baseline, resampler)
    found["ece"] = _difference(
        "ece", ours, other, Z95 * float((redrawn - other_redrawn).std()) + abs(floor - other_floor)
    )
    one, two = model.binary, baseline.binary
    if one and two and one.auroc and two.auroc:
        assert model.auroc_terms is not None and baseline.auroc_terms is not None
        margin = Z95 * float(np.linalg.norm(top.by_unit(model.auroc_terms - baseline.auroc_terms)))
        found["auroc"] = _difference("auroc", one.auroc.value, two.auroc.value, margin)
    return found


def compare(
    model: ScoredPredictions, baseline: ScoredPredictions, name: str, resampler: Resampler
) -> Comparison:
    """NLL decides, since it rewards both ranking and calibration. Without it, accuracy does."""
    found = differences(model, baseline, resampler)
    decisive = "nll" if "nll" in found else "accuracy"
    lead, word = found[decisive], _WORDS.get(decisive, decisive)
    opening = {
        "model": f"This model is better than {name}",
        "baseline": f"The baseline, {name}, is better than this model",
        None: f"Neither this model nor {name} is better beyond noise",
    }[lead.better]
    text = f"{opening}: {word} is {lead.model:.4f} here and {lead.baseline:.4f} there."
    for side, who in (("model", "This model"), ("baseline", "The baseline")):
        wins = [
            _WORDS.get(key, key.replace("_", " "))
            for key, row in found.items()
            if row.better == side and key != decisive
        ]
        if wins:
            text += f" {who} {'also ' if side == lead.better else ''}wins in {', '.join(wins)}."
    return Comparison(name, found, lead.better, text)
