"""What a family of pretrained networks must provide."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import numpy as np
from chex import ArrayTree

from adacal_jax._io.files import Json

ReadJson = Callable[[str], Any]  # Returns the content of a checkpoint's file, or None if it has no such file.


class Card(NamedTuple):
    """A checkpoint's architecture and input preprocessing.

    Attributes:
      image_size: the side of its images, or 0 for a text model.
      mean, std: the normalisation of pixels from 0 to 1.
      options: whatever else the family needs. The data loaders read `images` and `short_side` (fields of
        `DataOptions`), and `max_tokens`.
    """

    architecture: str
    image_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    options: Json = {}

    @property
    def reads_text(self) -> bool:
        return "max_tokens" in self.options


class FineTuning(NamedTuple):
    """The default `Config` settings for fine-tuning a family's networks.

    Attributes:
      learning_rate: for AdamW. None scales the optimiser's own default with the length of the run.
      from_probe: whether the head starts from a linear probe, instead of from random weights.
    """

    epochs: int = 10
    batch_size: int = 32
    optimizer: str = "adamw"
    augment: str = "flip"
    learning_rate: float | None = None
    from_probe: bool = False


class Family(NamedTuple):
    """An entry of `pretrained.FAMILIES`.

    Attributes:
      publisher: whose checkpoints these are, for messages.
      key: the entry of `config.json` that names the architecture.
      architectures: the architecture names that it can build.
      read_card: reads a `Card` from `config.json` and any other files.
      build: `build(card, image_size, precision, platform)` returns the backbone, without weights.
      convert_weights: maps the checkpoint's tensors to the backbone's `params` and `batch_stats`.
      defaults: the fine-tuning settings.
    """

    publisher: str
    key: str
    architectures: tuple[str, ...]
    read_card: Callable[[Json, ReadJson], Card]
    build: Callable[[Card, int, str, str], nn.Module]
    convert_weights: Callable[[Card, dict[str, np.ndarray]], dict[str, ArrayTree]]
    defaults: FineTuning
