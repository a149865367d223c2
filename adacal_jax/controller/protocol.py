"""The controller interface, and the argument checks that all controllers share."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax.typing import ArrayLike

from adacal_jax.errors import UserError


class Controller(NamedTuple):
    """A pair of pure functions that adjust a regulariser's strength between epochs.

    Attributes:
      init: `init(strength) -> state`. Call it once, with the initial strength.
      update: `update(signal, state, strength) -> (strength, state)`. Call it after each epoch, with the
        validation signal and the strength used in that epoch. It returns the strength for the next epoch.
    """

    init: Callable[[ArrayTree], ArrayTree]
    update: Callable[[ArrayTree, ArrayTree, ArrayTree], tuple[ArrayTree, ArrayTree]]


def check_bounds(bounds: tuple[float, float]) -> None:
    if not bounds[0] <= bounds[1]:
        raise UserError(f"bounds must be (low, high), not {bounds}.")


def as_arrays(gap: ArrayLike, strength: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Returns both as float32 arrays, after checking that `gap` is a scalar or has the strength's shape."""
    gap = jnp.asarray(gap, jnp.float32)
    strength = jnp.asarray(strength, jnp.float32)
    if gap.shape not in ((), strength.shape):
        raise UserError(
            f"The signal must be a scalar or match the strength's shape {strength.shape}, not {gap.shape}."
        )
    return gap, strength
