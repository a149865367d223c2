"""The training state, its initialisation, and the snapshot that resumes from it."""

from typing import NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
from chex import ArrayTree

from adacal_jax.data.images.augment import standardize
from adacal_jax.errors import UserError
from adacal_jax.models import Classifier
from adacal_jax.training.history import Epoch


class Weights(NamedTuple):
    """The arrays that prediction needs.

    `statistics` has the training inputs' `mean` and `std`, or is empty.
    """

    params: ArrayTree
    batch_stats: ArrayTree
    statistics: dict[str, np.ndarray]


class Average(NamedTuple):
    params: ArrayTree
    batch_stats: ArrayTree


@flax.struct.dataclass
class TrainState:
    """Everything that a step or an epoch reads or changes. Checkpoints store it under these field names."""

    step: jax.Array
    key: jax.Array  # Raw key data. A step's random draws derive from it and from `step`.
    params: ArrayTree
    batch_stats: ArrayTree
    statistics: dict[str, np.ndarray]
    opt_state: optax.OptState
    strength: ArrayTree  # The thesis's θ: float32 arrays, and never static.
    controller: ArrayTree
    average: Average | None = None

    @property
    def weights(self) -> Weights:
        """The weights that are validated and served: the moving average, if there is one."""
        source = self if self.average is None else self.average
        return Weights(source.params, source.batch_stats, self.statistics)


class Snapshot(NamedTuple):
    """All that resuming needs.

    Attributes:
      state: on the devices, while training goes on.
      last_wrong: if tracked, the last epoch after which each training example was misclassified.
    """

    state: TrainState
    history: list[Epoch]
    last_wrong: np.ndarray | None = None

    def learned_epochs(self) -> np.ndarray | None:
        """Returns the epoch from which each training example stayed correctly classified, or -1 for never."""
        if self.last_wrong is None:
            return None
        # "Never" means that it was still wrong after the latest epoch.
        return np.where(self.last_wrong == len(self.history), -1, self.last_wrong + 1)


def first_weights(
    model: Classifier, key: jax.Array, inputs: np.ndarray, statistics: dict[str, np.ndarray]
) -> Weights:
    """Randomly initialises the model, given an example batch of `inputs`."""

    def init(key: jax.Array, inputs: jax.Array, statistics: dict) -> ArrayTree:
        return model.init({"params": key, "dropout": key}, standardize(inputs, statistics), train=False)

    # It runs once. Fully optimised, its random draws take a CPU up to ten times as long to compile.
    options = {"xla_backend_optimization_level": 1} if jax.default_backend() == "cpu" else None
    variables = jax.jit(init, compiler_options=options)(key, inputs, statistics)
    if unsupported := variables.keys() - {"params", "batch_stats", "intermediates"}:
        raise UserError(
            f"A backbone may keep params and batch_stats, but this one has {sorted(unsupported)}."
        )
    return Weights(variables["params"], variables.get("batch_stats", {}), statistics)


def first_state(
    weights: Weights,
    key: jax.Array,
    optimizer: optax.GradientTransformation,
    strength: ArrayTree,
    controller: ArrayTree,
    averaged: bool = False,
) -> TrainState:
    """Returns the state before the first step, as NumPy arrays."""
    state = TrainState(
        step=jnp.zeros((), jnp.int32),
        key=jax.random.key_data(key),
        opt_state=jax.jit(optimizer.init)(weights.params),
        strength=strength,
        controller=controller,
        average=Average(weights.params, weights.batch_stats) if averaged else None,
        params=weights.params,
        batch_stats=weights.batch_stats,
        statistics=weights.statistics,
    )
    # A Python scalar is weakly typed in JAX, and would make the train step compile a second time.
    return jax.tree.map(lambda leaf: np.array(leaf, jnp.result_type(leaf)), state)
