"""Reading a file of new rows through a deployed calibrator."""

import collections
import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from adacal_jax._io.cells import category, key
from adacal_jax._io.tables import names
from adacal_jax._io.tables.column import Column
from adacal_jax._io.tables.contents import Contents
from adacal_jax._io.tables.table import TableReader, distinct, listed
from adacal_jax.decisions.rule import REFER
from adacal_jax.errors import UserError
from adacal_jax.metrics.offline.histograms import Histogram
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
from adacal_jax.serving.monitor.rows import UNLABELLED, NewRows
from adacal_jax.serving.predicting import NO_REFERENCE


class Baseline(NamedTuple):
    """What new rows are compared with: the reference's scores, and a run's input columns by name."""

    reference: Reference
    inputs: Mapping[str, Histogram]


class NewData(NamedTuple):
    """The rows of `--input`, the names of the periods, and each row's index into those."""

    rows: NewRows
    period_names: list[str]
    periods: np.ndarray
    label_columns: list[str]
    notes: list[str]


class _File:
    """Calibrates a file's blocks, and collects the columns that are asked for in compact form."""

    def __init__(self, deployment: Deployment, path: Path, request: MonitorFlags):
        self.calibrator = deployment.calibrator
        self.answers = deployment.answers(path, request, allow_unusual=True, other_arrays=True)
        self.table = TableReader(str(path), self.answers.header, [], lambda _: iter(()))
        self.parts: dict[object, list[np.ndarray]] = collections.defaultdict(list)
        self._texts: dict[int, dict[str, int]] = collections.defaultdict(dict)
        self._rows = 0

    def add(self, answer: Answer) -> Contents:
        """Keeps a block's probabilities, and returns its other columns."""
        start, self._rows = self._rows, self._rows + len(answer.probs)
        if self._rows * self.answers.width > MAX_VALUES:
            raise UserError(
                f"{self.table.name} has over {MAX_VALUES:,} scores. Monitor a sample or a part of it."
            )
        lines = np.arange(start, self._rows) + 1 if answer.lines is None else answer.lines
        self.parts["lines"].append(lines.astype(np.int32))
        self.parts["probs"].append(self.calibrator.distributions(answer.probs).astype(np.float32))
        return Contents(self.table, lines, answer.probs, dict(enumerate(answer.columns)))

    def add_text(self, column: int, cells: pa.Array) -> None:
        known, (texts, codes) = self._texts[column], distinct(cells)
        self.parts[column].append(np.array([known.setdefault(x, len(known)) for x in texts], np.int32)[codes])

    def joined(self, part: object) -> np.ndarray:
        return np.concatenate(self.parts.pop(part))

    def text(self, column: int) -> Labels:
        def place(row: int) -> str:
            return self.table.place(np.concatenate(self.parts["lines"])[row], column)

        return Labels(list(self._texts[column]), np.concatenate(self.parts[column]), place)


def _label_columns(table: TableReader, deployment: Deployment, request: MonitorFlags) -> list[int]:
    calibrator = deployment.calibrator
    if calibrator.multilabel:
        found: Sequence[str | None] = request.label_columns or [
            label_column_of(tag, table.header) for tag in calibrator.class_names
        ]
        if not any(found) and not request.label_column:
            return []
        if None in found or len(found) != len(calibrator.class_names):
            raise table.fail(
                f"Name the label of each of {listed(calibrator.class_names)} with --label_columns."
            )
        return [table.column(str(name), "--label_columns") for name in found]
    if request.label_columns:
        raise UserError("--label_columns is for multi-label scores. Name the labels with --label_column.")
    if request.label_column:
        return [table.column(request.label_column, "--label_column")]
    fitted = deployment.label_column or (calibrator.reference and calibrator.reference.label_column)
    if fitted and len(table.find(fitted)) == 1:
        return table.find(fitted)
    inputs = deployment.model.input_type.columns if deployment.model else ()
    used = {*calibrator.columns, *(x.column for x in inputs), *(cut.column for cut in calibrator.cuts)}
    usual = [
        k for k, name in enumerate(table.header) if re.fullmatch(names.TRUTH, key(name)) and name not in used
    ]
    if len(usual) > 1:
        raise table.fail(f"Choose between {listed([table.header[k] for k in usual])} with --label_column.")
    return usual


def _encoded_labels(cells: Labels, calibrator: Calibrator, probs: np.ndarray) -> np.ndarray:
    """Returns `[N]` class indices, with `UNLABELLED` for the empty cells."""
    cells = cells.normalised()
    known = np.flatnonzero(~cells.among(["nan"]))
    encoded = np.full(len(probs), UNLABELLED, np.int32)
    if not len(known):
        return encoded
    present = np.bincount(cells.codes[known], minlength=len(cells.names)) > 0
    texts = [name for name, is_present in zip(cells.names, present, strict=True) if is_present]
    codes = (present.cumsum(dtype=np.int32) - 1)[cells.codes[known]]
    labels, pair = Labels(texts, codes, lambda row: cells.place(known[row])), usual_pair(texts)
    if calibrator.multilabel:
        encoded[known] = Binary(pair if pair[:1] != ("-1",) and pair else ("0", "1")).encode_labels(labels)
    elif len(calibrator.class_names) > 2:
        encoded[known] = class_indices(labels, task_for(calibrator.class_names), probs.argmax(1)[known], None)
    else:
        fitted = [name.casefold() for name in calibrator.class_names]
        classes = calibrator.class_names
        if pair and (fitted_pair := usual_pair(fitted)) and not set(map(str.casefold, texts)) <= set(fitted):
            classes = pair if fitted[1] == fitted_pair[1] else pair[::-1]  # Such as true, where it had yes.
        encoded[known] = Binary(classes).encode_labels(labels)
    return encoded


