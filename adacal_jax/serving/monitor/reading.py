"""Reading new rows through a deployed calibrator."""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from adacal_jax._io.arrays import is_array_file
from adacal_jax._io.cells import category, key
from adacal_jax._io.tables import names
from adacal_jax._io.tables.contents import Contents
from adacal_jax._io.tables.opening import open_source
from adacal_jax._io.tables.table import TableReader, distinct, listed
from adacal_jax.data.tables.column_types import fit_feature
from adacal_jax.data.tables.features import Feature
from adacal_jax.errors import UserError
from adacal_jax.posthoc import Calibrator
from adacal_jax.posthoc.reference import Reference, most_rows, sampled_rows
from adacal_jax.predictions.label_flags import class_indices
from adacal_jax.predictions.labels import Labels, usual_pair
from adacal_jax.predictions.multilabel import label_column_of
from adacal_jax.predictions.reading import MAX_VALUES
from adacal_jax.predictions.tasks import Binary, task_for
from adacal_jax.serving.answers import Answer
from adacal_jax.serving.deployment import Deployment
from adacal_jax.serving.monitor import periods
from adacal_jax.serving.monitor.flags import MonitorFlags
from adacal_jax.serving.monitor.late_labels import join_labels, tidy_ids
from adacal_jax.serving.monitor.rows import UNLABELLED, NewRows
from adacal_jax.serving.predicting import NO_REFERENCE

# Columns that are not watched unless they are named: outputs, IDs, and times, which always move.
_NOT_INPUTS = "|".join(
    [
        names.TRUTH,
        names.PREDICTION,
        names.IDENTIFIER,
        names.ROW_NUMBER,
        "decision|refer|calibrated|p_.*",
        "(.*_)?(year|quarter|month|week|day|date|time|timestamp|period)",
    ]
)


class Sources(NamedTuple):
    """The new rows, and optionally the reference rows and the late labels. Each is a path or a DataFrame."""

    input: object
    reference: object = None
    labels: object = None


class Baseline(NamedTuple):
    """What new rows are compared with: the reference's scores, and input columns with their histograms."""

    reference: Reference
    inputs: Mapping[str, Feature]


class NewData(NamedTuple):
    """The rows of `--input`, the names of the periods, and each row's index into those."""

    rows: NewRows
    period_names: list[str]
    periods: np.ndarray
    label_columns: list[str]
    sampling_columns: dict[str, str | None]  # The names of its `weight_column` and `group_column`.
    notes: list[str]


class _File:
    """Calibrates a file's blocks, and collects the columns that are asked for in compact form.

    `parts` holds a list of arrays, one per block, under "lines", "probs", "decisions" and "weights", under
    the index of each text column, and under `(name, "input")` for each input column that is watched.
    """

    def __init__(self, deployment: Deployment, source: object, request: MonitorFlags):
        self.calibrator = deployment.calibrator
        self.answers = deployment.answers(source, request, allow_unusual=True, other_arrays=True)
        name = str(source) if isinstance(source, Path) else "The DataFrame"
        # A table without rows, to look up columns by name and to word errors.
        self.table = TableReader(name, self.answers.header, sample=[], read=lambda _: iter(()))
        self.weight_column, self.group_column = (
            getattr(request, role) or deployment.fitted_column(role, self.table.header)
            for role in ("weight_column", "group_column")
        )
        self.parts: dict[object, list[np.ndarray]] = collections.defaultdict(list)
        self._text_codes: dict[int, dict[str, int]] = collections.defaultdict(dict)
        self._num_rows = 0

    def optional_column(self, name: str | None) -> int | None:
        return next(iter(self.table.find(name)), None) if name else None

    def add(self, answer: Answer) -> Contents:
        """Keeps a block's line numbers, probabilities and decisions, and returns its other columns."""
        start, self._num_rows = self._num_rows, self._num_rows + len(answer.probs)
        if self._num_rows * answer.probs.shape[1] > MAX_VALUES:
            raise UserError(
                f"{self.table.name} has over {MAX_VALUES:,} scores. Monitor a sample or a part of it."
            )
        # Rows that come from no table are numbered from 1.
        lines = np.arange(start, self._num_rows) + 1 if answer.lines is None else answer.lines
        self.parts["lines"].append(lines.astype(np.int32))
        self.parts["probs"].append(self.calibrator.distributions(answer.probs).astype(np.float32))
        if (rule := self.calibrator.rule) is not None:
            classes, refer = rule.choose(answer.probs, answer.unfamiliar)
            # A column per label, or one if not multi-label. `num_classes` stands for "refer".
            decided = np.where(refer, rule.num_classes, classes).reshape(len(lines), -1)
            self.parts["decisions"].append(decided.astype(np.int32))
        return Contents(self.table, lines, values=answer.probs, cells=dict(enumerate(answer.columns)))

    def add_text(self, column: int, cells: pa.Array) -> None:
        """Keeps a block of a text column as integer codes, which mean the same in every block."""
        code_of = self._text_codes[column]
        block_texts, block_codes = distinct(cells)  # The distinct texts, and each row's index into them.
        # A text that no earlier block had gets the next free code.
        codes = np.array([code_of.setdefault(text, len(code_of)) for text in block_texts], np.int32)
        self.parts[column].append(codes[block_codes])

    def pop_joined(self, part: object) -> np.ndarray:
        return np.concatenate(self.parts.pop(part))

    def text_column(self, column: int) -> Labels:
        def place(row: int) -> str:
            return self.table.place(np.concatenate(self.parts["lines"])[row], column)

        return Labels(
            names=list(self._text_codes[column]), codes=np.concatenate(self.parts[column]), place=place
        )


