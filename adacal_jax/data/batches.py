"""Training batches. They are grouped into chunks, so that one call to the device can run several steps."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from adacal_jax.data.dataset import Split
from adacal_jax.data.images.streamed import Streamed
from adacal_jax.data.text.lengths import grouped_batches, training_length
from adacal_jax.devices import Devices


class Examples(NamedTuple):
    """A batch of raw inputs `[B, ...]`, with labels and weights `[B]`."""

    inputs: jax.Array
    labels: jax.Array
    weights: jax.Array


class Chunk(NamedTuple):
    """Several batches stacked as `[steps_per_chunk, B, ...]`. Only the first `steps` are not padding."""

    batches: Examples
    steps: int


class Order(NamedTuple):
    """Shuffles the examples into batches. The last, partial batch is dropped, and differs in every epoch."""

    key: jax.Array
    examples: int  # How many there are.
    batch_size: int
    steps_per_chunk: int
    lengths: np.ndarray | None = None  # Of padded inputs, which are then batched with others of like length.

    def chunks(self, epoch: int) -> Iterator[tuple[np.ndarray, int]]:
        """Shuffles the examples into one epoch's batches, and yields them `steps_per_chunk` at a time.

        Yields:
          The example indices `[steps_per_chunk, batch_size]`, and how many of those batches are not padding.
        """
        steps = self.examples // self.batch_size
        shuffled = jax.device_get(jax.random.permutation(jax.random.fold_in(self.key, epoch), self.examples))
        batches = shuffled[: steps * self.batch_size].reshape(steps, -1)
        if self.lengths is not None:  # Batch texts of like length together, so that they need less padding.
            batches = grouped_batches(batches, self.lengths)
        for start in range(0, steps, self.steps_per_chunk):
            # "clip" pads the last chunk by repeating its last batch.
            padded = batches.take(np.arange(start, start + self.steps_per_chunk), axis=0, mode="clip")
            yield padded, min(self.steps_per_chunk, steps - start)


def _weights(split: Split) -> np.ndarray:
    """Returns the example weights normalised to mean 1, or ones if the split has none."""
    weights = split.annotations.weights
    if weights is None:
        return np.ones(len(split.y), np.float32)
    return (weights / weights.mean()).astype(np.float32)


class InMemory:
    """A source of batches that replicates the whole split on every device, and gathers batches there."""

    def __init__(self, split: Split, order: Order, devices: Devices):
        def gather(examples: Examples, rows: jax.Array, length: int | None) -> Examples:
            """Picks the batches `rows` `[steps, B]`, and trims padded inputs to `length`, if given."""
            return Examples(
                examples.inputs[rows][:, :, :length], examples.labels[rows], examples.weights[rows]
            )

        devices.check_fits(np.asarray(split.x).nbytes)
        self._order = order  # Says which examples make up each epoch's batches.
        # Copy the whole split to every device once, so that an epoch only sends row indices.
        self._examples = Examples(*devices.put((split.x, split.y, _weights(split))))
        # `length` is static, because it sets the shape of the result.
        self._gather = jax.jit(gather, static_argnums=2, out_shardings=devices.chunk_sharding)

    def epoch(self, epoch: int) -> Iterator[Chunk]:
        """Yields one epoch's chunks, sharded across the devices. They depend only on the seed and `epoch`."""
        for rows, steps in self._order.chunks(epoch):
            # Only texts have lengths. A chunk is trimmed to its longest text's length, rounded up.
            length = None if self._order.lengths is None else training_length(self._order.lengths[rows])
            yield Chunk(self._gather(self._examples, rows, length), steps)


class FromDisk:
    """Streams the same batches as `InMemory` from disk. Each host decodes only its own shards."""

    def __init__(self, images: Streamed, split: Split, order: Order, devices: Devices):
        self._images = images  # Still on disk, and decoded on demand.
        self._labels = split.y
        self._weights = _weights(split)
        self._order = order  # Says which examples make up each epoch's batches.
        self._sharding = devices.chunk_sharding  # Splits `[steps, B, ...]` across the devices, along B.
        # A host decodes only the part of each batch that goes to its own devices. If their slices of a batch
        # are 4:6 and 6:8, `_local_positions` is [4, 5, 6, 7].
        device_slices = devices.batch_sharding.addressable_devices_indices_map((order.batch_size,)).values()
        self._local_positions = np.sort(
            np.concatenate([np.arange(order.batch_size)[device_slice] for device_slice in device_slices])
        )

    def epoch(self, epoch: int) -> Iterator[Chunk]:
        """Yields one epoch's chunks, sharded across the devices. They depend only on the seed and `epoch`."""
        # Each chunk's example indices `[steps_per_chunk, this host's part of B]`, and its real steps.
        chunks = [(rows[:, self._local_positions], steps) for rows, steps in self._order.chunks(epoch)]
        # Decode the whole epoch as one stream, which yields the images of one chunk at a time.
        epoch_rows = np.concatenate([rows.ravel() for rows, _ in chunks])
        images_per_chunk = self._order.steps_per_chunk * len(self._local_positions)
        decoded = self._images[epoch_rows].batches(images_per_chunk)
        for (rows, steps), flat_images in zip(chunks, decoded, strict=True):
            images = flat_images.reshape(*rows.shape, *flat_images.shape[1:])
            inputs, labels, weights = (
                jax.make_array_from_process_local_data(self._sharding, local)
                for local in (images, self._labels[rows], self._weights[rows])
            )
            yield Chunk(Examples(inputs, labels, weights), steps)


def batch_source(split: Split, order: Order, devices: Devices) -> InMemory | FromDisk:
    return (
        FromDisk(split.x, split, order, devices)
        if isinstance(split.x, Streamed)
        else InMemory(split, order, devices)
    )
