"""Loading image folders, labelled by one subfolder per class or by a `metadata.csv`."""

import os
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from adacal_jax._io.tables.contents import Contents
from adacal_jax._io.tables.opening import open_table
from adacal_jax._io.tables.table import Dialect, as_strings, listed
from adacal_jax.data.annotations import annotations, class_labels
from adacal_jax.data.dataset import Annotated, Annotations
from adacal_jax.data.images.encoder import Images, image_files, is_system_file
from adacal_jax.data.images.image_format import fit_format
from adacal_jax.data.images.streamed import loaded_if_small
from adacal_jax.data.options import DataOptions
from adacal_jax.errors import UserError

METADATA = "metadata.csv"
_FILE_COLUMNS = ("file_name", "filename", "file", "path", "image", "image_path")
_SPLIT_FOLDERS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}


def _subfolders(root: Path) -> list[Path]:
    return sorted(path for path in root.iterdir() if path.is_dir() and not is_system_file(path.name))


def _by_class(root: Path, options: DataOptions) -> dict[str, str]:
    """Maps the path of each image under `root` to its class, the name of its top-level subfolder."""
    classes: dict[str, str] = {}
    for folder in _subfolders(root):
        if not (files := image_files(folder, options.follow_links)):
            raise UserError(f"The class folder {folder} holds no images. Fill it or remove it.")
        classes |= dict.fromkeys(files, folder.name)
    if not classes:
        raise UserError(
            f"{root} must hold a subfolder of images for each class, or a {METADATA} with a --label_column."
        )
    return classes


def _split_roots(root: Path, options: DataOptions) -> dict[str, Path]:
    """Finds each split's folder, such as `{"train": root / "training", "val": root / "valid"}`.

    If `root` is not divided into splits, the result is `{"train": root}`.
    """
    folders = {path.name.lower(): path for path in _subfolders(root)}
    roots = {
        split: folders[name] for split, names in _SPLIT_FOLDERS.items() for name in names if name in folders
    }
    # A folder named "train" may be a class (next to "bus", say). It is a split only if it has class
    # subfolders, or the labels come from a metadata column.
    has_splits = "train" in roots and bool(options.label_column or _subfolders(roots["train"]))
    if not has_splits:
        subfolder_names = [tuple(path.name for path in _subfolders(folder)) for folder in folders.values()]
        # Catch misnamed splits, such as train_set/{cat,dog} and test_set/{cat,dog}: every folder has the
        # same subfolders, there are several of those, and some folder's name contains "train".
        if (
            len(set(subfolder_names)) == 1
            and len(subfolder_names[0]) > 1
            and any("train" in name for name in folders)
        ):
            raise UserError(
                f"The subfolders of {root} look like splits, not classes. Name them train, val and test."
            )
        return {"train": root}
    if unread := sorted(path.name for path in folders.values() if path not in roots.values()):
        warnings.warn(
            f"Of {root}, only train, val and test are read, and not {', '.join(unread)}.", stacklevel=2
        )
    return roots


def _possible_names(file: str, table_path: Path) -> tuple[str, str, str]:
    """Returns how a metadata table may name an image, best first: "cat/1.png", "1.png", or `file` itself."""
    return os.path.relpath(file, table_path.parent), os.path.basename(file), file


def _check_absent_images(
    csv_path: Path, contents: Contents, names: list[str], label_column: str | None
) -> None:
    """Warns of rows whose image is not under the table's folder, and raises if a whole class is absent.

    `contents` is the metadata table at `csv_path`, and `names` has the image that each of its rows names.
    """
    on_disk = {name for file in image_files(csv_path.parent) for name in _possible_names(file, csv_path)}
    if not (absent := [name for name in names if name not in on_disk]):
        return
    finding = (
        f"{csv_path} lists {len(absent):,} of {len(names):,} images that do not exist, such as {absent[0]!r}."
    )
    classes = [os.path.dirname(name) for name in names]  # Without a label column, the folder is the class.
    if label_column:
        classes = class_labels(contents, contents.table.column_index(label_column, "label_column")).tolist()
    classes_on_disk = {label for name, label in zip(names, classes, strict=True) if name in on_disk}
    if lost := set(classes) - classes_on_disk:
        raise UserError(
            f"{finding} No image of {listed(sorted(lost))} is left. Restore them, or delete their rows."
        )
    warnings.warn(f"{finding} Training goes on without them.", stacklevel=2)


