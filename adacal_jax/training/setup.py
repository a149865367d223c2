"""What a fit starts from, and what it returns."""

from typing import NamedTuple

import jax
import numpy as np
import optax

from adacal_jax.data.dataset import Split, Splits
from adacal_jax.data.images.encoder import Images
from adacal_jax.data.images.streamed import Streamed
from adacal_jax.devices import Devices
from adacal_jax.models import Classifier
from adacal_jax.models.network import Network, load_variables
from adacal_jax.training.familiarity import Familiarity
from adacal_jax.training.optimizer import build_optimizer, clipped, measure_optimizer
from adacal_jax.training.predictor import Predictor, forward
from adacal_jax.training.schedule import learning_rates
from adacal_jax.training.settings import TrainingSettings
from adacal_jax.training.state import Snapshot, Weights, first_weights


class Setup(NamedTuple):
    """Everything that `fit` starts from.

    Attributes:
      weights: the initial weights.
      learning_rates: `[epochs, steps]` learning rates.
      optimizer_signature: numbers that identify a user's own optimiser, or None for a built-in one.
    """

    settings: TrainingSettings
    splits: Splits
    devices: Devices
    model: Classifier
    weights: Weights
    optimizer: optax.GradientTransformation
    learning_rates: np.ndarray
    optimizer_signature: list[float] | None = None

    def predictor(self, output: str) -> Predictor:
        """Returns a batched predictor of `output`, which is "logits" or "features"."""

        def function(weights: Weights, inputs: jax.Array) -> jax.Array:
            flip_tta = self.settings.flip_tta and output == "logits"
            return getattr(forward(self.model, weights, inputs, flip_tta), output)

        return Predictor(function, self.devices, self.settings.batch_size, self.splits.input_type)


class Keys(NamedTuple):
    weights: jax.Array
    order: jax.Array
    steps: jax.Array


def seed_keys(seed: int) -> Keys:
    """Returns the random keys for the initial weights, the batch order and the training steps."""
    return Keys(*jax.random.split(jax.random.key(seed), 3))


def _initial_weights(model: Classifier, network: Network, splits: Splits, key: jax.Array) -> Weights:
    """Initialises `model`, a backbone and a head, then loads any backbone weights that `network` holds.

    The result also has the fixed arrays that preprocess an input: the mean and std that standardise it, or a
    pretrained text model's word embeddings.
    """
    preprocessing = splits.statistics  # By default, the training data's mean and std.
    if network.card is not None and isinstance(splits.input_type, Images):  # A pretrained image model.
        # Its model card's mean and std are for pixels from 0 to 1. Scale them to the data's range.
        white = splits.input_type.white_level(splits.train.x)  # 1 or 255.
        preprocessing = {
            name: white * np.array(getattr(network.card, name), np.float32) for name in ("mean", "std")
        }
    if network.variables is not None and "statistics" in network.variables:
        # A pretrained text model keeps its word embeddings under this key, in place of a mean and std.
        preprocessing = network.variables["statistics"]  # type: ignore[assignment]
    example_batch = splits.train.x[:2]
    weights = first_weights(
        model,
        key,
        example_batch.loaded() if isinstance(example_batch, Streamed) else example_batch,
        preprocessing,
    )
    if network.variables is None:
        return weights
    collections = {"params": weights.params, "batch_stats": weights.batch_stats}
    for name, initialised in collections.items():
        if "backbone" in initialised:
            backbone = load_variables(initialised["backbone"], network.variables.get(name, {}), name)
            collections[name] = {**initialised, "backbone": backbone}
    return weights._replace(**collections)


def set_up(
    settings: TrainingSettings,
    splits: Splits,
    network: Network,
    devices: Devices,
    own_optimizer: optax.GradientTransformation | None = None,
) -> Setup:
    """Initialises the model and builds the optimiser. `own_optimizer` replaces the one in `settings`."""
    model = Classifier(network.backbone, len(splits.class_names))
    weights = _initial_weights(model, network, splits, seed_keys(settings.seed).weights)
    chosen = settings.optimizer
    # The steps in an epoch. A linear probe takes no optimiser steps, so its 1 is a placeholder.
    steps = 1 if settings.method.probe else len(splits.train.y) // settings.batch_size
    if own_optimizer is None:
        rates = learning_rates(
            chosen.schedule, chosen.learning_rate, settings.epochs, steps, chosen.warmup_epochs
        )
        optimizer = build_optimizer(chosen.name, rates, chosen.weight_decay, chosen.clip_norm)
        return Setup(settings, splits, devices, model, weights, optimizer, rates)
    # optax hides an optimiser's settings, so run it on dummy gradients for the trained parameters. That gives
    # its learning rates, and a fingerprint that tells it from other optimisers.
    params = {"head": weights.params["head"]} if settings.freeze else weights.params
    rates, fingerprint = measure_optimizer(own_optimizer, params, settings.epochs, steps)
    optimizer = clipped([own_optimizer], chosen.clip_norm)
    return Setup(settings, splits, devices, model, weights, optimizer, rates, optimizer_signature=fingerprint)


class FittedModel(NamedTuple):
    """The result of `fit`.

    Attributes:
      snapshot: the last epoch's. With `freeze`, its state has only the head.
      val: the rows of `val_logits`. A linear probe has out-of-fold logits for all its rows.
      familiarity: what flags inputs unlike the training data.
    """

    snapshot: Snapshot
    val: Split
    val_logits: np.ndarray
    test_logits: np.ndarray
    test_features: np.ndarray
    familiarity: Familiarity
