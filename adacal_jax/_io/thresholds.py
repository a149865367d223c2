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
    # Scores this close to the threshold count as equal to it. The first term covers float32's relative
    # rounding error. The second covers float64's error in `1 - p`, and is left out for tiny thresholds.
    slack = 2e-7 * min(threshold, 1 - threshold) + 1e-15 * (threshold > 1e-6)
    next_lower = scores.max(where=scores < threshold - slack, initial=0)
    # The result lies in [lowest, highest], in the top quarter of the gap down to the next lower score.
    # It keeps `slack` away from the threshold, or half of that quarter if the gap is too narrow for this.
    lowest = threshold - (threshold - next_lower) / 4
    highest = max(threshold - slack, (lowest + threshold) / 2)
    # Round `highest` down to the fewest significant digits that will do. A float64 needs at most 17.
    for digits in range(1, 18):
        rounded = float(decimal.Context(prec=digits, rounding=decimal.ROUND_FLOOR).create_decimal(highest))
        if rounded >= lowest:
            break
    return rounded
