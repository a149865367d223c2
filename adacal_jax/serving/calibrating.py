"""Applying a saved calibrator to new predictions, a block at a time."""

import collections
import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from adacal_jax._io.arrays import Stored, mapped_array, stored_arrays
from adacal_jax._io.tables import names
from adacal_jax._io.tables.contents import Contents, not_a_number
from adacal_jax._io.tables.opening import open_source
from adacal_jax._io.tables.table import Block, TableReader, listed, numbers, to_column
from adacal_jax._io.tables.typed import is_frame, with_lists_expanded
from adacal_jax.errors import UserError
from adacal_jax.posthoc import Calibrator
from adacal_jax.posthoc.columns import holds_logits, value_columns
from adacal_jax.predictions.arrays import values_key
from adacal_jax.predictions.matching import class_positions
from adacal_jax.predictions.values import Place, checked_cells, checked_values
from adacal_jax.serving.answers import Answer, Answers
from adacal_jax.serving.flags import InputFlags

_BLOCK_VALUES = 500_000


class _Applier:
    """Validates and calibrates blocks of predictions, and collects notes for the user.

    `is_assumed` means that `from_logits` was only assumed from the data that the calibrator was fitted on.
    """

    def __init__(self, calibrator: Calibrator, from_logits: bool, is_assumed: bool):
        self._calibrator, self._from_logits = calibrator, from_logits
        self._in_doubt = from_logits and is_assumed
        self._unseen: collections.Counter[str] = collections.Counter()
        self._notes: list[str] = []

    def apply(self, values: np.ndarray, segments: dict[str, np.ndarray], place: Place) -> np.ndarray:
        """Returns the calibrated probabilities of `[N, K]` values or `[N, 1]` binary scores."""
        if self._in_doubt and values.min() >= 0 and values.max() <= 1:
            raise UserError(
                "The calibrator was fitted on logits, but these values all lie between 0 and 1. If they are "
                "probabilities pass --nofrom_logits, and if logits, --from_logits."
            )
        self._in_doubt = False
        check = checked_cells if self._calibrator.multilabel else checked_values
        values, notes = check(values, self._from_logits, place)
        self._notes = self._notes or notes
        for cut in self._calibrator.cuts:
            self._unseen[cut.column] += int((cut.numbers(segments[cut.column]) == len(cut.names)).sum())
        return np.asarray(self._calibrator.predict(values, segments, from_logits=self._from_logits))

    def notes(self) -> list[str]:
        unseen = [
            f"Warning: {count:,} rows have an unseen value of {column!r}, so got no segment correction."
            for column, count in self._unseen.items()
            if count
        ]
        return [*self._notes, *unseen]


def _segment_column(table: TableReader, name: str) -> int:
    if len(matches := table.find(name)) != 1:
        raise table.fail(f"The calibrator needs exactly one segment column named {name!r}.")
    return matches[0]


def _on_table(table: TableReader, calibrator: Calibrator, request: InputFlags, skip_blank: bool) -> Answers:
    table = with_lists_expanded(table, lambda name: f"{name}_0" in calibrator.columns)
    columns = value_columns(
        table, calibrator, [request.score_column] if request.score_column else request.class_columns or ()
    )
    segments = {cut.column: _segment_column(table, cut.column) for cut in calibrator.cuts}
    table.refuse_unreadable([*columns, *segments.values()])
    headers = [table.header[column] for column in columns]
    from_logits = holds_logits(headers, calibrator) if request.from_logits is None else request.from_logits
    is_explicit = request.from_logits is not None or names.says_logits(headers)
    applier = _Applier(calibrator, from_logits, not is_explicit and tuple(headers) != calibrator.columns)

    def answer(block: Block) -> Answer:
        values = np.column_stack([numbers(block.columns[column]) for column in columns])
        if (gaps := np.isnan(values)).any():
            row, column = divmod(int(gaps.argmax()), len(columns))
            raise not_a_number(table, block.lines[row], columns[column])
        contents = Contents(table, block.lines, values, dict(enumerate(block.columns)))
        block_segments = {
            cut.column: contents.categories(segments[cut.column])
            if cut.edges is None
            else contents.column(segments[cut.column]).numbers()
            for cut in calibrator.cuts
        }
        probs = applier.apply(
            values,
            block_segments,
            lambda row, k: table.place(block.lines[row], None if k is None else columns[k]),
        )
        return Answer(block.columns, probs, block.lines)

    reading = f"Read as {'logits' if from_logits else 'probabilities'}: {listed(headers)}"
    blocks = map(answer, table.blocks() if skip_blank else table.all_rows())
    return Answers(table.header, headers, blocks, lambda: [reading, *table.notes, *applier.notes()])


