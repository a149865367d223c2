"""Writing the input rows with their predicted probabilities appended."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from adacal_jax._io.files import atomic
from adacal_jax._io.tables.writing import write_table


class Answer(NamedTuple):
    """A block of the input's columns, and its probabilities `[N, K]` or scores `[N, 1]`."""

    columns: list[pa.Array]
    probs: np.ndarray


def _header(input_names: Sequence[str], added: Sequence[str]) -> list[str]:
    """Returns the output header. An input column whose name clashes with a new one is prefixed `input_`."""

    def renamed(name: str) -> str:
        while name in added or name in input_names:
            name = f"input_{name}"
        return name

    return [*(renamed(name) if name in added else name for name in input_names), *added]


def write_answers(path: Path, given: Sequence[str], added: Sequence[str], answers: Iterable[Answer]) -> str:
    """Streams the answers to `path`, one block at a time. An `.npy` file gets only the probabilities.

    Args:
      path: the output file.
      given: the names of the input's columns.
      added: the names of the probability columns.
      answers: the blocks to write.

    Returns:
      A line that says what was written.
    """
    count = 0

    def counted() -> Iterator[Answer]:
        nonlocal count
        for answer in answers:
            count += len(answer.probs)
            yield answer

    if path.suffix.lower() == ".npy":
        with atomic(path) as file:

            def write_header() -> None:  # NumPy pads the header, so it can be rewritten with the final count.
                shape = (count,) if len(added) == 1 else (count, len(added))
                np.lib.format.write_array_header_1_0(
                    file, {"descr": "<f8", "fortran_order": False, "shape": shape}
                )

            write_header()
            for answer in counted():
                file.write(answer.probs.astype("<f8").tobytes())
            file.seek(0)
            write_header()
        return f"Wrote {count:,} rows to {path}."
    header = _header(given, added)
    write_table(path, header, ([*columns, *map(pa.array, probs.T)] for columns, probs in counted()))
    renamed = (
        " The input's own columns of those names now start with input_."
        if header[: len(given)] != list(given)
        else ""
    )
    return (
        f"Wrote {count:,} rows to {path}, with {added[0]}{' and so on' if len(added) > 1 else ''}.{renamed}"
    )
