"""Numeric arrays that the network takes as they are, such as embeddings or token IDs."""

import dataclasses
from pathlib import Path
from typing import ClassVar

import numpy as np

from adacal_jax._io.arrays import is_array_file, mapped_array, stored_arrays
from adacal_jax._io.memory import check_fits
from adacal_jax.data.images.streamed import in_batches
from adacal_jax.data.input_type import (
    BLOCK_BYTES,
    EncodeOptions,
    InputBlocks,
    InputType,
    Statistics,
    existing_path,
)
from adacal_jax.errors import UserError

_CHUNK_VALUES = 1 << 22
_MAX_DEVIATIONS = 20  # Reject inputs whose mean is more standard deviations from the training mean.


@dataclasses.dataclass(frozen=True, eq=False)
class Array(InputType):
    """Arrays `[N, ...]`, in memory or in an `.npy` or `.npz` file."""

    name: ClassVar[str] = "array"

    def encode(self, source: object, options: EncodeOptions) -> InputBlocks:
        """Checks an array or an array file against the training inputs' shape and `options.statistics`.

        Returns one block, or several if the array is memory-mapped.
        """
        path = existing_path(source)
        x = source if path is None else _read_array(path)
        if isinstance(x, np.memmap) and x.size > 0 and x.ndim > 0:  # Load one block at a time.
            blocks = map(np.array, in_batches(x, max(1, BLOCK_BYTES // x[0].nbytes)))
            return InputBlocks.from_arrays(
                (self._checked(block, options.statistics) for block in blocks), path
            )
        return InputBlocks.from_arrays([self._checked(x, options.statistics)], path)

    def _reshaped(self, x: np.ndarray) -> np.ndarray:
        """A hook for subclasses to adapt a batch's shape before it is checked."""
        return x

    def _checked(self, block: object, statistics: Statistics) -> np.ndarray:
        """Casts a block of inputs, and raises if its shape or scale differs from the training inputs'.

        `self.shape` and `self.dtype` are those of one training example. `statistics` has the training `mean`
        and `std` of each channel or feature, or is empty.
        """
        x = self._reshaped(as_inputs(block, name="given"))
        if x.shape[1:] != self.shape:
            raise UserError(
                f"This run takes a batch of inputs of shape {self.shape}, but x has shape {x.shape}."
            )
        # Images of another dtype than uint8 have raw pixels too if their mean is far above 1.
        takes_pixels = self.dtype == "uint8" or (x.ndim == 4 and statistics and statistics["mean"].min() > 10)
        if takes_pixels and x.dtype.kind == "f":
            # Fractional pixels that are negative, or all at most 1, have been standardised or divided by 255.
            is_rescaled = x.max() <= 1 or (self.dtype == "uint8" and x.min() < 0)
            if is_rescaled and (x % 1).any():
                raise UserError(
                    "This run was trained on pixels from 0 to 255, but x looks rescaled. Pass raw pixels."
                )
        # Compare the overall mean only for images and the like, whose values all share one scale.
        if statistics and (len(self.shape) > 1 or x.dtype == np.uint8):
            mean, deviation = statistics["mean"].mean(), statistics["std"].max()
            if abs(x.mean() - mean) > _MAX_DEVIATIONS * deviation:
                raise UserError(
                    f"This run was trained on values of about {mean:.3g} ± {deviation:.3g}, "
                    f"but those of x average {x.mean():.3g}. "
                    "Scale them as the training inputs were, such as from 0-255 to 0-1."
                )
        return x


def _read_array(path: Path) -> np.ndarray:
    """Memory-maps an `.npy` file, or reads the inputs of an `.npz` file: x, X, images or its only array."""
    if not is_array_file(path):
        raise UserError(f"This run was trained on arrays, so it takes an .npy or .npz file, and not {path}.")
    if path.suffix.lower() == ".npy":
        return mapped_array(path)
    stored = stored_arrays(path)
    keys = [key for key in stored if key in ("x", "X", "images") or len(stored) == 1]
    if len(keys) != 1:
        raise UserError(f"{path} holds {', '.join(stored) or 'nothing'}. Save the inputs as x.")
    return stored[keys[0]].read()


def chunks(x: np.ndarray) -> list[np.ndarray]:
    """Splits `x` along its first axis, so that temporary copies stay small."""
    return np.array_split(x, max(1, min(len(x), x.size // _CHUNK_VALUES)))


def as_inputs(x: object, name: str) -> np.ndarray:
    """Checks that `x` is finite and numeric with examples first, and casts it to uint8, int32 or float32."""
    try:
        x = np.asarray(x)
    except ValueError as error:
        raise UserError(f"The {name} inputs are not all of one shape: {error}") from error
    if x.dtype.kind not in "biuf" and x.dtype.name != "bfloat16":  # Boolean, integer or float.
        raise UserError(f"The {name} inputs must be numbers, not {x.dtype}.")
    if x.ndim < 2 or x.size == 0:
        raise UserError(
            f"The {name} inputs have shape {x.shape}; they must be [examples, ...] and not empty."
        )
    nbytes = x.size * min(x.itemsize, 4)  # 64-bit values are cast to 32 bits below.
    check_fits(nbytes, f"The {name} inputs {x.shape}", "Use fewer or smaller examples.")
    if x.dtype == np.uint8:
        return x
    if x.dtype.kind in "biu" and max(-int(x.min()), int(x.max())) < 2**31:  # Integers that fit in int32.
        return x.astype(np.int32, copy=False)
    x = x.astype(np.float32, copy=False)
    is_finite_example = np.concatenate(
        [np.isfinite(chunk).reshape(len(chunk), -1).all(1) for chunk in chunks(x)]
    )
    if not is_finite_example.all():
        first_bad = np.flatnonzero(~is_finite_example)[0]
        raise UserError(f"Example {first_bad} of the {name} inputs holds NaN or infinity. Fill it in.")
    return x
