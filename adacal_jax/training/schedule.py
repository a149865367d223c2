"""The learning rate by step."""

from collections.abc import Callable

import numpy as np

_THESIS_EPOCHS = 150
_THESIS_DROPS = (75, 115)


def scaled_epoch(thesis_epoch: int, epochs: int) -> int:
    """An epoch of the thesis's 150, moved in proportion to a run of `epochs`. Halves round up."""
    return max(1, (2 * thesis_epoch * epochs + _THESIS_EPOCHS) // (2 * _THESIS_EPOCHS))


def _step(time: np.ndarray, epochs: int) -> np.ndarray:
    """The two tenfold drops of the thesis's section 5.1."""
    return 0.1 ** np.sum([time >= scaled_epoch(drop, epochs) for drop in _THESIS_DROPS], axis=0)


# From the time in epochs, and their number, to the share of the peak rate.
SCHEDULES: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "step": _step,
    "cosine": lambda time, epochs: (1 + np.cos(np.pi * time / epochs)) / 2,
    "constant": lambda time, epochs: np.ones_like(time),
}


def learning_rates(
    schedule: str, peak: float, epochs: int, steps_per_epoch: int, warmup_epochs: float = 0
) -> np.ndarray:
    """`[epochs, steps_per_epoch]` rates. The warm-up is a straight rise that multiplies the schedule."""
    steps = np.arange(epochs * steps_per_epoch).reshape(epochs, -1)
    rise = np.minimum((steps + 1) / max(warmup_epochs * steps_per_epoch, 1), 1)
    return peak * rise * SCHEDULES[schedule](steps / steps_per_epoch, epochs)
