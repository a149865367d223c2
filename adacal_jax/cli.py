"""What the three commands share: flags made from a dataclass, and failures as one line.

The commands own their process, so here, and nowhere in the library, it is tuned and its signals handled.
"""

import contextlib
import ctypes
import dataclasses
import logging
import os
import signal
import sys
import threading
import typing
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

from absl import flags

from adacal_jax.errors import UserError

_DEFINERS: dict[Any, Callable] = {
    str: flags.DEFINE_string,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    bool: flags.DEFINE_bool,
    list[str]: flags.DEFINE_list,
}
_CHECKPOINT_SECONDS = 20


def parse(argv: Sequence[str], usage: str, *kinds: Any, lists: Collection[str] = ()) -> list[dict[str, Any]]:
    """For each dataclass, the values given for its fields. Those in `lists` take several, with commas."""
    parser = flags.FlagValues()
    parser.set_gnu_getopt(True)
    types = {
        f.name: (typing.get_args(f.type) or (f.type,))[0] for kind in kinds for f in dataclasses.fields(kind)
    }
    for field in (field for kind in kinds for field in dataclasses.fields(kind)):
        define, text = _DEFINERS[types[field.name]], field.metadata["help"]
        if "choices" in field.metadata:
            text += f" One of {', '.join(field.metadata['choices'])}."
        if field.name in lists:
            define, text = flags.DEFINE_list, f"{text} Takes a list."
        default = str(field.default) if field.name in lists and field.default is not None else field.default
        define(field.name, default, text, flag_values=parser, module_name="Flags")
    if {"-h", "--help", "--helpfull"} & set(argv):
        print(
            f"{usage}\n{parser.get_help(include_special_flags=False)}\n  --flagfile: Read flags from this "
            "file."
        )
        raise SystemExit(0)
    try:
        stray = parser(["", *argv])[1:]
    except flags.Error as error:
        raise UserError(f"{error} (--help lists the flags).") from None
    if stray:
        raise UserError(f"Unexpected argument {stray[0]!r}. Write flags as --name=value; --help lists them.")

    def value(name: str) -> Any:
        given: Any = parser[name].value
        try:
            return [types[name](item) for item in given] if name in lists else given
        except ValueError as error:
            raise UserError(f"--{name} takes a list of {types[name].__name__} values: {error}.") from None

    return [
        {f.name: value(f.name) for f in dataclasses.fields(kind) if parser[f.name].present} for kind in kinds
    ]


def keep_freed_memory() -> None:
    """Stops glibc from handing each step's buffers back to the system, to fault them in again."""
    trim_threshold, mmap_max, arena_max = -1, -4, -8
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(trim_threshold, 2**31 - 1)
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

    def stop(number: int, _: Any) -> None:
        for name in (signal.SIGINT, signal.SIGTERM):
            signal.signal(name, signal.SIG_DFL)  # A second signal does not wait.
        line = f"Stopped by {signal.Signals(number).name}. {afterwards}".strip()
        with contextlib.suppress(OSError):
            os.write(2, (("\n" if os.isatty(2) else "") + line + "\n").encode())
        for thread in threading.enumerate():
            if thread.name == "adacal-checkpoint":
                thread.join(_CHECKPOINT_SECONDS)
        os._exit(128 + number)

    for name in (signal.SIGINT, signal.SIGTERM):
        signal.signal(name, stop)


def _report_unraisable(event: Any) -> None:
    """After a checkpoint has failed, which we report, each of Orbax's pending transfers complains too."""
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)


def run(command: Callable[[Sequence[str]], int], afterwards: str = "") -> None:
    """Runs a command as the whole process. `afterwards` says what to do after an interruption."""
    _stop_on_signals(afterwards)
    keep_freed_memory()
    flags.FLAGS.mark_as_parsed()  # Libraries read absl's global flags, and none of ours are among them.
    logging.disable(logging.ERROR)  # Orbax logs pages about a failed write that we report in a line.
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
    sys.exit(status)
