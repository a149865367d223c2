"""The table of classes."""

from typing import Any

import numpy as np
from scipy import special

from adacal_jax.reporting.predictions import Predictions

LEVEL = 0.05


def _beyond_noise(expected: np.ndarray, variance: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Which counts a calibrated model would not produce, at the 5% level over all classes together.

    Bennett's inequality holds for counts of any size, where a normal tail flags rare classes by chance.
    """
    distance, variance = np.abs(observed - expected), np.maximum(variance, 1e-12)
    exponent = (variance + distance) * np.log1p(distance / variance) - distance
    return exponent > np.log(2 * len(expected) / LEVEL)


def class_table(predictions: Predictions, temperature: float = 1.0) -> list[dict[str, Any]]:
    """A row a class: its count, recall, and summed probability over count. Top-1-only data lacks the last."""
    (values, labels), size = predictions.test, len(predictions.class_names)
    if predictions.top_label_only:
        if predictions.true_classes is None:
            return []
        right, labels, expected = labels == 1, predictions.true_classes, None
    else:
        probs = (
            special.softmax(values / np.float32(temperature), axis=1) if predictions.from_logits else values
        )
        right, expected = values.argmax(1) == labels, probs.sum(0, dtype=np.float64)
    counts, hits = np.bincount(labels, minlength=size), np.bincount(labels[right], minlength=size)
    flagged = np.zeros(size, bool)
    if expected is not None:
        flagged = _beyond_noise(expected, (probs * (1 - probs)).sum(0, dtype=np.float64), counts)
    return [
        {
            "name": name,
            "count": int(counts[k]),
            "recall": hits[k] / counts[k] if counts[k] else None,
            "predicted_over_observed": expected[k] / counts[k]
            if counts[k] and expected is not None
            else None,
            "flag": None
            if expected is None or not flagged[k]
            else "too often"
            if expected[k] > counts[k]
            else "too rarely",
        }
        for k, name in enumerate(predictions.class_names)
    ]
