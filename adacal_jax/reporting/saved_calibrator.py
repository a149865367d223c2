"""Matching a file of predictions to a saved calibrator, for `evaluate --calibrator=FILE`."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from adacal_jax._io.cells import canonical_label, normalised_name
from adacal_jax._io.tables.table import listed
from adacal_jax.errors import UserError
from adacal_jax.posthoc import Calibrator, load
from adacal_jax.posthoc.columns import refuse_own_output
from adacal_jax.predictions.labels import known_binary_pair
from adacal_jax.predictions.matching import class_positions
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.predictions.tasks import MultiLabel, numbered_classes
from adacal_jax.reporting.flags import EvaluateFlags


def load_saved_calibrator(flags: EvaluateFlags, has_validation: bool) -> Calibrator | None:
    """Loads the calibrator that `--calibrator` names. Returns None if it names a method to fit."""
    if not flags.uses_saved_calibrator or (path := flags.path("calibrator")) is None:
        return None
    if has_validation or flags.asks_for_rule:
        raise UserError(
            "With --calibrator=FILE, the saved calibrator and its rule are scored, and nothing is fitted. "
            "Leave out the validation data and the flags for decisions."
        )
    return load(path)


def _score_defaults(flags: EvaluateFlags, calibrator: Calibrator, file_columns: set[str]) -> dict:
    """Returns defaults for the flags on score columns and classes, as the calibrator recorded them.

    `file_columns` holds the normalised names of the new file's columns.
    """
    score_columns = calibrator.columns  # The headers of the scores in the file that it was fitted on.
    defaults: dict = {}
    user_named_columns = flags.score_column or flags.class_columns or flags.confidence_column
    # Read the scores from those columns, if the new file has them all and the user named none.
    if score_columns and set(map(normalised_name, score_columns)) <= file_columns and not user_named_columns:
        defaults["from_logits"] = flags.from_logits or calibrator.from_logits
        if len(score_columns) == 1:
            defaults["score_column"] = score_columns[0]
        elif not calibrator.multilabel:
            defaults |= {
                "class_columns": list(score_columns),
                "class_names": flags.class_names or list(calibrator.class_names),
            }
    is_single_score = "score_column" in defaults or flags.score_column
    if is_single_score and len(calibrator.class_names) == 2 and flags.positive_label is None:
        positive = calibrator.class_names[calibrator.positive]
        known_pair = known_binary_pair(calibrator.class_names)  # Such as ("no", "yes"), or empty.
        is_default_positive = known_pair and known_pair[1] == canonical_label(positive).casefold()
        if not is_default_positive:  # Then the flags must say which class the score is for.
            defaults["positive_label"] = positive
    return defaults


def with_calibrator_defaults(
    flags: EvaluateFlags, calibrator: Calibrator, header: Sequence[str]
) -> EvaluateFlags:
    """Fills in unset flags, so that a file is read in the same way as the one the calibrator was fitted on.

    `header` holds the file's column names, and is empty for arrays.
    """
    if not (flags.score_column or flags.class_columns):
        refuse_own_output(header, calibrator)
    file_columns = set(map(normalised_name, header))
    # The calibrator needs each segment column that it corrects for. It has one cut for each, whose `edges`
    # divide numbers into ranges, or are None for categories.
    named_segments = set(map(normalised_name, flags.segment_columns or ()))
    missing_segments = [
        cut.column for cut in calibrator.cuts if normalised_name(cut.column) not in named_segments
    ]
    # In a table, codes such as postcodes would be read as numbers unless flagged. Arrays keep their dtypes.
    categorical = [cut.column for cut in calibrator.cuts if cut.edges is None] if header else []
    defaults: dict = {
        "multilabel": flags.multilabel or calibrator.multilabel,
        "segment_columns": [*(flags.segment_columns or ()), *missing_segments] or None,
        "categorical_columns": [*(flags.categorical_columns or ()), *categorical] or None,
    }
    # `reference` records the names of these columns in the calibrator's own file. Reuse those that are here.
    usable_columns = file_columns - set(map(normalised_name, flags.ignore_columns or ()))
    for flag in ("label_column", "weight_column", "group_column"):
        column = getattr(calibrator.reference, flag, None)
        # Multi-label data names its labels with the plural flag, `label_columns`, which counts as well.
        is_set = getattr(flags, flag) or (flag == "label_column" and flags.label_columns)
        if column and normalised_name(column) in usable_columns and not is_set:
            defaults[flag] = column
    return dataclasses.replace(flags, **defaults, **_score_defaults(flags, calibrator, file_columns))


def _class_order(predictions: Predictions, calibrator: Calibrator) -> list[int]:
    """Returns the file's column for each of the calibrator's classes, matched by name where possible.

    For example, [1, 0] for a file of (dog, cat) and a calibrator of (cat, dog). Raises if nothing matches.
    """
    names, saved_names = predictions.class_names, calibrator.class_names
    is_same_kind = isinstance(predictions.task, MultiLabel) == calibrator.multilabel
    if is_same_kind and len(names) == len(saved_names):
        if order := class_positions(names, saved_names):  # None unless all the names match.
            return order
        # The names differ. A file with a single score p holds it as the columns [1 - p, p]. Take p to be
        # P(positive) if its classes are a pair such as "no" and "yes", or the calibrator's are 0 and 1.
        if predictions.is_score and (known_binary_pair(names) or saved_names == numbered_classes(2)):
            return [0, 1] if calibrator.positive == 1 else [1, 0]  # The positive class gets column 1, p.
        # If the classes of either are only numbered, they are matched by position.
        numbered = numbered_classes(len(names))  # ("0", "1", ...)
        if names == numbered or saved_names == numbered:
            return list(range(len(names)))
    raise UserError(
        f"The calibrator is for the {'labels' if calibrator.multilabel else 'classes'} "
        f"{listed(saved_names)}, but {predictions.name} has {listed(names)}. "
        "If only the names differ, give them with --class_names."
    )


def in_calibrator_order(
    predictions: Predictions, calibrator: Calibrator, flags: EvaluateFlags
) -> Predictions:
    """Returns the predictions with the calibrator's classes, in its order, and its names for the segments."""
    if not predictions.task.can_be_calibrated:
        raise UserError(f"{predictions.name} holds top-1 confidences only. A calibrator needs every class.")
    order, rows = _class_order(predictions, calibrator), predictions.test
    # A single score is the file's column 1. Its class was assumed from the labels, unless a flag named it.
    if predictions.is_score and order[calibrator.positive] != 1 and flags.positive_label is None:
        raise UserError(
            f"The calibrator takes the score of {calibrator.class_names[calibrator.positive]!r}, but "
            f"{predictions.name} would be read as that of {predictions.class_names[1]!r}. "
            "Name its class with --positive_label."
        )
    # `order[k]` is the file's column for the calibrator's class k. `argsort(order)` is the inverse map, from
    # the file's class indices to the calibrator's.
    labels = rows.labels[:, order] if calibrator.multilabel else np.argsort(order)[rows.labels]
    # The calibrator has a cut for each segment column.
    spellings = {normalised_name(cut.column): cut.column for cut in calibrator.cuts}
    segments = {spellings.get(normalised_name(name), name): column for name, column in rows.segments.items()}
    return dataclasses.replace(
        predictions,
        # The same kind of task, with the classes of the calibrator.
        task=type(predictions.task)(class_names=calibrator.class_names, positive=calibrator.positive),
        test=dataclasses.replace(rows, values=rows.values[:, order], labels=labels, segments=segments),
        val=None,
    )
