"""Data parallelism: every device holds the state and the data, and takes a slice of each batch."""

import dataclasses
import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from adacal_jax.errors import UserError
from adacal_jax.models import cpu

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Devices:
    """A one-axis mesh. `platform` is what the code is built for."""

    mesh: Mesh
    platform: str

    @classmethod
    def of(cls, devices: Sequence[Any]) -> "Devices":
        return cls(Mesh(np.array(devices), ("batch",)), devices[0].platform)

    @property
    def whole(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    @property
    def sliced(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec("batch"))

    def put(self, tree: Any, sliced: bool = False) -> Any:
        """Places arrays that every process holds in full."""

        def one(leaf: Any) -> jax.Array:
            array = np.asarray(leaf)
            sharding = self.sliced if sliced else self.whole
            return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

        return jax.tree.map(one, tree)

    def jit(self, function: Callable, **options: Any) -> Any:
        """Compiles a function whose results are whole on every device."""
        tuning = cpu.compiler_options() if self.platform == "cpu" else None
        return jax.jit(function, out_shardings=self.whole, compiler_options=tuning, **options)

    def check_fits(self, size: int) -> None:
        limit = (self.mesh.local_devices[0].memory_stats() or {}).get("bytes_limit")
        if limit and size > 0.8 * limit:
            raise UserError(
                f"The data takes {size / 1e9:,.1f} GB on each device, which has {limit / 1e9:,.1f} GB for "
                "the model too. Lower train_size or image_size."
            )


def to_host(tree: T) -> T:
    """NumPy copies of arrays that are whole on every device. They outlive donation."""
    return jax.tree.map(lambda leaf: np.array(leaf.addressable_data(0)), tree)


def is_lead() -> bool:
    return jax.process_index() == 0


def on_lead(function: Callable[[], T]) -> T:
    """Calls `function` in the first process alone, and gives every process its result or its error.

    Only that process touches the run folder, so the hosts need no shared disk.
    """
    if jax.process_count() == 1:
        return function()
    message = b""
    if is_lead():
        try:
            message = pickle.dumps((function(), None))
        except (UserError, OSError) as failure:
            message = pickle.dumps((None, failure))
    size = int(multihost_utils.broadcast_one_to_all(np.int32(-(-len(message) // 4))))
    # Rounded up to a power of two, as each new size is compiled.
    words = np.frombuffer(message.ljust(4 << size.bit_length(), b"\0"), np.uint32)
    result, error = pickle.loads(np.asarray(multihost_utils.broadcast_one_to_all(words), np.uint32).tobytes())
    if error is not None:
        raise error
    return result
