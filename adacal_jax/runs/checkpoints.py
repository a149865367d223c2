"""Orbax checkpoints: a folder an epoch, the last two kept. No other module imports Orbax."""

import contextlib
import errno
import os
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

from adacal_jax._io.console import say
from adacal_jax._io.errors import UserError
from adacal_jax.compat.runs import checkpoint_item
from adacal_jax.runs.checkpoint_arrays import Arrays

_KEEP = 2
_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_READ_ERRORS = (
    errno.EIO,
    errno.ESTALE,
    errno.EACCES,
    errno.ETIMEDOUT,
    errno.ENOTCONN,
    errno.EMFILE,
    errno.ENOMEM,
)


def _checksum(arrays: Arrays) -> int:
    value = 0
    for name in sorted(arrays):
        value = zlib.crc32(name.encode(), value)
        value = zlib.crc32(np.ascontiguousarray(arrays[name]).view(np.uint8).data, value)
    return value


def _alone() -> ocp.options.MultiprocessingOptions:
    me = jax.process_index()
    return ocp.options.MultiprocessingOptions(
        primary_host=me, active_processes={me}, barrier_sync_key_prefix="adacal"
    )


def _code_among(codes: tuple[int, ...], error: BaseException | None) -> int | None:
    """The system's error behind `error`. TensorStore reports one as a ValueError that quotes it."""
    while error is not None:
        for code in codes:
            if getattr(error, "errno", None) == code or os.strerror(code) in str(error):
                return code
        error = error.__cause__
    return None


class Checkpoints:
    """Saves in the background. A failed save is raised by the next `save` or `close`."""

    def __init__(self, folder: Path):
        self.folder = folder.resolve()
        self._manager: ocp.CheckpointManager | None = None

    def epochs(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdigit())

    def _restore(self, epoch: int) -> Arrays:
        path = checkpoint_item(self.folder / str(epoch))
        handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=_alone())
        restored = ocp.Checkpointer(handler, multiprocessing_options=_alone()).restore(path)
        arrays = {name: np.asarray(leaf) for name, leaf in restored.items()}
        if int(arrays.pop("checksum")) != _checksum(arrays):
            raise ValueError("The checksum is wrong.")
        return arrays

    def read(self, epoch: int) -> Arrays | None:
        """That epoch's arrays, or None if they are missing or damaged. A disk's own error is raised."""
        for _ in range(2):  # An error that passes is no damage.
            try:
                return self._restore(epoch)
            except MemoryError:
                raise
            except Exception as error:  # Orbax and TensorStore have no common error for a damaged folder.
                code = _code_among(_READ_ERRORS, error)
        if code is not None:
            raise OSError(code, os.strerror(code), str(self.folder / str(epoch)))
        return None

    def resume(self) -> Arrays | None:
        """The newest sound checkpoint, or None. Damaged ones are set aside, never deleted."""
        epochs = self.epochs()
        for epoch in reversed(epochs):
            if (arrays := self.read(epoch)) is not None:
                for damaged in epochs[epochs.index(epoch) + 1 :]:
                    aside = self.folder / f"damaged-{damaged}-{uuid.uuid4().hex[:8]}.kept"
                    (self.folder / str(damaged)).rename(aside)
                    say(
                        f"The checkpoint of epoch {damaged} is damaged, and now in {aside}. "
                        f"Using that of epoch {epoch}."
                    )
                return arrays
        if epochs:
            raise UserError(
                f"No checkpoint in {self.folder} can be read. Try again, restore them from a copy, or choose "
                "another workdir to train afresh."
            )
        return None

    @contextlib.contextmanager
    def _as_one_line(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._manager = None
            code = _code_among(_WRITE_ERRORS, error)
            why = os.strerror(code) if code else (str(error) or repr(error)).splitlines()[0][:200]
            raise OSError(code or errno.EIO, why, str(self.folder)) from error

    def save(self, epoch: int, arrays: Arrays) -> None:
        with self._as_one_line():
            if self._manager is None:
                self.folder.mkdir(exist_ok=True)
                options = ocp.CheckpointManagerOptions(
                    preservation_policy=ocp.checkpoint_managers.LatestN(_KEEP),
                    cleanup_tmp_directories=True,
                    create=False,
                    multiprocessing_options=_alone(),
                )
                self._manager = ocp.CheckpointManager(self.folder, options=options)
            content = {**arrays, "checksum": np.asarray(_checksum(arrays), np.uint32)}
            self._manager.save(epoch, args=ocp.args.PyTreeSave(content), force=True)

    def close(self) -> None:
        """Waits for the save that is under way."""
        if self._manager is not None:
            with self._as_one_line():
                self._manager.close()
            self._manager = None
