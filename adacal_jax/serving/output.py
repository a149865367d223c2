"""Writing the input rows with their predicted probabilities appended."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from adacal_jax._io.files import atomic
from adacal_jax._io.tables.writing import joined_header, write_table
from adacal_jax.posthoc import Calibrator
from adacal_jax.serving.answers import Answer, Answers


def _added_columns(calibrator: Calibrator, answer: Answer) -> list[pa.Array]:
    """Returns the probabilities; then, where they apply, `decision`, `refer` and `unfamiliar`."""
    columns = list(answer.probs.T)
    if calibrator.rule is not None:
        classes, refer = map(np.asarray, calibrator.rule.choose(answer.probs))
        names = np.array(calibrator.class_names, object)
        if calibrator.multilabel:
            columns += [["|".join(names[row == 1]) for row in classes], refer.any(1)]
        else:
            columns += [names[classes], refer if answer.unfamiliar is None else refer | answer.unfamiliar]
    if answer.unfamiliar is not None:
        columns.append(answer.unfamiliar)
    return list(map(pa.array, columns))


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
    others = ([] if calibrator.rule is None else ["decision", "refer"]) + [
        "unfamiliar"
    ] * answers.flags_unfamiliar
    header = joined_header(given, [*added, *others])
    blocks = ([*answer.columns, *_added_columns(calibrator, answer)] for answer in counted())
    write_table(path, header, blocks)
    renamed = (
        " The input's own columns of those names now start with input_."
        if header[: len(given)] != list(given)
        else ""
    )
    listing = f"{added[0]} and so on" if len(added) > 1 else added[0]
    listing += "".join(f", {name}" for name in others)
    return f"Wrote {count:,} rows to {path}, with {listing}.{renamed}"
