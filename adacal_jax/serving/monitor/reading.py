"""Reading new rows through a deployed calibrator."""

import collections
import contextlib
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from adacal_jax._io.arrays import is_array_file
from adacal_jax._io.cells import normalised_name
from adacal_jax._io.tables import names
from adacal_jax._io.tables.contents import Contents, group_ids
from adacal_jax._io.tables.opening import open_source
from adacal_jax._io.tables.table import TableReader, as_strings, listed
from adacal_jax.data.tables.column_types import fit_feature
from adacal_jax.data.tables.features import Feature
from adacal_jax.decisions.rule import Rule
from adacal_jax.errors import UserError
from adacal_jax.posthoc import Calibrator
from adacal_jax.posthoc.reference import Reference, max_sample_rows, sample_indices
from adacal_jax.predictions.label_flags import class_indices
from adacal_jax.predictions.labels import Labels, known_binary_pair
from adacal_jax.predictions.multilabel import label_column_of
from adacal_jax.predictions.reading import MAX_VALUES
from adacal_jax.predictions.tasks import Binary, task_for
from adacal_jax.serving.answers import Answer
from adacal_jax.serving.deployment import Deployment
from adacal_jax.serving.monitor import periods
from adacal_jax.serving.monitor.flags import MonitorFlags
from adacal_jax.serving.monitor.late_labels import join_labels, tidy_ids
from adacal_jax.serving.predicting import NO_REFERENCE
from adacal_jax.serving.rows import UNLABELLED, NewRows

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


def _concatenated(blocks: dict[str, list[np.ndarray]]) -> dict:
    """Concatenates each list of blocks, and frees it before the next."""
    return {name: np.concatenate(blocks.pop(name)) for name in list(blocks)}


def _rule_decisions(rule: Rule, block: Answer) -> np.ndarray:
    """Returns the rule's `[N, L]` class indices, with the extra index `num_classes` where it abstains."""
    classes, abstains = rule.choose(block.probs, block.unfamiliar)  # It abstains on unfamiliar inputs too.
    return np.where(abstains, rule.num_classes, classes).reshape(len(block.probs), -1).astype(np.int32)


