"""Logits for any number of examples."""

from collections.abc import Iterable, Iterator

import flax.linen as nn
import jax
import numpy as np

from adacal_jax.data.augment import standardize
from adacal_jax.devices import Devices, to_host
from adacal_jax.inputs.streamed import Inputs, in_batches
from adacal_jax.training.state import Weights


def forward(model: nn.Module, weights: Weights, inputs: jax.Array) -> jax.Array:
    variables = {"params": weights.params, "batch_stats": weights.batch_stats}
    return model.apply(variables, standardize(inputs, weights.statistics), train=False)  # type: ignore[return-value]


class Predictor:
    """Predicts in batches of one size, and so compiles once. The last batch is padded."""

    def __init__(self, model: nn.Module, devices: Devices, batch_size: int):
        self._devices = devices
        self._forward = devices.jit(lambda weights, inputs: forward(model, weights, inputs))
        self._size = -(-batch_size // devices.mesh.size) * devices.mesh.size

    def batches(self, x: Inputs) -> Iterator[jax.Array]:
        for batch in in_batches(x, self._size):
            yield self._devices.put(batch[np.minimum(np.arange(self._size), len(batch) - 1)], sliced=True)

    def logits_of_batches(self, weights: Weights, batches: Iterable[jax.Array], count: int) -> np.ndarray:
        return np.concatenate(to_host([self._forward(weights, batch) for batch in batches]))[:count]

    def logits(self, weights: Weights, x: Inputs) -> np.ndarray:
        return self.logits_of_batches(weights, self.batches(x), len(x))
