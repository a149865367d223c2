"""The training loop: each epoch trains, validates, and updates the regulariser's strength on the devices."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree

from adacal_jax import averaging, methods
from adacal_jax._io.files import jsonable
from adacal_jax.data.batches import Order, batch_source
from adacal_jax.data.images.augment import AUGMENTATIONS, standardize
from adacal_jax.devices import to_host
from adacal_jax.errors import UserError
from adacal_jax.training.dispatch import Dispatcher
from adacal_jax.training.end_epoch import make_end_epoch
from adacal_jax.training.history import Epoch
from adacal_jax.training.setup import Setup, seed_keys
from adacal_jax.training.state import Average, Snapshot, TrainState, Weights, first_state
from adacal_jax.training.step import make_train_step

_ACCELERATOR_STEPS = 32  # The default number of train steps in one call to a GPU or TPU.
_BATCH_NORM_EXAMPLES = 1024  # How many examples batch norm's statistics are recomputed on.


def _controller_plan(setup: Setup) -> methods.Plan:
    """Collects the facts about this run from which a method builds the controller of its strength."""
    settings = setup.settings
    return methods.Plan(
        learning_rates=tuple(setup.learning_rates.mean(axis=1).tolist()),  # The mean over each epoch's steps.
        steps_per_epoch=setup.learning_rates.shape[1],
        adapt_rate=settings.adapt_rate,
        adapt_start=settings.adapt_start,
        class_signal=settings.class_signal,
        top_r=settings.top_r,
        threshold=settings.threshold,
        averaged=settings.optimizer.average,
        weights=setup.splits.val.annotations.weights,
    )


class Trainer:
    """Compiles a run's steps, and runs its epochs. It never reads the test split."""

    def __init__(self, setup: Setup):
        settings, splits, devices = setup.settings, setup.splits, setup.devices
        regularizer, self._setup = settings.method.regularizer, setup

        # 1. The train step. A random crop shifts the image, so skip it if the regulariser does that already.
        skip_crop = settings.augment == "crop_flip" and regularizer.shifts_images
        augment = AUGMENTATIONS["flip" if skip_crop else settings.augment]
        step = make_train_step(setup.model, regularizer, setup.optimizer, augment, devices.shard)
        self.dispatcher = Dispatcher(step, devices)

        # 2. The training batches, in chunks: one device call runs a step on each batch of a chunk.
        lengths = splits.input_type.lengths(splits.train.x)  # None, except for texts.
        # An accelerator runs many steps per call, if the batches are in memory and have one shape.
        can_chunk = devices.platform != "cpu" and isinstance(splits.train.x, np.ndarray) and lengths is None
        steps_per_dispatch = settings.steps_per_dispatch or (_ACCELERATOR_STEPS if can_chunk else 1)
        batch_order = Order(
            key=seed_keys(settings.seed).order,
            examples=len(splits.train.y),
            batch_size=settings.batch_size,
            # At most one epoch. The learning rates are `[epochs, steps per epoch]`.
            steps_per_chunk=min(steps_per_dispatch, setup.learning_rates.shape[1]),
            lengths=lengths,
        )
        self.batches = batch_source(splits.train, batch_order, devices)

        # 3. Validation. Its batches stay on the devices, unless they are streamed from disk.
        self.predictor = setup.predictor("logits")
        is_in_memory = isinstance(splits.val.x, np.ndarray)
        self._val_batches = list(self.predictor.batches(splits.val.x)) if is_in_memory else None
        # After each epoch, the controller updates the regulariser's strength from the validation logits.
        validation_signal, self._controller = settings.method.control(_controller_plan(setup))
        end_epoch = make_end_epoch(validation_signal, self._controller, splits.val, settings.num_bins)
        # It gets the logits of each validation batch, and the indices that put their rows in order.
        self._end_epoch = devices.jit(
            lambda state, logits, row_order: end_epoch(state, jnp.concatenate(logits)[row_order])
        )

        # 4. The functions that recompute batch norm's statistics for the moving average of the weights.
        self._jitted_batch_stats = devices.jit(self._batch_stats)
        self._jitted_mean = devices.jit(averaging.mean_of)

    def first_snapshot(self) -> Snapshot:
        """Returns the state before the first step, with an empty history."""
        setup, settings = self._setup, self._setup.settings
        strength = settings.method.regularizer.init(settings.strength, setup.model.num_classes)
        controller = self._controller.init(strength)
        state = first_state(
            setup.weights,
            key=seed_keys(settings.seed).steps,
            optimizer=setup.optimizer,
            strength=strength,
            controller=controller,
            averaged=settings.optimizer.average,
        )
        last_wrong = np.zeros(len(setup.splits.train.y), np.int32) if settings.learned_epochs else None
        return Snapshot(state, [], last_wrong)

    def _batch_stats(self, weights: Weights, stacked: jax.Array, index: jax.Array) -> ArrayTree:
        """Returns each batch-norm layer's mean and variance on the single batch `stacked[index]`."""

        def forward(batch_stats: ArrayTree, inputs: jax.Array) -> ArrayTree:
            variables = {"params": weights.params, "batch_stats": batch_stats}
            _, mutated = self._setup.model.apply(
                variables, inputs, train=True, rngs={"dropout": jax.random.key(0)}, mutable=["batch_stats"]
            )
            return mutated["batch_stats"]

        inputs = standardize(stacked[index], weights.statistics)  # By the training inputs' mean and std.
        # `forward` blends the batch's statistics into the running ones. This recovers the batch's own.
        return averaging.of_one_batch(forward, weights.batch_stats, inputs)

    def _refresh_averaged_weights(self, state: TrainState, epoch: int) -> TrainState:
        """Recomputes batch norm's statistics for `state.average`, the EMA of the weights, if there is one.

        At the end of a linear schedule, it replaces the EMA with the final weights instead.
        """
        settings = self._setup.settings
        if state.average and epoch == settings.epochs and settings.optimizer.schedule == "linear":
            # The learning rate is now zero, so the weights have settled, and their average only lags.
            return dataclasses.replace(state, average=Average(state.params, state.batch_stats))
        if state.average is None or not jax.tree.leaves(state.batch_stats):
            return state
        # The running statistics fit the latest weights, not their average. Measure them on a few batches.
        weights = Weights(
            params=state.average.params, batch_stats=state.batch_stats, statistics=state.statistics
        )
        # A chunk stacks the inputs of several steps as `[steps, B, ...]`, so a batch is `stacked[step]`.
        batches = (
            (chunk.batches.inputs, step) for chunk in self.batches.epoch(epoch) for step in range(chunk.steps)
        )
        first_batches = itertools.islice(batches, math.ceil(_BATCH_NORM_EXAMPLES / settings.batch_size))
        batch_stats = self._jitted_mean(
            [self._jitted_batch_stats(weights, stacked, step) for stacked, step in first_batches]
        )
        return dataclasses.replace(state, average=state.average._replace(batch_stats=batch_stats))

    def epochs(
        self, snapshot: Snapshot, on_steps: Callable[[int], None] = lambda steps: None
    ) -> Iterator[Snapshot]:
        """Trains from `snapshot` to the last epoch, and yields a new one after each."""
        settings, splits, devices = self._setup.settings, self._setup.splits, self._setup.devices
        copy = devices.jit(lambda state: jax.tree.map(jnp.copy, state))
        state, history, last_wrong = devices.put(snapshot.state), snapshot.history, snapshot.last_wrong
        for epoch in range(len(history) + 1, settings.epochs + 1):
            started = time.monotonic()
            # The train step donates its input buffers, so copy the state to keep the last snapshot valid.
            state, loss = self.dispatcher.run(copy(state), self.batches.epoch(epoch), on_steps)
            state = self._refresh_averaged_weights(state, epoch)
            strength = state.strength if settings.method.has_strength else None  # As used in this epoch.
            val_batches = self._val_batches or self.predictor.batches(splits.val.x)
            # Update the strength, and compute the validation metrics. `queued` starts the forward passes, and
            # returns each batch's logits and the indices that put their rows in order.
            state, metrics = self._end_epoch(state, *self.predictor.queued(state.weights, val_batches))
            loss, strength, metrics = to_host((loss, strength, metrics))
            if not np.isfinite([loss, metrics["nll"]]).all():
                raise UserError(
                    f"The loss became NaN or infinite in epoch {epoch}. Earlier checkpoints are kept. Lower "
                    "learning_rate, or set clip_norm."
                )
            if last_wrong is not None:  # Track the last epoch in which each training row was misclassified.
                is_correct = self.predictor(state.weights, splits.train.x).argmax(1) == splits.train.y
                last_wrong = np.where(is_correct, last_wrong, epoch)
            record = Epoch(
                epoch=epoch,
                strength=strength,
                train_loss=float(loss),
                val=metrics,
                seconds=time.monotonic() - started,
            )
            history = [*history, jsonable(record)]
            yield Snapshot(state, history, last_wrong)
