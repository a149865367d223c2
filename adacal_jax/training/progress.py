"""Reports training progress on stderr."""

import io
import sys
import time

from tqdm import tqdm

from adacal_jax._io.console import say
from adacal_jax.methods.strength import describe_strength
from adacal_jax.training.history import Epoch

_QUIET_SECONDS = 60


class Progress:
    """Prints one line per epoch. In between, it shows a bar in a terminal, or else prints one line a minute.

    `epochs_done` is the number of epochs finished before a resumed run. If `shown` is false, nothing is
    printed.
    """

    def __init__(self, epochs: int, steps_per_epoch: int, epochs_done: int, shown: bool):
        self._epochs, self._steps_per_epoch = epochs, steps_per_epoch
        self._first_epoch = epochs_done + 1
        self._steps_per_second: float | None = None  # In the latest epoch, with its validation.
        self._shown = shown
        self._last_line_time = time.monotonic()
        self._in_terminal = shown and sys.stderr.isatty()
        self._bar = tqdm(  # Even when hidden, the bar provides the estimate of the time left.
            total=epochs * steps_per_epoch,
            initial=epochs_done * steps_per_epoch,
            file=sys.stderr if self._in_terminal else io.StringIO(),
            mininterval=0.5 if self._in_terminal else 2,
            smoothing=0.1,
            unit="step",
            dynamic_ncols=True,
            leave=False,
        )

    def steps(self, count: int) -> None:
        """Advances the progress by `count` optimiser steps."""
        if self._bar.n == self._bar.initial:  # The first call.
            self._bar.unpause()  # Restarts tqdm's clock, to leave compilation out of the estimate.
        self._bar.update(count)
        if not self._in_terminal and time.monotonic() - self._last_line_time > _QUIET_SECONDS:
            self._print_line([f"step {self._bar.n:,}/{self._bar.total:,}"])

    def epoch(self, record: Epoch) -> None:
        """Prints a finished epoch's metrics, and updates the speed from which the time left is estimated."""
        if record["epoch"] > self._first_epoch:  # The first one's time includes compilation.
            self._steps_per_second = self._steps_per_epoch / record["seconds"]
        val = record["val"]
        parts = [
            f"epoch {record['epoch']}/{self._epochs}",
            f"val ECE {val['ece']:.2%} (floor {val['noise_floor']:.2%})",
        ]
        if record["strength"] is not None:
            parts.append(f"strength {describe_strength(record['strength'])}")
        self._print_line([*parts, f"val accuracy {val['accuracy']:.1%}", f"loss {record['train_loss']:.3f}"])

    def _print_line(self, parts: list[str]) -> None:
        """Prints `parts` as one line. Outside a terminal, where the bar is hidden, it adds the time left."""
        self._last_line_time = time.monotonic()
        has_run_a_step = self._bar.n > self._bar.initial  # tqdm's step counts, now and at the start.
        if not self._in_terminal and has_run_a_step:
            # Prefer the last epoch's rate, as it includes validation. Until there is one, use tqdm's.
            rate = self._steps_per_second or self._bar.format_dict["rate"]
            # Have tqdm format a bar with nothing but the time, such as "01:30 left".
            time_only = self._bar.format_dict | {
                "rate": rate,
                "bar_format": "{remaining} left",
                "ncols": None,
            }
            parts.append(tqdm.format_meter(**time_only))
        if self._shown:
            say(", ".join(parts))

    def close(self) -> None:
        self._bar.close()
