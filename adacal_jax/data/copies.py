"""Keeping inputs that encode alike in one split and one fold, so that none is scored on its own copy."""

import itertools
import warnings
from collections.abc import Mapping

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from adacal_jax._io.copies import count_copies, first_copies, table_copies
from adacal_jax.data.dataset import Split
from adacal_jax.data.images.streamed import Inputs, in_batches
from adacal_jax.errors import UserError

_FEWEST_DISTINCT = 10


def _grouped(split: Split, first_copy: np.ndarray, split_name: str) -> Split:
    """Makes one group of each set of copies, together with any groups that its rows were in.

    `first_copy` is `[N]`, and equal for rows that are copies. The groups are named like "train7", so that no
    two splits share one.
    """
    _, group_ids = np.unique(first_copy, return_inverse=True)
    if split.notes.groups is not None:
        # In a graph, nodes below N are sets of copies, and nodes from N up are the user's groups. Each row
        # links one of each, and each connected component becomes one group.
        num_rows = len(group_ids)
        _, user_group_ids = np.unique(split.notes.groups, return_inverse=True)
        links = sparse.coo_array(
            (np.ones(num_rows), (group_ids, num_rows + user_group_ids)), shape=(2 * num_rows, 2 * num_rows)
        )
        _, components = connected_components(links, directed=False)
        group_ids = components[group_ids]
    return split._replace(notes=split.notes._replace(groups=np.char.add(split_name, group_ids.astype(str))))


def with_copies_together(
    splits: dict[str, Split], encoded: Mapping[str, Inputs], is_table: bool
) -> dict[str, Split]:
    """Groups the copies within each split, and leaves out the rows that have a copy in a later split.

    Args:
      splits: the splits that the user gave, in the order train, val, test.
      encoded: each one's inputs as the network would see them, in the same order.
      is_table: whether those are `[N, D]` features, which may repeat by chance.

    Returns:
      The splits by name, with each set of copies as one group. A split that lost all its rows is absent.
    """
    # For each row of the concatenated splits, find the index of the first row that equals it.
    if is_table:
        first_copy = table_copies(np.concatenate(list(encoded.values())))
    else:
        batches = (batch for x in encoded.values() for batch in in_batches(x, size=64))
        first_copy = first_copies(itertools.chain.from_iterable(batches))
    if (num_copies := count_copies(first_copy)) == 0:
        return splits
    messages = [f"{num_copies:,} inputs are copies of others, and share a split with them."]
    grouped = {}
    in_later_splits = first_copy
    for name, split in splits.items():
        # Cut this split's part of `first_copy` off the front. Rows with equal values in it are copies.
        in_split, in_later_splits = np.split(in_later_splits, [len(split.y)])
        kept_rows = np.flatnonzero(~np.isin(in_split, in_later_splits))
        if name == "train" and (num_distinct := len(np.unique(in_split[kept_rows]))) < _FEWEST_DISTINCT:
            raise UserError(
                f"The training data has only {num_distinct} distinct inputs that no other split has too. "
                "Copies would make the metrics too good."
            )
        if num_dropped := len(in_split) - len(kept_rows):
            messages.append(f"{num_dropped:,} {name} rows were left out, as a later split has them too.")
            split = split.take(kept_rows)
        if len(kept_rows):
            grouped[name] = _grouped(split, in_split[kept_rows], name)
    warnings.warn(" ".join(messages), stacklevel=2)
    return grouped
