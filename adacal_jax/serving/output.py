"""Writing the input rows with their predicted probabilities appended."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from adacal_jax._io.files import atomic
from adacal_jax._io.tables.writing import joined_header, write_table
from adacal_jax.posthoc import Calibrator
from adacal_jax.serving.answers import Answer, Answers


def write_answers(path: Path, answers: Answers, calibrator: Calibrator) -> str:
    """Streams the answers to `path`, and returns a line that says what was written.

    If the calibrator has a decision rule, a table also gets the columns `decision` and `refer`. An `.npy`
    file gets only the probabilities.
    """
    given, count, first = answers.header, 0, next(answers.blocks)
    added, width = list(first.added_columns(calibrator)), first.probs.shape[1]

    def counted() -> Iterator[Answer]:
        nonlocal count
        for answer in itertools.chain([first], answers.blocks):
            count += len(answer.probs)
            yield answer

    if path.suffix.lower() == ".npy":
        with atomic(path) as file:

            def write_header() -> None:  # NumPy pads the header, so it can be rewritten with the final count.
                shape = (count,) if width == 1 else (count, width)
                np.lib.format.write_array_header_1_0(
                    file, {"descr": "<f8", "fortran_order": False, "shape": shape}
                )

            write_header()
            for answer in counted():
                file.write(answer.probs.astype("<f8").tobytes())
            file.seek(0)
            write_header()
        hint = "" if calibrator.rule is None else " For the decisions too, write a table such as .csv."
        return f"Wrote {count:,} rows to {path}.{hint}"
    header = joined_header(given, added)
    blocks = ([*x.columns, *map(pa.array, x.added_columns(calibrator).values())] for x in counted())
    write_table(path, header, blocks)
    renamed = (
        " The input's own columns of those names now start with input_."
        if header[: len(given)] != list(given)
        else ""
    )
    listing = ", ".join([added[0] + (" and so on" if width > 1 else ""), *added[width:]])
    return f"Wrote {count:,} rows to {path}, with {listing}.{renamed}"
