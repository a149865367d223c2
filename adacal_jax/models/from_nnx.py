"""Wraps an NNX module as a Linen backbone. `nnx.bridge` would reinitialise it and lose its weights."""

import inspect

import flax.linen as nn
import jax
import numpy as np
from flax import nnx


def _flatten(state: nnx.State) -> dict[str, np.ndarray]:
    """Flattens an NNX state into a dict from dotted path to array."""
    return {
        # A path's last key is only the variable's `value` attribute.
        jax.tree_util.keystr(path[:-1], simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def _unflatten(state: nnx.State, arrays: dict[str, jax.Array]) -> nnx.State:
    """The inverse of `_flatten`: returns `state` with its leaves taken from `arrays`."""
    return jax.tree.unflatten(jax.tree.structure(state), [arrays[name] for name in _flatten(state)])


def _scalar_settings(module: nnx.Module) -> list[tuple[str, object]]:
    """Returns a module's public numbers and strings by name, except those that `train()` and `eval()` set."""
    mode_flags = ("deterministic", "use_running_average")
    return sorted(
        (name, value)
        for name, value in vars(module).items()
        if isinstance(value, int | float | str) and not name.startswith("_") and name not in mode_flags
    )


class SplitModule:
    """A snapshot of an NNX module, split into its graph definition and its state.

    Attributes:
      graph: the graph definition, for `nnx.merge`.
      params, batch_stats, rngs, other_state: the state, by variable type.
      takes_train: whether the module's `__call__` has a `train` parameter.
      title: the module's class name.
      settings: the scalar attributes of the module and its submodules as text, to identify the architecture.
    """

    def __init__(self, module: nnx.Module):
        # The filter `...` takes all the remaining variables.
        self.graph, *states = nnx.split(nnx.clone(module), nnx.Param, nnx.BatchStat, nnx.RngState, ...)
        self.params, self.batch_stats, self.rngs, self.other_state = states
        self.takes_train = "train" in inspect.signature(module.__call__).parameters  # type: ignore[operator]
        self.title = type(module).__name__
        settings = [
            (path, type(node).__name__, _scalar_settings(node))
            for path, node in nnx.iter_graph(module)
            if isinstance(node, nnx.Module)
        ]
        self.settings = repr(settings)

    @property
    def variables(self) -> dict[str, dict[str, np.ndarray]]:
        """The module's arrays as Linen variables, `{collection: {name: array}}`, omitting empty ones."""
        collections = {"params": _flatten(self.params), "batch_stats": _flatten(self.batch_stats)}
        return {name: arrays for name, arrays in collections.items() if arrays}


class FromNNX(nn.Module):
    """Runs an NNX module in training or evaluation mode, and also passes `train=` if it accepts that."""

    snapshot: SplitModule

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        """Rebuilds the NNX module from Linen's variables, calls it, and saves its new batch statistics."""
        # Declare each of the NNX module's arrays as a Linen variable, initialised to that array.
        param_values = {
            name: self.variable("params", name, lambda initial=initial: initial).value
            for name, initial in _flatten(self.snapshot.params).items()
        }
        stat_variables = {
            name: self.variable("batch_stats", name, lambda initial=initial: initial)
            for name, initial in _flatten(self.snapshot.batch_stats).items()
        }

        def reseeded(leaf: jax.Array) -> jax.Array:
            """In training, replaces a stored key with one from Linen, so that dropout differs by step."""
            is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            return jax.random.split(self.make_rng("dropout"), leaf.shape) if is_key and train else leaf

        module = nnx.merge(
            self.snapshot.graph,
            _unflatten(self.snapshot.params, param_values),
            _unflatten(
                self.snapshot.batch_stats, {name: stat.value for name, stat in stat_variables.items()}
            ),
            jax.tree.map(reseeded, self.snapshot.rngs),
            jax.tree.map(lambda leaf: leaf, self.snapshot.other_state),  # Copied, as the call may change it.
        )
        if train:
            module.train()
        else:
            module.eval()
        features = module(x, train=train) if self.snapshot.takes_train else module(x)
        if train and not self.is_initializing():  # Hand the updated batch statistics back to Linen.
            for name, value in _flatten(nnx.state(module, nnx.BatchStat)).items():
                stat_variables[name].value = value
        return features
