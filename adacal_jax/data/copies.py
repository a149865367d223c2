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


def _grouped(split: Split, firsts: np.ndarray, name: str) -> Split:
    """Makes one group of each set of copies, together with any groups that its rows were in."""
    copies = np.unique(firsts, return_inverse=True)[1]
    if split.notes.groups is not None:
        given = np.unique(split.notes.groups, return_inverse=True)[1] + len(copies)
        links = sparse.coo_array((np.ones(len(copies)), (copies, given)), (2 * len(copies),) * 2)
        copies = connected_components(links, directed=False)[1][copies]
    return split._replace(notes=split.notes._replace(groups=np.char.add(name, copies.astype(str))))


def with_copies_together(
    parts: dict[str, Split], encoded: Mapping[str, Inputs], is_table: bool
) -> dict[str, Split]:
    """Groups the copies within each split, and leaves out the rows that have a copy in a later split.

    Args:
      parts: the splits that the user gave.
      encoded: each one's inputs as the network would see them.
      is_table: whether those are `[N, D]` features, which may repeat by chance.
    """
    names: list[str] = [name for name in ("train", "val", "test") if name in parts]
    if is_table:
        firsts = table_copies(np.concatenate([encoded[name] for name in names]))
    else:
        batches = (batch for name in names for batch in in_batches(encoded[name], 64))
        firsts = first_copies(itertools.chain.from_iterable(batches))
    if not (count := count_copies(firsts)):
        return parts
    grouped, start, notes = {}, 0, [f"{count:,} inputs are copies of others, and share a split with them."]
    for name in names:
        own, start = firsts[start : start + len(parts[name].y)], start + len(parts[name].y)
        kept = np.flatnonzero(~np.isin(own, firsts[start:]))
        if name == "train" and (distinct := len(np.unique(own[kept]))) < _FEWEST_DISTINCT:
            raise UserError(
                f"The training data has only {distinct} distinct inputs that no other split has too. "
                "Copies would make the metrics too good."
            )
        if len(kept) < len(own):
            notes.append(
                f"{len(own) - len(kept):,} {name} rows were left out, as a later split has them too."
            )
        if len(kept):
            grouped[name] = _grouped(
                parts[name].take(kept) if len(kept) < len(own) else parts[name], own[kept], name
            )
    warnings.warn(" ".join(notes), stacklevel=2)
    return grouped
