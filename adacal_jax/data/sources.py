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
from adacal_jax.data.tables.encoder import TableEncoder
from adacal_jax.data.text.encoder import Text
from adacal_jax.data.tfds_source import load_tfds
from adacal_jax.errors import UserError, unknown

NAMED = ("fashion_mnist_mini", "fashion_mnist", *official.CIFAR)
_KEY_TEMPLATES = (("x_{}", "y_{}"), ("X_{}", "y_{}"), ("{}_x", "{}_y"), ("{}_images", "{}_labels"))
_SPLIT_NAMES = {"train": ("train", ""), "test": ("test",), "val": ("val", "valid", "validation")}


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
    # `is_path` is false for the known names and `tfds:NAME`. Path("") would be the current folder.
    if not is_path(dataset) or (dataset and path.is_dir()):
        return
    if path.suffix.lower() != ".npz" and not is_table(dataset):
        raise unknown(
            "dataset",
            dataset,
            (*NAMED, "tfds:NAME", "an .npz file", "a table", "a folder with one subfolder per class"),
        )
    if not path.is_file():
        raise UserError(f"There is no file {dataset}.")


def _find_pair(stored: dict[str, Stored], *split_names: str) -> tuple[Stored, Stored] | None:
    """Returns a split's inputs and labels in an `.npz` file, under the first of `split_names` that has both.

    "train" finds x_train and y_train, or a spelling such as train_images and train_labels. "" finds x and y.
    """
    for split in split_names:
        for templates in _KEY_TEMPLATES:  # Such as ("x_{}", "y_{}").
            inputs_key, labels_key = (template.format(split).strip("_") for template in templates)
            if inputs_key in stored and labels_key in stored:
                return stored[inputs_key], stored[labels_key]
    return None


def input_type_of(dataset: str, text_column: str | None) -> type[InputType]:
    """Returns the class of the dataset's input type, without reading the data."""
    if is_table(dataset):
        return Text if text_column else TableEncoder
    path = Path(dataset).expanduser()
    stored = stored_arrays(path) if is_path(dataset) and path.is_file() else {}
    pair = _find_pair(stored, *_SPLIT_NAMES["train"])
    # Without stored arrays, it is a named dataset, a TFDS dataset or a folder, all of which are images.
    if pair is None:
        return Images
    inputs, _ = pair
    is_text = inputs.dtype.kind == "U" and len(inputs.shape) == 1
    return Text if is_text else type_of_arrays(inputs.shape[1:])


def _load_npz(path: Path) -> Dataset:
    """Reads a dataset from an `.npz` file, whose test split, validation split and names are optional."""
    stored = stored_arrays(path)  # By key, a lazy handle: it knows its `nbytes`, and `read()` loads it.
    pairs = {split: pair for split, names in _SPLIT_NAMES.items() if (pair := _find_pair(stored, *names))}
    # A split that any key mentions must be complete: x_test without its y_test is an error.
    words_in_keys = {word for key in stored for word in key.lower().split("_")}
    required_splits = {"train"} | (words_in_keys & {"val", "test"})
    # "valid" is also an ordinary word, as in valid_mask, so it counts only in a key of inputs or labels.
    val_keys = {key.format(name) for name in _SPLIT_NAMES["val"] for keys in _KEY_TEMPLATES for key in keys}
    if val_keys & stored.keys():
        required_splits.add("val")
    if not required_splits.issubset(pairs):
        raise UserError(
            f"{path} holds {', '.join(stored) or 'nothing'}. It needs x_train and y_train (or x and y), and "
            "may have the pairs x_test, y_test and x_val, y_val, and class_names."
        )
    class_names = stored.get("class_names")
    nbytes = sum(x.nbytes + y.nbytes for x, y in pairs.values()) + (class_names.nbytes if class_names else 0)
    check_fits(nbytes, f"The arrays of {path}", "Use fewer or smaller examples.")
    arrays = {split: (x.read(), y.read()) for split, (x, y) in pairs.items()}
    return Dataset(
        train=arrays["train"],
        test=arrays.get("test"),
        val=arrays.get("val"),
        class_names=class_names.read().astype(str).tolist() if class_names else None,
        name=path.stem,
    )


def with_test_arrays(dataset: Dataset, path: Path) -> Dataset:
    """Returns a dataset of arrays with the test split of an .npz file."""
    stored = stored_arrays(path) if path.suffix.lower() == ".npz" else {}
    if (pair := _find_pair(stored, "", "test")) is None:  # Plain x and y, or else x_test and y_test.
        raise UserError(
            f"The dataset is arrays, so test_data must be an .npz file with x and y, unlike {path}."
        )
    x, y = pair
    return dataclasses.replace(dataset, test=(x.read(), y.read()))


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
