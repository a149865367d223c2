"""Training batches. A source hands them over in chunks, so that one device call can take several steps."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import jax
import numpy as np

from adacal_jax.data.dataset import Split
from adacal_jax.data.streamed import Streamed
from adacal_jax.devices import Devices


class Examples(NamedTuple):
    """A batch of raw inputs `[B, ...]`, with labels and weights `[B]`."""

    inputs: jax.Array
    labels: jax.Array
    weights: jax.Array


class Chunk(NamedTuple):
    """Batches stacked on a first axis of fixed length, of which the first `steps` count."""

    batches: Examples
    steps: int


class BatchSource(Protocol):
    def epoch(self, epoch: int) -> Iterator[Chunk]:
        """That epoch's batches, which depend on nothing but the seed and the epoch's number."""


class Order(NamedTuple):
    """Which rows make which batch. An epoch's short last batch is dropped, and is another one each time."""

    key: jax.Array
    examples: int
    batch_size: int
    steps_per_chunk: int

    def chunks(self, epoch: int) -> Iterator[tuple[np.ndarray, int]]:
        """Each chunk's rows `[steps_per_chunk, batch_size]`, and how many of its steps count."""
        steps = self.examples // self.batch_size
        order = np.asarray(jax.random.permutation(jax.random.fold_in(self.key, epoch), self.examples))
        rows = order[: steps * self.batch_size].reshape(steps, -1)
        for first in range(0, steps, self.steps_per_chunk):
            padded = rows.take(np.arange(first, first + self.steps_per_chunk), axis=0, mode="clip")
            yield padded, min(self.steps_per_chunk, steps - first)


def _weights(split: Split) -> np.ndarray:
    given = split.notes.weights
    return np.ones(len(split.y), np.float32) if given is None else (given / given.mean()).astype(np.float32)


class InMemory:
    """Every device holds the whole split, and picks its share of each batch from it."""

    def __init__(self, split: Split, order: Order, devices: Devices):
        def gather(whole: Examples, rows: jax.Array) -> Examples:
            return jax.tree.map(lambda column: column[rows], whole)

        devices.check_fits(np.asarray(split.x).nbytes)
        self._order = order
        self._whole = Examples(*devices.put((split.x, split.y, _weights(split))))
        self._gather = jax.jit(gather, out_shardings=devices.sliced_chunks)

    def epoch(self, epoch: int) -> Iterator[Chunk]:
        for rows, steps in self._order.chunks(epoch):
            yield Chunk(self._gather(self._whole, rows), steps)


class FromDisk:
    """The same batches as `InMemory` gives. Each host decodes only the share that its own devices take."""

    def __init__(self, images: Streamed, split: Split, order: Order, devices: Devices):
        self._images = images
        self._labels = split.y
        self._weights = _weights(split)
        self._order = order
        self._sharding = devices.sliced_chunks
        shares = devices.sliced.addressable_devices_indices_map((order.batch_size,)).values()
        self._own = np.sort(np.concatenate([np.arange(order.batch_size)[share] for share in shares]))

    def epoch(self, epoch: int) -> Iterator[Chunk]:
        chunks = [(rows[:, self._own], steps) for rows, steps in self._order.chunks(epoch)]
        decoded = self._images[np.concatenate([rows.ravel() for rows, _ in chunks])].batches(
            chunks[0][0].size
        )
        for (rows, steps), images in zip(chunks, decoded, strict=True):
            own = images.reshape(*rows.shape, *images.shape[1:]), self._labels[rows], self._weights[rows]
            yield Chunk(
                Examples(*(jax.make_array_from_process_local_data(self._sharding, x) for x in own)), steps
            )


def batch_source(split: Split, order: Order, devices: Devices) -> BatchSource:
    return (
        FromDisk(split.x, split, order, devices)
        if isinstance(split.x, Streamed)
        else InMemory(split, order, devices)
    )
