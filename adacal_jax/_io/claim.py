"""One process at a time in a folder."""

import contextlib
import errno
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from adacal_jax._io.errors import UserError

BEAT_SECONDS = 3.0
LAPSE_SECONDS = 45.0
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class BusyError(UserError):
    """Another live process is working in the folder."""


def _last_beat(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return None


@contextlib.contextmanager
def _claim_now(folder: Path, name: str) -> Iterator[None]:
    """A file lock refuses at once. Not every file system carries one between hosts, so a lease follows."""
    marker = folder / f"{name}.lease"
    lease = filelock.SoftFileLease(marker, lease_duration=LAPSE_SECONDS, heartbeat_interval=BEAT_SECONDS)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(folder / f"{name}.lock", timeout=0, fallback_to_soft=False))
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
        first = _last_beat(marker)
        stack.enter_context(lease.acquire(cancel_check=lambda: _last_beat(marker) not in (first, None)))
        yield


@contextlib.contextmanager
def claim(folder: Path, name: str = "", wait: bool = False) -> Iterator[None]:
    """Holds `folder`, or the job `name` in it. If taken: `BusyError`, or with `wait` take turns."""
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
