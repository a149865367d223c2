"""Converting training state to and from a flat dict of NumPy arrays, which loads on any devices."""

import json
from typing import TypeVar

import jax
import numpy as np

from adacal_jax.devices import to_host
from adacal_jax.errors import UserError
from adacal_jax.runs.migrations import upgrade_checkpoint
from adacal_jax.training.history import Epoch
from adacal_jax.training.state import Snapshot

T = TypeVar("T")
Arrays = dict[str, np.ndarray]


def _array_name(path: tuple) -> str:
    return "state:" + jax.tree_util.keystr(path, simple=True, separator=":")


def flatten(state: object) -> Arrays:
    """Returns a pytree's leaves, keyed by path, such as `state:params:head:bias`."""
    return {_array_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}


def unflatten(template: T, arrays: Arrays) -> T:
    """Returns a tree like `template`, filled from a checkpoint's arrays."""

    def stored_leaf(path: tuple, leaf: np.ndarray) -> np.ndarray:
        stored = arrays.get(_array_name(path))
        if stored is None or stored.shape != leaf.shape:
            raise UserError(
                f"The checkpoint is of another model or method: it has no {_array_name(path)} of shape "
                f"{leaf.shape}."
            )
        return stored

    return jax.tree.map_with_path(stored_leaf, template)


def snapshot_to_arrays(snapshot: Snapshot) -> Arrays:
    """Returns the arrays to checkpoint: the training state, and the history as JSON bytes.

    If tracked, `last_wrong` is added: the last epoch at which each training example was misclassified.
    """
    history = np.frombuffer(json.dumps(snapshot.history).encode(), np.uint8)
    arrays = flatten(to_host(snapshot.state)) | {"history": history}
    return arrays if snapshot.last_wrong is None else arrays | {"last_wrong": snapshot.last_wrong}


def unpack_history(arrays: Arrays) -> list[Epoch]:
    return json.loads(arrays["history"].tobytes())


def snapshot_from_arrays(arrays: Arrays, initial: Snapshot) -> Snapshot:
    """Restores a checkpoint of any format. `initial` is the same run's snapshot before its first step."""
    state = unflatten(initial.state, upgrade_checkpoint(arrays, initial=flatten(initial.state)))
    return Snapshot(state, history=unpack_history(arrays), last_wrong=arrays.get("last_wrong"))
