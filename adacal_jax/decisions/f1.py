"""The threshold that gives the best F1."""

import numpy as np

from adacal_jax._io.thresholds import printable_threshold

_PRIOR_POSITIVES = 1000  # With this many positives, outcomes count as much as probabilities.


def f1_threshold(probs: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> float:
    """Returns the threshold on `[N]` calibrated probabilities that maximises F1.

    With few positives, the best threshold for the observed outcomes follows noise. So each outcome is shrunk
    towards its probability, which favours the threshold of the best expected F1.
    """
    outcome_share = is_positive.sum() / (is_positive.sum() + _PRIOR_POSITIVES)
    expected = probs.clip(1e-12, 1 - 1e-12)
    # If the mean probability is clearly wrong, as after class weights, scale the odds to the observed rate.
    if abs(weights @ (is_positive - expected)) > 3 * np.sqrt(weights**2 @ expected):  # 3 standard errors.
        for _ in range(50):  # Fixed-point iteration. The 0.5s keep the factor finite and above 0.
            odds = expected / (1 - expected) * (weights @ is_positive + 0.5) / (weights @ expected + 0.5)
            expected = (odds / (1 + odds)).clip(1e-12, 1 - 1e-12)
    soft_labels = outcome_share * is_positive + (1 - outcome_share) * expected
    # Each distinct probability is a threshold, highest first, and `ranks` is each row's index among them.
    negated_thresholds, ranks = np.unique(-probs, return_inverse=True)
    # For each threshold, totals over the rows at or above it.
    true_positives = np.bincount(ranks, weights * soft_labels).cumsum()
    predicted_positives = np.bincount(ranks, weights).cumsum()
    # F1 = 2 * true positives / (predicted positives + all positives). The last threshold has all positives.
    best = float(-negated_thresholds[np.argmax(true_positives / (predicted_positives + true_positives[-1]))])
    # Round it to a short decimal that selects the same rows. A threshold of 0 would call every case positive.
    return printable_threshold(best, probs) if best > 0 else 0.5
