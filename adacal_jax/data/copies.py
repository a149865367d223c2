"""Keeping duplicate inputs in one split and one fold, so that they do not leak from training to testing."""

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
    """Returns the split with new group IDs, which rows share if they are duplicates or were in one group.

    So if rows 0 and 1 are duplicates, and the user grouped rows 1 and 2, all three become one group.
    `first_copy` is `[N]`, and equal for duplicates. The IDs look like "train7", so no two splits share one.
    """
    _, group_ids = np.unique(first_copy, return_inverse=True)
    if split.annotations.groups is not None:
        # In a graph, nodes below N are sets of copies, and nodes from N up are the user's groups. Each row
        # links one of each, and each connected component becomes one group.
        num_rows = len(group_ids)
        _, user_group_ids = np.unique(split.annotations.groups, return_inverse=True)
        links = sparse.coo_array(
            (np.ones(num_rows), (group_ids, num_rows + user_group_ids)), shape=(2 * num_rows, 2 * num_rows)
        )
        _, components = connected_components(links, directed=False)
        group_ids = components[group_ids]
    return split._replace(
        annotations=split.annotations._replace(groups=np.char.add(split_name, group_ids.astype(str)))
    )


def with_copies_together(
    splits: dict[str, Split], encoded: Mapping[str, Inputs], is_table: bool
) -> dict[str, Split]:
    """Stops duplicate inputs from leaking between splits, and warns if there are any.

    A row that is also in a later split is dropped: one in both train and test stays only in test. Duplicates
    within a split get one group ID, so that further splitting keeps them together.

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
    later_ids = first_copy  # Serves as an ID for each row, which duplicates share.
    for name, split in splits.items():
        ids, later_ids = later_ids[: len(split.y)], later_ids[len(split.y) :]
        kept_rows = np.flatnonzero(~np.isin(ids, later_ids))
        if name == "train" and (num_distinct := len(np.unique(ids[kept_rows]))) < _FEWEST_DISTINCT:
            raise UserError(
                f"The training data has only {num_distinct} distinct inputs that no other split has too. "
                "Copies would make the metrics too good."
            )
        if num_dropped := len(ids) - len(kept_rows):
            messages.append(f"{num_dropped:,} {name} rows were left out, as a later split has them too.")
            split = split.take(kept_rows)
        if len(kept_rows):
            grouped[name] = _grouped(split, ids[kept_rows], name)
    warnings.warn(" ".join(messages), stacklevel=2)
    return grouped
