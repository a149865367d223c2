"""The steps between two epochs: predict and score the validation split, then update the strength."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from adacal_jax._io.errors import UserError
from adacal_jax.data.dataset import Split
from adacal_jax.devices import Devices, to_host
from adacal_jax.methods import Method, Plan
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.metrics.offline.summary import epoch_metrics
from adacal_jax.training.predictor import Predictor
from adacal_jax.training.state import TrainState, Weights


class Validation:
    """The validation split, which stays on the devices unless it is streamed."""

    def __init__(self, split: Split, predictor: Predictor, num_bins: int):
        self.labels, self._split, self._predictor, self._num_bins = split.y, split, predictor, num_bins
        self._batches = list(predictor.batches(split.x)) if isinstance(split.x, np.ndarray) else None

    def logits(self, weights: Weights) -> np.ndarray:
        return self._predictor.logits_of_batches(
            weights, self._batches or self._predictor.batches(self._split.x)
        )

    def metrics(self, logits: np.ndarray) -> dict[str, float]:
        notes = self._split.notes
        return epoch_metrics(Rows(logits, self.labels, notes.weights, notes.groups), self._num_bins)


class Steerer:
    """A method's signal and controller, for one run."""

    def __init__(self, method: Method, plan: Plan, devices: Devices):
        self.method, self._devices = method, devices
        self._signal, self.controller = method.control(plan)

    def steer(self, state: TrainState, logits: np.ndarray, labels: np.ndarray) -> TrainState:
        """Returns the state with the next epoch's strength, given the validation logits and labels."""
        before = strength, controller = to_host((state.strength, state.controller))
        signal = self._signal(jnp.asarray(logits), jnp.asarray(labels))
        after = tuple(self.controller.update(signal, controller, strength))
        if jax.tree.map(np.shape, after) != jax.tree.map(np.shape, before):
            raise UserError(
                f"The controller of {self.method.name} changed the shape of its strength or state."
            )
        same_dtypes = jax.tree.map(lambda new, old: np.asarray(new, old.dtype), after, before)
        strength, controller = self._devices.put(same_dtypes)
        return dataclasses.replace(state, strength=strength, controller=controller)
