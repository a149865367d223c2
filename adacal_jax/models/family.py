"""What a family of pretrained networks must provide."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import numpy as np
from chex import ArrayTree

from adacal_jax._io.files import Json


class Card(NamedTuple):
    """A checkpoint's architecture and input preprocessing. `mean` and `std` are for pixels from 0 to 1."""

    architecture: str
    image_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]


class FineTuning(NamedTuple):
    """The default `Config` settings for fine-tuning a family's networks."""

    epochs: int = 10
    batch_size: int = 32
    optimizer: str = "adamw"
    augment: str = "flip"


class Family(NamedTuple):
    """An entry of `pretrained.FAMILIES`.

    Attributes:
      publisher: whose checkpoints these are, for messages.
      architectures: the architecture names that it can build.
      preprocessing: reads a `Card` from a checkpoint's `config.json`. Raises `KeyError` for another format.
      build: `build(architecture, image_size, precision, platform)` returns the backbone, without weights.
      convert_weights: maps the checkpoint's tensors to the backbone's `params` and `batch_stats`.
      defaults: the fine-tuning settings.
    """

    publisher: str
    architectures: tuple[str, ...]
    preprocessing: Callable[[Json], Card]
    build: Callable[[str, int, str, str], nn.Module]
    convert_weights: Callable[[dict[str, np.ndarray]], dict[str, ArrayTree]]
    defaults: FineTuning
