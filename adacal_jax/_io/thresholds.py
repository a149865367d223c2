"""Thresholds that can be copied from a page and still select the same rows."""

import decimal
import math

import numpy as np


def printable_threshold(threshold: float, scores: np.ndarray) -> float:
    """Returns a short decimal just below `threshold` that selects the same `scores` under `>=`.

    It lies strictly between two scores, so it also selects them after rounding, as in `1 - 0.9` or float32.
    """
    if not 0 < threshold < math.inf:
        return threshold
    # Scores within `slack` of the threshold count as equal to it. 2e-7 covers float32's relative rounding
    # error. 1e-15 covers float64's absolute error in `1 - p`, but would swamp a tiny threshold.
    slack = 2e-7 * min(threshold, 1 - threshold) + (1e-15 if threshold > 1e-6 else 0)
    next_lower = scores.max(where=scores < threshold - slack, initial=0)
    # The result lies between `lowest` and `highest`, in the top quarter of the gap under the threshold:
    #   next_lower ------------------ lowest ==== highest -- threshold
    lowest = threshold - (threshold - next_lower) / 4
    # `highest` is `slack` below the threshold, but at most halfway down to `lowest`.
    highest = max(threshold - slack, (lowest + threshold) / 2)
    # Round `highest` down to the fewest significant digits that will do. A float64 needs at most 17.
    for digits in range(1, 18):
        rounded = float(decimal.Context(prec=digits, rounding=decimal.ROUND_FLOOR).create_decimal(highest))
        if rounded >= lowest:
            break
    return rounded
