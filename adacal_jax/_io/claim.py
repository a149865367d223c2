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

BEAT_SECONDS = 1.5
LAPSE_SECONDS = 45.0


class BusyError(UserError):
    """Another live process is working in the folder."""


def _last_heartbeat(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return None


@contextlib.contextmanager
def claim(folder: Path, name: str = "", wait: bool = False) -> Iterator[None]:
    """Locks `folder`, or only the job `name` in it, for the duration of the `with` block.

    If a live process holds the lock, raises `BusyError`, or with `wait` blocks until it is released.
    """
    marker = folder / f"{name}.lease"
    lease = filelock.SoftFileLease(marker, lease_duration=LAPSE_SECONDS, heartbeat_interval=BEAT_SECONDS)
    key = hashlib.sha256(os.fsencode(folder.resolve() / marker.name)).hexdigest()[:16]
    on_this_host = filelock.FileLock(Path(tempfile.gettempdir(), f"adacal_jax-{key}.lock"), mode=0o666)
    first_heartbeat = _last_heartbeat(marker)

    def is_renewed() -> bool:
        return not wait and _last_heartbeat(marker) not in (first_heartbeat, None)

    with contextlib.ExitStack() as held:
        try:
            held.enter_context(on_this_host.acquire(-1 if wait else 0))
            held.enter_context(lease.acquire(-1 if wait else 2 * LAPSE_SECONDS, cancel_check=is_renewed))
        except filelock.Timeout:
            raise BusyError(
                f"Another process is working in {folder}. Wait for it, or write elsewhere."
            ) from None
        yield
