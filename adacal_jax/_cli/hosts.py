"""The command-line flags for multi-host training."""

import dataclasses
import signal
from typing import Any

import jax

from adacal_jax._io.settings import setting
from adacal_jax.errors import UserError


def _is_loopback(address: str) -> bool:
    host, _, _port = address.rpartition(":")
    return host in ("localhost", "[::1]") or host.startswith("127.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hosts:
    """The flags of `jax.distributed`. From Python, call `jax.distributed.initialize` yourself."""

    distributed: bool = setting(False, "Train on all hosts of the current TPU pod or Slurm job.")
    coordinator: str | None = setting(
        None, "To set up multi-host training manually: the HOST:PORT on which process 0 listens."
    )
    num_processes: int | None = setting(None, "With --coordinator: the total number of processes.")
    process_id: int | None = setting(None, "With --coordinator: the index of this process, from 0.")

    def connect(self) -> bool:
        """Initialises `jax.distributed` if the flags ask for it. Returns whether this is process 0."""
        manual_flags = (self.coordinator, self.num_processes, self.process_id)
        options: dict[str, Any] = {}
        if manual_flags != (None, None, None):
            if not self.coordinator or self.process_id not in range(self.num_processes or 0):
                raise UserError(
                    "Give all of --coordinator, --num_processes and --process_id (0 to num_processes - 1)."
                )
            options = {"cluster_detection_method": "deactivate"}  # Do not look for a cluster.
            # A coordinator on localhost listens only there. Any other keeps JAX's default of all interfaces,
            # because a host's name may not resolve to its own address.
            if _is_loopback(self.coordinator):
                options["coordinator_bind_address"] = self.coordinator
        elif not self.distributed:
            return True  # A single host is process 0.
        sigterm_handler = signal.getsignal(signal.SIGTERM)
        try:
            jax.distributed.initialize(*manual_flags, **options)
        except ValueError as error:
            raise UserError(
                f"No cluster was found ({error}). Give --coordinator, --num_processes and --process_id."
            ) from error
        signal.signal(signal.SIGTERM, sigterm_handler)  # JAX's preemption service replaced our handler.
        return jax.process_index() == 0