def _label_columns(table: TableReader, deployment: Deployment, request: MonitorFlags) -> list[int]:
    """Returns the index of the label column, or of one for each label of multi-label scores. Empty if none.

    They are those that the flags name, or else the fit's, or else those with a usual name such as "label".
    """
    calibrator = deployment.calibrator
    if calibrator.multilabel:
        label_names: Sequence[str | None] = request.label_columns or [
            label_column_of(tag, table.header) for tag in calibrator.class_names
        ]
        if not any(label_names) and not request.label_column:
            return []
        if None in label_names or len(label_names) != len(calibrator.class_names):
            raise table.fail(
                f"Name the label of each of {listed(calibrator.class_names)} with --label_columns."
            )
        return [table.column(str(name), "--label_columns") for name in label_names]
    if request.label_columns:
        raise UserError("--label_columns is for multi-label scores. Name the labels with --label_column.")
    if request.label_column:
        return [table.column(request.label_column, "--label_column")]
    if fitted := deployment.fitted_column("label_column", table.header):
        return table.find(fitted)
    features = deployment.model.input_type.columns if deployment.model else ()
    model_columns = {  # What the calibrator or the network reads cannot be the label.
        *calibrator.columns,
        *(feature.column for feature in features),
        *(cut.column for cut in calibrator.cuts),
    }
    candidates = [
        k
        for k, name in enumerate(table.header)
        if re.fullmatch(names.TRUTH, key(name)) and name not in model_columns
    ]
    if len(candidates) > 1:
        raise table.fail(
            f"Choose between {listed([table.header[k] for k in candidates])} with --label_column."
        )
    return candidates


def _binary_classes(texts: list[str], calibrator: Calibrator) -> tuple[str, ...]:
    """Returns how classes 0 and 1 are spelled in a column whose distinct labels are `texts`."""
    pair = usual_pair(texts)  # The (negative, positive) pair that they belong to, as ("no", "yes"), or empty.
    if calibrator.multilabel:  # A multi-label column may use any usual pair but (-1, 1).
        return pair if pair and pair[0] != "-1" else ("0", "1")
    fitted = [name.casefold() for name in calibrator.class_names]
    fitted_pair = usual_pair(fitted)
    if pair and fitted_pair and not set(map(str.casefold, texts)) <= set(fitted):
        # Another usual pair than the fit's, such as 0/1 for no/yes. Put it in the order of the fit's classes.
        return pair if fitted[1] == fitted_pair[1] else pair[::-1]
    if pair == ("0", "1") and calibrator.positive == 1 and not set(texts) <= set(fitted):
        return pair  # The labels are class indices, and the fit's names came from --class_names.
    return calibrator.class_names


def _encoded_labels(cells: Labels, calibrator: Calibrator, probs: np.ndarray) -> np.ndarray:
    """Returns `[N]` class indices, with `UNLABELLED` for the empty cells. `probs` is `[N, K]`."""
    cells = cells.normalised()
    known = np.flatnonzero(~cells.among(["nan"]))  # "nan" stands for every missing label.
    encoded = np.full(len(probs), UNLABELLED, np.int32)
    if not len(known):
        return encoded
    # Drop the spellings of missing labels, and renumber the others from 0.
    # `cells.names` are the distinct spellings, and `cells.codes` is each row's index into them.
    present = np.bincount(cells.codes[known], minlength=len(cells.names)) > 0
    texts = [name for name, is_present in zip(cells.names, present, strict=True) if is_present]
    new_code = present.cumsum(dtype=np.int32) - 1  # Each spelling's index into `texts`, if it is there.
    labels = Labels(texts, new_code[cells.codes[known]], place=lambda row: cells.place(known[row]))
    if calibrator.multilabel or len(calibrator.class_names) <= 2:
        encoded[known] = Binary(_binary_classes(texts, calibrator)).encode_labels(labels)
    else:
        task = task_for(calibrator.class_names)
        encoded[known] = class_indices(labels, task, predicted=probs.argmax(1)[known], first_label=None)
    return encoded


