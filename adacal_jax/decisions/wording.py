"""A decision rule in words, for the report and for the header of exported SQL."""

import math
from collections.abc import Sequence

from adacal_jax.decisions.costs import binary_cutoffs
from adacal_jax.decisions.fitting import target_in_words
from adacal_jax.decisions.rule import Rule
from adacal_jax.predictions.labels import known_binary_pair


def rule_in_words(rule: Rule, class_names: Sequence[str], label_column: str | None) -> str:
    """Returns the rule as text, such as "Decide 'spam' if its calibrated probability is above 20%."

    A generic class name says little alone, so it comes with the label column: "Decide churn = 1 if ...".
    """
    name = class_names[rule.positive]
    action = (
        f"Decide {label_column} = {name}"
        if label_column and known_binary_pair([name])  # A generic name, such as 0, 1, yes or no.
        else f"Decide {name!r}"
    )
    action = "Assign a label" if rule.multilabel else action
    return _cost_text(rule, action) if rule.kind == "costs" else _threshold_text(rule, action)


def _as_percent(probability: float) -> str:
    return f"{100 * probability:.4g}%"


def _cost_text(rule: Rule, action: str) -> str:
    if rule.num_classes > 2:
        referral = (
            f", and refer a case if that exceeds {rule.referral:g}" if rule.referral is not None else ""
        )
        return f"Choose the class of least expected cost{referral}."
    low, high = binary_cutoffs(rule)  # Negative up to `low`, positive above `high`, and referred in between.
    referral = f", and refer the cases from {_as_percent(low)} to {_as_percent(high)}" if low < high else ""
    return f"{action} if its calibrated probability is above {_as_percent(high)}{referral}."


def _threshold_text(rule: Rule, action: str) -> str:
    """Describes a threshold rule and its guarantee. `action` is a phrase such as "Decide 'spam'"."""
    assert rule.threshold is not None
    if rule.multilabel:
        text = "Each label has its own threshold."
    elif rule.warnings and not 0 < rule.threshold < math.inf:
        # No threshold could be guaranteed, so it is 0, which every case passes, or inf, which none does.
        return f"{action} for every case." if rule.kind == "min_recall" else "Refer every case."
    elif rule.kind == "max_error":
        text = (
            f"Take the top class if its calibrated probability is at least {float(rule.threshold)!r}, "
            "and refer the rest."
        )
    else:
        text = f"{action} if its calibrated probability is at least {float(rule.threshold)!r}."
    if rule.target is None or rule.certainty is None:  # Only an F1 rule has no target.
        return f"{text} That gives the best F1."
    # There is one threshold, or one per label. Each warning is about one whose guarantee does not hold.
    guaranteed = rule.threshold.size - len(rule.warnings)
    if guaranteed <= 0:
        return text
    scope = " among the decided cases" if rule.kind == "max_error" else ""
    scope += f" for each of {guaranteed} of the {rule.threshold.size} labels" if rule.multilabel else ""
    target = target_in_words(rule.kind, rule.target)
    return f"{text} With {100 * rule.certainty:g}% certainty, that gives {target}{scope}."
