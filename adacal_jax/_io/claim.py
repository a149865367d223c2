"""Locking a folder, so that only one process works in it at a time."""

import contextlib
import errno
import hashlib
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from adacal_jax._io.files import remove_partials
from adacal_jax.errors import UserError

BEAT_SECONDS = 3.0
LAPSE_SECONDS = 45.0
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class BusyError(UserError):
    """Another live process is working in the folder."""


def _last_heartbeat(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return None


@contextlib.contextmanager
def _claim_now(folder: Path, name: str) -> Iterator[None]:
    """Takes a file lock and then a lease, or raises `filelock.Timeout` if another process holds either.

    The lock fails immediately, but not every file system shares locks between hosts. The lease covers those.
    """
    marker = folder / f"{name}.lease"
    lease = filelock.SoftFileLease(marker, lease_duration=LAPSE_SECONDS, heartbeat_interval=BEAT_SECONDS)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(folder / f"{name}.lock", timeout=0, fallback_to_soft=False))
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
        first_heartbeat = _last_heartbeat(marker)
        stack.enter_context(
            lease.acquire(cancel_check=lambda: _last_heartbeat(marker) not in (first_heartbeat, None))
        )
        yield


@contextlib.contextmanager
def claim(folder: Path, name: str = "", wait: bool = False) -> Iterator[None]:
    """Locks `folder`, or only the job `name` in it, for the duration of the `with` block.

    If another process holds the lock, raises `BusyError`, or with `wait` blocks until it is released.
    """
    with contextlib.ExitStack() as stack:
        while True:
            try:
                stack.enter_context(_claim_now(folder, name))
                break
            except filelock.Timeout:
                if not wait:
                    raise BusyError(
                        f"Another process is working in {folder}. Wait for it, or choose another workdir."
                    ) from None
                time.sleep(BEAT_SECONDS / 3)
        yield


@contextlib.contextmanager
def claim_output(path: Path, wait: bool = False) -> Iterator[None]:
    """Locks one output file among this host's processes, and removes what a killed writer left of it.

    If another process holds the lock, raises `BusyError`, or with `wait` blocks until it is released.
    """
    name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:16]
    try:  # The lock file is kept out of the user's folder.
        with filelock.FileLock(
            Path(tempfile.gettempdir(), f"adacal_jax-{name}.lock"), -1 if wait else 0, 0o666
        ):
            remove_partials(path.parent, path.name)
            yield
    except filelock.Timeout:
        raise BusyError(
            f"Another process is writing {path}. Wait for it, or choose another --output."
        ) from None
