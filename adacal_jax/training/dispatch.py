"""Runs the train step over a stream of batches asynchronously, without waiting for an accelerator."""

from collections.abc import Callable, Iterable

import jax
import numpy as np
from jax import lax

from adacal_jax._io.memory import release_freed_memory
from adacal_jax.data.batches import Chunk, Examples
from adacal_jax.devices import Devices
from adacal_jax.training.state import TrainState
from adacal_jax.training.step import TrainStep

Carry = tuple[TrainState, jax.Array]  # The state, and the loss summed so far.
# glibc cannot reuse the scratch buffer of an epoch's first steps for an aligned one of the same size. Where
# it keeps freed memory, as in the commands, the dead buffers would multiply the peak memory.
_STEPS_WITHOUT_MEMORY_REUSE = 2


class Dispatcher:
    """Compiles the train step once, donating the state's buffers. Each device call runs a whole chunk."""

    def __init__(self, train_step: TrainStep, devices: Devices):
        def run_chunk(carry: Carry, batches: Examples, steps: jax.Array) -> Carry:
            # `batches` are stacked on the first axis. Any after the first `steps` are padding.
            def run_step(index: int | jax.Array, carry: Carry) -> Carry:
                state, loss_sum = carry
                state, info = train_step(state, jax.tree.map(lambda stacked: stacked[index], batches))
                return state, loss_sum + info.loss

            if len(batches.labels) == 1:  # A chunk of one batch. A CPU runs the step much slower in a loop.
                return run_step(0, carry)
            return lax.fori_loop(0, steps, run_step, carry)

        self._devices = devices
        self.run_chunk = devices.jit(run_chunk, donate_argnums=0)

    def run(self, state: TrainState, chunks: Iterable[Chunk], on_steps: Callable[[int], None]) -> Carry:
        """Queues a train step for every batch, and returns the final state and the mean loss.

        `on_steps` is called with each chunk's number of steps, as soon as that chunk is queued.

        To lower the peak memory, it returns freed pages to the OS before and after the epoch. It also does so
        after the first few steps, whose scratch buffers glibc would keep without ever reusing them.
        """
        loss_sum = self._devices.put(np.zeros((), np.float32))
        steps_done = 0
        release_freed_memory()
        for batches, steps in chunks:
            state, loss_sum = self.run_chunk((state, loss_sum), batches, np.int32(steps))
            # A CPU allocates scratch memory for every queued step, so there it waits for each chunk.
            if self._devices.platform == "cpu":
                jax.block_until_ready((state, loss_sum))
            if steps_done < _STEPS_WITHOUT_MEMORY_REUSE:
                release_freed_memory()
            steps_done += steps
            on_steps(steps)
        release_freed_memory()
        return state, loss_sum / steps_done