class _File:
    """The reference rows or the new rows. `read` calibrates them, and keeps them in compact form."""

    def __init__(self, deployment: Deployment, source: object, request: MonitorFlags):
        self._calibrator = deployment.calibrator
        # The source's header, and a lazy stream of its rows with their calibrated probabilities.
        self.answers = deployment.answers(
            source,
            request,
            allow_unusual=True,  # Inputs far from the training data are drift to report, not an error.
            other_arrays=True,  # An .npz file's other arrays, such as dates, become columns.
        )
        self.table = self.answers.table  # It looks up columns by name, and words errors.
        # Such as {"weight_column": "w", "group_column": None}: from the flags, or else as in the fit.
        self.weight_and_group_flags: dict = {
            flag: getattr(request, flag) or deployment.fitted_column(flag, self.table)
            for flag in ("weight_column", "group_column")
        }
        # `read` appends one array per block of rows to each of these lists.
        self.ids: list[pa.Array] = []
        self._line_numbers: list[np.ndarray] = []
        self._texts_by_column_index: dict[int, list[pa.Array]] = collections.defaultdict(list)

    def read(
        self,
        index_by_flag: Mapping[str, int],
        features: Collection[Feature],
        label_indices: Sequence[int] = (),
    ) -> NewRows:
        """Reads and calibrates every row. The true classes, times and IDs are kept aside, as text.

        Afterwards, `text_column` gives the true classes and the times, and `ids` holds the IDs.

        Args:
          index_by_flag: the positions of the special columns, such as {"weight_column": 3}.
          features: the input columns to test for drift. The result's `inputs` has each one's bin indices if
            it has a histogram, and otherwise its values.
          label_indices: the positions of the columns of true classes.
        """
        # Lists of one array per block of rows: by field of `NewRows`, and by the name of an input column.
        fields, inputs = collections.defaultdict(list), collections.defaultdict(list)
        num_rows = 0
        for block in self.answers.blocks:
            num_rows += len(block.probs)
            if num_rows * block.probs.shape[1] > MAX_VALUES:
                raise UserError(
                    f"{self.table.name} has over {MAX_VALUES:,} scores. Monitor a sample or a part of it."
                )
            block_table = Contents.of_block(self.table, block.rows)
            self._keep_texts(block_table, index_by_flag, label_indices)
            # `[rows, L, classes]`, where L is the number of labels if multi-label, and otherwise 1.
            fields["probs"].append(self._calibrator.distributions(block.probs).astype(np.float32))
            if self._calibrator.rule is not None:
                fields["decisions"].append(_rule_decisions(self._calibrator.rule, block))
            if "weight_column" in index_by_flag:
                fields["weights"].append(block_table.weights(index_by_flag["weight_column"]))
            for feature in features:
                # If the column is missing, the error says that "The reference" names it.
                cells = block_table.column(self.table.column_index(feature.column, "The reference"))
                # The column as numbers to test for drift, or None for a type that always drifts, like dates.
                if (values := feature.tracked_values(cells)) is not None:
                    inputs[feature.column].append(
                        feature.histogram.bins(values) if feature.histogram else values
                    )
        groups = None
        if "group_column" in index_by_flag:
            column = self.text_column(index_by_flag["group_column"])
            groups = group_ids(column.names, column.codes, column.describe_location).astype(np.int32)
        return NewRows(**_concatenated(fields), groups=groups, inputs=_concatenated(inputs))

    def _keep_texts(
        self, block: Contents, index_by_flag: Mapping[str, int], label_indices: Sequence[int]
    ) -> None:
        """Keeps a block's line numbers, labels, times, groups and IDs."""
        self._line_numbers.append(block.line_numbers.astype(np.int32))
        for column, cells in block.cells.items():
            if column == index_by_flag.get("time_column"):
                self._texts_by_column_index[column].append(
                    as_strings(periods.without_time_of_day(cells)).dictionary_encode()
                )
            elif column == index_by_flag.get("group_column") or column in label_indices:
                self._texts_by_column_index[column].append(as_strings(cells).dictionary_encode())
        if "id_column" in index_by_flag:
            self.ids.append(tidy_ids(block.cells[index_by_flag["id_column"]]))

    def text_column(self, column: int) -> Labels:
        """Returns a column of labels, times or groups that `read` kept, dictionary-encoded as `Labels`."""
        cells = pa.concat_arrays(self._texts_by_column_index[column])  # This merges the blocks' dictionaries.
        return Labels(
            names=cells.dictionary.to_pylist(),
            codes=cells.indices.to_numpy(),
            # For errors: a row's line and column in the file.
            describe_location=lambda row: self.table.describe_location(
                line=np.concatenate(self._line_numbers)[row], column=column
            ),
        )


