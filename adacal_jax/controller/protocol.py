"""What a controller is, and the checks that all of them share."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax.typing import ArrayLike

from adacal_jax._io.errors import UserError


class InitFunction(Protocol):
    def __call__(self, strength: ArrayTree, /) -> ArrayTree:
        """The controller's state before the first epoch."""


class UpdateFunction(Protocol):
    def __call__(
        self, signal: ArrayTree, state: ArrayTree, strength: ArrayTree, /
    ) -> tuple[ArrayTree, ArrayTree]:
        """The strength for the next epoch and the new state, from what validation showed after this one."""


class Controller(NamedTuple):
    """A pair of pure functions that move a strength.

    Attributes:
      init: `init(strength) -> state`.
      update: `update(signal, state, strength) -> (strength, state)`, to call after each epoch.
    """

    init: InitFunction
    update: UpdateFunction


def check_bounds(bounds: tuple[float, float]) -> None:
    if not bounds[0] <= bounds[1]:
        raise UserError(f"bounds must be (low, high), not {bounds}.")


def as_arrays(gap: ArrayLike, strength: ArrayLike) -> tuple[jax.Array, jax.Array]:
    gap = jnp.asarray(gap, jnp.float32)
    strength = jnp.asarray(strength, jnp.float32)
    if gap.shape not in ((), strength.shape):
        raise UserError(f"A signal of shape {gap.shape} cannot steer a strength of shape {strength.shape}.")
    return gap, strength
