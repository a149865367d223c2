"""Arrays as users bring them, and their checked, fixed splits."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from adacal_jax.errors import UserError
from adacal_jax.memory import check_fits

VAL_SHARE = 0.1
TEST_SHARE = 0.2
_SPLIT_SEED = 0
_CHUNK_VALUES = 1 << 22


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Your own data. Each split is a pair `(x, y)`; images are `[N, H, W, C]` or `[N, H, W]`.

    Attributes:
      train: the training data. Labels are whole numbers from 0, or class names.
      test: the test data; without it, a stratified 20% of `train`.
      val: the validation data; without it, a stratified 10% of what is left of `train`.
      class_names: a name for each class, in the order of the labels.
      name: what folders and tables call it.
      standardize: shift and scale inputs by the training split's mean and deviation. Turn it off for
        token ids.
    """

    train: tuple[Any, Any]
    test: tuple[Any, Any] | None = None
    val: tuple[Any, Any] | None = None
    class_names: Sequence[str] | None = None
    name: str = "arrays"
    standardize: bool = True


class Split(NamedTuple):
    x: np.ndarray
    y: np.ndarray

    def take(self, rows: np.ndarray) -> "Split":
        return Split(self.x[rows], self.y[rows])


class Splits(NamedTuple):
    """A dataset that is ready to train on. `statistics` is its `mean` and `std`, or empty."""

    train: Split
    val: Split
    test: Split
    class_names: tuple[str, ...]
    statistics: dict[str, np.ndarray]

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((len(self.class_names), bool(self.statistics))).encode())
        for array in (*self.train, *self.val, *self.test):
            digest.update(f"{array.dtype}{array.shape}".encode())
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:16]


