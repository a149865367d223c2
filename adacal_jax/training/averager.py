"""Batch-norm statistics for the EMA of the weights."""

import dataclasses
import itertools

import jax
from chex import ArrayTree

from adacal_jax import averaging
from adacal_jax.data.augment import standardize
from adacal_jax.data.batches import BatchSource
from adacal_jax.devices import Devices, to_host
from adacal_jax.models import Classifier
from adacal_jax.training.state import TrainState, Weights

_EXAMPLES = 1024


class Averager:
    """Recomputes the EMA model's batch-norm statistics after each epoch, on about 1,024 training examples.

    The statistics collected in training do not fit it: they come from the latest weights and from mixed
    inputs.
    """

    def __init__(self, model: Classifier, batches: BatchSource, batch_size: int, devices: Devices):
        def measure(weights: Weights, stacked: jax.Array, index: jax.Array) -> ArrayTree:
            def forward(batch_stats: ArrayTree, inputs: jax.Array) -> ArrayTree:
                variables = {"params": weights.params, "batch_stats": batch_stats}
                rngs = {"dropout": jax.random.key(0)}
                return model.apply(variables, inputs, train=True, rngs=rngs, mutable=["batch_stats"])[1][
                    "batch_stats"
                ]

            return averaging.of_one_batch(
                forward, weights.batch_stats, standardize(stacked[index], weights.statistics)
            )

        self._batches, self._count, self._devices = batches, -(-_EXAMPLES // batch_size), devices
        self._measure = devices.jit(measure)

    def refreshed(self, state: TrainState, epoch: int) -> TrainState:
        """Returns `state` with new statistics for its EMA, or unchanged if it has no EMA or no batch norm."""
        if state.average is None or not jax.tree.leaves(state.batch_stats):
            return state
        steps = (
            (chunk.batches.inputs, index)
            for chunk in self._batches.epoch(epoch)
            for index in range(chunk.steps)
        )
        weights = state.weights._replace(batch_stats=state.batch_stats)
        per_batch = [
            self._measure(weights, inputs, index) for inputs, index in itertools.islice(steps, self._count)
        ]
        batch_stats = self._devices.put(averaging.mean_of(to_host(per_batch)))
        return dataclasses.replace(state, average=state.average._replace(batch_stats=batch_stats))
