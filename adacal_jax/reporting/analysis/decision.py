"""The decision rule of a report: what it says, and what it does on the test rows."""

import dataclasses
import math

import numpy as np

from adacal_jax.decisions.costs import binary_cutoffs
from adacal_jax.decisions.fitting import target_in_words
from adacal_jax.decisions.rule import Rule
from adacal_jax.predictions.tasks import Task
from adacal_jax.reporting.analysis.confusion import Confusion, confusion
from adacal_jax.reporting.analysis.scored import ScoredPredictions


@dataclasses.dataclass(frozen=True)
class Decision:
    """A decision rule, with its results on the calibrated test predictions.

    Attributes:
      kind: as for `decisions.Rule`, like `target`, `certainty`, `costs`, `referral` and `warnings`.
      text: the rule in words.
      threshold: the rule's threshold. For two classes with costs, the P(positive) above which it says
        positive.
      label_thresholds: in its place, a multi-label guarantee's threshold for each label.
      guaranteed: whether the target is guaranteed (for every label). None for a rule from costs.
      held_out: whether the rule was chosen without the rows that `outcome` is measured on.
      outcome: what the rule does.
      default: what the top class, or a threshold of 50%, does.
    """

    kind: str
    text: str
    threshold: float | None
    label_thresholds: dict[str, float | None]
    target: float | None
    certainty: float | None
    guaranteed: bool | None
    costs: list[list[float]] | None
    referral: float | None
    warnings: list[str]
    held_out: bool
    outcome: Confusion
    default: Confusion


def _cutoff(probability: float) -> str:
    return f"{100 * probability:.4g}%"


def _cost_text(rule: Rule, task: Task) -> str:
    if rule.num_classes > 2:
        referral = (
            f", and refer a case if that exceeds {rule.referral:g}" if rule.referral is not None else ""
        )
        return f"Choose the class of least expected cost{referral}."
    low, high = binary_cutoffs(rule)
    action = "Assign a label" if rule.multilabel else f"Decide {task.class_names[rule.positive]!r}"
    referral = f", and refer the cases from {_cutoff(low)} to {_cutoff(high)}" if low < high else ""
    return f"{action} if its calibrated probability is above {_cutoff(high)}{referral}."


def _guarantee_text(rule: Rule, task: Task) -> str:
    assert rule.threshold is not None and rule.target is not None and rule.certainty is not None
    promise = (
        f"With {100 * rule.certainty:g}% certainty, that gives {target_in_words(rule.kind, rule.target)}"
    )
    if rule.multilabel:
        count = len(task.class_names)
        fallback = {"max_error": "always referred", "min_precision": "never assigned"}.get(
            rule.kind, "always assigned"
        )
        rest = f" The other labels are {fallback}." if rule.warnings else ""
        labels = f"{count - len(rule.warnings)} of the {count} labels"
        return f"Each label has its own threshold. {promise} for each of {labels}.{rest}"
    positive = repr(task.class_names[rule.positive])
    if rule.warnings:
        action = f"decides {positive} for" if rule.kind == "min_recall" else "refers"
        return f"{rule.warnings[0]} So the saved rule {action} every case."
    threshold = float(rule.threshold)
    if rule.kind == "max_error":
        return (
            f"Take the top class if its calibrated probability is at least {threshold!r}, and refer the "
            "other "
            f"cases. {promise} among the decided cases."
        )
    return f"Decide {positive} if its calibrated probability is at least {threshold!r}. {promise}."


def default_confusion(scored: ScoredPredictions, rule: Rule | None = None) -> Confusion | None:
    """Tallies the top class, or a threshold of 50%. Returns None if the predicted classes are unknown."""
    predictions, decided = scored.predictions, scored.predicted
    return None if decided is None else confusion(predictions.task, predictions.test, decided, rule)


def decision(rule: Rule, scored: ScoredPredictions, held_out: bool) -> Decision:
    """Applies `rule` to the calibrated test predictions."""
    predictions = scored.predictions
    task, rows = predictions.task, predictions.test
    decided = np.asarray(rule.decide(task.probabilities(rows, predictions.from_logits)))
    threshold, label_thresholds = None, {}
    if rule.threshold is None:
        threshold = binary_cutoffs(rule)[1] if rule.num_classes == 2 else None
    elif rule.multilabel:
        values = (x if math.isfinite(x) else None for x in rule.threshold.tolist())
        label_thresholds = dict(zip(task.class_names, values, strict=True))
    elif math.isfinite(rule.threshold):
        threshold = float(rule.threshold)
    default = default_confusion(scored, rule)
    assert default is not None
    is_from_costs = rule.kind == "costs"
    return Decision(
        kind=rule.kind,
        text=_cost_text(rule, task) if is_from_costs else _guarantee_text(rule, task),
        threshold=threshold,
        label_thresholds=label_thresholds,
        target=rule.target,
        certainty=rule.certainty,
        guaranteed=None if is_from_costs else not rule.warnings,
        costs=None if rule.costs is None else rule.costs.tolist(),
        referral=rule.referral,
        warnings=list(rule.warnings),
        held_out=held_out or is_from_costs,
        outcome=confusion(task, rows, decided, rule),
        default=default,
    )
