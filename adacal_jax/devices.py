"""Data parallelism: the state and the data are replicated on every device, and each batch is sharded."""

import dataclasses
import glob
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from adacal_jax.errors import UserError
from adacal_jax.models import cpu

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Devices:
    """The devices of a run.

    Attributes:
      mesh: a mesh with the single axis "batch".
      platform: the platform that the code is compiled for, such as "cpu", "gpu" or "tpu".
    """

    mesh: Mesh
    platform: str

    @classmethod
    def of(cls, devices: Sequence[jax.Device]) -> "Devices":
        return cls(Mesh(np.array(devices), ("batch",)), devices[0].platform)

    @property
    def replicated_sharding(self) -> NamedSharding:
        """The sharding that replicates an array on every device."""
        return NamedSharding(self.mesh, PartitionSpec())

    @property
    def batch_sharding(self) -> NamedSharding:
        """The sharding that splits a batch `[B, ...]` across the devices."""
        return NamedSharding(self.mesh, PartitionSpec("batch"))

    @property
    def chunk_sharding(self) -> NamedSharding:
        """The sharding that splits stacked batches `[steps, B, ...]` across the devices, along B."""
        return NamedSharding(self.mesh, PartitionSpec(None, "batch"))

    def shard(self, batch: jax.Array) -> jax.Array:
        """Shards a batch across the devices along its first axis. Call it inside `jit`."""
        return jax.lax.with_sharding_constraint(batch, self.batch_sharding)

    def put(self, tree: T, sliced: bool = False) -> Any:
        """Copies a pytree of host arrays to the devices, replicated or, if `sliced`, sharded along axis 0.

        Every process must pass the same, complete arrays.
        """

        def put_leaf(leaf: np.ndarray) -> jax.Array:
            array = np.asarray(leaf)
            sharding = self.batch_sharding if sliced else self.replicated_sharding
            # JAX asks the callback for the slice that each local device holds.
            return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

        return jax.tree.map(put_leaf, tree)

    def jit(self, function: Callable, donate_argnums: int | tuple[()] = ()) -> Callable:
        """Returns `jax.jit(function)` with replicated outputs and, on a CPU, tuned compiler options."""
        options = cpu.compiler_options() if self.platform == "cpu" else None
        return jax.jit(
            function,
            out_shardings=self.replicated_sharding,
            compiler_options=options,
            donate_argnums=donate_argnums,
        )

    def check_fits(self, size: int) -> None:
        """Raises `UserError` if `size` bytes of data exceed 80% of a device's memory, where that is known."""
        limit = (self.mesh.local_devices[0].memory_stats() or {}).get("bytes_limit")
        if limit and size > 0.8 * limit:
            raise UserError(
                f"The data takes {size / 1e9:,.1f} GB on each device, but a device has only "
                f"{limit / 1e9:,.1f} GB for the data and the model together. Lower train_size or image_size."
            )


def to_host(tree: T) -> T:
    """Returns NumPy copies of a pytree of replicated arrays, which stay valid after buffer donation."""
    return jax.tree.map(np.array, jax.device_get(tree))


def warn_of_idle_accelerator(devices: Devices) -> None:
    """Warns if the machine or the job has a GPU or TPU, but JAX silently fell back to the CPU."""
    if devices.platform != "cpu" or os.environ.get("JAX_PLATFORMS") == "cpu":
        return
    has_gpu = glob.glob("/dev/nvidia[0-9]*") or os.environ.get("SLURM_JOB_GPUS")
    has_tpu = glob.glob("/dev/accel[0-9]*") or os.environ.get("TPU_ACCELERATOR_TYPE")
    if has_gpu or has_tpu:
        kind, pip_extra = ("GPU", "cuda12") if has_gpu else ("TPU", "tpu")
        warnings.warn(
            f"This machine has a {kind}, but training runs on the CPU. "
            f'Run `pip install "jax[{pip_extra}]"`, or set '
            "JAX_PLATFORMS=cpu to train on the CPU without this warning.",
            stacklevel=2,
        )
