"""Dataset containers, and validation of the arrays that users pass."""

import dataclasses
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from adacal_jax._io.files import Json
from adacal_jax.data.array_encoder import as_inputs
from adacal_jax.data.images.streamed import Inputs, Streamed
from adacal_jax.data.input_type import InputType
from adacal_jax.errors import UserError
from adacal_jax.predictions.labels import Labels
from adacal_jax.predictions.tasks import numbered_classes, task_for

_NAME_IN_MESSAGES = {"train": "training", "val": "validation", "test": "test"}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Your own data. Each split is a pair `(x, y)`.

    Images are `[N, H, W, C]` or `[N, H, W]`, and texts are a sequence of strings.

    Attributes:
      train: the training data. Labels are whole numbers from 0, or class names.
      test: the test data; by default, a stratified 20% held out from `train`.
      val: the validation data; by default, a stratified 10% to 25% of what is left of `train`.
      class_names: a name for each class, in the order of the labels.
      name: the dataset's name in run folder names and in tables.
      standardize: shift and scale inputs by the training split's mean and standard deviation. Turn it off
        for token IDs.
    """

    train: tuple[Any, Any]
    test: tuple[Any, Any] | None = None
    val: tuple[Any, Any] | None = None
    class_names: Sequence[str] | None = None
    name: str = "arrays"
    standardize: bool = True


class Annotations(NamedTuple):
    """Optional per-row metadata: sample weights, group IDs, segment columns and row IDs."""

    weights: np.ndarray | None = None
    groups: np.ndarray | None = None
    segments: Mapping[str, np.ndarray] = types.MappingProxyType({})
    ids: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "Annotations":
        return Annotations(
            weights=None if self.weights is None else self.weights[rows],
            groups=None if self.groups is None else self.groups[rows],
            segments={name: column[rows] for name, column in self.segments.items()},
            ids=None if self.ids is None else self.ids[rows],
        )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Annotated(Dataset):
    """A dataset that was read from files, with each split's annotations and its fitted input type."""

    annotations: Mapping[str, Annotations] = dataclasses.field(default_factory=dict)
    input_type: InputType | None = None


class Split(NamedTuple):
    """One split's inputs `x`, integer labels `y`, and per-row annotations."""

    x: Inputs
    y: np.ndarray
    annotations: Annotations = Annotations()

    def take(self, rows: np.ndarray) -> "Split":
        """Returns the examples with these indices."""
        return Split(self.x[rows], self.y[rows], self.annotations.take(rows))


@dataclasses.dataclass(frozen=True, eq=False)
class Splits:
    """A dataset that is ready to train on.

    Attributes:
      statistics: the training inputs' `mean` and `std`, or empty.
      fingerprint: a hash of the data's content.
      input_type: the fitted preprocessing, which also encodes new inputs.
      summary: lines that say how the data was understood, to print before training.
      repeated_id: the name of a table's ID column that has repeats, and was not given as its groups.
      read_options: the `DataOptions` that were overridden to match an older run's data.
    """

    train: Split
    val: Split
    test: Split
    class_names: tuple[str, ...]
    statistics: dict[str, np.ndarray]
    fingerprint: str
    input_type: InputType
    read_options: Json = dataclasses.field(default_factory=dict)
    summary: tuple[str, ...] = ()
    repeated_id: str | None = None


def _read_split(pair: object, name: str) -> tuple[Inputs, Labels]:
    """Validates a user's `(inputs, labels)`. `name` is the split's name in messages, such as "training"."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise UserError(f"The {name} split must be a pair (inputs, labels).")
    inputs, raw_labels = pair
    x = inputs if isinstance(inputs, Streamed) else as_inputs(inputs, name)
    y = np.asarray(raw_labels)
    if y.shape not in ((len(x),), (len(x), 1)):
        raise UserError(
            f"The {name} split has {len(x)} inputs, so it needs {len(x)} labels, not shape {y.shape}."
        )
    labels = Labels.of_array(y.ravel(), lambda row: f"Label {row} of the {name} split")
    if y.dtype.kind == "O":  # Python objects, among which None and NaN can occur.
        labels.refuse(lambda label: label in ("", "nan", "<NA>"), "is missing. Fill it in, or drop the row.")
    if labels.are_class_indices:
        labels.refuse(lambda label: not label.isdecimal(), "is not a whole number from 0.")
    return x, labels


def _class_names(declared: Sequence[str] | None, split_labels: list[Labels]) -> tuple[str, ...]:
    """Returns the `declared` names, else the sorted labels if they are names, else "0", "1" and so on."""
    distinct_labels = {name for labels in split_labels for name in labels.names}
    if declared is not None:
        names = tuple(map(str, declared))
    elif not all(labels.are_class_indices for labels in split_labels):
        names = tuple(sorted(distinct_labels))
    else:
        names = numbered_classes(len(distinct_labels))  # "0", "1", ...
        if absent := [name for name in names if name not in distinct_labels]:
            raise UserError(
                f"Labels run up to {max(map(int, distinct_labels))}, but class {absent[0]} "
                "has no training example. Number the classes from 0 without gaps, or give class_names."
            )
    if len(names) < 2:
        raise UserError(f"A classifier needs two classes or more, and this data has {len(names)}.")
    return names


def checked_splits(dataset: Dataset) -> tuple[dict[str, Split], tuple[str, ...]]:
    """Validates the dataset's splits. Returns them by name with labels as indices, and the class names."""
    split_names = ["train"] + [name for name in ("val", "test") if getattr(dataset, name) is not None]
    # Each split's (inputs, labels), with the labels not yet mapped to class indices.
    raw = {name: _read_split(getattr(dataset, name), _NAME_IN_MESSAGES[name]) for name in split_names}
    # The test labels must not influence anything, not even the number of classes.
    classes = _class_names(
        dataset.class_names, [labels for name, (_, labels) in raw.items() if name != "test"]
    )
    # Only a dataset that was read from files can have per-row weights, groups, segments and IDs.
    annotations = dataset.annotations if isinstance(dataset, Annotated) else {}
    task = task_for(classes)
    train_inputs, _ = raw["train"]
    splits = {}
    for name, (x, labels) in raw.items():
        if x.shape[1:] != train_inputs.shape[1:]:
            raise UserError(
                f"The {_NAME_IN_MESSAGES[name]} inputs have shape {x.shape[1:]}, "
                f"but the training inputs {train_inputs.shape[1:]}."
            )
        splits[name] = Split(
            x=x,
            y=task.encode_labels(labels),  # Each label's index in `classes`.
            annotations=annotations.get(name, Annotations()),
        )
    return splits, classes
