"""Attaching validation data to test predictions."""

import dataclasses

import numpy as np

from adacal_jax.errors import UserError
from adacal_jax.predictions.predictions import Predictions


def with_validation(test: Predictions, val: Predictions) -> Predictions:
    """Returns `test` with the rows of `val` as its validation set. Raises if they are incompatible."""
    if not test.task.can_be_calibrated:
        raise UserError(
            f"{test.name} holds top-1 confidences only, which cannot be rescaled. "
            "Leave the validation data out."
        )
    if (test.from_logits, test.task) != (val.from_logits, val.task):
        raise UserError(
            f"{val.name} must match {test.name}: the same classes in the same order, "
            "and both logits or both probabilities."
        )
    # A `Predictions` keeps its rows in `.test`, even if it was read as validation data.
    same_labels = np.array_equal(test.test.labels, val.test.labels)
    if same_labels and np.array_equal(test.test.values, val.test.values):
        raise UserError(
            f"{val.name} has the same rows as {test.name}. Omit it to cross-fit the calibrator instead."
        )
    return dataclasses.replace(
        test,
        val=val.test,
        notes=(*test.notes, *(f"Validation data: {note}" for note in val.notes)),
        repeated_id_column=val.repeated_id_column or test.repeated_id_column,
    )
