"""Logits for any number of examples."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np

from adacal_jax.data.augment import standardize
from adacal_jax.devices import Devices, to_host
from adacal_jax.inputs.input_type import InputType
from adacal_jax.inputs.lengths import inference_batches
from adacal_jax.inputs.streamed import Inputs, in_batches
from adacal_jax.training.state import Weights


class Batch(NamedTuple):
    """Inputs on the devices, and the rows that they came from. Any further inputs are padding."""

    rows: np.ndarray
    inputs: jax.Array


def forward(model: nn.Module, weights: Weights, inputs: jax.Array) -> jax.Array:
    variables = {"params": weights.params, "batch_stats": weights.batch_stats}
    return model.apply(variables, standardize(inputs, weights.statistics), train=False)  # type: ignore[return-value]


class Predictor:
    """Predicts in batches of one size, and so compiles once. Texts are batched by length, in a few shapes."""

    def __init__(self, model: nn.Module, devices: Devices, batch_size: int, input_type: InputType):
        self._devices, self._input_type = devices, input_type
        self._forward = devices.jit(lambda weights, inputs: forward(model, weights, inputs))
        self._size = -(-batch_size // devices.mesh.size) * devices.mesh.size

    def _padded(self, batch: np.ndarray, size: int) -> jax.Array:
        return self._devices.put(batch[np.minimum(np.arange(size), len(batch) - 1)], sliced=True)

    def batches(self, x: Inputs) -> Iterator[Batch]:
        if (lengths := self._input_type.lengths(x)) is not None:
            for rows, size, length in inference_batches(lengths, self._devices.mesh.size):
                yield Batch(rows, self._padded(np.asarray(x)[rows, :length], size))
            return
        for start, batch in zip(range(0, len(x), self._size), in_batches(x, self._size), strict=True):
            yield Batch(start + np.arange(len(batch)), self._padded(batch, self._size))

    def logits_of_batches(self, weights: Weights, batches: Iterable[Batch]) -> np.ndarray:
        """Returns the model's outputs, in the order of the rows."""
        rows, outputs = zip(*((x.rows, self._forward(weights, x.inputs)) for x in batches), strict=True)
        kept = [output[: len(part)] for part, output in zip(rows, to_host(outputs), strict=True)]
        return np.concatenate(kept)[np.argsort(np.concatenate(rows))]

    def logits(self, weights: Weights, x: Inputs) -> np.ndarray:
        return self.logits_of_batches(weights, self.batches(x))
