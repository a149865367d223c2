"""Notes on what the data is too small or too incomplete to show."""

import numpy as np

from adacal_jax.metrics.noise import effective_size
from adacal_jax.posthoc.sample import FOLDS
from adacal_jax.posthoc.segments import Cut
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.reporting.analysis.binary import BinaryMetrics
from adacal_jax.reporting.analysis.calibration import FEWEST_ROWS, can_be_fitted

_ENOUGH_VALIDATION = 500
_ENOUGH_GROUPS = 30


def _probability_notes(predictions: Predictions) -> list[str]:
    """Returns notes on true classes that got a probability of 0, and on too few rows to fit on."""
    rows, notes = predictions.test, []
    if rows.labels.ndim == 1:  # One class for each row. The values are `[N, K]` probabilities or logits.
        true_class_values = rows.values[np.arange(len(rows)), rows.labels]
    elif predictions.from_logits:  # Multi-label logits are always finite, so there is nothing to count.
        true_class_values = np.empty(0)
    else:  # Multi-label: the lowest probability that each row gives to a label's true outcome.
        true_class_values = np.where(rows.labels == 1, rows.values, 1 - rows.values).min(axis=1)
    if predictions.from_logits and (count := np.isneginf(true_class_values).sum()):
        notes.append(f"NLL is infinite (null): {count:,} rows give their true class a logit of -inf.")
    if not predictions.from_logits and (count := (true_class_values == 0).sum()):
        notes.append(
            f"{count:,} {'row gives its' if count == 1 else 'rows give their'} true class a probability of "
            "exactly 0. "
            "The uncalibrated NLL counts that as 1e-12, so it is unreliable. "
            "Slopes and calibrator fits replace it with half of the smallest other score."
        )
    if not can_be_fitted(predictions):
        in_groups = "" if rows.groups is None else f" in {FOLDS} groups"
        notes.append(
            "Scaling cannot be computed: it needs validation data, "
            f"or {FEWEST_ROWS} rows{in_groups} to cross-fit on."
        )
    if predictions.val is not None and len(predictions.val) < _ENOUGH_VALIDATION:
        notes.append(
            f"The validation data has only {len(predictions.val)} rows, so whatever is fitted on it is noisy."
        )
    return notes


def data_caveats(predictions: Predictions) -> list[str]:
    """Returns a note for each metric or fit that this data makes unavailable or unreliable."""
    rows = predictions.test
    if predictions.scaled is not None:  # The logits were too large for memory, and were read in blocks.
        notes = ["Logits this large get a temperature, but no per-class metrics and no saved calibrator."]
    elif not predictions.task.can_be_calibrated:
        notes = [
            "NLL, the class-summed Brier score, classwise ECE and scaling cannot be computed from top-1 "
            "confidences."
        ]
    else:
        notes = _probability_notes(predictions)
    labels = predictions.task.true_classes(rows)
    if labels is not None and (labels == labels[0]).all():
        notes.append(
            "All rows are of one class, so recall and calibration of the other classes cannot be computed."
        )
    if predictions.repeated_id_column:
        notes.append(
            f"Some rows share their {predictions.repeated_id_column!r}, so the intervals may be too "
            "narrow, and no guarantee is stated. Name it with --group_column, or with --ignore_columns."
        )
    if rows.weights is not None:
        notes.append(
            f"With their weights, the {len(rows):,} rows have an effective sample size of "
            f"{effective_size(rows.weights):,.0f}."
        )
    for name, column in rows.segments.items():
        # It was cut into ranges at `edges`, although no value has a fractional part (`% 1`).
        if Cut.of(name, column).edges and not np.nan_to_num(column % 1).any():
            notes.append(
                f"{name!r} was cut into quintiles. If its numbers are codes, name it in "
                "--categorical_columns."
            )
    # The groups are numbered from 0.
    if rows.groups is not None and (num_groups := rows.groups.max() + 1) < _ENOUGH_GROUPS:
        notes.append(
            f"There are only {num_groups} groups, so noise floors and confidence intervals are rough. "
            "If they are sites or channels, pass them as segments instead of groups."
        )
    return notes


def binary_caveats(metrics: BinaryMetrics | None) -> list[str]:
    """Returns a note for each positive-class metric that could not be computed."""
    if metrics is None:
        return []
    notes = []
    if metrics.slope is None:
        notes.append(
            "The calibration slope cannot be computed: it needs positives and negatives whose scores overlap."
        )
    if not metrics.positives:
        notes.append("The predicted/observed ratio and the intercept need at least one positive row.")
    return notes
