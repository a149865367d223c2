"""Identifying a user's own method and backbone by what they compute, so that an edit is noticed."""

import hashlib
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from adacal_jax.data.images.augment import standardize
from adacal_jax.methods import Batch, Plan
from adacal_jax.training.setup import Setup
from adacal_jax.training.state import Weights


def _fingerprint(function: Callable, *arguments: object) -> str:
    """Hashes a function's jaxpr with its constants. It depends on JAX's version, but not on the devices."""
    traced = jax.make_jaxpr(function)(*arguments)
    # Memory addresses and source locations are left out, since they change when the computation does not.
    digest = hashlib.sha256(re.sub(r"0x[0-9a-f]+|at \S+:\d+", "", str(traced.jaxpr)).encode())
    for constant in traced.consts:
        if not jnp.issubdtype(constant.dtype, jax.dtypes.prng_key):  # A key has no NumPy form.
            digest.update(np.asarray(constant).tobytes())
    return digest.hexdigest()[:16]


def _dummy_inputs(setup: Setup) -> jax.ShapeDtypeStruct:
    input_type = setup.splits.input_type
    return jax.ShapeDtypeStruct((setup.settings.batch_size, *input_type.shape), input_type.dtype)


def backbone_fingerprint(setup: Setup) -> str:
    """Returns a hash of the backbone's forward pass, which changes if the user edits what it computes."""
    # Dropout, say, shows only with `train=True`. A frozen backbone never runs in that mode.
    train_flags = [False] if setup.settings.freeze else [False, True]

    def backbone(weights: Weights, x: jax.Array, key: jax.Array) -> list:
        variables = {"params": weights.params, "batch_stats": weights.batch_stats}
        x = standardize(x, weights.statistics)
        return [
            setup.model.apply(variables, x, train=train, rngs={"dropout": key}, mutable=["batch_stats"])
            for train in train_flags
        ]

    return _fingerprint(backbone, setup.weights, _dummy_inputs(setup), jax.random.key(0))


def method_fingerprints(setup: Setup) -> dict[str, str]:
    """Returns a hash of each of the two parts of a user's method, by tracing them on dummy data.

    The regulariser changes the batch, activations or loss by some strength, such as label smoothing's factor.
    Steering is the rule that adapts that strength between epochs.
    """
    batch_size, classes = setup.settings.batch_size, setup.model.num_classes
    labels, logits = np.zeros(batch_size, np.int32), np.zeros((batch_size, classes), np.float32)
    # `[batch, features]`. The head's kernel is `[features, classes]`, so its length gives their number.
    features = np.zeros((batch_size, len(setup.weights.params["head"]["kernel"])), np.float32)
    regularizer = setup.settings.method.regularizer
    initial_strength = regularizer.init(None, classes)  # None asks for its default.

    def hooks(network_weights: Weights, x: jax.Array, key: jax.Array, strength: jax.Array) -> tuple:
        """Calls each of the regulariser's hooks once."""
        jax_labels, jax_features = jnp.asarray(labels), jnp.asarray(features)
        strength = regularizer.for_examples(strength, jax_labels)  # Looks up any per-class strengths.
        batch = Batch(
            # With a frozen backbone only the head is trained, so its batches hold features.
            inputs=jax_features if setup.settings.freeze else standardize(x, network_weights.statistics),
            labels=jax_labels[None],  # `[1, B]`: one label for each example, as before any mixing.
            weights=jnp.ones((1, batch_size)),  # Each label's weight in the loss.
        )
        return (
            regularizer.on_batch(key, batch, strength),
            regularizer.on_hidden(key, batch.inputs.astype(jnp.float32), strength),
            regularizer.on_features(key, jax_features, strength),
            regularizer.loss(jnp.asarray(logits), jax_labels, strength),
        )

    def steering(strength: jax.Array, logits: jax.Array, labels: jax.Array) -> tuple:
        """Updates the strength once, as after an epoch."""
        plan = Plan(
            learning_rates=tuple(setup.learning_rates.mean(1).tolist()),  # One for each epoch.
            steps_per_epoch=setup.learning_rates.shape[1],
        )
        validation_signal, controller = setup.settings.method.control(plan)
        return controller.update(validation_signal(logits, labels), controller.init(strength), strength)

    return {
        "method's regulariser": _fingerprint(
            hooks, setup.weights, _dummy_inputs(setup), jax.random.key(0), initial_strength
        ),
        "method's steering": _fingerprint(steering, initial_strength, logits, labels),
    }
