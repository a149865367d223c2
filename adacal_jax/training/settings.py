"""The settings of `fit`, with every default resolved."""

import dataclasses
from typing import NamedTuple

from adacal_jax.methods import Method


class OptimizerSettings(NamedTuple):
    """The resolved optimiser settings. `average` validates and serves a moving average of the weights."""

    name: str
    schedule: str
    warmup_epochs: float
    average: bool
    learning_rate: float
    weight_decay: float
    clip_norm: float | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """Each field means what the `Config` field of the same name does. None: the method does not use it."""

    method: Method
    optimizer: OptimizerSettings
    epochs: int
    batch_size: int
    augment: str = "none"
    flip_tta: bool = False
    seed: int = 0
    strength: float | None = None
    adapt_rate: float | None = None
    adapt_start: int | None = None
    class_signal: str | None = None
    top_r: int | None = None
    threshold: float | None = None
    freeze: bool | None = None
    from_probe: bool = False  # Start from a linear probe's head. It is the pretrained family's choice.
    train_size: int | None = None
    unfamiliar_rate: float = 0.03
    num_bins: int = 15
    learned_epochs: bool = False
    steps_per_dispatch: int | None = None
