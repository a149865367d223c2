"""The hooks that `fit` calls."""

from collections.abc import Callable

import numpy as np

from adacal_jax.training.state import Snapshot


class Callbacks:
    """Hooks that `fit` calls, for checkpoints and progress. These defaults do nothing."""

    def on_start(self, initial: Snapshot) -> Snapshot:
        """Returns the snapshot to train from: `initial`, or a later one to resume."""
        return initial

    def on_steps(self, count: int) -> None:
        """Called as training steps complete."""

    def on_epoch(self, snapshot: Snapshot) -> None:
        """Called after each epoch has been validated."""

    def on_progress(self, text: str) -> None:
        """Called with a line on work that has no steps, such as computing features."""

    def features(self, name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Returns a block of frozen features. A run folder keeps them, so that they are computed once."""
        return compute()
