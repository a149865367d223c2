"""Matching names, such as a table's columns, to classes, however each is spelled."""

from collections.abc import Sequence

from adacal_jax._io.cells import canonical_label
from adacal_jax._io.tables import names as header_names
from adacal_jax.predictions.labels import case_normaliser


def class_positions(given: Sequence[str], class_names: Sequence[str]) -> list[int] | None:
    """Returns the position in `given` of each class, or None unless all are there."""
    fold = case_normaliser([canonical_label(name) for name in class_names])
    position_of = {fold(canonical_label(name)): k for k, name in enumerate(given)}
    positions = [position_of.get(fold(canonical_label(name)), -1) for name in class_names]
    return None if -1 in positions else positions


def by_class_name(header: Sequence[str], class_names: Sequence[str]) -> list[int] | None:
    """Returns the index in `header` of each class's column, which is named like `cat` or `p_cat`.

    The header ["id", "p_dog", "p_cat"] gives [2, 1] for the classes (cat, dog). Returns None unless exactly
    one naming scheme, with no prefix or with one shared prefix, covers every class.
    """
    # Try the header as it is, and with each prefix stripped and the other columns blank: ["", "dog", "cat"].
    spellings = [header]
    for prefix in {header_names.prefix(name) for name in header} - {None}:
        spellings.append(
            [
                header_names.class_in_name(name) if header_names.prefix(name) == prefix else ""
                for name in header
            ]
        )
    complete = [positions for spelling in spellings if (positions := class_positions(spelling, class_names))]
    return complete[0] if len(complete) == 1 else None