def _label_columns(table: TableReader, deployment: Deployment, request: MonitorFlags) -> list[int]:
    """Returns the index of the label column, or of one for each label of multi-label scores. Empty if none.

    They are those that the flags name, or else the fit's, or else those with a usual name such as "label".
    """
    calibrator = deployment.calibrator
    if calibrator.multilabel:
        # None stands for a label whose column, such as "cat" or "label_cat", was not found.
        label_names: Sequence[str | None] = request.label_columns or [
            label_column_of(tag, table.header) for tag in calibrator.class_names
        ]
        if not any(label_names) and not request.label_column:
            return []  # The rows are unlabelled. A mistaken --label_column (singular) gets the error below.
        if None in label_names or len(label_names) != len(calibrator.class_names):
            raise table.error_listing_columns(
                f"Name the label of each of {listed(calibrator.class_names)} with --label_columns."
            )
        return [table.column_index(str(name), "--label_columns") for name in label_names]
    if request.label_columns:
        raise UserError("--label_columns is for multi-label scores. Name the labels with --label_column.")
    if request.label_column:
        return [table.column_index(request.label_column, "--label_column")]
    if fitted := deployment.fitted_column("label_column", table):
        return table.find(fitted)
    features = deployment.model.input_type.columns if deployment.model else ()
    model_columns = {  # What the calibrator or the network reads cannot be the label.
        *calibrator.columns,
        *(feature.column for feature in features),
        *(cut.column for cut in calibrator.cuts),  # The segment columns, such as "region".
    }
    candidates = [
        k
        for k, name in enumerate(table.header)
        if names.is_named_like(name, names.TRUTH) and name not in model_columns
    ]
    if len(candidates) > 1:
        raise table.error_listing_columns(
            f"Choose between {listed([table.header[k] for k in candidates])} with --label_column."
        )
    return candidates


def _binary_classes(labels: list[str], calibrator: Calibrator) -> tuple[str, ...]:
    """Returns how classes 0 and 1 are spelled in a column whose distinct values are `labels`.

    Labels            Calibrator's classes  Result
    ["Spam", "ham"]   ("ham", "spam")       ("ham", "spam")
    ["yes", "no"]     ("0", "1")            ("no", "yes")
    ["0", "1"]        ("yes", "no")         ("1", "0")
    ["0", "1"]        ("ham", "spam")       ("0", "1"), if "spam" is the positive class

    If the match is unclear, it returns the expected spellings, and the caller refuses any other label.
    """
    # A usual (negative, positive) pair, such as ("no", "yes"), that has all the labels. Empty if none does.
    label_pair = known_binary_pair(labels)
    if calibrator.multilabel:  # -1 could mean absent or unknown, so -1/1 is not accepted.
        return ("0", "1") if label_pair in ((), ("-1", "1")) else label_pair
    lowercase_classes = [name.casefold() for name in calibrator.class_names]
    if not label_pair or all(label.casefold() in lowercase_classes for label in labels):
        return calibrator.class_names
    # The labels are spelled otherwise than the classes, so match negative to negative, positive to positive.
    if class_pair := known_binary_pair(lowercase_classes):
        class_1_means_yes = lowercase_classes[1] == class_pair[1]  # False for the classes ("yes", "no").
        return label_pair if class_1_means_yes else label_pair[::-1]
    # The label "1" could mean class 1 or the positive class, so it is clear only if those are the same.
    if label_pair == ("0", "1") and calibrator.positive == 1:
        return label_pair
    return calibrator.class_names


def _encoded_labels(column: Labels, calibrator: Calibrator, probs: np.ndarray) -> np.ndarray:
    """Returns one label column as `[N]` class indices, with `UNLABELLED` for the empty cells.

    The `[N, K]` `probs` serve only to catch multi-class labels that are off by one, as when counted from 1.
    """
    column = column.with_canonical_spellings()
    is_known = ~column.among(["nan"])  # "nan" matches every spelling of a missing label.
    encoded = np.full(len(probs), UNLABELLED, np.int32)
    if not is_known.any():
        return encoded
    labelled = column.filter(is_known)
    # Multi-label data has a column for each label, so this one column is binary: absent or present.
    if calibrator.multilabel or len(calibrator.class_names) <= 2:
        encoded[is_known] = Binary(_binary_classes(labelled.names, calibrator)).encode_labels(labelled)
    else:
        encoded[is_known] = class_indices(
            labelled,
            task_for(calibrator.class_names),
            predicted=probs.argmax(1)[is_known],
            first_label=None,  # Labels that are class numbers count from 0.
        )
    return encoded


