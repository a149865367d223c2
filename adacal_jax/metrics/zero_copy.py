"""Reading a large NumPy array in place.

On a CPU, JAX copies an argument unless it starts on a 64-byte boundary, which NumPy's arrays seldom do. The
copy takes many times as long as the metric. So we hand over the part from the first boundary on.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

_ALIGNMENT = 64
_WORTHWHILE = 2**21  # Bytes. Each alignment compiles anew, which a smaller copy does not repay.
_FEWEST_CLASSES = 32  # With shorter rows, joining the two pieces' results costs more than the copy.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class InPlace:
    """`[N, K]` rows: a copy of the first, and a flat view in which the others start at `skip`."""

    head: np.ndarray
    flat: np.ndarray
    skip: int = dataclasses.field(metadata={"static": True})

    @property
    def pieces(self) -> list[jax.Array]:
        return [jnp.asarray(self.head), jnp.reshape(self.flat[self.skip :], (-1, self.head.shape[1]))]


def in_place(values: object) -> object:
    """`values` as `InPlace` where that saves a large copy, and otherwise as they are."""
    if not isinstance(values, np.ndarray) or values.dtype != np.float32 or values.nbytes < _WORTHWHILE:
        return values
    offset, odd = divmod(-values.ctypes.data % _ALIGNMENT, values.itemsize)
    if odd or not offset or not values.flags.c_contiguous or jax.default_backend() != "cpu":
        return values
    rows = values.reshape(-1, values.shape[-1])
    if len(rows) == 1 or rows.shape[1] < _FEWEST_CLASSES:
        return values
    return InPlace(rows[:1], rows.ravel()[offset:], rows.shape[1] - offset)
