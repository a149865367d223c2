"""What changes during a run, and what does not."""

import dataclasses
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import optax

MOMENTUM = 0.9
_THESIS_EPOCHS = 150
_THESIS_DROPS = (75, 115)


def scaled_epoch(thesis_epoch: int, epochs: int) -> int:
    """An epoch of the thesis's 150, moved in proportion to a run of `epochs`. Halves round up."""
    return max(1, (2 * thesis_epoch * epochs + _THESIS_EPOCHS) // (2 * _THESIS_EPOCHS))


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The optimisation of section 5.1: Nesterov SGD, with two tenfold drops of the rate."""

    epochs: int
    steps_per_epoch: int
    batch_size: int
    learning_rate: float = 0.1
    weight_decay: float = 5e-4
    clip_norm: float | None = None
    augment: str = "none"

    @property
    def learning_rates(self) -> tuple[float, ...]:
        """The rate of each epoch."""
        drops = [scaled_epoch(drop, self.epochs) for drop in _THESIS_DROPS]
        return tuple(self.learning_rate / 10 ** sum(e >= drop for drop in drops) for e in range(self.epochs))

    def descend(self, grads: Any, momentum: Any, params: Any, step: jax.Array) -> tuple[Any, Any]:
        """New parameters and momentum. Weight decay is coupled, and comes after clipping, as in PyTorch."""
        if self.clip_norm is not None:
            grads, _ = optax.clip_by_global_norm(self.clip_norm).update(grads, optax.EmptyState())
        grads = jax.tree.map(lambda grad, param: grad + self.weight_decay * param, grads, params)
        updates, traced = optax.trace(MOMENTUM, nesterov=True).update(grads, optax.TraceState(momentum))
        rate = jnp.array(self.learning_rates, jnp.float32)[step // self.steps_per_epoch]
        return jax.tree.map(lambda p, u: (p - rate * u).astype(p.dtype), params, updates), traced.trace


@flax.struct.dataclass
class TrainState:
    """Everything that a step or an epoch changes. Its fields are a checkpoint's names."""

    step: Any
    params: Any
    batch_stats: Any
    momentum: Any
    statistics: dict[str, Any]  # The training inputs' mean and deviation.
    strength: Any  # The thesis's θ: float32 arrays, and never static.
    controller: Any
    epoch_loss: Any  # Summed over this epoch's steps so far.
