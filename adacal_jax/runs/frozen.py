"""A frozen backbone: its features are computed once, and the last layer trains on them as on a table."""

import dataclasses
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np

from adacal_jax._io.arrays import stored_arrays
from adacal_jax._io.errors import UserError
from adacal_jax._io.files import atomic
from adacal_jax.data.dataset import Splits
from adacal_jax.data.splitting import finished
from adacal_jax.devices import Devices
from adacal_jax.inputs.array import Array
from adacal_jax.models import Classifier
from adacal_jax.models.backbones import Features
from adacal_jax.run_format import checkpoint
from adacal_jax.training.predictor import Predictor
from adacal_jax.training.state import Weights


class Extractor(nn.Module):
    """A `Classifier` without its head, which takes the same weights."""

    backbone: nn.Module

    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        return self.backbone(x, train=False).reshape(x.shape[0], -1).astype(np.float32)


def on_features(
    model: Classifier, weights: Weights, splits: Splits, devices: Devices, batch_size: int
) -> tuple[Classifier, Weights, Splits]:
    predictor = Predictor(Extractor(model.backbone), devices, batch_size)
    placed = devices.put(weights)
    parts = {name: getattr(splits, name) for name in ("train", "val", "test")}
    parts = {name: split._replace(x=predictor.logits(placed, split.x)) for name, split in parts.items()}
    features = dataclasses.replace(
        finished(parts, splits.class_names, Array(parts["train"].x.shape[1:], "float32"), standardize=True),
        fingerprint=splits.fingerprint,
    )
    # One scale: a rare feature stays small.
    features.statistics["std"][:] = np.sqrt(np.mean(parts["train"].x.var(0))) or 1
    return (
        Classifier(Features(), model.num_classes),
        Weights({"head": weights.params["head"]}, {}, features.statistics),
        features,
    )


def save_frozen(path: Path, weights: Weights) -> None:
    with atomic(path) as file:
        np.savez(file, **checkpoint.flatten(jax.device_get(weights)))  # type: ignore[arg-type]


def read_frozen(path: Path) -> checkpoint.Arrays:
    if not path.is_file():
        raise UserError(f"{path} is missing, and holds this run's frozen backbone. Restore it from a copy.")
    return {name: stored.read() for name, stored in stored_arrays(path).items()}


def joined(frozen: checkpoint.Arrays, trained: Weights) -> checkpoint.Arrays:
    """The whole network's weights. The standardisation of the features is folded into the head."""
    head, statistics = trained.params["head"], trained.statistics
    kernel = head["kernel"] / statistics["std"][:, None]
    return frozen | {
        "state:params:head:kernel": kernel,
        "state:params:head:bias": head["bias"] - statistics["mean"] @ kernel,
    }
