"""Joining several processes into one run."""

import dataclasses
import signal
from typing import Any

import jax

from adacal_jax._io.errors import UserError
from adacal_jax._io.settings import setting


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0]
    return host in ("localhost", "[::1]") or host.startswith("127.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hosts:
    """The flags of `jax.distributed`. From Python, call `jax.distributed.initialize` yourself."""

    distributed: bool = setting(False, "Span the hosts of the TPU pod or Slurm job that this runs in.")
    coordinator: str | None = setting(
        None, "Or span hosts by hand: HOST:PORT of process 0, which listens there."
    )
    num_processes: int | None = setting(None, "With --coordinator: how many processes there are.")
    process_id: int | None = setting(None, "With --coordinator: which one this is, from 0.")

    def connect(self) -> bool:
        """Returns whether this process is the first."""
        by_hand = (self.coordinator, self.num_processes, self.process_id)
        options: dict[str, Any] = {}
        if by_hand != (None, None, None):
            if not self.coordinator or self.process_id not in range(self.num_processes or 0):
                raise UserError(
                    "Give all of --coordinator, --num_processes, and a --process_id from 0 below that."
                )
            options = {"cluster_detection_method": "deactivate"}
            # Else on every interface: a host's name may not be its own address.
            if _is_loopback(self.coordinator):
                options["coordinator_bind_address"] = self.coordinator
        elif not self.distributed:
            return True
        on_terminate = signal.getsignal(signal.SIGTERM)
        try:
            jax.distributed.initialize(*by_hand, **options)
        except ValueError as error:
            raise UserError(
                f"No cluster was found ({error}). Give --coordinator, --num_processes and --process_id."
            ) from error
        signal.signal(signal.SIGTERM, on_terminate)  # JAX's preemption service has taken it for itself.
        return jax.process_index() == 0
