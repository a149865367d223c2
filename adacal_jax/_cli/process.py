"""Running a command as the whole process, with failures as one line.

The commands own their process, so here, and nowhere in the library, it is tuned and its signals handled.
"""

import contextlib
import ctypes
import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable, Sequence

from absl import flags
from absl import logging as absl_logging

from adacal_jax._io.errors import UserError


def keep_freed_memory() -> None:
    """Stops glibc from handing each step's buffers back to the system, to fault them in again."""
    trim_threshold, mmap_max, arena_max = -1, -4, -8
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(trim_threshold, -1)  # Never.
        mallopt(mmap_max, 0)
        mallopt(arena_max, 1)


def run_cpu_steps_in_turn() -> None:
    """A step queued on the CPU takes its scratch memory before the one ahead has freed its own.

    That doubles the memory, and the second buffer is faulted in anew each time. Accelerators still queue.
    Call this before JAX first uses a device.
    """
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)


def _stop_on_signals(afterwards: str) -> None:
    """Exits from the handler, since JAX's callbacks can swallow an exception. All writes are atomic."""

    def stop(number: int, _: object) -> None:
        for name in (signal.SIGINT, signal.SIGTERM):
            signal.signal(name, signal.SIG_DFL)  # A second signal does not wait.
        line = f"Stopped by {signal.Signals(number).name}. {afterwards}".strip()
        with contextlib.suppress(OSError):
            os.write(2, (("\n" if os.isatty(2) else "") + line + "\n").encode())
        os._exit(128 + number)

    for name in (signal.SIGINT, signal.SIGTERM):
        signal.signal(name, stop)


def _report_unraisable(event: "sys.UnraisableHookArgs") -> None:
    """After a checkpoint has failed, which we report, each of Orbax's pending transfers complains too."""
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)


def _is_not_orbax(record: logging.LogRecord) -> bool:
    """Orbax logs pages about a failed write that we report in a line, some through its event loop."""
    return "orbax" not in record.pathname and record.name != "asyncio"


def _drop_unwritable_output() -> None:
    """Python would fail at exit over what a closed stream still holds."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def run(command: Callable[[Sequence[str]], int], afterwards: str = "") -> None:
    """Runs a command as the whole process. `afterwards` says what to do after an interruption."""
    if sys.stderr is None:  # Started with it closed.
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    _stop_on_signals(afterwards)
    keep_freed_memory()
    flags.FLAGS.mark_as_parsed()  # Libraries read absl's global flags, and none of ours are among them.
    for logger in (absl_logging.get_absl_logger(), logging.getLogger("asyncio")):
        logger.addFilter(_is_not_orbax)
    sys.unraisablehook = _report_unraisable
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"  # type: ignore[assignment]
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    run_cpu_steps_in_turn()  # Last, since it imports JAX, which sets a log level of its own.
    try:
        status = command(sys.argv[1:])
    except UserError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        where = f" at {error.filename}" if error.filename else ""
        sys.exit(f"Error: {error.strerror or error}{where}. {afterwards}".strip())
    _drop_unwritable_output()
    sys.exit(status)
