"""The train step, shared by all methods, optimisers and data sources."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from chex import ArrayTree

from adacal_jax import averaging
from adacal_jax.data.batches import Examples
from adacal_jax.data.images.augment import Augmentation, standardize
from adacal_jax.methods import Batch, Regularizer
from adacal_jax.models import Classifier
from adacal_jax.models.layers import at_hidden_layers
from adacal_jax.training.state import TrainState


class StepInfo(NamedTuple):
    """What a step reports besides the new state: the batch's mean training loss."""

    loss: jax.Array


TrainStep = Callable[[TrainState, Examples], tuple[TrainState, StepInfo]]


def make_train_step(
    model: Classifier,
    regularizer: Regularizer,
    optimizer: optax.GradientTransformation,
    augment: Augmentation,
    shard: Callable[[jax.Array], jax.Array] = lambda inputs: inputs,
) -> TrainStep:
    """Builds the train step: augment, regularise, take an optimiser step, and update the EMA if there is one.

    Args:
      model: the classifier to train.
      regularizer: supplies the loss and the hooks. Its strength is read from `state.strength`.
      optimizer: any optax transformation.
      augment: the augmentation, applied to the raw inputs before they are standardised.
      shard: shards the batch across the devices again, after the regulariser has mixed its examples.

    Returns:
      A pure function `(state, examples) -> (state, info)`, not yet jitted.
    """

    def train_step(state: TrainState, examples: Examples) -> tuple[TrainState, StepInfo]:
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step)
        augment_key, batch_key, features_key, dropout_key = jax.random.split(key, 4)
        # A per-class strength is indexed by label, and any other is unchanged.
        strength = regularizer.for_examples(state.strength, examples.labels)
        inputs = standardize(augment(augment_key, examples.inputs), state.statistics)
        # Labels and weights are `[J, B]`. Each example starts with J = 1 label, and mixing adds more.
        batch = Batch(inputs, labels=examples.labels[None], weights=examples.weights[None])
        batch = regularizer.on_batch(batch_key, batch, strength)

        def objective(params: ArrayTree) -> tuple[jax.Array, ArrayTree]:
            """Returns the batch's mean loss, and batch norm's updated statistics."""
            hidden_key = jax.random.fold_in(features_key, 1)
            # In this context, the backbone's hidden activations pass through `regularizer.on_hidden`.
            with at_hidden_layers(
                hidden_key, lambda key, hidden: regularizer.on_hidden(key, hidden, strength)
            ):
                logits, mutated = model.apply(
                    {"params": params, "batch_stats": state.batch_stats},
                    shard(batch.inputs),
                    train=True,
                    on_features=lambda features: regularizer.on_features(features_key, features, strength),
                    rngs={"dropout": dropout_key},
                    mutable=["batch_stats"],
                )
            # `[J, B]`: a loss for each of the J labels that mixing has given an example.
            losses = jnp.stack([regularizer.loss(logits, target, strength) for target in batch.labels])
            return (batch.weights * losses).sum(0).mean(), mutated["batch_stats"]

        (loss, batch_stats), grads = jax.value_and_grad(objective, has_aux=True)(state.params)
        updates, opt_state = optimizer.update(grads, state.opt_state, state.params)
        params = optax.apply_updates(state.params, updates)
        average = state.average
        if average is not None:
            average = average._replace(params=averaging.update(average.params, params, state.step))
        state = dataclasses.replace(
            state,
            step=state.step + 1,
            params=params,
            batch_stats=batch_stats,
            opt_state=opt_state,
            average=average,
        )
        return state, StepInfo(loss)

    return train_step
