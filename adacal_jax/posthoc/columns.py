"""Matching a table's columns to a calibrator's classes by name."""

import collections
from collections.abc import Sequence

from adacal_jax._io.cells import canonical
from adacal_jax._io.tables import names
from adacal_jax._io.tables.table import listed
from adacal_jax.errors import UserError
from adacal_jax.predictions.labels import case_folder


def by_class_name(header: Sequence[str], class_names: Sequence[str]) -> list[int] | None:
    """Returns the columns named after the classes (`cat` or `p_cat`), if exactly one set covers them all."""
    fold = case_folder(class_names)
    sets: dict[str | None, dict[str, int]] = collections.defaultdict(dict)
    for column, name in enumerate(header):
        sets[None][fold(canonical(name))] = column
        if prefix := names.prefix(name):
            sets[prefix][fold(canonical(names.subject(name)))] = column
    wanted = [fold(canonical(name)) for name in class_names]
    complete = {prefix: by_class for prefix, by_class in sets.items() if set(wanted) <= by_class.keys()}
    if len(complete) != 1:
        return None
    (by_class,) = complete.values()
    return [by_class[name] for name in wanted]


def frame_order(header: Sequence[str], fitted: Sequence[str], class_names: Sequence[str]) -> list[int] | None:
    """Returns the positions of a DataFrame's prediction columns in class order, or None to take it as it is.

    Args:
      header: the DataFrame's column names.
      fitted: the names of the columns that the calibrator was fitted on, if it knows them.
      class_names: the calibrator's classes.
    """
    if fitted and set(fitted) <= set(header):
        return [header.index(name) for name in fitted]
    if (
        (order := by_class_name(header, class_names)) is None
        and len(header) > 1
        and set(fitted) & set(header)
    ):
        raise UserError(
            f"The calibrator was fitted on the columns {listed(fitted)}, but probs has {listed(header)}."
        )
    return order


def in_class_order(columns: Sequence[str], class_names: Sequence[str], positive: int) -> list[str]:
    """Returns the columns that the user listed, reordered by class if they are named after the classes."""
    fold = case_folder(class_names)
    classes = [fold(canonical(name)) for name in class_names]
    subjects = [fold(canonical(names.subject(column))) for column in columns]
    if len(columns) == 1 and subjects[0] == classes[1 - positive]:
        raise UserError(
            f"The calibrator takes the score of {class_names[positive]!r}, but "
            f"{columns[0]!r} is named for the other class. Name the right column, or rename it."
        )
    if sorted(subjects) != sorted(classes):
        return list(columns)
    return [columns[subjects.index(name)] for name in classes]
