"""Passes a large NumPy array to JAX without copying it.

On a CPU, JAX copies an argument unless it starts on a 64-byte boundary, which NumPy arrays seldom do. The
copy takes many times as long as the metric. To avoid it, we pass a view that starts at the array's first
64-byte boundary, and pass the first row separately.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

_ALIGNMENT = 64
_MIN_BYTES = 2**21  # Each alignment needs its own compilation, which is not worth it for smaller arrays.
_MIN_CLASSES = 32  # With fewer, concatenating the two pieces' results costs more than the copy.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class InPlace:
    """An `[N, K]` array, split so that all but its first row can be read without a copy.

    Attributes:
      head: `[1, K]` the first row, which JAX copies.
      flat: a flat view of the array, from its first 64-byte boundary to its end.
      skip: the index in `flat` at which the second row starts.
    """

    head: np.ndarray
    flat: np.ndarray
    skip: int = dataclasses.field(metadata={"static": True})

    @property
    def pieces(self) -> list[jax.Array]:
        """The first row as `[1, K]`, and the remaining rows as `[N - 1, K]`."""
        return [jnp.asarray(self.head), jnp.reshape(self.flat[self.skip :], (-1, self.head.shape[1]))]


def split_for_zero_copy(values: object) -> object:
    """Splits a large float32 array so that JAX on a CPU need not copy it. Returns anything else unchanged.

    JAX copies an array unless it starts on a 64-byte boundary. The `InPlace` result holds a view that starts
    at the first such boundary, and separately the first row, of which that view lacks a part.
    """
    if not isinstance(values, np.ndarray) or values.dtype != np.float32 or values.nbytes < _MIN_BYTES:
        return values
    bytes_to_boundary = -values.ctypes.data % _ALIGNMENT
    offset, stray_bytes = divmod(bytes_to_boundary, values.itemsize)
    # `offset` counts elements. If it is 0 the array is aligned already, and with stray bytes no view can be.
    if stray_bytes or offset == 0 or not values.flags.c_contiguous or jax.default_backend() != "cpu":
        return values
    rows = values.reshape(-1, values.shape[-1])
    if len(rows) == 1 or rows.shape[1] < _MIN_CLASSES:
        return values
    # The boundary is `offset` elements into the first row. `skip` passes over what is left of that row.
    return InPlace(head=rows[:1], flat=rows.ravel()[offset:], skip=rows.shape[1] - offset)
