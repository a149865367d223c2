"""Reading new rows through a deployed calibrator."""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from adacal_jax._io.arrays import is_array_file
from adacal_jax._io.cells import category, key
from adacal_jax._io.tables import names
from adacal_jax._io.tables.contents import Contents
from adacal_jax._io.tables.opening import open_source
from adacal_jax._io.tables.table import TableReader, listed, texts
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
    """The rows of `--input`, the names of the periods, and each row's index into those.

    `request` has the flags, with `label_columns`, `weight_column` and `group_column` as they were found.
    """

    rows: NewRows
    period_names: list[str]
    periods: np.ndarray
    request: MonitorFlags
    notes: list[str]


def _joined(blocks: dict[str, list[np.ndarray]]) -> dict:
    """Concatenates each list of blocks, and frees it before the next."""
    return {name: np.concatenate(blocks.pop(name)) for name in list(blocks)}


class _File:
    """The reference rows or the new rows. `read` calibrates them, and keeps them in compact form."""

    def __init__(self, deployment: Deployment, source: object, request: MonitorFlags):
        self._calibrator = deployment.calibrator
        self.answers = deployment.answers(source, request, allow_unusual=True, other_arrays=True)
        name = str(source) if isinstance(source, Path) else "The DataFrame"
        # A table without rows, to look up columns by name and to word errors.
        self.table = TableReader(name, self.answers.header, sample=[], read=lambda _: iter(()))
        self.sampling_columns: dict = {  # Their names, or None.
            flag: getattr(request, flag) or deployment.fitted_column(flag, self.table.header)
            for flag in ("weight_column", "group_column")
        }
        # These get an array for each block: the IDs, the line numbers, and the cells of each text column.
        self.ids: list[pa.Array] = []
        self._lines: list[np.ndarray] = []
        self._texts: dict[int, list[pa.Array]] = collections.defaultdict(list)

    def read(
        self, columns: Mapping[str, int], features: Collection[Feature], label_columns: Sequence[int] = ()
    ) -> NewRows:
        """Returns all the rows, without labels. Afterwards, `text_column` gives the labels and the times.

        `columns` has column indices by flag, such as "weight_column". In the rows' `inputs`, a feature gives
        its bins if it has a histogram, and otherwise its values. A type that is not watched gives nothing.
        """
        fields, inputs = collections.defaultdict(list), collections.defaultdict(list)  # Lists of blocks.
        num_rows = 0
        for answer in self.answers.blocks:
            # Rows that come from no table are numbered from 1.
            lines = num_rows + 1 + np.arange(len(answer.probs)) if answer.lines is None else answer.lines
            num_rows += len(lines)
            if num_rows * answer.probs.shape[1] > MAX_VALUES:
                raise UserError(
                    f"{self.table.name} has over {MAX_VALUES:,} scores. Monitor a sample or a part of it."
                )
            contents = Contents(self.table, lines, values=answer.probs, cells=dict(enumerate(answer.columns)))
            self._keep_texts(contents, columns, label_columns)
            fields["probs"].append(self._calibrator.distributions(answer.probs).astype(np.float32))
            if (rule := self._calibrator.rule) is not None:
                classes, refer = rule.choose(answer.probs, answer.unfamiliar)
                # A column per label, or one if not multi-label. `num_classes` stands for "refer".
                decided = np.where(refer, rule.num_classes, classes).reshape(len(lines), -1)
                fields["decisions"].append(decided.astype(np.int32))
            if "weight_column" in columns:
                fields["weights"].append(contents.weights(columns["weight_column"]))
            for feature in features:
                column = contents.column(self.table.column(feature.column, flag="The reference"))
                if (values := feature.tracked_values(column)) is not None:
                    inputs[feature.column].append(
                        feature.histogram.bins(values) if feature.histogram else values
                    )
        groups = (
            _group_indices(self.text_column(columns["group_column"])) if "group_column" in columns else None
        )
        return NewRows(**_joined(fields), groups=groups, inputs=_joined(inputs))

    def _keep_texts(self, block: Contents, columns: Mapping[str, int], label_columns: Sequence[int]) -> None:
        """Keeps a block's line numbers, labels, times, groups and IDs."""
        self._lines.append(block.lines.astype(np.int32))
        for column, cells in block.cells.items():
            if column == columns.get("time_column"):
                self._texts[column].append(texts(periods.without_time_of_day(cells)).dictionary_encode())
            elif column == columns.get("group_column") or column in label_columns:
                self._texts[column].append(texts(cells).dictionary_encode())
        if "id_column" in columns:
            self.ids.append(tidy_ids(block.cells[columns["id_column"]]))

    def text_column(self, column: int) -> Labels:
        cells = pa.concat_arrays(self._texts[column])  # This merges the blocks' dictionaries.
        return Labels(
            names=cells.dictionary.to_pylist(),
            codes=cells.indices.to_numpy(),
            place=lambda row: self.table.place(np.concatenate(self._lines)[row], column),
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


def _binary_classes(spellings: list[str], calibrator: Calibrator) -> tuple[str, ...]:
    """Returns how classes 0 and 1 are spelled in a column whose distinct labels are `spellings`."""
    pair = usual_pair(spellings)  # Their (negative, positive) pair, such as ("no", "yes"), or empty.
    if calibrator.multilabel:  # A multi-label column may use any usual pair but (-1, 1).
        return pair if pair and pair[0] != "-1" else ("0", "1")
    fitted = [name.casefold() for name in calibrator.class_names]
    fitted_pair = usual_pair(fitted)
    if pair and fitted_pair and not set(map(str.casefold, spellings)) <= set(fitted):
        # Another usual pair than the fit's, such as 0/1 for no/yes. Put it in the order of the fit's classes.
        return pair if fitted[1] == fitted_pair[1] else pair[::-1]
    if pair == ("0", "1") and calibrator.positive == 1 and not set(spellings) <= set(fitted):
        return pair  # The labels are class indices, and the fit's names came from --class_names.
    return calibrator.class_names


def _encoded_labels(cells: Labels, calibrator: Calibrator, probs: np.ndarray) -> np.ndarray:
    """Returns `[N]` class indices, with `UNLABELLED` for the empty cells. `probs` is `[N, K]`."""
    cells = cells.normalised()
    known = np.flatnonzero(~cells.among(["nan"]))  # "nan" stands for every missing label.
    encoded = np.full(len(probs), UNLABELLED, np.int32)
    if not len(known):
        return encoded
    # The labels of those rows alone. `cells.codes` is each row's index into the distinct `cells.names`.
    used_codes = np.flatnonzero(np.bincount(cells.codes[known]))
    labels = Labels(
        names=[cells.names[code] for code in used_codes],
        codes=np.searchsorted(used_codes, cells.codes[known]),
        place=lambda row: cells.place(known[row]),
    )
    if calibrator.multilabel or len(calibrator.class_names) <= 2:
        encoded[known] = Binary(_binary_classes(labels.names, calibrator)).encode_labels(labels)
    else:
        task = task_for(calibrator.class_names)
        encoded[known] = class_indices(labels, task, predicted=probs.argmax(1)[known], first_label=None)
    return encoded


def _group_indices(cells: Labels) -> np.ndarray:
    cells.refuse(lambda name: category(name) == category(None), "is a missing group. Fill it in.")
    # Spellings of one category, such as 3 and 3.0, are one group. `codes` is each row's index into `names`.
    _, group_of_name = np.unique(list(map(category, cells.names)), return_inverse=True)
    return group_of_name.astype(np.int32)[cells.codes]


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


def _saved_baseline(deployment: Deployment, request: MonitorFlags) -> Baseline:
    """Returns the summary of the reference that was saved with the calibrator or the run."""
    if (reference := deployment.calibrator.reference) is None:
        raise UserError(NO_REFERENCE)
    if request.feature_columns:
        raise UserError("--feature_columns needs the rows to compare them with: --reference.")
    # The histograms are unweighted, so they describe the population only if the training rows do.
    usable = deployment.model.input_type.columns if deployment.model and not reference.weight_column else ()
    return Baseline(reference, inputs={feature.column: feature for feature in usable if feature.histogram})


def _read_baseline(
    deployment: Deployment, request: MonitorFlags, source: object, new_file: _File, reserved: set
) -> Baseline:
    """Summarises the reference rows `source`. `reserved` names the columns that are not inputs."""
    file = _File(deployment, source, request)
    if request.feature_columns or deployment.model is None:
        features = _reference_features(new_file, file, source, request, reserved)
    else:  # The run's own, without the histograms of its training rows.
        features = [
            dataclasses.replace(feature, histogram=None) for feature in deployment.model.input_type.columns
        ]
    columns = {  # The reference need not have these.
        flag: file.table.column(name, f"--{flag}")
        for flag, name in file.sampling_columns.items()
        if name and file.table.find(name)
    }
    rows = file.read(columns, features)
    inputs = {  # The watched features, each with the histogram of its reference values.
        feature.column: dataclasses.replace(
            feature, histogram=feature.histogram_of(rows.inputs[feature.column], rows.weights, rows.effective)
        )
        for feature in features
        if feature.column in rows.inputs
    }
    # A sample is enough to summarise the scores of a large reference.
    rows = rows.take(sampled_rows(len(rows), most_rows(rows.probs[0].size)))
    return Baseline(
        Reference.of(rows.probs, deployment.calibrator.positive, rows.weights, rows.groups), inputs
    )


def read_rows(deployment: Deployment, request: MonitorFlags, sources: Sources) -> tuple[Baseline, NewData]:
    """Returns a summary of the reference, and the new rows. New rows of weight 0 are left out."""
    if (sources.labels is None) != (request.id_column is None):
        raise UserError("Give --labels and --id_column together.")
    calibrator = deployment.calibrator
    file = _File(deployment, sources.input, request)
    name_by_flag = {
        "time_column": request.time_column,
        **file.sampling_columns,
        "id_column": request.id_column,
    }
    columns = {flag: file.table.column(name, f"--{flag}") for flag, name in name_by_flag.items() if name}
    label_table = file.table if sources.labels is None else open_source(sources.labels)
    label_columns = _label_columns(label_table, deployment, request)
    label_names = [label_table.header[column] for column in label_columns]

    if sources.reference is None:
        baseline = _saved_baseline(deployment, request)
    else:
        reserved = {*name_by_flag.values(), *label_names, getattr(calibrator.reference, "label_column", None)}
        baseline = _read_baseline(deployment, request, sources.reference, file, reserved)
    rows = file.read(columns, baseline.inputs.values(), label_columns if sources.labels is None else ())
    notes = file.answers.notes()

    # The labels are in the same file, or else joined from a table of their own.
    if request.id_column is None:
        cells_by_label = list(map(file.text_column, label_columns))
    else:
        cells_by_label, note = join_labels(
            pa.concat_arrays(file.ids), label_table, request.id_column, label_columns
        )
        notes.append(note)
    # `probs` is `[N, L, K]`. It only helps to read multi-class labels, and for those L is 1.
    labels = [_encoded_labels(cells, calibrator, rows.probs[:, 0]) for cells in cells_by_label]
    rows = dataclasses.replace(rows, labels=np.column_stack(labels) if labels else None)

    if "time_column" in columns:
        period_names, period_of_row = periods.by_time(
            file.text_column(columns["time_column"]), request.period
        )
    else:
        period_names, period_of_row = periods.by_count(len(rows), request.period_rows or len(rows))
    if rows.weights is not None:
        if not rows.weights.any():
            raise UserError(f"Every row of {file.table.name} has weight 0.")
        has_weight = rows.weights > 0
        rows, period_of_row = rows.take(has_weight), period_of_row[has_weight]
    columns_read: dict[str, list] = {
        "Labels": label_names,
        "Weights": [name_by_flag["weight_column"]],
        "Input columns": list(baseline.inputs),
    }
    notes += [f"{role}: {listed(titles, most=30)}" for role, titles in columns_read.items() if any(titles)]
    as_found = dataclasses.replace(request, label_columns=label_names, **file.sampling_columns)
    return baseline, NewData(rows, period_names, period_of_row, request=as_found, notes=notes)
