"""One run's compiled functions and placed data, and the three things that an epoch does with them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adacal_jax.data.augment import standardize
from adacal_jax.data.dataset import Splits
from adacal_jax.errors import UserError
from adacal_jax.methods import Method, Plan
from adacal_jax.models import Classifier
from adacal_jax.training.sharding import Devices, to_host
from adacal_jax.training.state import Recipe, TrainState
from adacal_jax.training.steps import Feed, Predictor, make_dispatch, make_train_step


class Trainer:
    """Trains, predicts and steers. Of the splits it keeps training and validation, never test."""

    def __init__(
        self,
        model: Classifier,
        method: Method,
        recipe: Recipe,
        plan: Plan,
        splits: Splits,
        devices: Devices,
        seed: int,
        steps_per_dispatch: int = 1,
    ):
        self.model, self.method, self.recipe, self.devices = model, method, recipe, devices
        self.train, self.val, self._statistics = splits.train, splits.val, splits.statistics
        self._init_key, self._order_key, step_key = jax.random.split(jax.random.key(seed), 3)
        self._signal, self._controller = method.control(plan)
        self._chunk = min(steps_per_dispatch, recipe.steps_per_epoch)
        step = make_train_step(model, method.regularizer, recipe, devices)
        self._dispatch = make_dispatch(step, devices, fused=self._chunk > 1)
        self.predictor = Predictor(model, devices, recipe.batch_size)

        devices.check_fits(self.train.x.nbytes + self.val.x.nbytes)
        self._inputs, self._labels = devices.put((self.train.x, self.train.y))
        self._step_key = devices.put(jax.random.key_data(step_key))
        self._val_batches = list(self.predictor.batches(self.val.x))

    def blank_state(self, strength: float | None) -> TrainState:
        """The state before the first step."""

        def variables(key: jax.Array, x: jax.Array, statistics: dict) -> Any:
            return self.model.init({"params": key, "dropout": key}, standardize(x, statistics), train=False)

        made = jax.jit(variables)(self._init_key, self.train.x[:2], self._statistics)
        if extra := made.keys() - {"params", "batch_stats", "intermediates"}:
            raise UserError(f"A backbone may keep params and batch_stats, but this one has {sorted(extra)}.")
        first = self.method.regularizer.init(strength, self.model.num_classes)
        return TrainState(
            step=np.zeros((), np.int32),
            params=made["params"],
            batch_stats=made.get("batch_stats", {}),
            momentum=jax.tree.map(lambda param: np.zeros(param.shape, param.dtype), made["params"]),
            statistics=self._statistics,
            strength=first,
            controller=self._controller.init(first),
            epoch_loss=np.zeros((), np.float32),
        )

    def init(self, strength: float | None) -> TrainState:
        """`blank_state` on the host, with no Python number left in it that would retrace the step."""
        return jax.tree.map(lambda leaf: np.asarray(leaf, jnp.result_type(leaf)), self.blank_state(strength))

    def feed(self, epoch: int) -> Feed:
        """An epoch's input. Its short last batch is never reached, and is another one each epoch."""
        order = jax.random.permutation(jax.random.fold_in(self._order_key, epoch), len(self.train.y))
        return Feed(self._inputs, self._labels, self.devices.put(order), self._step_key)

    def run_epoch(self, state: TrainState, feed: Feed, on_steps: Callable[[int], Any] = int) -> TrainState:
        """Queues an epoch's steps. Nothing is read back from the device."""
        for done in range(0, self.recipe.steps_per_epoch, self._chunk):
            count = min(self._chunk, self.recipe.steps_per_epoch - done)
            state = self._dispatch(state, feed, np.int32(count))
            on_steps(count)
        return state

    def val_logits(self, state: TrainState) -> np.ndarray:
        return self.predictor.logits(state, self._val_batches, len(self.val.y))

    def logits(self, state: TrainState, x: np.ndarray) -> np.ndarray:
        return self.predictor.logits(state, self.predictor.batches(x), len(x))

    def steer(self, state: TrainState, val_logits: np.ndarray) -> TrainState:
        """Moves the strength by what validation shows."""
        before = to_host((state.strength, state.controller))
        after = self._controller.update(
            self._signal(jnp.asarray(val_logits), jnp.asarray(self.val.y)), before[1], before[0]
        )
        if jax.tree.map(np.shape, tuple(after)) != jax.tree.map(np.shape, before):
            raise UserError(
                f"The controller of {self.method.name} changed the shape of its strength or state."
            )
        strength, controller = self.devices.put(
            jax.tree.map(lambda a, b: np.asarray(a, b.dtype), tuple(after), before)
        )
        return dataclasses.replace(state, strength=strength, controller=controller)
