"""Keeping duplicate inputs in one split and one fold, so that they do not leak from training to testing."""

import warnings
from collections.abc import Mapping

import numpy as np
from scipy.sparse import coo_array, csgraph

from adacal_jax._io.copies import count_copies, first_copies, table_copies
from adacal_jax.data.dataset import Split
from adacal_jax.data.images.streamed import Inputs, in_batches
from adacal_jax.errors import UserError

_FEWEST_DISTINCT = 10


def _with_merged_groups(split: Split, input_ids: np.ndarray, split_name: str) -> Split:
    """Returns the split with new group IDs, which rows share if they are duplicates or were in one group.

    So if rows 0 and 1 are duplicates, and the user grouped rows 1 and 2, all three become one group.
    `input_ids` is `[N]`, and equal for duplicates. Group IDs look like "train7", so no two splits share one.
    """
    _, group_ids = np.unique(input_ids, return_inverse=True)  # To start with, one group per distinct input.
    if split.annotations.groups is not None:
        # Merge the groups that the user's groups connect. In a graph, each row is an edge from its group
        # (nodes 0 to n - 1) to its user group (nodes n to 2n - 1). Each connected component is a new group.
        n = len(input_ids)
        _, user_group_ids = np.unique(split.annotations.groups, return_inverse=True)
        edges = coo_array((np.ones(n), (group_ids, n + user_group_ids)), shape=(2 * n, 2 * n))
        _, merged_group_of = csgraph.connected_components(edges, directed=False)
        group_ids = merged_group_of[group_ids]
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
    # Give each row of the concatenated splits an ID that duplicates share: the index of the first of them.
    if is_table:  # Equal rows count as duplicates only if there are more of them than by chance.
        input_ids = table_copies(np.concatenate(list(encoded.values())))
    else:
        batches = (batch for x in encoded.values() for batch in in_batches(x, size=64))
        input_ids = first_copies(row for batch in batches for row in batch)
    if (num_copies := count_copies(input_ids)) == 0:
        return splits
    messages = [f"{num_copies:,} inputs are copies of others, and share a split with them."]
    grouped = {}
    split_of_row = np.repeat(np.arange(len(splits)), [len(split.y) for split in splits.values()])
    for index, (name, split) in enumerate(splits.items()):
        ids = input_ids[split_of_row == index]
        kept_rows = np.flatnonzero(~np.isin(ids, input_ids[split_of_row > index]))  # In no later split.
        if name == "train" and (num_distinct := len(np.unique(ids[kept_rows]))) < _FEWEST_DISTINCT:
            raise UserError(
                f"The training data has only {num_distinct} distinct inputs that no other split has too. "
                "Copies would make the metrics too good."
            )
        if num_dropped := len(ids) - len(kept_rows):
            messages.append(f"{num_dropped:,} {name} rows were left out, as a later split has them too.")
            split = split.take(kept_rows)
        if len(kept_rows):
            grouped[name] = _with_merged_groups(split, ids[kept_rows], name)
    warnings.warn(" ".join(messages), stacklevel=2)
    return grouped
