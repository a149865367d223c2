"""Fitting a rule that guarantees an error rate, a precision or a recall, or that maximises F1."""

import dataclasses
import math
import warnings
from collections.abc import Sequence

import numpy as np
from jax.typing import ArrayLike

from adacal_jax._io.settings import check_share
from adacal_jax.decisions.error_counts import rate_of
from adacal_jax.decisions.f1 import f1_threshold
from adacal_jax.decisions.rule import REFER, Rule, joined_warnings
from adacal_jax.decisions.thresholds import Search, recall_threshold, selective_threshold
from adacal_jax.errors import UserError, unknown
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.predictions.checked import checked_rows
from adacal_jax.predictions.tasks import MultiLabel, Task
from adacal_jax.predictions.values import expand_binary

_REFUTATION_LEVEL = 0.025
_TARGETS = {
    "max_error": "an error rate of at most",
    "min_precision": "a precision of at least",
    "min_recall": "a recall of at least",
}


def target_in_words(kind: str, target: float) -> str:
    """Returns a phrase such as "a recall of at least 95%"."""
    return f"{_TARGETS[kind]} {100 * target:g}%"


def unfitted_rule(task: Task, kind: str, target: float | str, certainty: float) -> Rule:
    """Validates a target, and returns a rule that holds it but has no threshold yet.

    `kind` is "max_error", "min_precision" or "min_recall" with a share as `target`, or "maximize" with "f1".
    """
    multilabel = isinstance(task, MultiLabel)
    num_classes = 2 if multilabel else len(task.class_names)
    if num_classes > 2 and kind != "max_error":
        raise UserError(
            f"{kind} is for two classes or for multi-label scores, but there are {num_classes} classes. "
            "Use max_error or a matrix of costs."
        )
    if kind == "maximize":
        if target != "f1":
            raise unknown("metric to maximize", target, ["f1"])
        return Rule(kind="f1", num_classes=num_classes, positive=task.positive, multilabel=multilabel)
    check_share(float(target), kind)  # Raises unless it is between 0 and 1.
    check_share(certainty, "certainty")
    return Rule(
        kind=kind,
        num_classes=num_classes,
        positive=task.positive,
        multilabel=multilabel,
        target=float(target),
        certainty=float(certainty),
    )


def _search(
    rule: Rule, probs: np.ndarray, labels: np.ndarray, weights: np.ndarray, groups: np.ndarray | None
) -> Search:
    """Searches `[N, K]` probabilities for a threshold that guarantees the rule's target."""
    assert rule.target is not None and rule.certainty is not None
    if rule.kind == "max_error":
        correct = probs.argmax(1) == labels
        return selective_threshold(probs.max(1), correct, weights, groups, rule.target, rule.certainty)
    # Precision is 1 - the error rate of the rows that are called positive, so the same search serves.
    find = selective_threshold if rule.kind == "min_precision" else recall_threshold
    scores, is_positive = probs[:, rule.positive], labels == rule.positive
    return find(scores, is_positive, weights, groups, limit=1 - rule.target, certainty=rule.certainty)


def _why_not(rule: Rule, search: Search, rows: Rows) -> str:
    """Says why no threshold passed, how much data it would take, and what the best estimate is."""
    assert rule.target is not None and rule.certainty is not None
    count, units = (len(rows), "rows") if rows.groups is None else (int(rows.groups.max()) + 1, "groups")
    if math.isnan(search.starting_rate):  # No error rate could be computed.
        reason = "there are no positives"
    elif math.isfinite(search.growth):  # It would pass with `growth` times as much data.
        needed = max(int(float(f"{count * search.growth:.2g}")), count + 1)  # To 2 significant digits.
        reason = f"{count:,} {units} are too few, and it would take about {needed:,}"
    elif rule.kind == "max_error":
        reason = f"even the most confident predictions are {search.starting_rate:.1%} wrong"
    else:
        reason = f"even the highest scores have a precision of {1 - search.starting_rate:.1%}"
    estimate = "No threshold reaches it in these rows."
    if search.estimate is not None:
        estimate = f"The best estimate, with no guarantee, is a threshold of {search.estimate!r}."
    return (
        f"No threshold guarantees {target_in_words(rule.kind, rule.target)} with "
        f"{100 * rule.certainty:g}% certainty: {reason}. {estimate}"
    )


def _threshold(
    rule: Rule, versions: Sequence[np.ndarray], labels: np.ndarray, rows: Rows
) -> tuple[float, str | None]:
    """Returns `(threshold, warning)`, with a threshold that meets the rule's target on all of `versions`.

    `versions` are `[N, K]` probabilities or `[N, 1]` scores of the same rows, such as in-sample and
    out-of-fold ones. The warning is None, unless the target cannot be guaranteed.
    """
    if rule.kind == "f1":  # F1 has no guarantee, so one version will do.
        scores = expand_binary(versions[0])[:, rule.positive]
        return f1_threshold(scores, labels == rule.positive, rows.row_weights), None
    is_recall = rule.kind == "min_recall"  # A lower threshold is safer for recall, else a higher one.
    thresholds = []
    for probs in versions:
        search = _search(rule, expand_binary(probs), labels, rows.row_weights, rows.groups)
        if search.threshold is None:  # Fall back to the extreme: accept every case for recall, else none.
            return (0.0 if is_recall else math.inf), _why_not(rule, search, rows)
        thresholds.append(search.threshold)
    return (min(thresholds) if is_recall else max(thresholds)), None


