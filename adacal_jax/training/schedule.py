"""Learning-rate schedules."""

from collections.abc import Callable

import numpy as np

_THESIS_EPOCHS = 150
_THESIS_DROPS = (75, 115)


def scaled_epoch(thesis_epoch: int, epochs: int) -> int:
    """Maps an epoch of the thesis's 150-epoch run to a run of `epochs`, rounded half up and at least 1."""
    # floor(thesis_epoch * epochs / 150 + 1/2), in exact integer arithmetic.
    return max(1, (2 * thesis_epoch * epochs + _THESIS_EPOCHS) // (2 * _THESIS_EPOCHS))


def _step(time: np.ndarray, epochs: int) -> np.ndarray:
    """Step decay: divides the learning rate by 10 twice, as in section 5.1 of the thesis."""
    drops_so_far = np.sum([time >= scaled_epoch(drop, epochs) for drop in _THESIS_DROPS], axis=0)
    return 0.1**drops_so_far


# Each maps (elapsed time in epochs, total epochs) to a fraction of the peak learning rate.
SCHEDULES: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "step": _step,
    "cosine": lambda time, epochs: (1 + np.cos(np.pi * time / epochs)) / 2,
    "linear": lambda time, epochs: 1 - time / epochs,
    "constant": lambda time, epochs: np.ones_like(time),
}


def learning_rates(
    schedule: str, peak: float, epochs: int, steps_per_epoch: int, warmup_epochs: float = 0
) -> np.ndarray:
    """Computes the learning rate of every step of a run.

    Args:
      schedule: a key of `SCHEDULES`.
      peak: the peak learning rate.
      epochs: the number of epochs.
      steps_per_epoch: the number of optimiser steps per epoch.
      warmup_epochs: the length of a linear warm-up, which multiplies the schedule.

    Returns:
      The learning rates, `[epochs, steps_per_epoch]`.
    """
    steps = np.arange(epochs * steps_per_epoch).reshape(epochs, -1)
    warmup = np.minimum((steps + 1) / max(warmup_epochs * steps_per_epoch, 1), 1)
    return peak * warmup * SCHEDULES[schedule](steps / steps_per_epoch, epochs)
