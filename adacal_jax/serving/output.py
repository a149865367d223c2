"""Writing the input rows with their predicted probabilities appended."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from adacal_jax._io.files import atomic
from adacal_jax._io.tables.writing import joined_header, write_table
from adacal_jax.posthoc import Calibrator
from adacal_jax.serving.answers import Answer, Answers


def _decision_columns(calibrator: Calibrator, probs: np.ndarray) -> list[pa.Array]:
    """Returns the columns `decision` and `refer`, or none if the calibrator has no rule."""
    if calibrator.rule is None:
        return []
    classes, refer = map(np.asarray, calibrator.rule.choose(probs))
    if calibrator.multilabel:
        names = np.array(calibrator.class_names, object)
        return [pa.array(["|".join(names[row == 1]) for row in classes]), pa.array(refer.any(1))]
    return [pa.array(calibrator.class_names).take(classes), pa.array(refer)]


def write_answers(path: Path, answers: Answers, calibrator: Calibrator) -> str:
    """Streams the answers to `path`, and returns a line that says what was written.

    If the calibrator has a decision rule, a table also gets the columns `decision` and `refer`. An `.npy`
    file gets only the probabilities.
    """
    given, added, count = answers.header, calibrator.output_columns(answers.width), 0

    def counted() -> Iterator[Answer]:
        nonlocal count
        for answer in answers.blocks:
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
        hint = "" if calibrator.rule is None else " For the decisions too, write a table such as .csv."
        return f"Wrote {count:,} rows to {path}.{hint}"
    decisions = [] if calibrator.rule is None else ["decision", "refer"]
    header = joined_header(given, [*added, *decisions])
    blocks = (
        [*columns, *map(pa.array, probs.T), *_decision_columns(calibrator, probs)]
        for columns, probs, _ in counted()
    )
    write_table(path, header, blocks)
    renamed = (
        " The input's own columns of those names now start with input_."
        if header[: len(given)] != list(given)
        else ""
    )
    listing = f"{added[0]} and so on" if len(added) > 1 else added[0]
    listing += ", decision and refer" if decisions else ""
    return f"Wrote {count:,} rows to {path}, with {listing}.{renamed}"
