"""Data parallelism: every device holds the state and the data, and takes a slice of each batch."""

import dataclasses
import glob
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from adacal_jax._io.errors import UserError
from adacal_jax.models import cpu

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Devices:
    """A one-axis mesh. `platform` is what the code is built for."""

    mesh: Mesh
    platform: str

    @classmethod
    def of(cls, devices: Sequence[jax.Device]) -> "Devices":
        return cls(Mesh(np.array(devices), ("batch",)), devices[0].platform)

    @property
    def whole(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    @property
    def sliced(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec("batch"))

    @property
    def sliced_chunks(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(None, "batch"))

    def shard(self, batch: jax.Array) -> jax.Array:
        """Inside `jit`: gives each device its slice."""
        return jax.lax.with_sharding_constraint(batch, self.sliced)

    def put(self, tree: T, sliced: bool = False) -> Any:
        """Places arrays that every process holds in full."""

        def one(leaf: np.ndarray) -> jax.Array:
            array = np.asarray(leaf)
            sharding = self.sliced if sliced else self.whole
            return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

        return jax.tree.map(one, tree)

    def jit(self, function: Callable, donate_argnums: int | tuple[()] = ()) -> Callable:
        """Compiles a function whose results are whole on every device."""
        tuning = cpu.compiler_options() if self.platform == "cpu" else None
        return jax.jit(
            function, out_shardings=self.whole, compiler_options=tuning, donate_argnums=donate_argnums
        )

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


def warn_of_idle_accelerator(devices: Devices) -> None:
    """Says so if the machine or the job has an accelerator, and JAX fell back to the CPU unasked."""
    if devices.platform != "cpu" or os.environ.get("JAX_PLATFORMS") == "cpu":
        return
    has_gpu = glob.glob("/dev/nvidia[0-9]*") or os.environ.get("SLURM_JOB_GPUS")
    has_tpu = glob.glob("/dev/accel[0-9]*") or os.environ.get("TPU_ACCELERATOR_TYPE")
    if has_gpu or has_tpu:
        kind, extra = ("GPU", "cuda12") if has_gpu else ("TPU", "tpu")
        warnings.warn(
            f"This machine has a {kind}, but training runs on the CPU. "
            f'Run `pip install "jax[{extra}]"`, or set '
            "JAX_PLATFORMS=cpu if you mean it.",
            stacklevel=2,
        )
