"""Orbax checkpoints, one folder per saved epoch. The last two are kept. No other module imports Orbax."""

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
from adacal_jax.errors import UserError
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
    crc = 0  # One running CRC-32, over each array's name and raw bytes.
    for name in sorted(arrays):
        crc = zlib.crc32(name.encode(), crc)
        crc = zlib.crc32(np.ascontiguousarray(arrays[name]).view(np.uint8).data, crc)
    return crc


def _single_process_options() -> ocp.options.MultiprocessingOptions:
    """Returns Orbax options that let this process save and restore without waiting for other hosts."""
    this_process = jax.process_index()
    return ocp.options.MultiprocessingOptions(
        primary_host=this_process, active_processes={this_process}, barrier_sync_key_prefix="adacal"
    )


def _find_errno(codes: tuple[int, ...], error: BaseException | None) -> int | None:
    """Returns the errno in `codes` that caused `error`, or None.

    TensorStore reports an OS error as a ValueError that quotes its text, so messages are searched too.
    """
    while error is not None:
        for code in codes:
            if getattr(error, "errno", None) == code or os.strerror(code) in str(error):
                return code
        error = error.__cause__
    return None


class Checkpoints:
    """A run's checkpoints. Saving is asynchronous: a failure is raised by the next `save` or `close`."""

    def __init__(self, folder: Path):
        self.folder = folder.resolve()
        self._manager: ocp.CheckpointManager | None = None

    def epochs(self) -> list[int]:
        """Lists the epochs that have a checkpoint, in ascending order."""
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdigit())

    def _restore(self, epoch: int) -> Arrays:
        """Reads an epoch's arrays. Raises if they cannot be read, or do not match their checksum."""
        item = self.folder / str(epoch) / "default"
        path = item if item.is_dir() else item.parent  # Format 1 has no such subfolder.
        handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=_single_process_options())
        restored = ocp.Checkpointer(handler, multiprocessing_options=_single_process_options()).restore(path)
        arrays = {name: np.asarray(leaf) for name, leaf in restored.items()}
        if int(arrays.pop("checksum")) != _checksum(arrays):
            raise ValueError("The checksum is wrong.")
        return arrays

    def read(self, epoch: int) -> Arrays | None:
        """Returns an epoch's arrays, or None if they are missing or damaged. I/O errors are raised."""
        for _ in range(2):  # Retry once, so that a transient error is not mistaken for damage.
            try:
                return self._restore(epoch)
            except MemoryError:
                raise
            except Exception as error:  # Orbax and TensorStore have no common error for a damaged folder.
                io_errno = _find_errno(_READ_ERRORS, error)
        if io_errno is not None:  # The storage failed, so the checkpoint itself may be intact.
            raise OSError(io_errno, os.strerror(io_errno), str(self.folder / str(epoch)))
        return None

    def resume(self) -> Arrays | None:
        """Returns the newest readable checkpoint, or None if there are no checkpoints.

        Newer, damaged checkpoints are renamed, never deleted. Raises `UserError` if all are damaged.
        """
        epochs = self.epochs()
        for epoch in reversed(epochs):
            if (arrays := self.read(epoch)) is not None:
                for damaged in epochs[epochs.index(epoch) + 1 :]:  # The later ones, which could not be read.
                    moved_to = self.folder / f"damaged-{damaged}-{uuid.uuid4().hex[:8]}.kept"
                    (self.folder / str(damaged)).rename(moved_to)
                    say(
                        f"The checkpoint of epoch {damaged} is damaged, and was moved to {moved_to}. "
                        f"Resuming from epoch {epoch}."
                    )
                return arrays
        if epochs:
            raise UserError(
                f"No checkpoint in {self.folder} can be read. Try again, restore them from a copy, or choose "
                "another workdir to train from scratch."
            )
        return None

    @contextlib.contextmanager
    def _as_os_error(self) -> Iterator[None]:
        """Re-raises any error from Orbax as an `OSError` with a one-line message."""
        try:
            yield
        except Exception as error:
            self._manager = None  # The next `save` makes a new one.
            code = _find_errno(_WRITE_ERRORS, error)
            first_line = (str(error) or repr(error)).splitlines()[0][:200]
            reason = os.strerror(code) if code else first_line
            if _find_errno((errno.EMFILE,), error):  # gcsfuse's error for renaming a folder.
                code = errno.EMFILE
                reason = f"{os.strerror(code)} (on a gcsfuse mount, remount with --rename-dir-limit=10000)"
            raise OSError(code or errno.EIO, reason, str(self.folder)) from error

    def save(self, epoch: int, arrays: Arrays) -> None:
        """Starts saving `arrays`, with a checksum, as the checkpoint of `epoch`."""
        with self._as_os_error():
            if self._manager is None:
                self.folder.mkdir(exist_ok=True)
                options = ocp.CheckpointManagerOptions(
                    preservation_policy=ocp.checkpoint_managers.LatestN(_KEEP),
                    cleanup_tmp_directories=True,
                    create=False,
                    multiprocessing_options=_single_process_options(),
                )
                self._manager = ocp.CheckpointManager(self.folder, options=options)
            content = {**arrays, "checksum": np.asarray(_checksum(arrays), np.uint32)}
            self._manager.save(epoch, args=ocp.args.PyTreeSave(content), force=True)

    def close(self) -> None:
        """Waits for the save that is under way."""
        if self._manager is not None:
            with self._as_os_error():
                self._manager.close()
            self._manager = None
