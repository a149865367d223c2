"""The network's forward pass for prediction, and running it on any number of examples."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adacal_jax.data.images.augment import standardize
from adacal_jax.data.images.streamed import Inputs, in_batches
from adacal_jax.data.input_type import InputType
from adacal_jax.data.text.lengths import inference_batches
from adacal_jax.devices import Devices, to_host
from adacal_jax.models import Classifier
from adacal_jax.training.state import Weights

_MAX_BATCH = 128  # For each device.
Batch = tuple[np.ndarray, jax.Array]  # The indices of some rows, and their inputs on the devices.


class Outputs(NamedTuple):
    """`[N, K]` logits, and the `[N, D]` features that the last layer read."""

    logits: Any
    features: Any


def forward(model: Classifier, weights: Weights, inputs: jax.Array, flip_tta: bool = False) -> Outputs:
    """Runs the network on raw inputs. `flip_tta` averages the logits of each image and its mirror image."""
    if flip_tta:
        # One batch of 2N images, each followed by its mirror image. The features are the original's.
        interleaved = jnp.stack([inputs, inputs[:, :, ::-1]], axis=1).reshape(-1, *inputs.shape[1:])
        paired = jax.tree.map(
            lambda output: output.reshape(-1, 2, output.shape[1]), forward(model, weights, interleaved)
        )
        return Outputs(logits=paired.logits.mean(1), features=paired.features[:, 0])
    captured = []  # The model returns only logits, so a hook captures the features.

    def capture(features: jax.Array) -> jax.Array:
        captured.append(features)
        return features

    variables = {"params": weights.params, "batch_stats": weights.batch_stats}
    logits = model.apply(variables, standardize(inputs, weights.statistics), train=False, on_features=capture)
    return Outputs(logits, features=captured[0])


def ensemble_logits(members: Sequence[Any]) -> Any:
    """Returns the log of the members' mean probabilities. A single member's logits stay as they are."""
    if len(members) == 1:
        return members[0]
    return jax.nn.logsumexp(jax.nn.log_softmax(jnp.stack(members)), axis=0) - math.log(len(members))


class Predictor:
    """Applies `function(weights, inputs)` in batches of a few shapes, each of which is compiled once."""

    def __init__(self, function: Callable, devices: Devices, batch_size: int, input_type: InputType):
        self._on_batch = devices.jit(function)
        self._devices, self._input_type = devices, input_type
        rows_per_device = min(math.ceil(batch_size / devices.mesh.size), _MAX_BATCH)
        self._batch_size = rows_per_device * devices.mesh.size

    def _padded(self, rows: np.ndarray, inputs: np.ndarray, size: int) -> Batch:
        """Pads a batch to `size` rows by repeating its last row, and shards it across the devices."""
        picked = np.minimum(np.arange(size), len(rows) - 1)
        return rows[picked], self._devices.put(inputs[picked], sliced=True)

    def batches(self, x: Inputs) -> Iterator[Batch]:
        """Yields each batch's row indices in `x`, and its inputs, padded and on the devices."""
        if (lengths := self._input_type.lengths(x)) is not None:  # Texts are batched by their length.
            for rows, size, length in inference_batches(lengths, self._devices.mesh.size):
                yield self._padded(rows, np.asarray(x)[rows, :length], size)
            return
        # A single row is padded only to one row for each device, not to a whole batch.
        size = self._batch_size if len(x) > 1 else self._devices.mesh.size
        for start, batch in zip(range(0, len(x), size), in_batches(x, size), strict=True):
            yield self._padded(start + np.arange(len(batch)), batch, size)

    def queued(self, weights: object, batches: Iterable[Batch]) -> tuple[list, np.ndarray]:
        """Queues the function on every batch, without waiting for the devices.

        Returns:
          Each batch's result, and indices `order`: `concatenate(results)[order]` drops the padding, and puts
          the rows in their original order.
        """
        results, rows = [], []
        for batch_rows, inputs in batches:
            results.append(self._on_batch(weights, inputs))
            rows.append(batch_rows)
        # A batch is padded by repeating its last row, so take the position where each row first appears:
        # the rows [2, 0, 1, 1] give the order [1, 2, 0].
        _, order = np.unique(np.concatenate(rows), return_index=True)
        return results, order

    def __call__(self, weights: object, x: Inputs) -> Any:
        """Returns the function's result for all rows, as NumPy arrays."""
        results, order = self.queued(weights, self.batches(x))
        return jax.tree.map(lambda *by_batch: np.concatenate(by_batch)[order], *to_host(results))
