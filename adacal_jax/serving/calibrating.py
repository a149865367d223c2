"""Applying a saved calibrator to new predictions, a block at a time."""

import collections
from pathlib import Path

import numpy as np

from adacal_jax._io.arrays import Stored, mapped_array, stored_arrays
from adacal_jax._io.tables import names
from adacal_jax._io.tables.contents import Contents
from adacal_jax._io.tables.opening import open_source
from adacal_jax._io.tables.table import Block, TableReader, as_floats, listed, to_column
from adacal_jax._io.tables.typed import is_frame, with_lists_expanded
from adacal_jax.errors import UserError
from adacal_jax.posthoc import Calibrator
from adacal_jax.posthoc.columns import holds_logits, value_columns
from adacal_jax.predictions.arrays import values_key
from adacal_jax.predictions.checked import refuse_if_also_names
from adacal_jax.predictions.matching import class_positions
from adacal_jax.predictions.values import Place, checked_values
from adacal_jax.serving.answers import Answer, Answers
from adacal_jax.serving.flags import InputFlags

_BLOCK_VALUES = 500_000


class _BlockCalibrator:
    """Validates and calibrates blocks of predictions, and collects notes for the user."""

    def __init__(self, calibrator: Calibrator, from_logits: bool, from_logits_is_a_guess: bool):
        self._calibrator, self._from_logits = calibrator, from_logits
        # Values that are only guessed to be logits are refused if the first block looks like probabilities.
        self._refuse_probs = from_logits and from_logits_is_a_guess
        # By segment column, such as "region", the number of rows with a value that the fit never saw.
        self._rows_in_unseen_segments: collections.Counter[str] = collections.Counter()
        self._notes: list[str] = []

    def apply(self, values: np.ndarray, segments: dict[str, np.ndarray], place: Place) -> np.ndarray:
        """Returns the calibrated probabilities of `[N, K]` values or `[N, 1]` binary scores.

        `segments` has the `[N]` values of each segment column, and `place` locates a bad value for an error.
        """
        if self._refuse_probs and values.min() >= 0 and values.max() <= 1:
            raise UserError(
                "The calibrator was fitted on logits, but these values all lie between 0 and 1. If they are "
                "probabilities pass --nofrom_logits, and if logits, --from_logits."
            )
        self._refuse_probs = False  # Only the first block gets that check.
        values, notes = checked_values(values, self._from_logits, place, self._calibrator.multilabel)
        self._notes = self._notes or notes  # Keep only the first notes, so that they do not repeat.
        for cut in self._calibrator.cuts:
            # A category that the fit never saw gets the index after the last segment's.
            is_unseen = cut.segment_indices(segments[cut.column]) == len(cut.names)
            self._rows_in_unseen_segments[cut.column] += int(is_unseen.sum())
        return np.asarray(self._calibrator.predict(values, segments, from_logits=self._from_logits))

    def notes(self) -> list[str]:
        unseen = [
            f"Warning: {count:,} rows have an unseen value of {column!r}, so got no segment correction."
            for column, count in self._rows_in_unseen_segments.items()
            if count
        ]
        return [*self._notes, *unseen]


def _on_table(table: TableReader, calibrator: Calibrator, request: InputFlags, skip_blank: bool) -> Answers:
    """Calibrates the score columns of a table. With `skip_blank`, blank rows are left out."""
    # A column of lists, such as `probs`, stands for the fitted columns `probs_0`, `probs_1` and so on.
    table = with_lists_expanded(table, lambda name: f"{name}_0" in calibrator.columns)
    score_columns = value_columns(
        table, calibrator, [request.score_column] if request.score_column else request.class_columns or ()
    )
    # A `cut` splits the rows into segments by one column, such as region, to correct each separately.
    segment_columns = [  # An error about a missing column quotes `flag` as what asked for it.
        table.column_index(cut.column, flag="The calibrator's segment correction") for cut in calibrator.cuts
    ]
    table.refuse_unreadable([*score_columns, *segment_columns])
    score_names = [table.header[column] for column in score_columns]
    # Logits or probabilities? The flag decides, or else the columns' names, or else it is as in the fit.
    from_logits = (
        holds_logits(score_names, calibrator) if request.from_logits is None else request.from_logits
    )
    names_confirm_it = names.says_logits(score_names) or tuple(score_names) == calibrator.columns
    block_calibrator = _BlockCalibrator(
        calibrator, from_logits, from_logits_is_a_guess=request.from_logits is None and not names_confirm_it
    )

    def answer(block: Block) -> Answer:
        values = np.column_stack([as_floats(block.columns[column]) for column in score_columns])
        contents = Contents.of_block(table, block)._replace(values=values)
        contents.refuse_missing(score_columns)
        segments = {  # A cut with `edges` bins numbers. Any other goes by category.
            cut.column: contents.categories(index) if cut.edges is None else contents.column(index).numbers()
            for cut, index in zip(calibrator.cuts, segment_columns, strict=True)
        }
        probs = block_calibrator.apply(
            values,
            segments,
            # Locates a bad value in the table. `k` is its column in `values`, or None for the whole row.
            place=lambda row, k: contents.describe_location(row, None if k is None else score_columns[k]),
        )
        return Answer(block, probs)

    read_as_note = f"Read as {'logits' if from_logits else 'probabilities'}: {listed(score_names)}"
    return Answers(
        table,
        score_columns=score_names,
        blocks=map(answer, table.blocks() if skip_blank else table.blocks_with_blanks()),
        notes=lambda: [read_as_note, *table.notes, *block_calibrator.notes()],
    )