def _groups(cells: Labels) -> np.ndarray:
    cells.refuse(lambda name: category(name) == category(None), "is a missing group. Fill it in.")
    return np.unique(list(map(category, cells.names)), return_inverse=True)[1].astype(np.int32)[cells.codes]


def _input_column(contents: Contents, name: str) -> Column:
    return contents.column(contents.table.column(name, "The run"))


def read_baseline(deployment: Deployment, request: MonitorFlags) -> Baseline:
    """Summarises `--reference` if it is given, and otherwise returns what was saved."""
    calibrator = deployment.calibrator
    features = deployment.model.input_type.columns if deployment.model else ()
    if request.reference is None:
        if calibrator.reference is None:
            raise UserError(NO_REFERENCE)
        # The histograms are unweighted, so they describe the population only if the training rows do.
        usable = () if deployment.has_sample_weights else features
        return Baseline(calibrator.reference, {x.column: x.histogram for x in usable if x.histogram})
    file = _File(deployment, request.path("reference"), request)
    weight, group = (
        file.table.find(name)[:1] if name else [] for name in (request.weight_column, request.group_column)
    )
    for contents in map(file.add, file.answers.blocks):
        for feature in features:
            if (values := feature.tracked_values(_input_column(contents, feature.column))) is not None:
                file.parts[feature.column, "input"].append(values)
        file.parts["weights"] += map(contents.weights, weight)
        for column in group:
            file.add_text(column, contents.cells[column])
    rows = NewRows(
        file.joined("probs"),
        weights=file.joined("weights") if weight else None,
        groups=_groups(file.text(group[0])) if group else None,
    )
    rows = rows.take(sampled_rows(len(rows), most_rows(rows.probs[0].size)))
    tracked = [x for x in features if (x.column, "input") in file.parts]
    return Baseline(
        Reference.of(rows.probs, calibrator.positive, rows.weights, rows.groups),
        {x.column: x.histogram_of(file.joined((x.column, "input"))) for x in tracked},
    )


def read_new_data(deployment: Deployment, request: MonitorFlags, baseline: Baseline) -> NewData:
    """Reads `--input`. Its rows of weight 0 are left out."""
    file, calibrator = _File(deployment, request.path("input"), request), deployment.calibrator
    time, weight, group = (
        file.table.column(name, f"--{flag}") if (name := getattr(request, flag)) else None
        for flag in ("time_column", "weight_column", "group_column")
    )
    labels = _label_columns(file.table, deployment, request)
    columns = deployment.model.input_type.columns if deployment.model else ()
    for contents in map(file.add, file.answers.blocks):
        for column in {*labels, time, group} - {None}:
            assert column is not None
            cells = contents.cells[column]
            file.add_text(column, periods.without_time_of_day(cells) if column == time else cells)
        if weight is not None:
            file.parts["weights"].append(contents.weights(weight))
        if calibrator.rule is not None:
            decided = np.asarray(calibrator.rule.decide(contents.values)).reshape(len(contents.lines), -1)
            file.parts["decisions"].append(
                np.where(decided == REFER, calibrator.rule.num_classes, decided).astype(np.int32)
            )
        for feature in (x for x in columns if x.column in baseline.inputs):
            values = feature.tracked_values(_input_column(contents, feature.column))
            file.parts[feature.column, "input"].append(
                baseline.inputs[feature.column].bins(np.asarray(values))
            )
    probs = file.joined("probs")
    encode = functools.partial(_encoded_labels, calibrator=calibrator, probs=probs[:, 0])
    rows = NewRows(
        probs,
        file.joined("decisions") if calibrator.rule else None,
        np.column_stack([encode(file.text(column)) for column in labels]) if labels else None,
        None if weight is None else file.joined("weights"),
        None if group is None else _groups(file.text(group)),
        {name: file.joined((name, "input")) for name in baseline.inputs},
    )
    if time is None:
        period_names, period = periods.by_count(len(rows), request.period_rows or len(rows))
    else:
        period_names, period = periods.by_time(file.text(time), request.period)
    if rows.weights is not None:
        if not rows.weights.any():
            raise UserError(f"Every row of {file.table.name} has weight 0.")
        has_weight = rows.weights > 0
        rows, period = rows.take(has_weight), period[has_weight]
    return NewData(rows, period_names, period, [file.table.header[k] for k in labels], file.answers.notes())
