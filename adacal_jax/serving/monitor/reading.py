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
    """Calibrates a file's blocks, and collects the columns that are asked for in compact form."""

    def __init__(self, deployment: Deployment, source: object, request: MonitorFlags):
        self.calibrator = deployment.calibrator
        self.answers = deployment.answers(source, request, allow_unusual=True, other_arrays=True)
        name = str(source) if isinstance(source, Path) else "The DataFrame"
        self.table = TableReader(name, self.answers.header, [], lambda _: iter(()))
        self.weight_column, self.group_column = (
            getattr(request, role) or deployment.fitted_column(role, self.table.header)
            for role in ("weight_column", "group_column")
        )
        self.parts: dict[object, list[np.ndarray]] = collections.defaultdict(list)
        self._texts: dict[int, dict[str, int]] = collections.defaultdict(dict)
        self._rows = 0

    def add(self, answer: Answer) -> Contents:
        """Keeps a block's probabilities, and returns its other columns."""
        start, self._rows = self._rows, self._rows + len(answer.probs)
        if self._rows * answer.probs.shape[1] > MAX_VALUES:
            raise UserError(
                f"{self.table.name} has over {MAX_VALUES:,} scores. Monitor a sample or a part of it."
            )
        lines = np.arange(start, self._rows) + 1 if answer.lines is None else answer.lines
        self.parts["lines"].append(lines.astype(np.int32))
        self.parts["probs"].append(self.calibrator.distributions(answer.probs).astype(np.float32))
        if (rule := self.calibrator.rule) is not None:
            classes, refer = rule.choose(answer.probs, answer.unfamiliar)
            decided = np.where(refer, rule.num_classes, classes).reshape(len(lines), -1)
            self.parts["decisions"].append(decided.astype(np.int32))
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
    if fitted := deployment.fitted_column("label_column", table.header):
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
        elif pair == ("0", "1") and calibrator.positive and not set(texts) <= set(fitted):
            classes = pair  # Its classes were named by --class_names.
        encoded[known] = Binary(classes).encode_labels(labels)
    return encoded


def _groups(cells: Labels) -> np.ndarray:
    cells.refuse(lambda name: category(name) == category(None), "is a missing group. Fill it in.")
    return np.unique(list(map(category, cells.names)), return_inverse=True)[1].astype(np.int32)[cells.codes]


def _tracked(feature: Feature, contents: Contents) -> np.ndarray | None:
    return feature.tracked_values(contents.column(contents.table.column(feature.column, "The reference")))


def _reference_features(
    new: _File, old: _File, source: object, request: MonitorFlags, used: set
) -> list[Feature]:
    """Fits the columns of anyone's model: `--feature_columns`, or else the others that both tables have."""
    used = {key(name) for name in (*used, *old.answers.scores, *new.answers.scores) if name}
    wanted = request.feature_columns or [
        name
        for name in old.table.header
        if key(name) not in used
        and len(new.table.find(name)) == 1
        and not re.fullmatch(_NOT_INPUTS, key(name))
    ]
    if not wanted or (isinstance(source, Path) and is_array_file(source) and not request.feature_columns):
        return []
    table = open_source(source, request.dialect)
    columns = [
        table.column(name, "--feature_columns")
        for name in wanted
        if request.feature_columns or table.find(name)
    ]
    contents, features = Contents.read(table, [], columns), []
    for column in columns:
        with contextlib.nullcontext() if request.feature_columns else contextlib.suppress(UserError):
            feature = fit_feature(contents, column, is_categorical=False, infer_types=True)
            features += [] if feature is None else [feature]
    return features


