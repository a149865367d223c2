"""A checkpoint's content: a flat dict of named NumPy arrays, which opens on any devices."""

import json
from collections.abc import Iterable
from typing import TypeVar

import jax
import numpy as np

from adacal_jax._io.errors import UserError
from adacal_jax.run_format.records import Epoch

T = TypeVar("T")
Arrays = dict[str, np.ndarray]


def _name(path: tuple) -> str:
    return "state:" + jax.tree_util.keystr(path, simple=True, separator=":")


def flatten(state: object) -> Arrays:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}


def unflatten(template: T, arrays: Arrays) -> T:
    """A tree like `template`, filled from a checkpoint."""

    def fill(path: tuple, leaf: np.ndarray) -> np.ndarray:
        found = arrays.get(_name(path))
        if found is None or found.shape != leaf.shape:
            raise UserError(
                f"The checkpoint is of another model or method: it has no {_name(path)} of shape "
                f"{leaf.shape}."
            )
        return found

    return jax.tree.map_with_path(fill, template)


def pack_history(history: Iterable[Epoch]) -> Arrays:
    return {"history": np.frombuffer(json.dumps(list(history)).encode(), np.uint8)}


def unpack_history(arrays: Arrays) -> list[Epoch]:
    return json.loads(arrays["history"].tobytes())
