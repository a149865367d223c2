"""Training with a frozen backbone: its features are computed once, and only the head is trained."""

import dataclasses

import flax.linen as nn
import jax
import numpy as np

from adacal_jax.data.dataset import Splits
from adacal_jax.data.splitting import finished
from adacal_jax.devices import Devices
from adacal_jax.inputs.array import Array
from adacal_jax.models import Classifier
from adacal_jax.models.backbones import Features
from adacal_jax.training.predictor import Predictor
from adacal_jax.training.state import Weights


class Extractor(nn.Module):
    """A `Classifier` without its head, which takes the same weights."""

    backbone: nn.Module

    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        return self.backbone(x, train=False).reshape(x.shape[0], -1).astype(np.float32)


def head_on_features(
    model: Classifier, weights: Weights, splits: Splits, devices: Devices, batch_size: int
) -> tuple[Classifier, Weights, Splits]:
    """Computes the features of every split. Returns the head as a model, its weights, and those features."""
    predictor = Predictor(Extractor(model.backbone), devices, batch_size)
    placed = devices.put(weights)
    parts = {name: getattr(splits, name) for name in ("train", "val", "test")}
    parts = {name: split._replace(x=predictor.logits(placed, split.x)) for name, split in parts.items()}
    features = dataclasses.replace(
        finished(parts, splits.class_names, Array(parts["train"].x.shape[1:], "float32"), standardize=True),
        fingerprint=splits.fingerprint,
    )
    # All features share one scale, so that a rarely active feature is not amplified.
    features.statistics["std"][:] = np.sqrt(np.mean(parts["train"].x.var(0))) or 1
    return (
        Classifier(Features(), model.num_classes),
        Weights({"head": weights.params["head"]}, {}, features.statistics),
        features,
    )


def with_head(frozen: Weights, trained: Weights) -> Weights:
    """Puts a trained head on the frozen network, folding the features' standardisation into the head."""
    head, statistics = trained.params["head"], trained.statistics
    kernel = head["kernel"] / statistics["std"][:, None]
    bias = head["bias"] - statistics["mean"] @ kernel
    return frozen._replace(params={**frozen.params, "head": {"kernel": kernel, "bias": bias}})
