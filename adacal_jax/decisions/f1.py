"""The threshold that gives the best F1."""

import numpy as np

from adacal_jax._io.thresholds import printable_threshold

_PRIOR_POSITIVES = 1000  # With this many positives, outcomes count as much as probabilities.


def f1_threshold(probs: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> float:
    """Returns the threshold on `[N]` calibrated probabilities that maximises F1.

    With few positives, the F1 of the 0/1 labels is noisy. So F1 is computed on soft labels: a blend of each
    row's label and its probability, in which the label counts for more as the number of positives grows.
    """
    label_share = is_positive.sum() / (is_positive.sum() + _PRIOR_POSITIVES)
    prior = probs.clip(1e-12, 1 - 1e-12)
    observed_count = weights @ is_positive  # The weighted number of positives.
    standard_error = np.sqrt(weights**2 @ prior)  # Of that count, taken as Poisson.
    # The probabilities should sum to that count. If they are far off, as after training with class weights,
    # multiply their odds by observed / expected count until they do. The 0.5s keep that finite and above 0.
    if abs(weights @ (is_positive - prior)) > 3 * standard_error:
        for _ in range(50):
            odds = prior / (1 - prior) * (observed_count + 0.5) / (weights @ prior + 0.5)
            prior = (odds / (1 + odds)).clip(1e-12, 1 - 1e-12)
    soft_labels = label_share * is_positive + (1 - label_share) * prior

    # Try each distinct probability as the threshold. Negating sorts the highest first, which gets rank 0.
    negated_thresholds, ranks = np.unique(-probs, return_inverse=True)
    # For each threshold, totals over the rows at or above it.
    true_positives = np.bincount(ranks, weights * soft_labels).cumsum()
    predicted_positives = np.bincount(ranks, weights).cumsum()
    f1 = 2 * true_positives / (predicted_positives + true_positives[-1])  # The last total is all positives.
    best = -float(negated_thresholds[f1.argmax()])
    # Round it to a short decimal that selects the same rows. A threshold of 0 would call every case positive.
    return printable_threshold(best, probs) if best > 0 else 0.5
