"""A run over several processes. Only the lead touches the run folder, so they need no shared disk."""

import pickle
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from adacal_jax._io.errors import UserError

T = TypeVar("T")


class Lead(NamedTuple):
    process: int

    @classmethod
    def elect(cls, progress: int) -> "Lead":
        """The process whose disk has most of the run. A pod numbers its hosts anew at each start."""
        if jax.process_count() == 1:
            return cls(0)
        return cls(int(np.argmax(multihost_utils.process_allgather(np.int32(progress)))))

    @property
    def is_me(self) -> bool:
        return jax.process_index() == self.process

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        """Calls `function` in the lead alone, and gives every process its result or its error."""
        if jax.process_count() == 1:
            return function(*arguments)
        message = b""
        if self.is_me:
            try:
                message = pickle.dumps((function(*arguments), None))
            except (UserError, OSError) as failure:
                message = pickle.dumps((None, failure))
        result, error = pickle.loads(self._broadcast(message))
        if error is not None:
            raise error
        return result

    def _broadcast(self, message: bytes) -> bytes:
        size = int(multihost_utils.broadcast_one_to_all(np.int32(-(-len(message) // 4)), self.is_me))
        # Rounded up to a power of two, as each new size is compiled.
        words = np.frombuffer(message.ljust(4 << size.bit_length(), b"\0"), np.uint32)
        return np.asarray(multihost_utils.broadcast_one_to_all(words, self.is_me), np.uint32).tobytes()
