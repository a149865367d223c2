"""What a fit starts from, and what it returns."""

from typing import NamedTuple

import flax.linen as nn
import numpy as np
import optax

from adacal_jax.data.dataset import Split, Splits
from adacal_jax.devices import Devices
from adacal_jax.models import Classifier
from adacal_jax.training.familiarity import Familiarity
from adacal_jax.training.predictor import Predictor
from adacal_jax.training.settings import TrainingSettings
from adacal_jax.training.snapshot import Snapshot
from adacal_jax.training.state import Weights


class Setup(NamedTuple):
    """Everything that `fit` starts from.

    Attributes:
      weights: the initial weights.
      rates: `[epochs, steps]` learning rates.
      optimizer_signature: numbers that identify a user's own optimiser, or None for a built-in one.
    """

    settings: TrainingSettings
    splits: Splits
    devices: Devices
    model: Classifier
    weights: Weights
    optimizer: optax.GradientTransformation
    rates: np.ndarray
    optimizer_signature: list[float] | None = None

    def predictor(self, model: nn.Module) -> Predictor:
        return Predictor(model, self.devices, self.settings.batch_size, self.splits.input_type)


class FittedModel(NamedTuple):
    """The result of `fit`.

    Attributes:
      val: the rows of `val_logits`. A linear probe has out-of-fold logits for all its rows.
      familiarity: what flags inputs unlike the training data.
    """

    model: Classifier
    weights: Weights
    snapshot: Snapshot
    val: Split
    val_logits: np.ndarray
    test_logits: np.ndarray
    familiarity: Familiarity