def _other_arrays(
    stored: dict[str, Stored],
    values_shape: tuple[int, ...],
    class_order: list[int] | slice,
    calibrator: Calibrator,
) -> dict[str, np.ndarray]:
    """Returns an .npz file's per-row arrays, such as dates, with its `labels` as a table would have them.

    Like the score columns, the labels follow the file's own order of the classes. `class_order` has the
    file's column for each of the calibrator's classes.
    """
    columns = {
        name: array.read()
        for name, array in stored.items()
        if array.shape == values_shape[:1] and name != "class_names"
    }
    if "labels" not in stored or values_shape[1:] != (len(calibrator.class_names),):  # Or a single score.
        return columns
    labels = columns["labels"] if "labels" in columns else stored["labels"].read()
    class_names = np.array(calibrator.class_names)
    class_names[class_order] = calibrator.class_names  # As the calibrator spells them, in the file's order.
    if calibrator.multilabel and labels.shape == values_shape:
        columns |= {f"label_{name}": column for name, column in zip(class_names, labels.T, strict=True)}
    elif "labels" in columns and labels.dtype.kind in "biuf":
        is_index = np.isin(labels, range(len(class_names)))
        if (is_index | np.isnan(labels)).all():  # NaN marks a row that has no label yet.
            refuse_if_also_names({str(int(k)) for k in np.unique(labels[is_index])}, class_names.tolist())
            columns["labels"] = np.where(is_index, class_names[np.where(is_index, labels, 0).astype(int)], "")
    return columns


def _class_order(
    path: Path, values: np.ndarray, stored: dict[str, Stored], calibrator: Calibrator
) -> list[int] | slice:
    """Checks that `values` fit the calibrator's classes. Returns the index that orders their columns."""
    num_classes = len(calibrator.class_names)
    # Two classes may also come as one score per row.
    row_shapes = [(num_classes,), (), (1,)] if num_classes == 2 else [(num_classes,)]
    if values.dtype.kind not in "fiu" or not values.size or values.shape[1:] not in row_shapes:
        raise UserError(
            f"The calibrator is for {num_classes} classes, but {path} holds {values.dtype} of shape "
            f"{values.shape}."
        )
    if "class_names" not in stored or values.shape[1:] != (num_classes,):
        return slice(None)  # There is nothing to match by name, so keep the order.
    file_classes = stored["class_names"].read().astype(str).tolist()
    if (order := class_positions(file_classes, calibrator.class_names)) is None:
        raise UserError(
            f"{path} is for the classes {listed(file_classes)}, and the calibrator for "
            f"{listed(calibrator.class_names)}."
        )
    return order


def _on_arrays(path: Path, calibrator: Calibrator, request: InputFlags, other_arrays: bool) -> Answers:
    """Calibrates an .npy or .npz file. With `other_arrays`, its other per-row arrays become columns."""
    is_npz = path.suffix.lower() == ".npz"
    if is_npz:
        stored = stored_arrays(path)
        values_name = values_key(path, stored, bool(request.from_logits))  # "logits" or "probs".
        values, from_logits = stored[values_name].read(), values_name == "logits"
    else:  # An .npy file is one unnamed array, which is memory-mapped.
        stored, values = {}, mapped_array(path)
        from_logits = calibrator.from_logits if request.from_logits is None else request.from_logits
    class_order = _class_order(path, values, stored, calibrator)
    # A `cut` splits the rows into segments by one column, such as region, to correct each separately.
    if missing := [cut.column for cut in calibrator.cuts if cut.column not in stored]:
        raise UserError(
            f"The calibrator needs the segment column {missing[0]!r}, which {path} lacks. "
            "Give a table or an .npz file that has it."
        )
    segments = {cut.column: stored[cut.column].read() for cut in calibrator.cuts}
    other_columns = _other_arrays(stored, values.shape, class_order, calibrator) if other_arrays else {}
    values = values.reshape(len(values), -1)  # `[N]` binary scores become `[N, 1]`.
    block_calibrator = _BlockCalibrator(
        calibrator, from_logits, from_logits_is_a_guess=request.from_logits is None and not is_npz
    )
    block_rows = max(1, _BLOCK_VALUES // values.shape[1])

    def answer(start: int) -> Answer:
        rows = slice(start, start + block_rows)
        probs = block_calibrator.apply(
            values=np.array(values[rows][:, class_order], np.float64),
            segments={name: column[rows] for name, column in segments.items()},
            place=lambda row, _: f"{path}, row {start + row} (from 0)",
        )
        columns = [to_column(column[rows]) for column in other_columns.values()]
        return Answer(Block.numbered(columns, len(probs), rows_before=start), probs)

    read_as_note = f"Read as {'logits' if from_logits else 'probabilities'}."
    return Answers(
        TableReader(str(path), header=list(other_columns)),
        score_columns=[],
        blocks=map(answer, range(0, len(values), block_rows)),
        notes=lambda: [read_as_note, *block_calibrator.notes()],
    )


def calibrated(source: object, calibrator: Calibrator, request: InputFlags, other_arrays: bool) -> Answers:
    """Calibrates a file, a DataFrame or an array. `other_arrays` makes columns of an .npz file's arrays."""
    if isinstance(source, Path) and source.suffix.lower() in (".npy", ".npz"):
        return _on_arrays(source, calibrator, request, other_arrays)
    if isinstance(source, Path) or is_frame(source):
        # A DataFrame's blank rows are not skipped, so that the answers line up with its index.
        return _on_table(
            open_source(source, request.dialect), calibrator, request, skip_blank=isinstance(source, Path)
        )
    probs = np.asarray(calibrator.predict(source, from_logits=request.from_logits))  # type: ignore[arg-type]
    return Answers(
        TableReader("The array", header=[]),
        score_columns=[],
        blocks=iter([Answer(Block.numbered([], len(probs)), probs.reshape(len(probs), -1))]),
        notes=list,  # A function that returns no notes.
    )
