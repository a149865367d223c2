"""What is recorded of each epoch. Reports read it too, so it imports neither Flax nor Optax."""

from typing import Any, TypedDict


class Epoch(TypedDict):
    """A line of `history.jsonl`."""

    epoch: int
    strength: Any  # The strength used in this epoch. `methods.strength` has functions to read it.
    train_loss: float
    val: dict[str, float]  # The validation metrics after this epoch.
    seconds: float
