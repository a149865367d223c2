"""One process at a time in a folder.

A file lock guards against this host, and goes when its owner dies. Shared file systems do not all
carry locks between hosts, so the owner also keeps rewriting a heartbeat, which other hosts watch.
"""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from adacal_jax.errors import UserError

BEAT_SECONDS = 3.0
LAPSE_SECONDS = 45.0


class BusyError(UserError):
    """Another live process is working in the folder."""


def _read(heartbeat: Path) -> str | None:
    try:
        return heartbeat.read_text(errors="replace")
    except FileNotFoundError:
        return None


def _still_beats(heartbeat: Path, locked: bool) -> bool:
    """Watches for a change, which needs no agreement between the hosts' clocks."""
    first = _read(heartbeat)
    if first is None:
        return False
    if not (locked and first.split()[:1] == [socket.gethostname()]):  # Else the free lock proves it dead.
        deadline = time.monotonic() + LAPSE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 3)
            if (now := _read(heartbeat)) != first:
                return now is not None
    heartbeat.unlink(missing_ok=True)
    return False


@contextlib.contextmanager
def _claim_now(folder: Path, name: str) -> Iterator[None]:
    heartbeat, released = folder / f"{name}.heartbeat", threading.Event()
    busy = BusyError(f"Another process is working in {folder}. Wait for it, or choose another workdir.")

    def beat() -> None:
        with (
            contextlib.suppress(OSError),
            heartbeat.open("r+") as file,
        ):  # In place, so that it is never empty.
            file.write(f"{socket.gethostname()} {os.getpid()} {time.time_ns()}".ljust(320))

    def keep_beating() -> None:
        while not released.wait(BEAT_SECONDS):
            beat()

    with contextlib.ExitStack() as stack:
        try:
            locked = False
            with contextlib.suppress(NotImplementedError):  # A file system without locks.
                locked = bool(stack.enter_context(filelock.FileLock(folder / f"{name}.lock", timeout=0)))
            if _still_beats(heartbeat, locked):
                raise busy
            heartbeat.touch(exist_ok=False)
        except (filelock.Timeout, FileExistsError):
            raise busy from None
        beat()
        thread = threading.Thread(target=keep_beating, daemon=True)
        thread.start()
        stack.callback(heartbeat.unlink, missing_ok=True)
        stack.callback(thread.join)
        stack.callback(released.set)
        yield


@contextlib.contextmanager
def claim(folder: Path, name: str = "", wait: bool = False) -> Iterator[None]:
    """Holds `folder`, or the job `name` in it. If taken: `BusyError`, or with `wait` take turns."""
    with contextlib.ExitStack() as stack:
        while True:
            try:
                stack.enter_context(_claim_now(folder, name))
                break
            except BusyError:
                if not wait:
                    raise
                time.sleep(BEAT_SECONDS / 3)
        yield