def with_thresholds(rule: Rule, rows: Rows, versions: Sequence[np.ndarray], names: Sequence[str]) -> Rule:
    """Fits the rule's thresholds.

    Args:
      rule: the target to guarantee.
      rows: normalised rows, for their labels, weights and groups.
      versions: probabilities for those rows, such as in-sample and out-of-fold. A threshold must pass on all.
      names: the class or label names.
    """
    if not rule.multilabel:
        threshold, warning = _threshold(rule, versions, rows.labels, rows)
        return dataclasses.replace(
            rule, threshold=np.array(threshold), warnings=(warning,) if warning else ()
        )
    per_label = [  # For each label, its threshold and its warning or None.
        _threshold(rule, [probs[:, [label]] for probs in versions], rows.labels[:, label], rows)
        for label in range(len(names))
    ]
    return dataclasses.replace(
        rule,
        threshold=np.array([threshold for threshold, _ in per_label]),
        warnings=tuple(f"{name}: {text}" for name, (_, text) in zip(names, per_label, strict=True) if text),
    )


def with_refutations(rule: Rule, rows: Rows, decided: np.ndarray, names: Sequence[str]) -> Rule:
    """Adds a warning for each guarantee that the decisions on held-out rows miss significantly.

    `decided` is the result of `rule.decide` for `rows`, and `names` are the class or label names.
    """
    if rule.target is None:
        return rule
    # A column for each label, or a single column if the rule is not multi-label.
    decided, labels = decided.reshape(len(rows), -1), rows.labels.reshape(len(rows), -1)
    error_limit = rule.target if rule.kind == "max_error" else 1 - rule.target
    refutations = []
    # With a single column there are more `names` than columns, and `name` is not used.
    for name, decision, truth in zip(names, decided.T, labels.T, strict=False):
        counted = decision != REFER  # The rows that the guarantee is about.
        if rule.kind == "min_precision":
            counted = counted & (decision == rule.positive)
        elif rule.kind == "min_recall":
            counted = counted & (truth == rule.positive)
        # The error rate with its confidence interval. The labels share the significance level (Bonferroni).
        error_rate = rate_of(decision != truth, counted, rows, tail=_REFUTATION_LEVEL / decided.shape[1])
        if error_rate and error_rate.low > error_limit:
            observed = error_rate.value if rule.kind == "max_error" else 1 - error_rate.value
            text = (
                f"The test rows refute the guarantee of {target_in_words(rule.kind, rule.target)}: they show "
                f"{observed:.1%}. Fit the rule on rows that are like them."
            )
            refutations.append(f"{name}: {text}" if rule.multilabel else text)
    return dataclasses.replace(rule, warnings=tuple(dict.fromkeys([*refutations, *rule.warnings])))


def fit(
    probs: ArrayLike,
    labels: ArrayLike,
    *,
    max_error: float | None = None,
    min_precision: float | None = None,
    min_recall: float | None = None,
    maximize: str | None = None,
    certainty: float = 0.95,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    class_names: Sequence[str] = (),
    multilabel: bool = False,
) -> Rule:
    """Fits a rule that meets one target on new rows from the same distribution.

    The rule is a threshold on the probabilities. With `max_error`, it refers the less confident cases to a
    person, and `decide` returns -1 for them.

    The target is missed for at most `1 - certainty` of the data sets that could have been drawn. Use rows
    that neither the model nor its calibrator was fitted on. With weights or groups the guarantee is
    approximate.

    If no threshold can be guaranteed, it warns and says why. The rule then refers every case, or for
    `min_recall` calls every case positive. A multi-label rule never assigns a label whose precision it cannot
    guarantee.

    >>> rule = fit([0.99] * 100 + [0.6] * 100, [1] * 100 + [1, 0] * 50, max_error=0.05)
    >>> rule.decide([0.995, 0.6, 0.001]).tolist()
    [1, -1, 0]

    Args:
      probs: calibrated probabilities, `[N, K]`, or `[N]` for class 1.
      labels: `[N]` class indices, or names from `class_names`.
      max_error: the highest error rate among the cases that are decided. Less confident cases are referred.
      min_precision: the lowest precision for class 1 of two.
      min_recall: the lowest recall for class 1 of two.
      maximize: "f1" for the threshold of the best F1, with no guarantee. With few positives, F1 is estimated
        mostly from the probabilities, which are less noisy than the labels.
      certainty: the confidence level of the guarantee.
      weights: sample weights, `[N]`: how much of the population each row represents.
      groups: group IDs, `[N]`, for rows that are not independent, such as one patient's.
      class_names: the names of the classes or labels, in column order.
      multilabel: whether `probs` and `labels` are `[N, L]`. Each label gets its own threshold and guarantee.

    Returns:
      The fitted `Rule`.
    """
    targets = {
        "max_error": max_error,
        "min_precision": min_precision,
        "min_recall": min_recall,
        "maximize": maximize,
    }
    requested = [(kind, target) for kind, target in targets.items() if target is not None]
    if len(requested) != 1:
        raise UserError("Give exactly one of max_error, min_precision, min_recall and maximize.")
    task, rows = checked_rows(
        probs, labels, weights=weights, groups=groups, class_names=class_names, multilabel=multilabel
    )
    rows = rows.with_clean_weights()
    kind, target = requested[0]
    rule = unfitted_rule(task, kind, target, certainty)
    # `with_thresholds` takes several versions of the probabilities, such as out-of-fold. Here there is one.
    rule = with_thresholds(rule, rows, versions=[rows.values.astype(np.float64)], names=task.class_names)
    if rule.warnings:
        warnings.warn(joined_warnings(rule.warnings), stacklevel=2)
    return rule
