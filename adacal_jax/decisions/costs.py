"""The rule of least expected cost."""

import math

import numpy as np
from jax.typing import ArrayLike

from adacal_jax.decisions.rule import Rule
from adacal_jax.errors import UserError
from adacal_jax.metrics.arguments import as_array


def from_costs(
    matrix: ArrayLike | None = None,
    *,
    false_negative: float | None = None,
    false_positive: float | None = None,
    referral: float | None = None,
    multilabel: bool = False,
) -> Rule:
    """Returns the rule that takes the action of least expected cost. It needs calibrated probabilities.

    With two classes, a case is positive above `false_positive / (false_positive + false_negative)`.

    >>> from_costs(false_negative=5, false_positive=1).decide([0.1, 0.2]).tolist()
    [0, 1]

    Args:
      matrix: `[K, K]` costs. Rows are true classes, and columns are decisions. A gain is a negative cost.
      false_negative: for two classes, in place of `matrix`: the cost of missing a case of class 1.
      false_positive: the cost of wrongly deciding for class 1.
      referral: the cost of referring a case to a person. A case is referred if every decision is expected
        to cost more.
      multilabel: whether to decide each label of `[N, L]` scores separately, with the same two costs.

    Returns:
      The `Rule`.
    """
    pair = (false_negative, false_positive)
    if pair.count(None) != (0 if matrix is None else 2):  # Both without a matrix, and neither with one.
        raise UserError("Give either a matrix of costs, or both false_negative and false_positive.")
    if matrix is None:
        if not all(cost is not None and cost > 0 for cost in pair):
            raise UserError(
                "false_negative and false_positive must be above 0, "
                f"not {false_negative} and {false_positive}."
            )
        matrix = np.array([[0, false_positive], [false_negative, 0]])
    costs = np.array(as_array(matrix, "The matrix of costs"), np.float64)
    is_square = costs.ndim == 2 and costs.shape[0] == costs.shape[1]
    if not is_square or len(costs) < 2 or (multilabel and len(costs) != 2):
        raise UserError(
            f"The costs must have a row and a column for each class, but their shape is {costs.shape}."
        )
    if not np.isfinite(costs).all() or not math.isfinite(referral or 0):
        raise UserError("Every cost must be a finite number.")
    if (costs.diagonal() >= costs.max(1)).all():
        raise UserError(
            "In these costs no mistake costs more than the right decision. If they are gains, negate them."
        )
    return Rule(
        kind="costs",
        num_classes=len(costs),
        costs=costs,
        referral=None if referral is None else float(referral),
        multilabel=multilabel,
    )


def binary_cutoffs(rule: Rule) -> tuple[float, float]:
    """Returns the `(low, high)` cutoffs on P(positive) of a two-class cost rule.

    It says negative up to `low` and positive above `high`, and refers the cases in between. The two are equal
    if it never refers.
    """
    assert rule.costs is not None
    # The costs by true class (row) and decision (column), with the negative class first.
    order = [1 - rule.positive, rule.positive]
    (true_negative, false_positive), (false_negative, true_positive) = rule.costs[np.ix_(order, order)]

    def crossing(at_zero: float, at_one: float) -> float:
        """Returns the P(positive) in [0, 1] at which a line with these end values rises above 0."""
        if at_zero > 0:
            return 0.0
        return 1.0 if at_one <= 0 else float(at_zero / (at_zero - at_one))

    # Each action's expected cost is linear in P(positive), and so is the difference between two actions.
    # `middle` is where saying negative starts to cost more than saying positive.
    middle = crossing(true_negative - false_positive, false_negative - true_positive)
    if rule.referral is None:
        return middle, middle
    return (
        # Where saying negative starts to cost more than referring.
        min(middle, crossing(true_negative - rule.referral, false_negative - rule.referral)),
        # Where referring starts to cost more than saying positive.
        max(middle, crossing(rule.referral - false_positive, rule.referral - true_positive)),
    )
