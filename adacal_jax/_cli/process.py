"""The entry point shared by the commands: sets up the process, and reports failures in one line.

Process-wide settings (memory allocation, signal handlers, logging) are changed only here, because a command
owns its process. The library never changes them.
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

from adacal_jax.errors import UserError


def keep_freed_memory() -> None:
    """Stops glibc from returning freed memory to the OS, which would cause page faults on every step."""
    trim_threshold, mmap_max, arena_max = -1, -4, -8  # The numbers of these options in <malloc.h>.
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(trim_threshold, -1)  # Never trim the heap.
        mallopt(mmap_max, 0)  # Put large blocks on the heap too: freeing a mapped one returns it.
        mallopt(arena_max, 1)  # All threads share that one heap.


def disable_cpu_async_dispatch() -> None:
    """Turns off JAX's asynchronous dispatch on the CPU. Accelerators are not affected.

    A step queued on the CPU allocates its scratch memory before the previous step has freed its own. That
    doubles the memory use, and the second buffer page-faults on every step. Call this before JAX first uses a
    device.
    """
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)


def _stop_on_signals(afterwards: str) -> None:
    """Installs SIGINT and SIGTERM handlers that print one line, ending in the advice `afterwards`, and exit.

    They exit at once instead of raising, because JAX's callbacks can swallow an exception. That is safe
    because all file writes are atomic.
    """

    def stop(signal_number: int, _: object) -> None:
        for stop_signal in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop_signal, signal.SIG_DFL)  # A second signal kills the process immediately.
        line = f"Stopped by {signal.Signals(signal_number).name}. {afterwards}".strip()
        with contextlib.suppress(OSError):
            # File descriptor 2 is stderr. On a terminal, start a new line after the echoed "^C".
            os.write(2, (("\n" if os.isatty(2) else "") + line + "\n").encode())
        os._exit(128 + signal_number)  # The shell's exit status for death by a signal.

    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, stop)


def _report_unraisable(event: "sys.UnraisableHookArgs") -> None:
    """Hides the error that each pending Orbax transfer raises after a failed save, which we report once."""
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)


def _is_not_orbax(record: logging.LogRecord) -> bool:
    """A log filter that drops Orbax's and asyncio's pages of output on a failed write. We report it once."""
    return "orbax" not in record.pathname and record.name != "asyncio"


def _drop_unwritable_output() -> None:
    """Redirects stdout or stderr to /dev/null if it cannot be flushed, so Python does not fail at exit."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def run(command: Callable[[Sequence[str]], int], afterwards: str = "") -> None:
    """Sets up the process, runs `command`, and exits with its status.

    Args:
      command: takes the command-line arguments, and returns the exit status. A `UserError` or `OSError` that
        it raises is printed as one line, without a traceback.
      afterwards: advice to print after a signal or an `OSError`, such as how to resume.
    """
    if sys.stderr is None:  # The process was started with stderr closed.
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    _stop_on_signals(afterwards)
    keep_freed_memory()
    flags.FLAGS.mark_as_parsed()  # Libraries read absl's global flags, and none of ours are among them.
    for logger in (absl_logging.get_absl_logger(), logging.getLogger("asyncio")):
        logger.addFilter(_is_not_orbax)
    sys.unraisablehook = _report_unraisable
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # XLA logs only errors.
    # A warning is one line, without its source. Characters that the terminal cannot encode are escaped.
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"  # type: ignore[assignment]
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    disable_cpu_async_dispatch()  # Last, since it imports JAX, which sets a log level of its own.
    try:
        status = command(sys.argv[1:])
    except UserError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        where = f" at {error.filename}" if error.filename else ""
        sys.exit(f"Error: {error.strerror or error}{where}. {afterwards}".strip())
    _drop_unwritable_output()
    sys.exit(status)