def _fit_features(table: TableReader, column_names: Sequence[str], skip_unreadable: bool) -> list[Feature]:
    """Infers the type of each named column, such as numeric or categorical, and fits its encoding."""
    columns = [table.column_index(name, "--feature_columns") for name in column_names]
    contents = Contents.read(table, numeric=[], others=columns)
    features = []
    for column in columns:
        with contextlib.suppress(UserError) if skip_unreadable else contextlib.nullcontext():
            features.append(fit_feature(contents, column, is_categorical=False, infer_types=True))
    return [feature for feature in features if feature is not None]  # None for IDs, free text and constants.


def _shared_features(
    reference_file: _File,
    new_file: _File,
    reference_source: object,
    request: MonitorFlags,
    reserved_names: set,
) -> list[Feature]:
    """Fits an encoding, on the reference rows, for each input column that both files have.

    `reference_source` is the path or DataFrame behind `reference_file`. The scores, the `reserved_names` and
    the names that match `_NOT_INPUTS` are not inputs.
    """
    excluded = {
        normalised_name(name)
        for name in (*reserved_names, *reference_file.answers.score_columns, *new_file.answers.score_columns)
        if name
    }
    shared_names = [
        name
        for name in reference_file.table.header
        if normalised_name(name) not in excluded
        and len(new_file.table.find(name)) == 1  # Exactly one column matches: two would be ambiguous.
        and not names.is_named_like(name, _NOT_INPUTS)
    ]
    if not shared_names or (isinstance(reference_source, Path) and is_array_file(reference_source)):
        return []  # Nothing is shared, or the source is an .npy or .npz file rather than a table.
    # Open it again for its cells. Columns that were expanded from a list, like `probs_0`, are not in it.
    stored_table = open_source(reference_source, request.dialect)
    return _fit_features(
        stored_table, [name for name in shared_names if stored_table.find(name)], skip_unreadable=True
    )


def _saved_baseline(deployment: Deployment, request: MonitorFlags) -> Baseline:
    """Returns the summary of the reference that was saved with the calibrator or the run."""
    if (reference := deployment.calibrator.reference) is None:
        raise UserError(NO_REFERENCE)
    if request.feature_columns:
        raise UserError("--feature_columns needs the rows to compare them with: --reference.")
    # Only a trained network has histograms of its input columns. They ignore sample weights, so they do not
    # describe a weighted reference.
    if deployment.model is None or reference.weight_column:
        return Baseline(reference, inputs={})
    features = deployment.model.input_type.columns
    return Baseline(reference, inputs={feature.column: feature for feature in features if feature.histogram})


def _read_baseline(
    deployment: Deployment, request: MonitorFlags, source: object, new_file: _File, reserved_names: set
) -> Baseline:
    """Summarises the reference rows `source`: their scores, and a histogram of each input column.

    The input columns, or features, are those of --feature_columns; or else the trained network's; or else
    those that `new_file` has too, apart from `reserved_names`.
    """
    reference_file = _File(deployment, source, request)
    if request.feature_columns:
        features = _fit_features(
            open_source(source, request.dialect), request.feature_columns, skip_unreadable=False
        )
    elif deployment.model is None:
        features = _shared_features(reference_file, new_file, source, request, reserved_names)
    else:  # Use the network's own encodings. Without a histogram, `read` returns values and not their bins.
        features = [
            dataclasses.replace(feature, histogram=None) for feature in deployment.model.input_type.columns
        ]
    # The positions of the weight and group columns, such as {"weight_column": 3}.
    index_by_flag = {
        flag: reference_file.table.column_index(column_name, f"--{flag}")
        for flag, column_name in reference_file.weight_and_group_flags.items()
        if column_name and reference_file.table.find(column_name)  # The reference need not have the column.
    }
    rows = reference_file.read(index_by_flag, features)
    with_histograms = {
        feature.column: dataclasses.replace(
            feature,
            histogram=feature.histogram_of(
                rows.inputs[feature.column], rows.weights, rows.effective_sample_size
            ),
        )
        for feature in features
        if feature.column in rows.inputs  # `read` gives no values for some types, such as dates.
    }
    # A random sample is enough to summarise the scores. Its size depends on the probabilities per row.
    rows = rows.take(sample_indices(len(rows), most=max_sample_rows(width=rows.probs[0].size)))
    return Baseline(
        reference=Reference.of(rows.probs, deployment.calibrator.positive, rows.weights, rows.groups),
        inputs=with_histograms,
    )