def _group_indices(cells: Labels) -> np.ndarray:
    cells.refuse(lambda name: category(name) == category(None), "is a missing group. Fill it in.")
    # Spellings of one category, such as 3 and 3.0, are one group. `codes` is each row's index into `names`.
    _, group_of_name = np.unique(list(map(category, cells.names)), return_inverse=True)
    return group_of_name.astype(np.int32)[cells.codes]


def _tracked_values(feature: Feature, contents: Contents) -> np.ndarray | None:
    """Returns a block's `[N]` values of an input column, or None if its type is not watched for drift."""
    return feature.tracked_values(
        contents.column(contents.table.column(feature.column, flag="The reference"))
    )


def _reference_features(
    new_file: _File, reference_file: _File, source: object, request: MonitorFlags, reserved: set
) -> list[Feature]:
    """Fits an encoding on the reference `source` for each input column to watch.

    Those are `--feature_columns`, or else all that both tables have, apart from the scores, `_NOT_INPUTS` and
    the `reserved` names, which have another role.
    """
    reserved = {
        key(name) for name in (*reserved, *reference_file.answers.scores, *new_file.answers.scores) if name
    }
    wanted = request.feature_columns or [
        name
        for name in reference_file.table.header
        if key(name) not in reserved
        and len(new_file.table.find(name)) == 1
        and not re.fullmatch(_NOT_INPUTS, key(name))
    ]
    # An .npy or .npz file has no input columns to watch by default.
    if not wanted or (isinstance(source, Path) and is_array_file(source) and not request.feature_columns):
        return []
    table = open_source(source, request.dialect)
    columns = [
        table.column(name, "--feature_columns")
        for name in wanted
        if request.feature_columns or table.find(name)
    ]
    contents = Contents.read(table, numeric=[], others=columns)
    features = []
    for column in columns:
        # A column that cannot be read is an error only if it was asked for by name.
        with contextlib.nullcontext() if request.feature_columns else contextlib.suppress(UserError):
            features.append(fit_feature(contents, column, is_categorical=False, infer_types=True))
    return [feature for feature in features if feature is not None]  # None for IDs, free text and constants.


def _baseline(
    deployment: Deployment, request: MonitorFlags, source: object, new_file: _File, reserved: set
) -> Baseline:
    """Summarises the reference rows `source`, or returns what was saved if there are none.

    `reserved` names the columns that are not inputs, such as the labels and the time.
    """
    calibrator = deployment.calibrator
    features = list(deployment.model.input_type.columns if deployment.model else ())
    if source is None:
        if calibrator.reference is None:
            raise UserError(NO_REFERENCE)
        if request.feature_columns:
            raise UserError("--feature_columns needs the rows to compare them with: --reference.")
        # The histograms are unweighted, so they describe the population only if the training rows do.
        usable = () if calibrator.reference.weight_column else features
        return Baseline(
            calibrator.reference, inputs={feature.column: feature for feature in usable if feature.histogram}
        )
    file = _File(deployment, source, request)
    if request.feature_columns or (deployment.model is None):
        features = _reference_features(new_file, file, source, request, reserved)
    weight_index = file.optional_column(file.weight_column)
    group_index = file.optional_column(file.group_column)
    # `file.parts` collects one array per block under each key, and `add` fills in "probs".
    for contents in map(file.add, file.answers.blocks):
        for feature in features:
            if (values := _tracked_values(feature, contents)) is not None:
                file.parts[feature.column, "input"].append(values)
        if weight_index is not None:
            file.parts["weights"].append(contents.weights(weight_index))
        if group_index is not None:
            file.add_text(group_index, contents.cells[group_index])
    rows = NewRows(
        file.pop_joined("probs"),
        weights=None if weight_index is None else file.pop_joined("weights"),
        groups=None if group_index is None else _group_indices(file.text_column(group_index)),
    )
    inputs = {  # The watched features, each with the histogram of its reference values.
        feature.column: dataclasses.replace(
            feature,
            histogram=feature.histogram_of(
                file.pop_joined((feature.column, "input")), rows.weights, rows.effective
            ),
        )
        for feature in features
        if (feature.column, "input") in file.parts
    }
    # A sample is enough to summarise the scores of a large reference.
    rows = rows.take(sampled_rows(len(rows), most_rows(rows.probs[0].size)))
    return Baseline(Reference.of(rows.probs, calibrator.positive, rows.weights, rows.groups), inputs)


