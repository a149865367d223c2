"""Joining labels that came later, in a table of their own, to the rows that were predicted."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adacal_jax._io.tables.contents import Contents
from adacal_jax._io.tables.table import TableReader, as_strings, factorize, listed
from adacal_jax.errors import UserError
from adacal_jax.predictions.labels import Labels


def tidy_ids(cells: pa.Array) -> pa.Array:
    """Returns IDs as text, without outer spaces, or the ".0" that a column with gaps gives a whole number."""
    return pc.replace_substring_regex(pc.utf8_trim_whitespace(as_strings(cells)), r"^(-?\d+)[.,]0+$", r"\1")


def join_labels(
    ids: pa.Array, table: TableReader, id_column: str, columns: list[int]
) -> tuple[list[Labels], str]:
    """Looks up the labels of the rows with these IDs.

    Args:
      ids: each predicted row's ID, from `tidy_ids`.
      table: the labels.
      id_column: the name of its column of IDs.
      columns: its columns of labels.

    Returns:
      Each of those columns for the predicted rows, empty where the label is unknown, and a note on the join.
    """
    if not columns:
        raise table.error_listing_columns("Name the labels with --label_column.")
    id_index = table.column_index(id_column, "--id_column")
    contents = Contents.read(table, numeric=[], others=[id_index, *columns])
    label_ids = tidy_ids(contents.cells[id_index])
    labels = [pc.utf8_trim_whitespace(as_strings(contents.cells[k])) for k in columns]
    # An ID has conflicting labels if any of its rows differs from its first row.
    first_with_id = pc.index_in(label_ids, label_ids)  # For each row, the first row that has its ID.
    differs = np.any(
        [pc.not_equal(cells, cells.take(first_with_id)).to_numpy(zero_copy_only=False) for cells in labels],
        axis=0,
    )
    conflicting_ids = label_ids.filter(differs).unique()
    is_usable = pc.invert(pc.is_in(ids, pa.concat_arrays([conflicting_ids, pa.array([""])])))
    # Each predicted row's position in the table, or null if its ID is empty, conflicting or not there.
    label_rows = pc.if_else(is_usable, pc.index_in(ids, label_ids), None)
    if label_rows.null_count == len(label_rows):
        raise UserError(
            f"No ID in {table.name}, such as {listed(label_ids[:2].to_pylist())}, gives the label of an "
            f"input row, such as {listed(ids[:2].to_pylist())}. Spell the IDs alike, and give each one "
            "label."
        )
    counts = {
        "input rows have no label there": label_rows.null_count,
        "of its rows match no input row": len(label_ids) - pc.sum(pc.is_in(label_ids, ids)).as_py(),
        "of its rows repeat an ID": len(label_ids) - len(label_ids.unique()),
        "IDs have conflicting labels, so count as unlabelled": len(conflicting_ids),
        "input rows repeat an ID, and share its label": len(ids) - len(ids.unique()),
    }
    oddities = "".join(f"; {count:,} {what}" for what, count in counts.items() if count)
    matched = len(label_rows) - label_rows.null_count
    note = f"Joined {table.name} by {id_column!r}: {matched:,} rows matched{oddities}."
    joined = (cells.take(label_rows).fill_null("") for cells in labels)
    return [Labels(*factorize(cells), describe_location=lambda _: table.name) for cells in joined], note
