"""Joining labels that came later, in a table of their own, to the rows that were predicted."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adacal_jax._io.tables.contents import Contents
from adacal_jax._io.tables.table import TableReader, listed, texts
from adacal_jax.errors import UserError


def tidy_ids(cells: pa.Array) -> pa.Array:
    """Returns IDs as text, without outer spaces, or the ".0" that a column with gaps gives a whole number."""
    return pc.replace_substring_regex(pc.utf8_trim_whitespace(texts(cells)), r"^(-?\d+)[.,]0+$", r"\1")


def join_labels(
    ids: pa.Array, table: TableReader, id_column: str, columns: list[int]
) -> tuple[list[pa.Array], list[str]]:
    """Looks up the labels of the rows with these IDs.

    Args:
      ids: each predicted row's ID, from `tidy_ids`.
      table: the labels.
      id_column: the name of its column of IDs.
      columns: its columns of labels.

    Returns:
      Each of those columns for the predicted rows, empty where the label is unknown, and notes on the join.
    """
    column = table.column(id_column, "--id_column")
    contents = Contents.read(table, [], [column, *columns])
    keys = tidy_ids(contents.cells[column])
    labels = [pc.utf8_trim_whitespace(texts(contents.cells[k])) for k in columns]
    first = pc.index_in(keys, keys)
    differs = np.any([pc.not_equal(x, x.take(first)).to_numpy(zero_copy_only=False) for x in labels], 0)
    conflicts = keys.filter(differs).unique()
    is_usable = pc.invert(pc.is_in(ids, pa.concat_arrays([conflicts, pa.array([""])])))
    rows = pc.if_else(is_usable, pc.index_in(ids, keys), None)
    if rows.null_count == len(rows):
        raise UserError(
            f"No ID in {table.name}, such as {listed(keys[:2].to_pylist())}, gives the label of an input "
            f"row, such as {listed(ids[:2].to_pylist())}. Spell the IDs alike, and give each one label."
        )
    counts = {
        "input rows have no label there": rows.null_count,
        "of its rows match no input row": len(keys) - pc.sum(pc.is_in(keys, ids)).as_py(),
        "of its rows repeat an ID": len(keys) - len(keys.unique()),
        "IDs have conflicting labels, so count as unlabelled": len(conflicts),
        "input rows repeat an ID, and share its label": len(ids) - len(ids.unique()),
    }
    found = "".join(f"; {count:,} {what}" for what, count in counts.items() if count)
    note = f"Joined {table.name} by {id_column!r}: {len(rows) - rows.null_count:,} rows matched{found}."
    return [x.take(rows).fill_null("") for x in labels], [note]
