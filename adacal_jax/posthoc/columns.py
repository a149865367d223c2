"""Finding the columns of a new table that hold a calibrator's input."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from adacal_jax._io.tables import names
from adacal_jax._io.tables.table import TableReader, listed
from adacal_jax.errors import UserError
from adacal_jax.predictions.matching import by_class_name, class_positions

if TYPE_CHECKING:
    from adacal_jax.posthoc.calibrator import Calibrator


def in_class_order(columns: Sequence[str], calibrator: "Calibrator") -> list[str]:
    """Returns the columns that the user listed, reordered by class if they are named after the classes."""
    classes, subjects = calibrator.class_names, list(map(names.subject, columns))
    is_score = len(columns) == 1 and len(classes) == 2 and not calibrator.multilabel
    if not is_score and not len(set(columns)) == len(columns) == len(classes):
        raise UserError(
            f"The calibrator is for {len(classes)} classes, but the columns are {listed(columns)}."
        )
    if is_score and class_positions(subjects, [classes[1 - calibrator.positive]]):
        raise UserError(
            f"The calibrator takes the score of {classes[calibrator.positive]!r}, but "
            f"{columns[0]!r} is named for the other class. Name the right column, or rename it."
        )
    return [columns[k] for k in class_positions(subjects, classes) or range(len(columns))]


def known_columns(table: TableReader, calibrator: "Calibrator") -> list[int] | None:
    """Returns the columns that the calibrator was fitted on, or those named after its classes, or `score`."""
    columns = by_class_name(table.header, calibrator.class_names)
    if calibrator.columns and all(len(table.find(name)) == 1 for name in calibrator.columns):
        columns = [table.find(name)[0] for name in calibrator.columns]
    if columns is None:
        takes_score = len(calibrator.class_names) == 2 and not calibrator.columns
        return table.find("score") if takes_score and len(table.find("score")) == 1 else None
    # Logits need not sum to 1, so the values alone would not reveal a missing class.
    prefixes = {names.prefix(table.header[column]) for column in columns}
    alike = [name for name in table.header if names.prefix(name) in prefixes]
    if len(prefixes) == 1 and None not in prefixes and len(alike) > len(columns) > 1:
        raise table.fail(
            f"They seem to be for more classes than the calibrator's {listed(calibrator.class_names)}. "
            "If they are not, name its columns with --class_columns."
        )
    return columns


def value_columns(table: TableReader, calibrator: "Calibrator", named: Sequence[str] = ()) -> list[int]:
    """Returns the columns to calibrate, `named` or else found: one per class in order, or a binary score."""
    flag = "--score_column" if len(named) == 1 else "--class_columns"
    if named:
        headers = [table.header[table.column(name, flag)] for name in named]
        return [table.header.index(name) for name in in_class_order(headers, calibrator)]
    if columns := known_columns(table, calibrator):
        return columns
    fitted = f", and was fitted on {listed(calibrator.columns)}" if calibrator.columns else ""
    flags = "--score_column or --class_columns" if len(calibrator.class_names) == 2 else "--class_columns"
    raise table.fail(
        f"The calibrator is for the classes {listed(calibrator.class_names)}{fitted}. "
        f"If these are that model's predictions under other names, give them with {flags}."
    )


def holds_logits(headers: Sequence[str], calibrator: "Calibrator") -> bool:
    """Whether columns hold logits: as their names say (`logit_cat`, `p_cat`), or else as when fitting."""
    if tuple(headers) == calibrator.columns:
        return calibrator.from_logits
    says_probabilities = all(names.prefix(name) in ("p", "prob", "probs", "proba") for name in headers)
    return names.says_logits(headers) or (calibrator.from_logits and not says_probabilities)
