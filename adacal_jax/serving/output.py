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


def _write_npy(path: Path, blocks: Iterator[Answer], width: int) -> int:
    """Streams the blocks' `[N, width]` probabilities to an .npy file. Returns the number of rows."""
    with atomic(path) as file:

        def write_header(num_rows: int) -> None:
            shape = (num_rows,) if width == 1 else (num_rows, width)
            np.lib.format.write_array_header_1_0(
                file, {"descr": "<f8", "fortran_order": False, "shape": shape}
            )

        num_rows = 0
        write_header(num_rows)
        for answer in blocks:
            num_rows += len(answer.probs)
            file.write(answer.probs.astype("<f8").tobytes())
        file.seek(0)
        write_header(num_rows)  # NumPy pads the header, so it can be rewritten with the final count.
    return num_rows


def write_answers(path: Path, answers: Answers, calibrator: Calibrator) -> str:
    """Streams the answers to `path`, and returns a line that says what was written.

    If the calibrator has a decision rule, a table also gets the columns `decision` and `refer`. An `.npy`
    file gets only the probabilities.
    """
    first_block = next(answers.blocks)  # It shows which columns will be added.
    # The probability columns come first, as in ["p_cat", "p_dog", "decision", "refer"].
    added_names, num_probs = list(first_block.added_columns(calibrator)), first_block.probs.shape[1]
    blocks = itertools.chain([first_block], answers.blocks)
    if path.suffix.lower() == ".npy":
        num_rows = _write_npy(path, blocks, width=num_probs)
        hint = "" if calibrator.rule is None else " For the decisions too, write a table such as .csv."
        return f"Wrote {num_rows:,} rows to {path}.{hint}"
    block_sizes = []  # Filled as the blocks are written, to count the rows.

    def output_columns(answer: Answer) -> list[pa.Array]:
        block_sizes.append(len(answer.probs))
        return [*answer.rows.columns, *map(pa.array, answer.added_columns(calibrator).values())]

    # `joined_header` prefixes "input_" to an input column that has the name of an added one.
    write_table(path, joined_header(answers.table.header, added_names), map(output_columns, blocks))
    clash_note = (
        " The input's own columns of those names now start with input_."
        if any(name in added_names for name in answers.table.header)
        else ""
    )
    probs_summary = f"{added_names[0]} and so on" if num_probs > 1 else added_names[0]
    listing = ", ".join([probs_summary, *added_names[num_probs:]])  # "p_cat and so on, decision, refer".
    return f"Wrote {sum(block_sizes):,} rows to {path}, with {listing}.{clash_note}"