def _other_arrays(stored: dict[str, Stored], rows: int, calibrator: Calibrator) -> dict[str, np.ndarray]:
    """Returns an .npz file's columns, such as its labels and dates."""
    columns = {name: x.read() for name, x in stored.items() if x.shape == (rows,) and name != "class_names"}
    if (
        calibrator.multilabel
        and "labels" in stored
        and stored["labels"].shape == (rows, len(calibrator.class_names))
    ):
        tags = (f"label_{name}" for name in calibrator.class_names)
        columns |= dict(zip(tags, stored["labels"].read().T, strict=True))
    return columns


def _on_arrays(path: Path, calibrator: Calibrator, request: InputFlags, other_arrays: bool) -> Answers:
    stored = stored_arrays(path) if path.suffix.lower() == ".npz" else {}
    from_logits = calibrator.from_logits if request.from_logits is None else request.from_logits
    if path.suffix.lower() == ".npz":
        key = values_key(path, stored, bool(request.from_logits))
        values, from_logits = stored[key].read(), key == "logits"
    else:
        values = mapped_array(path)
    count, order = len(calibrator.class_names), None
    if (
        values.dtype.kind not in "fiu"
        or not values.size
        or values.shape[1:] not in ([(count,), (), (1,)] if count == 2 else [(count,)])
    ):
        raise UserError(
            f"The calibrator is for {count} classes, but {path} holds {values.dtype} of shape {values.shape}."
        )
    if "class_names" in stored and values.shape[1:] == (count,):
        file_classes = stored["class_names"].read().astype(str).tolist()
        if (order := class_positions(file_classes, calibrator.class_names)) is None:
            raise UserError(
                f"{path} is for the classes {listed(file_classes)}, and the calibrator for "
                f"{listed(calibrator.class_names)}."
            )
    if missing := [cut.column for cut in calibrator.cuts if cut.column not in stored]:
        raise UserError(
            f"The calibrator needs the segment column {missing[0]!r}, which {path} lacks. "
            "Give a table or an .npz file that has it."
        )
    segments = {cut.column: stored[cut.column].read() for cut in calibrator.cuts}
    others = _other_arrays(stored, len(values), calibrator) if other_arrays else {}
    values = values.reshape(len(values), -1)
    applier = _Applier(calibrator, from_logits, request.from_logits is None and not stored)

    def place(start: int, row: int, column: object) -> str:
        return f"{path}, row {start + row} (from 0)"

    def answers() -> Iterator[Answer]:
        size = max(1, _BLOCK_VALUES // values.shape[1])
        for start in range(0, len(values), size):
            rows = slice(start, start + size)
            block_segments = {name: column[rows] for name, column in segments.items()}
            block = np.array(values[rows][:, order or slice(None)], np.float64)
            columns = [to_column(column[rows]) for column in others.values()]
            yield Answer(columns, applier.apply(block, block_segments, functools.partial(place, start)))

    reading = f"Read as {'logits' if from_logits else 'probabilities'}."
    return Answers(list(others), [], answers(), lambda: [reading, *applier.notes()])


def calibrated(source: object, calibrator: Calibrator, request: InputFlags, other_arrays: bool) -> Answers:
    """Calibrates a file, a DataFrame or an array. `other_arrays` makes columns of an .npz file's arrays."""
    if isinstance(source, Path) and source.suffix.lower() in (".npy", ".npz"):
        return _on_arrays(source, calibrator, request, other_arrays)
    if isinstance(source, Path) or is_frame(source):
        return _on_table(open_source(source, request.dialect), calibrator, request, isinstance(source, Path))
    probs = np.asarray(calibrator.predict(source, from_logits=request.from_logits))  # type: ignore[arg-type]
    return Answers([], [], iter([Answer([], probs.reshape(len(probs), -1))]), list)