def stratified(labels: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows of a fixed draw of `size` with the classes in proportion, and the other rows."""
    shuffled = np.random.RandomState(_SPLIT_SEED).permutation(len(labels))  # Its stream never changes.
    rows = shuffled[np.argsort(labels[shuffled], kind="stable")]
    _, firsts, counts = np.unique(labels[rows], return_index=True, return_counts=True)
    place_in_class = (np.arange(len(rows)) - np.repeat(firsts, counts) + 0.5) / np.repeat(counts, counts)
    rows = rows[np.argsort(place_in_class, kind="stable")]
    return np.sort(rows[:size]), np.sort(rows[size:])


def _chunks(x: np.ndarray) -> list[np.ndarray]:
    return np.array_split(x, max(1, min(len(x), x.size // _CHUNK_VALUES)))


def as_inputs(x: Any, name: str) -> np.ndarray:
    """Finite numbers, with examples on the first axis, in a type that a device holds as it is."""
    try:
        x = np.asarray(x)
    except ValueError as error:
        raise UserError(f"The {name} inputs are not all of one shape: {error}") from error
    if x.dtype.kind not in "biuf" and x.dtype.name != "bfloat16":
        raise UserError(f"The {name} inputs must be numbers, not {x.dtype}.")
    if x.ndim < 2 or x.size == 0:
        raise UserError(
            f"The {name} inputs have shape {x.shape}; they must be [examples, ...] and not empty."
        )
    check_fits(x.size * min(x.itemsize, 4), f"The {name} inputs {x.shape}", "Use fewer or smaller examples.")
    if x.dtype == np.uint8:
        return x
    if x.dtype.kind in "biu" and max(-int(x.min()), int(x.max())) < 2**31:
        return x.astype(np.int32, copy=False)
    x = x.astype(np.float32, copy=False)
    finite = np.concatenate([np.isfinite(chunk).reshape(len(chunk), -1).all(1) for chunk in _chunks(x)])
    if not finite.all():
        raise UserError(f"Example {finite.argmin()} of the {name} inputs holds NaN or infinity. Fill it in.")
    return x


def _raw_split(pair: Any, name: str) -> Split:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise UserError(f"The {name} split must be a pair (inputs, labels).")
    x, y = as_inputs(pair[0], name), np.asarray(pair[1])
    if y.shape not in ((len(x),), (len(x), 1)):
        raise UserError(
            f"The {name} split has {len(x)} inputs, so it needs {len(x)} labels, not shape {y.shape}."
        )
    y = y.ravel()
    if y.dtype.kind == "O":
        if missing := [row for row, label in enumerate(y) if str(label) in ("nan", "<NA>") or label is None]:
            raise UserError(
                f"Label {missing[0]} of the {name} split is missing. Fill it in, or drop the row."
            )
        y = np.array(y.tolist())
    if y.dtype.kind in "OSU":
        return Split(x, y.astype(str))
    wrong = ~((y >= 0) & (y < 2**31) & (y == np.round(y.astype(np.float64))))
    if wrong.any():
        raise UserError(
            f"Label {wrong.argmax()} of the {name} split is {y[wrong][0]}, not a whole number from 0."
        )
    return Split(x, y.astype(np.int32))


def _class_names(given: Sequence[str] | None, seen: np.ndarray) -> tuple[str, ...]:
    if given is not None:
        names = tuple(map(str, given))
    elif seen.dtype.kind == "U":
        names = tuple(np.unique(seen).tolist())
    elif (present := np.unique(seen))[-1] >= len(present):
        raise UserError(
            f"Labels run up to {present[-1]}, but class {np.setdiff1d(np.arange(len(present)), present)[0]} "
            "has no training example. Number the classes from 0 without gaps, or give class_names."
        )
    else:
        names = tuple(map(str, present))
    if len(names) < 2:
        raise UserError(f"A classifier needs two classes or more, and this data has {len(names)}.")
    return names


def _encoded(split: Split, name: str, classes: tuple[str, ...], shape: tuple[int, ...]) -> Split:
    if split.x.shape[1:] != shape:
        raise UserError(f"The {name} inputs have shape {split.x.shape[1:]}, but the training inputs {shape}.")
    y = split.y
    if y.dtype.kind == "U":
        index = {text: k for k, text in enumerate(classes)}
        y = np.array([index.get(text, len(classes)) for text in y.tolist()], np.int32)
    if (strange := y >= len(classes)).any():
        raise UserError(
            f"Label {strange.argmax()} of the {name} split is {split.y[strange][0]}, which is not one of the "
            f"{len(classes)} classes."
        )
    return Split(split.x, y)


def _statistics(x: np.ndarray) -> dict[str, np.ndarray]:
    """Mean and deviation by channel or feature; `[N, H, W]` is one grey channel."""
    columns = 1 if x.ndim == 3 else x.shape[-1]
    chunks, count = [chunk.reshape(-1, columns) for chunk in _chunks(x)], x.size // columns
    mean = sum(chunk.sum(0, dtype=np.float64) for chunk in chunks) / count
    std = np.sqrt(sum(np.square(chunk - mean).sum(0) for chunk in chunks) / count)
    return {"mean": np.asarray(mean, np.float32), "std": np.where(std > 0, std, 1).astype(np.float32)}


def _carve(split: Split, share: float) -> tuple[Split, Split]:
    drawn, rest = stratified(split.y, max(1, round(share * len(split.y))))
    if not len(rest):
        raise UserError("There are too few examples to set validation and test data aside.")
    return split.take(drawn), split.take(rest)


def _cap(split: Split, size: int | None) -> Split:
    return split if size is None or size >= len(split.y) else split.take(stratified(split.y, size)[0])


def split_dataset(dataset: Dataset, train_size: int | None = None, eval_size: int | None = None) -> Splits:
    """Checks a dataset and splits it, in the same way for every method and seed."""
    pairs = {"training": dataset.train, "validation": dataset.val, "test": dataset.test}
    raw = {
        name: _raw_split(pair, name) for name, pair in pairs.items() if pair is not None or name == "training"
    }
    # The test labels have no say, not even in the number of classes.
    classes = _class_names(dataset.class_names, np.concatenate([s.y for n, s in raw.items() if n != "test"]))
    given = {name: _encoded(split, name, classes, raw["training"].x.shape[1:]) for name, split in raw.items()}
    train = given["training"]
    for name, share in (("test", TEST_SHARE), ("validation", VAL_SHARE)):
        if name not in given:
            given[name], train = _carve(train, share)
    if train_size is not None and train_size > len(train.y):
        raise UserError(f"train_size is {train_size}, but the training split has {len(train.y)} examples.")
    train = _cap(train, train_size)
    statistics = _statistics(train.x) if dataset.standardize else {}
    return Splits(
        train, _cap(given["validation"], eval_size), _cap(given["test"], eval_size), classes, statistics
    )
