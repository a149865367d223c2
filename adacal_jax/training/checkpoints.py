"""Orbax checkpoints: a folder an epoch, the last two kept. No other module imports Orbax.

A checkpoint is a flat dict of named NumPy arrays, so it opens on any devices, and it carries a checksum.
"""

import errno
import os
import shutil
import threading
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from adacal_jax.errors import UserError

Arrays = dict[str, np.ndarray]

THREAD_NAME = "adacal-checkpoint"
_KEEP = 2


def _name(path: tuple) -> str:
    return "state:" + jax.tree_util.keystr(path, simple=True, separator=":")


def flatten(state: Any) -> Arrays:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}


def unflatten(template: Any, arrays: Arrays) -> Any:
    """A tree like `template`, filled from a checkpoint."""

    def fill(path: tuple, leaf: Any) -> np.ndarray:
        found = arrays.get(_name(path))
        if found is None or found.shape != leaf.shape:
            raise UserError(
                f"The checkpoint is of another model or method: it has no {_name(path)} of shape "
                f"{leaf.shape}."
            )
        return found

    return jax.tree.map_with_path(fill, template)


def _checksum(arrays: Arrays) -> int:
    value = 0
    for name in sorted(arrays):
        value = zlib.crc32(
            np.ascontiguousarray(arrays[name]).view(np.uint8).data, zlib.crc32(name.encode(), value)
        )
    return value


def _checkpointer() -> Any:
    """One that involves this process alone."""
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(
        primary_host=me, active_processes={me}, barrier_sync_key_prefix="adacal"
    )
    return ocp.Checkpointer(
        ocp.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone
    )


class Checkpoints:
    """Saves in the background. A failed save is raised by the next `save` or `wait`."""

    def __init__(self, folder: Path):
        self.folder = folder.resolve()
        self._thread: threading.Thread | None = None
        self._error: OSError | None = None

    def epochs(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdigit())

    def read(self, epoch: int) -> Arrays | None:
        """That epoch's arrays, or None if they are missing or damaged."""
        try:
            arrays = {
                name: np.asarray(x) for name, x in _checkpointer().restore(self.folder / str(epoch)).items()
            }
            return arrays if int(arrays.pop("checksum")) == _checksum(arrays) else None
        except MemoryError:
            raise
        except Exception:  # Orbax and TensorStore have no common error for a damaged folder.
            return None

    def newest(self) -> tuple[int, Arrays] | None:
        """The newest sound checkpoint, or None if there are none at all."""
        for epoch in reversed(self.epochs()):
            if (arrays := self.read(epoch)) is not None:
                return epoch, arrays
        if self.epochs():
            raise UserError(
                f"Every checkpoint in {self.folder} is damaged. Delete that folder to train afresh."
            )
        return None

    def save(self, epoch: int, arrays: Arrays) -> None:
        self.wait()
        self._thread = threading.Thread(target=self._write, args=(epoch, arrays), name=THREAD_NAME)
        self._thread.start()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
        error, self._thread, self._error = self._error, None, None
        if error is not None:
            raise error

    def _write(self, epoch: int, arrays: Arrays) -> None:
        try:
            self.folder.mkdir(exist_ok=True)
            self._keep([earlier for earlier in self.epochs() if earlier < epoch])  # Later ones are damaged.
            _checkpointer().save(
                self.folder / str(epoch), {**arrays, "checksum": np.asarray(_checksum(arrays), np.uint32)}
            )
            self._keep(self.epochs()[-_KEEP:])
        except Exception as error:  # TensorStore reports a full disk as a ValueError.
            self._keep([earlier for earlier in self.epochs() if earlier < epoch])
            code = next(
                (c for c in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) if os.strerror(c) in str(error)),
                errno.EIO,
            )
            why = (
                (str(error) or repr(error)).splitlines()[0][:200] if code == errno.EIO else os.strerror(code)
            )
            self._error = OSError(code, why, str(self.folder))

    def _keep(self, epochs: list[int]) -> None:
        """Removes other checkpoints, and what an interrupted save left."""
        for path in self.folder.glob("[0-9]*"):
            if path.name not in map(str, epochs) and (
                path.name.isdigit() or "orbax-checkpoint-tmp" in path.name
            ):
                shutil.rmtree(path, ignore_errors=True)
