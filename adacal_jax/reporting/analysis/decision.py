"""The decision rule of a report: what it says, and what it does on the test rows."""

import dataclasses
import math

import numpy as np

from adacal_jax.decisions.costs import binary_cutoffs
from adacal_jax.decisions.rule import REFER, Rule
from adacal_jax.decisions.wording import rule_in_words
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
      label_thresholds: in its place, a multi-label rule's threshold for each label.
      guaranteed: whether the target is guaranteed (for every label). None if the rule has no target.
      held_out: whether the rule was chosen without the rows that `outcome` is measured on.
      outcome: the confusion matrix of the rule.
      default: that of the uncalibrated model's top class, or of a threshold of 50%.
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


def default_confusion(scored: ScoredPredictions, rule: Rule | None = None) -> Confusion:
    """Returns the confusion matrix of predicting the top class (or labels over 50%), at `rule`'s costs."""
    predictions, decided = scored.predictions, scored.predicted
    assert decided is not None
    return confusion(predictions.task, predictions.test, decided, rule)


def decided_by(rule: Rule, scored: ScoredPredictions) -> np.ndarray:
    """Returns the decision that `predict` would make for each test row, with `REFER` for a referral."""
    predictions = scored.predictions
    probs = predictions.task.probabilities(predictions.test, predictions.from_logits)
    # A run marks the inputs that are unlike its training data as `unfamiliar`. They are always referred.
    classes, refer = rule.choose(probs, predictions.test.unfamiliar)
    return np.where(refer, REFER, classes)


def evaluate_rule(rule: Rule, decided: np.ndarray, raw: ScoredPredictions, held_out: bool) -> Decision:
    """Tallies a rule's decisions on the test rows, beside those of the uncalibrated model, `raw`.

    `decided` holds the rule's class indices, and `REFER` for the cases that go to a person. `held_out` says
    whether the rule was fitted on other rows than these.
    """
    task, rows = raw.predictions.task, raw.predictions.test
    threshold, label_thresholds = None, {}
    # Find the threshold to report: one, one for each label, or none. An infinite one is reported as None.
    if rule.threshold is None:  # A cost rule stores no threshold, but with two classes its costs imply one.
        if rule.num_classes == 2:
            _negative_up_to, threshold = binary_cutoffs(rule)  # It says positive above `threshold`.
    elif rule.multilabel:
        label_thresholds = {
            name: value if math.isfinite(value) else None
            for name, value in zip(task.class_names, rule.threshold.tolist(), strict=True)
        }
    elif math.isfinite(rule.threshold):
        threshold = float(rule.threshold)
    return Decision(
        kind=rule.kind,
        text=rule_in_words(rule, task.class_names, raw.predictions.label_column)
        + ("" if rows.unfamiliar is None else " Unfamiliar inputs are always referred."),
        threshold=threshold,
        label_thresholds=label_thresholds,
        target=rule.target,
        certainty=rule.certainty,
        # The rule arrives with a warning for each target (such as a recall) that it cannot guarantee.
        guaranteed=None if rule.target is None else not rule.warnings,
        costs=None if rule.costs is None else rule.costs.tolist(),
        referral=rule.referral,  # The cost of passing a case to a person.
        warnings=list(rule.warnings),
        held_out=held_out or rule.kind == "costs",  # A rule from costs is not fitted on any rows.
        outcome=confusion(task, rows, decided, rule),
        default=default_confusion(raw, rule),
    )
