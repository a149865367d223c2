"""Finding the columns of a new table that hold a calibrator's input."""

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from adacal_jax._io.tables import names
from adacal_jax._io.tables.table import TableReader, listed
from adacal_jax.errors import UserError
from adacal_jax.predictions.matching import by_class_name, class_positions

if TYPE_CHECKING:
    from adacal_jax.posthoc.calibrator import Calibrator


def in_class_order(columns: Sequence[str], calibrator: "Calibrator") -> list[str]:
    """Checks the user's `columns`, and puts them in the calibrator's class order if they name its classes.

    For the classes (cat, dog), ["p_dog", "p_cat"] gives ["p_cat", "p_dog"], and ["a", "b"] stays as it is.
    """
    classes = calibrator.class_names
    column_classes = [names.class_in_name(column) for column in columns]  # "p_cat" gives "cat".
    is_score = len(columns) == 1 and len(classes) == 2 and not calibrator.multilabel
    is_one_per_class = len(set(columns)) == len(columns) == len(classes)
    if not (is_score or is_one_per_class):
        raise UserError(
            f"The calibrator is for {len(classes)} classes, but the columns are {listed(columns)}."
        )
    is_score_of_negative_class = (
        is_score and class_positions(column_classes, [classes[1 - calibrator.positive]]) is not None
    )
    if is_score_of_negative_class:
        raise UserError(
            f"The calibrator takes the score of {classes[calibrator.positive]!r}, but "
            f"{columns[0]!r} is named for the other class. Name the right column, or rename it."
        )
    order = class_positions(column_classes, classes)  # None unless every class has a column.
    return [columns[position] for position in order] if order else list(columns)


def refuse_own_output(header: Sequence[str], calibrator: "Calibrator") -> None:
    """Raises if the fitted columns hold what `predict` wrote, which would then be calibrated twice.

    `predict` adds columns such as `p_cat`, and renames an input column of that name to `input_p_cat`.
    """
    renamed = [f"input_{name}" for name in calibrator.columns]
    added = calibrator.output_columns(len(renamed))
    if renamed and set(calibrator.columns) == set(added) and {*renamed, *added} <= set(header):
        flag = "--score_column" if len(renamed) == 1 else "--class_columns"
        raise UserError(
            f"The columns {listed(added)} seem to be predict's output, and so calibrated already. "
            f"Name the model's own scores, as in {flag}={shlex.quote(','.join(renamed))}. For a report, "
            "add --class_names. To calibrate those first columns anyway, name them in the same way."
        )


def recognised_columns(table: TableReader, calibrator: "Calibrator") -> list[int] | None:
    """Returns the indices of the calibrator's input columns in the table, or None if it cannot tell.

    It prefers the columns that it was fitted on, then those named after its classes, then one named `score`.
    """
    if calibrator.columns and all(len(table.find(name)) == 1 for name in calibrator.columns):
        columns: list[int] | None = [table.find(name)[0] for name in calibrator.columns]
    else:
        columns = by_class_name(table.header, calibrator.class_names)  # None unless every class has a column.
    if columns is None:
        # Fall back on a column named `score`, but only for a binary calibrator fitted without column names.
        takes_score = len(calibrator.class_names) == 2 and not calibrator.columns
        return table.find("score") if takes_score and len(table.find("score")) == 1 else None

    # Refuse a table with an extra class, such as `logit_fox` beside the known `logit_cat` and `logit_dog`.
    # Only the names can reveal that, because logits need not sum to 1.
    prefixes = {names.prefix(table.header[column]) for column in columns}  # None for a name without one.
    share_a_prefix = len(columns) > 1 and len(prefixes) == 1 and None not in prefixes
    with_that_prefix = [name for name in table.header if names.prefix(name) in prefixes]
    if share_a_prefix and len(with_that_prefix) > len(columns):
        raise table.error_listing_columns(
            f"They seem to be for more classes than the calibrator's {listed(calibrator.class_names)}. "
            "If they are not, name its columns with --class_columns."
        )
    return columns


def value_columns(table: TableReader, calibrator: "Calibrator", named: Sequence[str] = ()) -> list[int]:
    """Returns the indices of the columns to calibrate: one per class in order, or one binary score.

    They are those that the user `named`, or else the `recognised_columns`. It raises if there are neither.
    """
    flag = "--score_column" if len(named) == 1 else "--class_columns"
    if named:
        headers = [table.header[table.column_index(name, flag)] for name in named]
        return [table.header.index(name) for name in in_class_order(headers, calibrator)]
    refuse_own_output(table.header, calibrator)
    if columns := recognised_columns(table, calibrator):
        return columns
    fitted_on = f", and was fitted on {listed(calibrator.columns)}" if calibrator.columns else ""
    flags = "--score_column or --class_columns" if len(calibrator.class_names) == 2 else "--class_columns"
    raise table.error_listing_columns(
        f"The calibrator is for the classes {listed(calibrator.class_names)}{fitted_on}. "
        f"If these are that model's predictions under other names, give them with {flags}."
    )


def holds_logits(headers: Sequence[str], calibrator: "Calibrator") -> bool:
    """Whether columns hold logits: as their names say (`logit_cat`, `p_cat`), or else as when fitting."""
    if tuple(headers) == calibrator.columns:
        return calibrator.from_logits
    says_probabilities = all(names.prefix(name) in ("p", "prob", "probs", "proba") for name in headers)
    return names.says_logits(headers) or (calibrator.from_logits and not says_probabilities)