def _read_blocks(
    file: _File, baseline: Baseline, columns: Mapping[str, int | None], label_columns: Sequence[int]
) -> list[pa.Array]:
    """Collects every block of the new rows in `file.parts`. Returns each block's IDs, if there are any.

    `columns` has the index of the "time", "weight", "group" and "id" column, or None if there is none.
    """
    ids = []
    for contents in map(file.add, file.answers.blocks):
        # The columns that are kept as text.
        for column in {*label_columns, columns["time"], columns["group"]} - {None}:
            assert column is not None
            cells = contents.cells[column]
            file.add_text(column, periods.without_time_of_day(cells) if column == columns["time"] else cells)
        if columns["weight"] is not None:
            file.parts["weights"].append(contents.weights(columns["weight"]))
        if columns["id"] is not None:
            ids.append(tidy_ids(contents.cells[columns["id"]]))
        for name, feature in baseline.inputs.items():
            assert feature.histogram is not None
            values = np.asarray(_tracked_values(feature, contents))
            file.parts[name, "input"].append(feature.histogram.bins(values))
    return ids


def read_rows(deployment: Deployment, request: MonitorFlags, sources: Sources) -> tuple[Baseline, NewData]:
    """Returns a summary of the reference, and the new rows. New rows of weight 0 are left out."""
    if (sources.labels is None) != (request.id_column is None):
        raise UserError("Give --labels and --id_column together.")
    calibrator = deployment.calibrator
    file = _File(deployment, sources.input, request)
    name_by_role = {
        "time": request.time_column,
        "weight": file.weight_column,
        "group": file.group_column,
        "id": request.id_column,
    }
    columns = {
        role: file.table.column(name, f"--{role}_column") if name else None
        for role, name in name_by_role.items()
    }
    label_table = file.table if sources.labels is None else open_source(sources.labels)
    label_columns = _label_columns(label_table, deployment, request)
    label_names = [label_table.header[column] for column in label_columns]
    # Columns with another role, which are not watched for drift.
    reserved = {*name_by_role.values(), *label_names, getattr(calibrator.reference, "label_column", None)}
    baseline = _baseline(deployment, request, sources.reference, file, reserved)
    ids = _read_blocks(file, baseline, columns, label_columns if sources.labels is None else ())
    notes = file.answers.notes()

    # The labels are in the same file, or else joined from a table of their own.
    if request.id_column is None:
        cells_by_label = list(map(file.text_column, label_columns))
    elif not label_columns:
        raise label_table.fail("Name the labels with --label_column.")
    else:
        joined, join_notes = join_labels(pa.concat_arrays(ids), label_table, request.id_column, label_columns)
        cells_by_label = [Labels(*distinct(cells), place=lambda _: label_table.name) for cells in joined]
        notes += join_notes
    probs = file.pop_joined("probs")
    # `probs` is `[N, L, K]`. It only helps to read multi-class labels, and for those L is 1.
    labels = [_encoded_labels(cells, calibrator, probs[:, 0]) for cells in cells_by_label]
    rows = NewRows(
        probs,
        decisions=file.pop_joined("decisions") if calibrator.rule else None,
        labels=np.column_stack(labels) if labels else None,
        weights=None if columns["weight"] is None else file.pop_joined("weights"),
        groups=None if columns["group"] is None else _group_indices(file.text_column(columns["group"])),
        inputs={name: file.pop_joined((name, "input")) for name in baseline.inputs},
    )

    if columns["time"] is None:
        period_names, period_of_row = periods.by_count(len(rows), request.period_rows or len(rows))
    else:
        period_names, period_of_row = periods.by_time(file.text_column(columns["time"]), request.period)
    if rows.weights is not None:
        if not rows.weights.any():
            raise UserError(f"Every row of {file.table.name} has weight 0.")
        has_weight = rows.weights > 0
        rows, period_of_row = rows.take(has_weight), period_of_row[has_weight]
    columns_read: dict[str, list] = {
        "Labels": label_names,
        "Weights": [file.weight_column],
        "Input columns": list(baseline.inputs),
    }
    notes += [
        f"{role}: {listed(list(map(str, titles)), most=30)}"
        for role, titles in columns_read.items()
        if any(titles)
    ]
    return baseline, NewData(
        rows,
        period_names,
        periods=period_of_row,
        label_columns=label_names,
        sampling_columns={"weight_column": file.weight_column, "group_column": file.group_column},
        notes=notes,
    )
