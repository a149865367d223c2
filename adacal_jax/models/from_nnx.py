"""Wraps an NNX module as a Linen backbone. `nnx.bridge` would reinitialise it and lose its weights."""

import inspect

import flax.linen as nn
import jax
import numpy as np
from flax import nnx

_COLLECTIONS = {"params": nnx.Param, "batch_stats": nnx.BatchStat}


def _named(state: nnx.State) -> dict[str, np.ndarray]:
    """Flattens an NNX state into a dict from dotted path to array."""
    return {
        jax.tree_util.keystr(path[:-1], simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def _filled(state: nnx.State, arrays: dict[str, jax.Array]) -> nnx.State:
    """The inverse of `_named`: returns `state` with its leaves taken from `arrays`."""
    return jax.tree.unflatten(jax.tree.structure(state), [arrays[name] for name in _named(state)])


class SplitModule:
    """A snapshot of an NNX module, split into its graph definition and its state.

    Attributes:
      graph: the graph definition, for `nnx.merge`.
      params, batch_stats, rngs, others: the state, by variable type.
      takes_train: whether the module's `__call__` has a `train` parameter.
      title: the module's class name.
      settings: the scalar attributes of the module and its submodules as text, to identify the architecture.
    """

    def __init__(self, module: nnx.Module):
        self.graph, *states = nnx.split(nnx.clone(module), nnx.Param, nnx.BatchStat, nnx.RngState, ...)
        self.params, self.batch_stats, self.rngs, self.others = states
        self.takes_train = "train" in inspect.signature(module.__call__).parameters  # type: ignore[operator]
        modes = ("deterministic", "use_running_average")
        settings = [
            (
                path,
                type(part).__name__,
                sorted(
                    (k, v)
                    for k, v in vars(part).items()
                    if isinstance(v, int | float | str) and k[0] != "_" and k not in modes
                ),
            )
            for path, part in nnx.iter_graph(module)
            if isinstance(part, nnx.Module)
        ]
        self.title, self.settings = type(module).__name__, repr(settings)

    @property
    def variables(self) -> dict[str, dict[str, np.ndarray]]:
        """The module's arrays as Linen variables, `{collection: {name: array}}`, omitting empty ones."""
        collections = {name: _named(getattr(self, name)) for name in _COLLECTIONS}
        return {name: arrays for name, arrays in collections.items() if arrays}


class FromNNX(nn.Module):
    """Runs an NNX module in training or evaluation mode, and also passes `train=` if it accepts that."""

    split: SplitModule

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        split = self.split
        params = {
            name: self.variable("params", name, lambda x=x: x).value
            for name, x in _named(split.params).items()
        }
        stats = {
            name: self.variable("batch_stats", name, lambda x=x: x)
            for name, x in _named(split.batch_stats).items()
        }

        def reseeded(leaf: jax.Array) -> jax.Array:
            is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            return jax.random.split(self.make_rng("dropout"), leaf.shape) if is_key and train else leaf

        states = (
            _filled(split.params, params),
            _filled(split.batch_stats, {name: x.value for name, x in stats.items()}),
        )
        module = nnx.merge(
            split.graph, *states, jax.tree.map(reseeded, split.rngs), jax.tree.map(lambda x: x, split.others)
        )
        if train:
            module.train()
        else:
            module.eval()
        features = module(x, train=train) if split.takes_train else module(x)
        if train and not self.is_initializing():
            for name, value in _named(nnx.state(module, nnx.BatchStat)).items():
                stats[name].value = value
        return features
