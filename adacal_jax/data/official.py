"""Loads CIFAR-10, CIFAR-100 and Fashion-MNIST from disk in any official layout, or downloads them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from adacal_jax.data import formats
from adacal_jax.data.dataset import Dataset
from adacal_jax.data.download import Remote, download
from adacal_jax.data.splitting import stratified
from adacal_jax.errors import UserError


class Layout(NamedTuple):
    """The files of one official distribution of CIFAR.

    `names` is the file of class names. `parse(content, path, count)` reads a file of `count` images.
    """

    folder: str
    archive: str
    train: tuple[str, ...]
    test: str
    names: str
    parse: Callable[[bytes, Path, int], tuple[np.ndarray, np.ndarray]]


class Cifar(NamedTuple):
    """A CIFAR dataset: its sizes, its binary and Python layouts, and the archive to download."""

    name: str
    num_classes: int
    binary: Layout
    python: Layout
    remote: Remote
    train_count: int = 50_000
    test_count: int = 10_000


_BATCHES = tuple(f"data_batch_{i}" for i in range(1, 6))
_TORONTO = "https://www.cs.toronto.edu/~kriz/"
_ZALANDO = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"

CIFAR = {
    "cifar10": Cifar(
        "cifar10",
        10,
        Layout(
            "cifar-10-batches-bin",
            "cifar-10-binary.tar.gz",
            tuple(f"{b}.bin" for b in _BATCHES),
            "test_batch.bin",
            "batches.meta.txt",
            partial(formats.cifar_binary, label_bytes=1),
        ),
        Layout(
            "cifar-10-batches-py",
            "cifar-10-python.tar.gz",
            _BATCHES,
            "test_batch",
            "batches.meta",
            partial(formats.cifar_python, label_key="labels"),
        ),
        Remote(
            _TORONTO + "cifar-10-binary.tar.gz",
            170052171,
            "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        ),
    ),
    "cifar100": Cifar(
        "cifar100",
        100,
        Layout(
            "cifar-100-binary",
            "cifar-100-binary.tar.gz",
            ("train.bin",),
            "test.bin",
            "fine_label_names.txt",
            partial(formats.cifar_binary, label_bytes=2),
        ),
        Layout(
            "cifar-100-python",
            "cifar-100-python.tar.gz",
            ("train",),
            "test",
            "meta",
            partial(formats.cifar_python, label_key="fine_labels"),
        ),
        Remote(
            _TORONTO + "cifar-100-binary.tar.gz",
            168513733,
            "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
        ),
    ),
}
FASHION = (
    Remote(
        _ZALANDO + "train-images-idx3-ubyte.gz",
        26421880,
        "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
    ),
    Remote(
        _ZALANDO + "train-labels-idx1-ubyte.gz",
        29515,
        "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
    ),
    Remote(
        _ZALANDO + "t10k-images-idx3-ubyte.gz",
        4422102,
        "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
    ),
    Remote(
        _ZALANDO + "t10k-labels-idx1-ubyte.gz",
        5148,
        "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    ),
)
FASHION_CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)


def _find_cifar(spec: Cifar, root: Path) -> tuple[Layout, Path] | None:
    """Returns the layout, and the folder or archive, of a copy under `root`, or None if there is none."""
    for layout in (spec.binary, spec.python):
        # Keras 3 unpacks into a further folder, named after the archive.
        for folder in (root / layout.folder, *sorted(root.glob(f"cifar-*/{layout.folder}"))):
            # Skip a folder that only wraps another of the same name.
            if folder.is_dir() and not (folder / layout.folder).is_dir():
                return layout, folder
        # `root` may itself be the unpacked folder.
        data_files = (root / name for name in (*layout.train, layout.test))
        if root.resolve().name == layout.folder or all(path.is_file() for path in data_files):
            return layout, root
    # Nothing is unpacked, so look for an archive, under its official name or its folder's.
    for layout in (spec.binary, spec.python):
        for archive in (layout.archive, f"{layout.folder}.tar.gz"):
            if (root / archive).is_file():
                return layout, root / archive
    return None


def load_cifar(spec: Cifar, root: Path, mirror: str | None = None) -> Dataset:
    """Loads the CIFAR dataset `spec` from `root`, downloading it (from `mirror`, if given) when missing."""
    if (on_disk := _find_cifar(spec, root)) is None:
        download([spec.remote], root, mirror)
    layout, source = on_disk or (spec.binary, root / spec.remote.name)  # The download is the binary archive.
    members = formats.read_members(source, (*layout.train, layout.test, layout.names))

    def read(name: str, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Parses the data file `name` into `count` images and labels, and removes it from `members`."""
        if name not in members:
            raise UserError(f"{source} lacks {name}. Replace it, or delete it to download it again.")
        return layout.parse(members.pop(name), source / name, count)

    train_batches = [read(name, spec.train_count // len(layout.train)) for name in layout.train]
    class_names = [str(label) for label in range(spec.num_classes)]  # If the file of names is missing.
    if layout.names in members:
        class_names = formats.cifar_class_names(
            members[layout.names], source / layout.names, spec.num_classes
        )
    return Dataset(
        train=(np.concatenate([x for x, _ in train_batches]), np.concatenate([y for _, y in train_batches])),
        test=read(layout.test, spec.test_count),
        class_names=class_names,
        name=spec.name,
    )


def _fashion_split(images: Path, labels: Path) -> tuple[np.ndarray, np.ndarray]:
    """Reads a pair of IDX files into images `[N, H, W, 1]` and labels `[N]`."""
    x, y = formats.idx(images), formats.idx(labels)
    if x.ndim != 3 or y.shape != x.shape[:1]:
        raise formats.damaged(labels, f"it does not match {images.name}")
    return x[..., None], y


def _find_fashion(root: Path) -> list[Path] | None:
    """Returns the paths of the `FASHION` files under `root`, gzipped or not, or None if any is missing."""
    # Try our layout (also Keras's), then torchvision's. `root` itself comes last, because it could hold
    # MNIST, whose files have the same names.
    for folder in (root / "fashion-mnist", root / "FashionMNIST" / "raw", root / "raw", root):
        choices = [(folder / file.name, folder / file.name.removesuffix(".gz")) for file in FASHION]
        paths = [packed if packed.exists() else unpacked for packed, unpacked in choices]
        if all(path.is_file() for path in paths):
            return paths
    return None


def load_fashion(root: Path, mirror: str | None = None) -> Dataset:
    """Loads Fashion-MNIST from `root`, downloading it (from `mirror`, if given) when missing."""
    if (paths := _find_fashion(root)) is None:
        download(FASHION, root / "fashion-mnist", mirror)
        paths = [root / "fashion-mnist" / file.name for file in FASHION]
    train_images, train_labels, test_images, test_labels = paths
    return Dataset(
        train=_fashion_split(train_images, train_labels),
        test=_fashion_split(test_images, test_labels),
        class_names=FASHION_CLASSES,
        name="fashion_mnist",
    )


def load_fashion_mini() -> Dataset:
    """Loads the small dataset that ships with the package, made of Fashion-MNIST's 10,000 test images.

    The split is stratified: 3,000 for training, 2,000 for validation and 5,000 for testing.
    """
    folder = Path(__file__).parent / "embedded"
    x, y = _fashion_split(folder / "t10k-images-idx3-ubyte.gz", folder / "t10k-labels-idx1-ubyte.gz")
    # `stratified` returns the indices of `size` sampled rows, and then those of the rest.
    test, rest = stratified(y, size=5000)
    val, train = (rest[positions] for positions in stratified(y[rest], size=2000))
    return Dataset(
        train=(x[train], y[train]),
        test=(x[test], y[test]),
        val=(x[val], y[val]),
        class_names=FASHION_CLASSES,
        name="fashion_mnist_mini",
    )