def read_rows(deployment: Deployment, request: MonitorFlags, sources: Sources) -> tuple[Baseline, NewData]:
    """Reads all that the monitor needs: a summary of the reference, and the calibrated new rows.

    The new rows come with their labels, if any, and their periods. Those of weight 0 are left out.
    """
    if (sources.labels is None) != (request.id_column is None):
        raise UserError("Give --labels and --id_column together.")
    calibrator = deployment.calibrator
    file = _File(deployment, sources.input, request)

    # Find the columns of times, weights, groups, IDs and labels.
    name_by_flag = {  # Column names, or None.
        "time_column": request.time_column,
        **file.weight_and_group_flags,
        "id_column": request.id_column,
    }
    index_by_flag = {
        flag: file.table.column_index(name, f"--{flag}") for flag, name in name_by_flag.items() if name
    }
    label_table = file.table if sources.labels is None else open_source(sources.labels)
    label_indices = _label_columns(label_table, deployment, request)
    label_names = [label_table.header[index] for index in label_indices]

    # The reference comes first, since it decides which input columns of the new rows to read.
    if sources.reference is None:
        baseline = _saved_baseline(deployment, request)
    else:
        # These columns are not inputs. The reference may have its labels under the name used in fitting.
        fitted_label_name = None if calibrator.reference is None else calibrator.reference.label_column
        reserved_names = {*name_by_flag.values(), *label_names, fitted_label_name}
        baseline = _read_baseline(deployment, request, sources.reference, file, reserved_names)
    # Reading also leaves the labels, times and IDs in `file`, for `file.text_column` and `file.ids` below.
    rows = file.read(
        index_by_flag,
        features=baseline.inputs.values(),  # The input columns to test for drift.
        label_indices=label_indices if sources.labels is None else (),
    )
    notes = file.answers.notes()

    if sources.labels is None:  # Any labels are in the same file.
        label_columns = list(map(file.text_column, label_indices))
    else:  # They are in a table of their own, and are joined by ID.
        label_columns, note = join_labels(
            pa.concat_arrays(file.ids), label_table, str(request.id_column), label_indices
        )
        notes.append(note)
    # The predictions catch multi-class labels that are off by one. Multi-class `probs` are `[N, 1, K]`.
    labels = [_encoded_labels(cells, calibrator, rows.probs[:, 0]) for cells in label_columns]
    rows = dataclasses.replace(rows, labels=np.column_stack(labels) if labels else None)

    if "time_column" in index_by_flag:
        period_names, period_of_row = periods.by_time(
            file.text_column(index_by_flag["time_column"]), request.period
        )
    else:
        period_names, period_of_row = periods.by_count(len(rows), request.period_rows or len(rows))
    if rows.weights is not None:
        if not rows.weights.any():
            raise UserError(f"Every row of {file.table.name} has weight 0.")
        has_weight = rows.weights > 0
        rows, period_of_row = rows.take(has_weight), period_of_row[has_weight]

    # Tell the user which columns were used, and keep their names for the suggested refit command.
    used_columns: dict[str, list] = {
        "Labels": label_names,
        "Weights": [name_by_flag["weight_column"]],
        "Input columns": list(baseline.inputs),
    }
    notes += [f"{role}: {listed(titles, most=30)}" for role, titles in used_columns.items() if any(titles)]
    return baseline, NewData(
        rows,
        period_names,
        period_of_row,
        request=dataclasses.replace(request, label_columns=label_names, **file.weight_and_group_flags),
        notes=notes,
    )
