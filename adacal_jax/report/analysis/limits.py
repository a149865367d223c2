"""What a set of rows cannot tell, in words."""

import numpy as np

from adacal_jax.posthoc.sample import FOLDS
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.report.analysis.binary import BinaryMetrics
from adacal_jax.report.analysis.calibration import FEWEST_ROWS, can_be_fitted

_AMPLE_VALIDATION = 500
_AMPLE_GROUPS = 30


def _of_values(predictions: Predictions) -> list[str]:
    rows, notes = predictions.test, []
    own = rows.values[np.arange(len(rows)), rows.labels]
    if predictions.from_logits and (count := np.isneginf(own).sum()):
        notes.append(f"NLL is infinite (null): {count:,} rows give their true class a logit of -inf.")
    if not predictions.from_logits and (count := (own == 0).sum()):
        notes.append(
            f"{count:,} rows give their true class a probability of exactly 0. "
            "The NLL as predicted counts that as 1e-12, "
            "and means little. Slopes and fits take half of the smallest other score."
        )
    if not can_be_fitted(predictions):
        groups = "" if rows.groups is None else f" in {FOLDS} groups"
        notes.append(
            "Scaling cannot be computed: it needs validation data, "
            f"or {FEWEST_ROWS} rows{groups} to cross-fit on."
        )
    if predictions.val is not None and len(predictions.val) < _AMPLE_VALIDATION:
        notes.append(
            f"The validation data has only {len(predictions.val)} rows, so whatever is fitted on it is noisy."
        )
    return notes


def limits(predictions: Predictions) -> list[str]:
    rows = predictions.test
    if not predictions.task.can_be_calibrated:
        notes = [
            "NLL, the class-summed Brier score, classwise ECE and scaling cannot be computed from top-1 "
            "confidences."
        ]
    else:
        notes = _of_values(predictions)
    labels = predictions.task.true_classes(rows)
    if labels is not None and (labels == labels[0]).all():
        notes.append(
            "All rows are of one class, so recall and calibration of the other classes cannot be computed."
        )
    if rows.groups is not None and (count := rows.groups.max() + 1) < _AMPLE_GROUPS:
        notes.append(
            f"There are only {count} groups, so floors and intervals are rough. "
            "If they are sites or channels, they are segments."
        )
    return notes


def binary_limits(figures: BinaryMetrics | None) -> list[str]:
    if figures is None:
        return []
    notes = []
    if figures.slope is None:
        notes.append(
            "The calibration slope cannot be computed: it needs positives and negatives whose scores overlap."
        )
    if not figures.positives:
        notes.append("Predicted over observed, and the intercept, cannot be computed without a positive row.")
    return notes
