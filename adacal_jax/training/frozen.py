"""Training with a frozen backbone: its features are computed once, and only the head is trained."""

import dataclasses
import functools
import math

import numpy as np

from adacal_jax.data.array_encoder import Array as ArrayInput
from adacal_jax.data.images.streamed import Inputs
from adacal_jax.data.splitting import build_splits
from adacal_jax.models import Classifier
from adacal_jax.models.backbones import Features
from adacal_jax.training.callbacks import Callbacks
from adacal_jax.training.setup import Setup
from adacal_jax.training.state import Weights

_MIN_BLOCK_ROWS, _BLOCK_VALUES = 256, 1 << 20


class FrozenFeatures:
    """Computes a frozen backbone's features in blocks, which the callbacks may keep."""

    def __init__(self, setup: Setup, weights: Weights, callbacks: Callbacks):
        self._predictor = setup.predictor("features")
        self._weights, self._callbacks = setup.devices.put(weights), callbacks

    def extract(self, x: Inputs, name: str) -> np.ndarray:
        """Returns the `[N, D]` features of `x`. `name` is their split's, for the cache and progress."""
        # A block is the unit of caching: about `_BLOCK_VALUES` input values, but never very few rows.
        block_rows = max(_MIN_BLOCK_ROWS, _BLOCK_VALUES // math.prod(x.shape[1:]))
        blocks = []
        for start in range(0, len(x), block_rows):
            compute = functools.partial(self._predictor, self._weights, x[start : start + block_rows])
            # `features` returns the block that is cached under this name, or else calls `compute`.
            blocks.append(self._callbacks.features(f"{name}_{start}_{block_rows}", compute))
            self._callbacks.on_progress(
                f"Features of {min(start + block_rows, len(x)):,} of {len(x):,} {name} rows"
            )
        return np.concatenate(blocks)


def head_on_features(setup: Setup, callbacks: Callbacks) -> Setup:
    """Returns a setup whose model is the head alone, and whose splits hold the backbone's features."""
    splits, extractor = setup.splits, FrozenFeatures(setup, setup.weights, callbacks)
    raw = {"train": splits.train, "val": splits.val, "test": splits.test}
    features = {name: split._replace(x=extractor.extract(split.x, name)) for name, split in raw.items()}
    train_features = np.asarray(features["train"].x)
    feature_splits = dataclasses.replace(
        build_splits(
            features,
            splits.class_names,
            input_type=ArrayInput(train_features.shape[1:], "float32"),
            standardize=True,
        ),
        fingerprint=splits.fingerprint,  # Keep the hash of the raw data, not of its features.
    )
    # All features share one std (1 if they are all constant), so that a rarely active one is not amplified.
    feature_splits.statistics["std"][:] = np.sqrt(np.mean(train_features.var(0))) or 1
    return setup._replace(
        model=Classifier(Features(), setup.model.num_classes),  # `Features` is the identity backbone.
        weights=Weights(
            params={"head": setup.weights.params["head"]},
            batch_stats={},
            statistics=feature_splits.statistics,
        ),
        splits=feature_splits,
    )


def with_head(frozen: Weights, trained: Weights) -> Weights:
    """Puts a trained head on the frozen network, folding the features' standardisation into the head."""
    head, statistics = trained.params["head"], trained.statistics
    # ((x - mean) / std) @ W + b = x @ (W / std) + (b - mean @ (W / std))
    kernel = head["kernel"] / statistics["std"][:, None]
    bias = head["bias"] - statistics["mean"] @ kernel
    return frozen._replace(params={**frozen.params, "head": {"kernel": kernel, "bias": bias}})
