"""Thresholds that can be copied from a page and still select the same rows."""

import decimal
import math

import numpy as np


def printable_threshold(threshold: float, scores: np.ndarray) -> float:
    """Returns a short decimal just below `threshold` that selects the same `scores` under `>=`.

    The scores are probabilities. The result lies strictly between two of them, so it also selects them after
    rounding, as in `1 - 0.9` or float32. For scores 0.5 and 0.8137, a threshold of 0.8137 becomes 0.8.
    """
    if not 0 < threshold < math.inf:
        return threshold
    # Scores within `slack` of the threshold count as equal to it. 2e-7 is float32's relative rounding error,
    # taken of the distance to 0 or 1 so that scores which crowd at either end stay distinct. 1e-15 is
    # float64's absolute error in `1 - p`, which would swamp a tiny threshold.
    slack = 2e-7 * min(threshold, 1 - threshold) + (1e-15 if threshold > 1e-6 else 0)
    next_score_down = scores.max(where=scores < threshold - slack, initial=0)
    # Any value in the gap selects these scores. One in its top quarter also treats new scores much the same.
    #   next_score_down ------------------ lowest ==== highest -- threshold
    lowest = threshold - (threshold - next_score_down) / 4
    highest = max(threshold - slack, (lowest + threshold) / 2)  # The `max` keeps it above `lowest`.
    # Round `highest` down to the fewest significant digits that will do. A float64 needs at most 17.
    for digits in range(1, 18):
        rounded = float(decimal.Context(prec=digits, rounding=decimal.ROUND_FLOOR).create_decimal(highest))
        if rounded >= lowest:
            break
    return rounded
