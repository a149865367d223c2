"""Multi-process runs. Only the lead process accesses the run folder, so no shared disk is needed."""

import math
import pickle
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from adacal_jax.errors import UserError

T = TypeVar("T")


class LeadProcess(NamedTuple):
    """The process that reads and writes the run folder, identified by its `jax.process_index()`."""

    process: int

    @classmethod
    def elect(cls, progress: int) -> "LeadProcess":
        """Picks the process with the largest `progress`: the one whose disk holds most of the run.

        Process 0 would not do, because a TPU pod renumbers its hosts at each start. Every process must call
        this.
        """
        return cls(int(np.argmax(multihost_utils.process_allgather(np.int32(progress)))))

    @property
    def is_this_process(self) -> bool:
        return jax.process_index() == self.process

    def call_and_broadcast(self, function: Callable[..., T], *arguments: object) -> T:
        """Calls `function` only on the lead, and broadcasts its result, `UserError` or `OSError` to all."""
        if jax.process_count() == 1:
            return function(*arguments)
        message = b""  # On the lead, the pickled pair (result, error).
        if self.is_this_process:
            try:
                message = pickle.dumps((function(*arguments), None))
            except (UserError, OSError) as failure:
                message = pickle.dumps((None, failure))
        result, error = pickle.loads(self._broadcast(message))
        if error is not None:
            raise error
        return result

    def _broadcast(self, message: bytes) -> bytes:
        """Returns the lead's `message` on every process, padded with zeros, which unpickling ignores."""
        # Every process must pass an array of the same shape, so the length, in 4-byte words, goes first.
        num_words = np.int32(math.ceil(len(message) / 4))
        lead_words = int(multihost_utils.broadcast_one_to_all(num_words, is_source=self.is_this_process))
        # Pad to the next power of two words, because each new size triggers a compilation.
        words = np.frombuffer(message.ljust(4 * 2 ** lead_words.bit_length(), b"\0"), np.uint32)
        return np.asarray(
            multihost_utils.broadcast_one_to_all(words, is_source=self.is_this_process), np.uint32
        ).tobytes()
