"""Loading the dataset that `--dataset` names."""

import dataclasses
import os
from pathlib import Path

from adacal_jax._io.arrays import Stored, is_array_file, stored_arrays
from adacal_jax._io.files import local_path
from adacal_jax._io.memory import check_fits
from adacal_jax._io.tables.opening import FORMATS, ending
from adacal_jax._io.tables.typed import is_parquet_folder
from adacal_jax.data import official
from adacal_jax.data.dataset import Dataset
from adacal_jax.data.images.encoder import Images
from adacal_jax.data.images.folders import load_folder
from adacal_jax.data.input_type import InputType
from adacal_jax.data.options import DataOptions
from adacal_jax.data.registry import type_of_arrays
from adacal_jax.data.tables.encoder import Table
from adacal_jax.data.text.encoder import Text
from adacal_jax.data.tfds_source import load_tfds
from adacal_jax.errors import UserError, unknown

NAMED = ("fashion_mnist_mini", "fashion_mnist", *official.CIFAR)
_KEY_FORMS = (("x_{}", "y_{}"), ("X_{}", "y_{}"), ("{}_x", "{}_y"), ("{}_images", "{}_labels"))


def is_path(dataset: str) -> bool:
    """Returns whether `dataset` is a path, rather than a built-in name or `tfds:NAME`."""
    return dataset not in NAMED and not dataset.startswith("tfds:")


def is_table(dataset: str) -> bool:
    """Returns whether `dataset` is a table. A file with an unknown extension is taken for delimited text."""
    path = Path(dataset).expanduser()
    if not is_path(dataset):
        return False
    if path.is_dir():
        return is_parquet_folder(path)
    return ending(path) in FORMATS or (path.is_file() and not is_array_file(path))


def is_image_files(dataset: str) -> bool:
    """Returns whether `dataset` is decoded from image files: a folder or a TFDS dataset."""
    return dataset.startswith("tfds:") or (
        is_path(dataset) and Path(dataset).expanduser().is_dir() and not is_table(dataset)
    )


def check_exists(dataset: str) -> None:
    """Raises `UserError` unless `dataset` is a known name, `tfds:NAME`, or an existing supported path."""
    path = Path(dataset).expanduser()
    if not is_path(dataset) or (dataset and path.is_dir()):  # Path("") would be the current folder.
        return
    if path.suffix.lower() != ".npz" and not is_table(dataset):
        raise unknown(
            "dataset",
            dataset,
            (*NAMED, "tfds:NAME", "an .npz file", "a table", "a folder with one subfolder per class"),
        )
    if not path.is_file():
        raise UserError(f"There is no file {dataset}.")


def _keys(stored: dict[str, Stored], *split_names: str) -> list[str]:
    """Returns the `.npz` keys of a split's inputs and labels, under the first of `split_names` with both.

    "train" finds x_train and y_train, or another common spelling. "" finds plain x and y. The list is empty
    if there is no such pair.
    """
    for split in split_names:
        for forms in _KEY_FORMS:
            keys = [form.format(split).strip("_") for form in forms]
            if all(key in stored for key in keys):
                return keys
    return []


def input_type_of(dataset: str, text_column: str | None) -> type[InputType]:
    """Returns the class of the dataset's input type, without reading the data."""
    if is_table(dataset):
        return Text if text_column else Table
    path = Path(dataset).expanduser()
    stored = stored_arrays(path) if is_path(dataset) and path.is_file() else {}
    keys = _keys(stored, "train", "")  # The names x_train and y_train, or else plain x and y.
    # Without stored arrays, it is a named dataset, a TFDS dataset or a folder, all of which are images.
    return type_of_arrays(stored[keys[0]].shape[1:]) if keys else Images


def _load_npz(path: Path) -> Dataset:
    """Reads a dataset from an `.npz` file, whose test split, validation split and names are optional."""
    stored = stored_arrays(path)
    # Each split's pair of array names, such as x_train and y_train, if it has one. "" finds plain x and y.
    split_keys = {
        "train": _keys(stored, "train", ""),
        "test": _keys(stored, "test"),
        "val": _keys(stored, "val", "valid", "validation"),
    }
    used = {key for keys in split_keys.values() for key in keys} | (stored.keys() & {"class_names"})
    # An array such as x_test without its y_test is an error, unless that split was found under other keys.
    unpaired = [key for key in stored if key not in used and {"val", "test"} & set(key.lower().split("_"))]
    required_splits = {"train", *("test" if "test" in key.lower() else "val" for key in unpaired)}
    if not all(split_keys[split] for split in required_splits):
        raise UserError(
            f"{path} holds {', '.join(stored) or 'nothing'}. It needs x_train and y_train (or x and y), and "
            "may have the pairs x_test, y_test and x_val, y_val, and class_names."
        )
    check_fits(
        sum(stored[key].nbytes for key in used), f"The arrays of {path}", "Use fewer or smaller examples."
    )
    pairs: dict = {
        split: tuple(stored[key].read() for key in keys) for split, keys in split_keys.items() if keys
    }
    class_names = stored["class_names"].read().astype(str).tolist() if "class_names" in stored else None
    return Dataset(
        train=pairs["train"],
        test=pairs.get("test"),
        val=pairs.get("val"),
        class_names=class_names,
        name=path.stem,
    )


def with_test_arrays(dataset: Dataset, path: Path) -> Dataset:
    """Returns a dataset of arrays with the test split of an .npz file."""
    stored = stored_arrays(path) if path.suffix.lower() == ".npz" else {}
    if not (keys := _keys(stored, "", "test")):  # Plain x and y, or else x_test and y_test.
        raise UserError(
            f"The dataset is arrays, so test_data must be an .npz file with x and y, unlike {path}."
        )
    x, y = (stored[key].read() for key in keys)
    return dataclasses.replace(dataset, test=(x, y))


def data_root(data_dir: str | None) -> Path:
    """Returns the folder for named datasets: `data_dir`, `$TFDS_DATA_DIR` or `~/tensorflow_datasets`."""
    return local_path(data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets", "data_dir")


def load_dataset(dataset: str, options: DataOptions = DataOptions()) -> Dataset:
    """Loads any dataset except a table. A named dataset is downloaded if it is not in `data_dir`."""
    check_exists(dataset)
    path = Path(dataset).expanduser()
    if dataset.startswith("tfds:"):
        return load_tfds(dataset.removeprefix("tfds:"), data_root(options.data_dir), options)
    if is_image_files(dataset):
        return load_folder(path, options)
    if options.image_size is not None:
        raise UserError(f"image_size resizes image folders and tfds: sets, but {dataset} is used as it is.")
    if dataset == "fashion_mnist_mini":
        return official.load_fashion_mini()
    if dataset == "fashion_mnist":
        return official.load_fashion(data_root(options.data_dir), options.mirror)
    if dataset in official.CIFAR:
        return official.load_cifar(official.CIFAR[dataset], data_root(options.data_dir), options.mirror)
    return _load_npz(path)
