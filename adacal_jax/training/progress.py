"""Progress on stderr: a bar in a terminal, plain lines elsewhere."""

import sys
import time
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

_QUIET_SECONDS = 60


def describe_strength(strength: Any) -> str:
    """A strength of any shape, as logged in a history, in a few characters."""
    if isinstance(strength, dict):
        return ", ".join(f"{name} {describe_strength(v)}" for name, v in strength.items() if name != "edges")
    return f"{'mean ' if isinstance(strength, list) else ''}{np.mean(jax.tree.leaves(strength)):.4g}"


class Progress:
    def __init__(self, epochs: int, steps_per_epoch: int, epochs_done: int, shown: bool):
        self._epochs, self._total, self._shown = epochs, epochs * steps_per_epoch, shown
        self._done = self._first = epochs_done * steps_per_epoch
        self._started = self._last_line = time.monotonic()
        self._bar = None
        if shown and sys.stderr.isatty():
            form = "{percentage:3.0f}% {bar:12} {remaining} left{postfix}"
            self._bar = tqdm(
                total=self._total, initial=self._done, bar_format=form, smoothing=0.02, dynamic_ncols=True
            )

    def steps(self, count: int) -> None:
        self._done += count
        if self._bar is not None:
            self._bar.update(count)
        elif time.monotonic() - self._last_line > _QUIET_SECONDS:
            self._line(f"step {self._done:,}/{self._total:,}")

    def epoch(self, record: dict[str, Any]) -> None:
        val = record["val"]
        parts = [
            f"epoch {record['epoch']}/{self._epochs}",
            f"loss {record['train_loss']:.3f}",
            f"val accuracy {val['accuracy']:.1%}",
            f"ECE {val['ece']:.2%} (floor {val['noise_floor']:.2%})",
        ]
        if record["strength"] is not None:
            parts.append(f"strength {describe_strength(record['strength'])}")
        if self._bar is not None:
            self._bar.set_postfix_str(", ".join(parts[:1] + parts[2:]))
        else:
            self._line(", ".join(parts))

    def _line(self, text: str) -> None:
        self._last_line = time.monotonic()
        left = (self._last_line - self._started) / (self._done - self._first) * (self._total - self._done)
        if self._shown:
            print(f"{text}, {tqdm.format_interval(left)} left", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
