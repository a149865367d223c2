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
class ZeroCopyArray:
    """An `[N, K]` array, split so that all but its first row can be read without a copy.

    Attributes:
      first_row: `[1, K]` the first row, which JAX copies.
      aligned: a flat view of the array, from its first 64-byte boundary to its end.
      second_row_start: the index in `aligned` at which the second row starts.
    """

    first_row: np.ndarray
    aligned: np.ndarray
    second_row_start: int = dataclasses.field(metadata={"static": True})

    @property
    def pieces(self) -> list[jax.Array]:
        """The first row as `[1, K]`, and the remaining rows as `[N - 1, K]`."""
        return [
            jnp.asarray(self.first_row),
            jnp.reshape(self.aligned[self.second_row_start :], (-1, self.first_row.shape[1])),
        ]


def split_for_zero_copy(values: object) -> object:
    """Splits a large float32 array so that JAX on a CPU need not copy it. Returns anything else unchanged.

    JAX copies an array unless it starts on a 64-byte boundary. So the result holds two views:

        memory     | row 0     | row 1     | row 2     |
        first_row  |-----------|                            small, and copied
        aligned         |------------------------------|    from the first boundary, and not copied
    """
    if not isinstance(values, np.ndarray) or values.dtype != np.float32 or values.nbytes < _MIN_BYTES:
        return values
    bytes_to_boundary = -values.ctypes.data % _ALIGNMENT
    offset, stray_bytes = divmod(bytes_to_boundary, values.itemsize)
    # `offset` counts elements. If it is 0 the array is aligned already, and with stray bytes no view can be.
    if stray_bytes or offset == 0 or not values.flags.c_contiguous or jax.default_backend() != "cpu":
        return values
    rows = values.reshape(-1, values.shape[-1])
    if len(rows) == 1 or rows.shape[1] < _MIN_CLASSES:  # Then the copy is cheaper than the split.
        return values
    return ZeroCopyArray(
        first_row=rows[:1], aligned=rows.ravel()[offset:], second_row_start=rows.shape[1] - offset
    )
