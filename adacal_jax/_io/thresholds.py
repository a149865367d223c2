"""Thresholds that can be copied from a page and still select the same rows."""

import decimal
import math

import numpy as np


def printable_threshold(threshold: float, scores: np.ndarray) -> float:
    """Rounds `threshold` down to a short decimal, without changing which `scores` pass `score >= threshold`.

    For the probabilities 0.5 and 0.8137, a threshold of 0.8137 becomes 0.8. The result lies strictly between
    two scores, so the same ones still pass after a rounding error, as from `1 - 0.9` or float32.
    """
    if not 0 < threshold < math.inf:
        return threshold
    # Scores within a rounding error of the threshold count as equal to it.
    float32_error = 2e-7 * min(threshold, 1 - threshold)  # Scores near 0 or 1 must stay distinct.
    subtraction_error = 1e-15 if threshold > 1e-6 else 0  # From `1 - p`. It would swamp a tiny threshold.
    lowest_tie = threshold - (float32_error + subtraction_error)
    next_score_down = scores.max(where=scores < lowest_tie, initial=0)
    # Pick the result from [lowest, highest], in the top quarter of the gap, to stay close to the threshold.
    #   next_score_down ------------------ lowest ==== highest -- threshold
    lowest = threshold - (threshold - next_score_down) / 4
    highest = max(lowest_tie, (lowest + threshold) / 2)  # In a tiny gap, `lowest_tie` may be below `lowest`.
    # Round `highest` down to the fewest significant digits that will do. A float64 needs at most 17.
    for digits in range(1, 18):
        rounded = float(decimal.Context(prec=digits, rounding=decimal.ROUND_FLOOR).create_decimal(highest))
        if rounded >= lowest:
            break
    return rounded
