"""Finding the columns of a new table that hold a calibrator's input."""

from collections.abc import Sequence

from adacal_jax._io.tables import names
from adacal_jax._io.tables.table import TableReader, listed
from adacal_jax.errors import UserError
from adacal_jax.posthoc import Calibrator
from adacal_jax.posthoc.columns import by_class_name, in_class_order
from adacal_jax.serving.flags import InputFlags


def _without_more_classes(table: TableReader, calibrator: Calibrator, columns: list[int]) -> list[int]:
    """Returns `columns`, and raises if other columns share their prefix and so look like extra classes.

    Logits need not sum to 1, so the values alone would not reveal a missing class.
    """
    prefixes = {names.prefix(table.header[column]) for column in columns}
    if len(columns) > 1 and len(prefixes) == 1 and None not in prefixes:
        alike = [name for name in table.header if names.prefix(name) in prefixes]
        if len(alike) > len(columns):
            raise table.fail(
                f"They seem to be for more classes than the calibrator's {listed(calibrator.class_names)}. "
                "If they are not, name its columns with --class_columns."
            )
    return columns


def _named_by_flag(table: TableReader, calibrator: Calibrator, request: InputFlags) -> list[int]:
    """Returns the columns given by the flags, reordered by class if they are named after the classes."""
    flag = "--score_column" if request.score_column else "--class_columns"
    columns = [table.column(name, flag) for name in request.class_columns or [str(request.score_column)]]
    if max(len(set(columns)), 2) != (count := len(calibrator.class_names)):
        raise UserError(
            f"The calibrator is for {count} classes, and {flag} names {len(set(columns))} column(s)."
        )
    by_header = {table.header[column]: column for column in columns}
    return [
        by_header[x] for x in in_class_order(list(by_header), calibrator.class_names, calibrator.positive)
    ]


def value_columns(table: TableReader, calibrator: Calibrator, request: InputFlags) -> list[int]:
    """Returns the indices of the columns to calibrate: one per class in order, or one binary score.

    Tries the flags, then the columns that the calibrator was fitted on, the class names, and `score`.
    """
    count = len(calibrator.class_names)
    if request.score_column or request.class_columns:
        return _named_by_flag(table, calibrator, request)
    if calibrator.columns and all(len(table.find(name)) == 1 for name in calibrator.columns):
        return _without_more_classes(table, calibrator, [table.find(name)[0] for name in calibrator.columns])
    if by_name := by_class_name(table.header, calibrator.class_names):
        return _without_more_classes(table, calibrator, by_name)
    if count == 2 and not calibrator.columns and len(table.find("score")) == 1:
        return table.find("score")
    fitted = f", and was fitted on {listed(calibrator.columns)}" if calibrator.columns else ""
    raise table.fail(
        f"The calibrator is for the classes {listed(calibrator.class_names)}{fitted}. "
        "If these are that model's predictions "
        f"under other names, give them with {'--score_column or ' if count == 2 else ''}--class_columns."
    )


def say_probabilities(headers: Sequence[str], calibrator: Calibrator) -> bool:
    """Returns whether the headers are named like probabilities (`p_cat`) and are not the fitted columns."""
    return tuple(headers) != calibrator.columns and all(
        names.prefix(name) in ("p", "prob", "probs", "proba") for name in headers
    )