def _baseline(
    deployment: Deployment, request: MonitorFlags, source: object, new: _File, used: set
) -> Baseline:
    """Summarises the reference rows `source`, or returns what was saved if there are none."""
    calibrator = deployment.calibrator
    features = list(deployment.model.input_type.columns if deployment.model else ())
    if source is None:
        if calibrator.reference is None:
            raise UserError(NO_REFERENCE)
        if request.feature_columns:
            raise UserError("--feature_columns needs the rows to compare them with: --reference.")
        # The histograms are unweighted, so they describe the population only if the training rows do.
        usable = () if calibrator.reference.weight_column else features
        return Baseline(calibrator.reference, {x.column: x for x in usable if x.histogram})
    file = _File(deployment, source, request)
    if request.feature_columns or (deployment.model is None):
        features = _reference_features(new, file, source, request, used)
    weight, group = (file.table.find(x)[:1] if x else [] for x in (file.weight_column, file.group_column))
    for contents in map(file.add, file.answers.blocks):
        for feature in features:
            if (values := _tracked(feature, contents)) is not None:
                file.parts[feature.column, "input"].append(values)
        file.parts["weights"] += map(contents.weights, weight)
        for column in group:
            file.add_text(column, contents.cells[column])
    rows = NewRows(
        file.joined("probs"),
        weights=file.joined("weights") if weight else None,
        groups=_groups(file.text(group[0])) if group else None,
    )
    inputs = {
        x.column: dataclasses.replace(
            x, histogram=x.histogram_of(file.joined((x.column, "input")), rows.weights, rows.effective)
        )
        for x in features
        if (x.column, "input") in file.parts
    }
    rows = rows.take(sampled_rows(len(rows), most_rows(rows.probs[0].size)))
    return Baseline(Reference.of(rows.probs, calibrator.positive, rows.weights, rows.groups), inputs)


def read_rows(deployment: Deployment, request: MonitorFlags, sources: Sources) -> tuple[Baseline, NewData]:
    """Reads the reference and the new rows. New rows of weight 0 are left out."""
    if (sources.labels is None) != (request.id_column is None):
        raise UserError("Give --labels and --id_column together.")
    file, calibrator = _File(deployment, sources.input, request), deployment.calibrator
    sampling = {"weight_column": file.weight_column, "group_column": file.group_column}
    named = {"time_column": request.time_column, **sampling, "id_column": request.id_column}
    time, weight, group, identifier = (
        file.table.column(name, f"--{flag}") if name else None for flag, name in named.items()
    )
    labelled = file.table if sources.labels is None else open_source(sources.labels)
    labels = _label_columns(labelled, deployment, request)
    label_names = [labelled.header[k] for k in labels]
    used = {*named.values(), *label_names, getattr(calibrator.reference, "label_column", None)}
    baseline, ids = _baseline(deployment, request, sources.reference, file, used), []
    for contents in map(file.add, file.answers.blocks):
        for column in {*(labels if sources.labels is None else ()), time, group} - {None}:
            assert column is not None
            cells = contents.cells[column]
            file.add_text(column, periods.without_time_of_day(cells) if column == time else cells)
        if weight is not None:
            file.parts["weights"].append(contents.weights(weight))
        if identifier is not None:
            ids.append(tidy_ids(contents.cells[identifier]))
        for name, feature in baseline.inputs.items():
            assert feature.histogram is not None
            file.parts[name, "input"].append(feature.histogram.bins(np.asarray(_tracked(feature, contents))))
    notes = file.answers.notes()
    if request.id_column is None:
        cells_by_label = list(map(file.text, labels))
    elif not labels:
        raise labelled.fail("Name the labels with --label_column.")
    else:
        joined, more = join_labels(pa.concat_arrays(ids), labelled, request.id_column, labels)
        cells_by_label = [Labels(*distinct(x), lambda _: labelled.name) for x in joined]
        notes += more
    probs = file.joined("probs")
    encoded = [_encoded_labels(cells, calibrator, probs[:, 0]) for cells in cells_by_label]
    rows = NewRows(
        probs,
        file.joined("decisions") if calibrator.rule else None,
        np.column_stack(encoded) if encoded else None,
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
    read_as: dict[str, list] = {
        "Labels": label_names,
        "Weights": [file.weight_column],
        "Input columns": list(baseline.inputs),
    }
    notes += [f"{title}: {listed(list(map(str, x)), 30)}" for title, x in read_as.items() if any(x)]
    return baseline, NewData(rows, period_names, period, label_names, sampling, notes)