def _metadata_rows(csv_path: Path, files: list[str], label_column: str | None) -> Contents:
    """Returns the metadata row of each file, matched by path relative to the table, or else by file name."""
    table = open_table(csv_path, Dialect())  # The default dialect detects the delimiter and encoding.
    if not (file_columns := [column for name in _FILE_COLUMNS for column in table.find(name)]):
        raise table.error_listing_columns("It needs a column file_name, with each image's path.")
    contents = Contents.read(table, numeric=[], others=range(len(table.header)))  # Every column, unparsed.
    row_of_name: dict[str, int] = {}
    for row, cell in enumerate(as_strings(contents.cells[file_columns[0]]).to_pylist()):
        name = os.path.normpath(cell.strip().replace("\\", "/"))
        if name in row_of_name:
            raise UserError(
                f"{contents.describe_location(row, file_columns[0])}: {name!r} appears in more than one row. "
                f"Give each image's path relative to {csv_path.parent}."
            )
        row_of_name[name] = row
    file_rows = []
    for file in files:
        if not (known_names := [name for name in _possible_names(file, csv_path) if name in row_of_name]):
            raise UserError(f"{csv_path} has no row for {file}. Add one, or move the image away.")
        file_rows.append(row_of_name[known_names[0]])
    if len(set(file_rows)) < len(file_rows):
        raise UserError(
            f"Several images match the same row of {csv_path}. "
            f"Give each image's path relative to {csv_path.parent}."
        )
    _check_absent_images(csv_path, contents, list(row_of_name), label_column)
    return contents.take(np.array(file_rows))


class _LabelledFiles(NamedTuple):
    files: list[str]
    labels: np.ndarray
    annotations: Annotations


def _labelled_files(root: Path, folder: Path, options: DataOptions) -> _LabelledFiles:
    """Lists and labels the images of the split in `folder`. Their IDs are their paths relative to `root`."""
    if options.label_column:  # The labels are read from the metadata table, below.
        files = image_files(folder)
    else:  # The labels are the subfolders' names.
        class_of_file = _by_class(folder, options)
        files, labels = list(class_of_file), np.array(list(class_of_file.values()))
    metadata_path = next((path for path in (folder / METADATA, root / METADATA) if path.is_file()), None)
    row_annotations = Annotations()
    if options.names_columns:  # `label_column`, `group_column` or another column option is set.
        if metadata_path is None:
            raise UserError(f"Columns were named, but {folder} has no {METADATA} to read them from.")
        contents = _metadata_rows(metadata_path, files, options.label_column)
        row_annotations = annotations(contents, options)
        if options.label_column:
            labels = class_labels(contents, contents.table.column_index(options.label_column, "label_column"))
    elif metadata_path is not None:
        columns = listed(open_table(metadata_path, Dialect()).header)
        warnings.warn(
            f"{metadata_path} is not used. If one of {columns} says which images belong together, "
            "pass --group_column.",
            stacklevel=2,
        )
    ids = np.array([os.path.relpath(file, root) for file in files])
    return _LabelledFiles(files, labels, row_annotations._replace(ids=ids))


def load_folder(root: Path, options: DataOptions) -> Annotated:
    """Reads `root/CLASS/*`, or `root/{train,val,test}/CLASS/*`, as a `Dataset` with per-image annotations.

    `options.test_data` is another such folder, which becomes the test split. Every image is decoded to one
    size and number of channels, which are chosen from the training images.
    """
    labelled = {
        split: _labelled_files(root, folder, options) for split, folder in _split_roots(root, options).items()
    }
    if options.test_data:
        if not (test_folder := Path(options.test_data).expanduser()).is_dir():
            raise UserError(
                f"The dataset is a folder of images, so test_data must be one too, unlike {test_folder}."
            )
        # A test folder inside `root` can use its metadata table, and has IDs that are relative to it.
        test_root = root if test_folder.is_relative_to(root) else test_folder
        labelled["test"] = _labelled_files(test_root, test_folder, options)
        train_files = set(map(os.path.realpath, labelled["train"].files))
        if any(os.path.realpath(file) in train_files for file in labelled["test"].files):
            raise UserError(f"The images of {test_folder} are also training images. Move them out of {root}.")
    image_format = fit_format(labelled["train"].files, options)
    images = loaded_if_small(
        {name: image_format.lazy_images(split.files) for name, split in labelled.items()}, options.stream
    )
    pairs = {name: (images[name], split.labels) for name, split in labelled.items()}
    return Annotated(
        train=pairs["train"],
        test=pairs.get("test"),
        val=pairs.get("val"),
        name=root.resolve().name,
        annotations={name: split.annotations for name, split in labelled.items()},
        input_type=Images.from_format(image_format),
    )
