"""Matching a file of predictions to a saved calibrator, for `evaluate --calibrator=FILE`."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from adacal_jax._io.cells import canonical_label, normalised_name
from adacal_jax._io.tables.table import listed
from adacal_jax.errors import UserError
from adacal_jax.posthoc import Calibrator, load
from adacal_jax.predictions.labels import known_binary_pair
from adacal_jax.predictions.matching import class_positions
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.predictions.tasks import MultiLabel, numbered_classes
from adacal_jax.reporting.flags import EvaluateFlags


def saved_calibrator(request: EvaluateFlags, has_validation: bool) -> Calibrator | None:
    """Loads the calibrator that `--calibrator` names. Returns None if it names a method to fit."""
    if not request.scores_saved_calibrator or (path := request.path("calibrator")) is None:
        return None
    if has_validation or request.asks_for_rule:
        raise UserError(
            "With --calibrator=FILE, the saved calibrator and its rule are scored, and nothing is fitted. "
            "Leave out the validation data and the flags for decisions."
        )
    return load(path)


def _score_defaults(request: EvaluateFlags, calibrator: Calibrator, header_keys: set[str]) -> dict:
    """Returns defaults for the flags on score columns and classes, as the calibrator recorded them.

    `header_keys` holds the new file's column names, after `key` has normalised their case and punctuation.
    """
    class_names = calibrator.class_names
    score_columns = calibrator.columns  # The headers of the scores in the file that it was fitted on.
    defaults: dict = {}
    user_named_columns = request.score_column or request.class_columns or request.confidence_column
    # Read the scores from those columns, if the new file has them all and the user named none.
    if score_columns and set(map(normalised_name, score_columns)) <= header_keys and not user_named_columns:
        defaults["from_logits"] = request.from_logits or calibrator.from_logits
        if len(score_columns) == 1:
            defaults["score_column"] = score_columns[0]
        elif not calibrator.multilabel:
            defaults |= {
                "class_columns": list(score_columns),
                "class_names": request.class_names or list(class_names),
            }
    is_single_score = "score_column" in defaults or request.score_column
    if is_single_score and len(class_names) == 2 and request.positive_label is None:
        positive = class_names[calibrator.positive]
        # Say which class the score is for, unless it is the default: the "yes" of a well-known pair of names.
        known_pair = known_binary_pair(class_names)
        if not known_pair or known_pair[1] != canonical_label(positive).casefold():
            defaults["positive_label"] = positive
    return defaults


def with_calibrator_defaults(
    request: EvaluateFlags, calibrator: Calibrator, header: Sequence[str]
) -> EvaluateFlags:
    """Fills in unset flags, so that a file is read in the same way as the one the calibrator was fitted on.

    `header` holds the file's column names, and is empty for arrays.
    """
    header_keys = set(map(normalised_name, header))  # `key` normalises a name's case and punctuation.
    # The calibrator needs each segment column that it corrects for. It has one cut for each, whose `edges`
    # divide numbers into ranges, or are None for categories.
    segment_keys = set(map(normalised_name, request.segment_columns or ()))
    missing_segments = [
        cut.column for cut in calibrator.cuts if normalised_name(cut.column) not in segment_keys
    ]
    # In a table, codes such as postcodes would be read as numbers unless flagged. Arrays keep their dtypes.
    categorical = [cut.column for cut in calibrator.cuts if cut.edges is None] if header else []
    defaults: dict = {
        "multilabel": request.multilabel or calibrator.multilabel,
        "segment_columns": [*(request.segment_columns or ()), *missing_segments] or None,
        "categorical_columns": [*(request.categorical_columns or ()), *categorical] or None,
    }
    # `reference` records the names of these columns in the calibrator's own file. Reuse those that are here.
    usable_keys = header_keys - set(map(normalised_name, request.ignore_columns or ()))
    for flag in ("label_column", "weight_column", "group_column"):
        column = getattr(calibrator.reference, flag, None)
        # Multi-label data names its labels with the plural flag, `label_columns`, which counts as well.
        is_set = getattr(request, flag) or (flag == "label_column" and request.label_columns)
        if column and normalised_name(column) in usable_keys and not is_set:
            defaults[flag] = column
    return dataclasses.replace(request, **defaults, **_score_defaults(request, calibrator, header_keys))


def _class_order(predictions: Predictions, calibrator: Calibrator) -> list[int]:
    """Returns the file's column for each of the calibrator's classes, matched by name where possible."""
    names, saved_names = predictions.class_names, calibrator.class_names
    is_same_kind = isinstance(predictions.task, MultiLabel) == calibrator.multilabel
    if is_same_kind and len(names) == len(saved_names):
        if order := class_positions(names, saved_names):  # None unless all the names match.
            return order
        # The names differ. A single score p, held as the columns [1 - p, p], is taken to be P(positive) if
        # the file's classes are a well-known pair, such as "no" and "yes", or the calibrator's are 0 and 1.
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


def in_calibrator_order(predictions: Predictions, calibrator: Calibrator) -> Predictions:
    """Returns the predictions with the calibrator's classes, in its order, and its names for the segments."""
    if not predictions.task.can_be_calibrated:
        raise UserError(f"{predictions.name} holds top-1 confidences only. A calibrator needs every class.")
    order, rows = _class_order(predictions, calibrator), predictions.test
    # `order[k]` is the file's column for the calibrator's class k. `argsort(order)` is the inverse map, from
    # the file's class indices to the calibrator's.
    labels = rows.labels[:, order] if calibrator.multilabel else np.argsort(order)[rows.labels]
    # The calibrator has a cut for each segment column. `key` ignores a name's case and punctuation.
    spellings = {normalised_name(cut.column): cut.column for cut in calibrator.cuts}
    segments = {spellings.get(normalised_name(name), name): column for name, column in rows.segments.items()}
    return dataclasses.replace(
        predictions,
        # The same kind of task, with the classes of the calibrator.
        task=type(predictions.task)(class_names=calibrator.class_names, positive=calibrator.positive),
        test=dataclasses.replace(rows, values=rows.values[:, order], labels=labels, segments=segments),
        val=None,
    )
