"""Progress on stderr: a bar in a terminal, plain lines elsewhere."""

import os
import sys
import time
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

_QUIET_SECONDS = 60
_BAR = "{percentage:3.0f}% {bar:12} {desc}"
_BAR_COLUMNS = 19  # What the bar takes of a line, with the last column left free.


def describe_strength(strength: Any) -> str:
    """A strength of any shape, as logged in a history, in a few characters."""
    if isinstance(strength, dict):
        return ", ".join(f"{name} {describe_strength(v)}" for name, v in strength.items() if name != "edges")
    return f"{'mean ' if isinstance(strength, list) else ''}{np.mean(jax.tree.leaves(strength)):.4g}"


def _columns() -> int:
    """The width of stderr's terminal. 0 if there is none, or one without a size: tqdm draws nothing there."""
    try:
        size = os.get_terminal_size(sys.stderr.fileno())
    except (OSError, AttributeError):
        return 0
    # A notebook's stderr is no terminal, though it has its server's file number.
    return size.columns if size.lines and sys.stderr.isatty() else 0


class Progress:
    def __init__(self, epochs: int, steps_per_epoch: int, epochs_done: int, shown: bool):
        self._epochs, self._total, self._shown = epochs, epochs * steps_per_epoch, shown
        self._done = self._first = epochs_done * steps_per_epoch
        self._started = self._last_line = time.monotonic()
        self._first_epoch = epochs_done + 1
        self._parts: list[str] = []
        self._bar = None
        if shown and _columns():
            self._bar = tqdm(total=self._total, initial=self._done, bar_format=_BAR, dynamic_ncols=True)

    def steps(self, count: int) -> None:
        self._done += count
        if self._bar is not None:
            self._bar.set_description_str(self._beside_bar(), refresh=False)
            self._bar.update(count)
        elif time.monotonic() - self._last_line > _QUIET_SECONDS:
            self._line(f"step {self._done:,}/{self._total:,}")

    def epoch(self, record: dict[str, Any]) -> None:
        val, strength = record["val"], record["strength"]
        self._parts = [
            f"epoch {record['epoch']}/{self._epochs}",
            f"val ECE {val['ece']:.2%} (floor {val['noise_floor']:.2%})",
            *([] if strength is None else [f"strength {describe_strength(strength)}"]),
            f"val accuracy {val['accuracy']:.1%}",
            f"loss {record['train_loss']:.3f}",
        ]
        if self._bar is not None:
            self._bar.set_description_str(self._beside_bar())
        else:
            self._line(", ".join(self._parts))
        if record["epoch"] == self._first_epoch:  # It included compiling, so the pace is taken from here on.
            self._started, self._first = time.monotonic(), self._done

    def _left(self) -> str:
        pace = (time.monotonic() - self._started) / (self._done - self._first)
        return f"{tqdm.format_interval(pace * (self._total - self._done))} left"

    def _beside_bar(self) -> str:
        """As many whole parts as fit, since a number cut short reads as another."""
        parts, room = [self._left(), *self._parts], _columns() - _BAR_COLUMNS
        while parts and len(", ".join(parts)) > room:
            parts.pop()
        return ", ".join(parts)

    def _line(self, text: str) -> None:
        self._last_line = time.monotonic()
        if self._shown:
            print(f"{text}, {self._left()}", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
