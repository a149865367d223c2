"""Locking a folder, so that only one process works in it at a time.

A file lock keeps out this host's other processes, even while its holder is suspended. Not every file system
shares such locks between hosts, so the holder also renews a lease in the folder.
"""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from adacal_jax.errors import UserError

HEARTBEAT_SECONDS = 1.5
LEASE_EXPIRY_SECONDS = 45.0


class BusyError(UserError):
    """Another live process is working in the folder."""


def _last_heartbeat(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return None


@contextlib.contextmanager
def lock_folder(folder: Path, name: str = "", wait: bool = False) -> Iterator[None]:
    """Locks `folder`, or only the job `name` in it, for the duration of the `with` block.

    If a live process holds the lock, raises `BusyError`, or with `wait` blocks until it is released.

    It takes two locks: an OS file lock against this host's processes, and a lease against other hosts. The
    lease is a file that its holder touches regularly (the heartbeat), and that expires if the holder dies.
    """
    lease_file = folder / f"{name}.lease"
    lease = filelock.SoftFileLease(
        lease_file, lease_duration=LEASE_EXPIRY_SECONDS, heartbeat_interval=HEARTBEAT_SECONDS
    )
    # This host's lock is a temporary file that any user may open, named by a hash of the lease's path.
    lock_id = hashlib.sha256(os.fsencode(folder.resolve() / lease_file.name)).hexdigest()[:16]
    host_lock = filelock.FileLock(Path(tempfile.gettempdir(), f"adacal_jax-{lock_id}.lock"), mode=0o666)
    first_heartbeat = _last_heartbeat(lease_file)

    def holder_is_alive() -> bool:
        """Whether the lease has had a new heartbeat since we started to wait."""
        return _last_heartbeat(lease_file) not in (first_heartbeat, None)

    with contextlib.ExitStack() as held:
        try:
            held.enter_context(host_lock.acquire(timeout=-1 if wait else 0))  # -1 waits for ever.
            # Without `wait`, still give a dead holder's lease time to expire, but give up on a live one.
            held.enter_context(
                lease.acquire(timeout=-1)
                if wait
                else lease.acquire(timeout=2 * LEASE_EXPIRY_SECONDS, cancel_check=holder_is_alive)
            )
        except filelock.Timeout:
            raise BusyError(
                f"Another process is working in {folder}. Wait for it, or write elsewhere."
            ) from None
        yield
