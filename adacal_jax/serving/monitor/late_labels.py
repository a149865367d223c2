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
    input_ids: pa.Array, table: TableReader, id_column: str, columns: list[int]
) -> tuple[list[Labels], str]:
    """Left-joins a table of labels onto the predicted rows, by ID.

    Args:
      input_ids: each predicted row's ID, from `tidy_ids`.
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
    table_ids = tidy_ids(contents.cells[id_index])
    label_columns = [pc.utf8_trim_whitespace(as_strings(contents.cells[k])) for k in columns]
    # An ID has conflicting labels if any of its rows differs from its first row.
    first_row_with_same_id = pc.index_in(table_ids, table_ids)
    differs_by_column = [
        pc.not_equal(cells, cells.take(first_row_with_same_id)).to_numpy(zero_copy_only=False)
        for cells in label_columns
    ]
    conflicting_ids = table_ids.filter(np.any(differs_by_column, axis=0)).unique()
    is_unusable = pc.is_in(input_ids, pa.concat_arrays([conflicting_ids, pa.array([""])]))
    # Each predicted row's position in the table, or null if its ID is empty, conflicting or not there.
    table_rows = pc.if_else(pc.invert(is_unusable), pc.index_in(input_ids, table_ids), None)
    if not (matched := len(table_rows) - table_rows.null_count):
        raise UserError(
            f"No ID in {table.name}, such as {listed(table_ids[:2].to_pylist())}, gives the label of an "
            f"input row, such as {listed(input_ids[:2].to_pylist())}. Spell the IDs alike, and give each one "
            "label."
        )
    counts = {
        "input rows have no label there": table_rows.null_count,
        "of its rows match no input row": len(table_ids) - pc.sum(pc.is_in(table_ids, input_ids)).as_py(),
        "of its rows repeat an ID": len(table_ids) - len(table_ids.unique()),
        "IDs have conflicting labels, so count as unlabelled": len(conflicting_ids),
        "input rows repeat an ID, and share its label": len(input_ids) - len(input_ids.unique()),
    }
    oddities = "".join(f"; {count:,} {what}" for what, count in counts.items() if count)
    note = f"Joined {table.name} by {id_column!r}: {matched:,} rows matched{oddities}."
    joined = (factorize(cells.take(table_rows).fill_null("")) for cells in label_columns)
    # An error about a joined label names only the table, not a row.
    return [Labels(names, codes, describe_location=lambda _: table.name) for names, codes in joined], note
