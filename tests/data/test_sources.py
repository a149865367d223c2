import functools
import gzip
import hashlib
import http.server
import os
import pickle
import socket
import struct
import subprocess
import sys
import tarfile
import threading
import zipfile

import jax
import numpy as np
import pytest
import tiny
from PIL import Image

from adacal_jax import Dataset
from adacal_jax._io import memory
from adacal_jax.data import download, official, sources
from adacal_jax.data.images import augment
from adacal_jax.data.options import DataOptions
from adacal_jax.data.sources import load_dataset
from adacal_jax.data.splitting import split_dataset
from adacal_jax.data.text.encoder import Text
from adacal_jax.runs.migrations import FORMAT_1_READ_OPTIONS

PIXELS = np.random.default_rng(0).integers(256, size=(60, 32, 32, 3), dtype=np.uint8)
LABELS = np.arange(60) % 10
SPEC = official.CIFAR["cifar10"]._replace(train_count=50, test_count=10)
NAMES = [f"name{k}" for k in range(10)]


def write_cifar(root, layout):
    folder = root / layout.folder
    folder.mkdir(parents=True)
    rows = PIXELS.transpose(0, 3, 1, 2).reshape(6, 10, -1)
    for name, x, y in zip((*layout.train, layout.test), rows, LABELS.reshape(6, 10), strict=True):
        binary = np.column_stack([np.uint8(y), x]).tobytes()
        (folder / name).write_bytes(
            binary if layout is SPEC.binary else pickle.dumps({b"data": x, b"labels": y.tolist()}, 2)
        )
    (folder / layout.names).write_bytes(
        "\n".join(NAMES).encode() if layout is SPEC.binary else pickle.dumps({"label_names": NAMES})
    )
    return folder


def pack(folder, archive):
    with tarfile.open(archive, "w:gz") as file:
        file.add(folder, folder.name)
    return archive


def assert_is_cifar(dataset):
    np.testing.assert_array_equal(np.concatenate([dataset.train[0], dataset.test[0]]), PIXELS)
    np.testing.assert_array_equal(np.concatenate([dataset.train[1], dataset.test[1]]), LABELS)
    assert dataset.class_names == NAMES


@pytest.mark.parametrize("layout", [SPEC.binary, SPEC.python], ids=["binary", "python"])
def test_every_layout_on_disk_is_used(tmp_path, layout):
    folder = write_cifar(tmp_path / "keras" / "cifar-10-batches-py-target", layout)
    pack(folder, tmp_path / layout.archive)
    for root in (folder, folder.parent, tmp_path / "keras", tmp_path):
        assert_is_cifar(official.load_cifar(SPEC, root))


@pytest.mark.parametrize(("layout", "size"), [(SPEC.binary, 5000), (SPEC.binary, 3073), (SPEC.python, 5000)])
def test_a_truncated_file_is_named(tmp_path, layout, size):
    folder = write_cifar(tmp_path / "data", layout)
    os.truncate(pack(folder, tmp_path / layout.archive), 100_000)
    os.truncate(folder / layout.test, size)
    for root, name in ((folder, layout.test), (tmp_path, layout.archive)):
        with pytest.raises(ValueError, match=f"{name} is truncated"):
            official.load_cifar(SPEC, root)


def test_a_pickle_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (write_cifar(tmp_path, SPEC.python) / "test_batch").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(ValueError, match="only arrays"):
        official.load_cifar(SPEC, tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def mirror(tmp_path):
    (tmp_path / "mirror").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "mirror")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield tmp_path / "mirror", f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def as_remote(remote, path):
    return remote._replace(size=path.stat().st_size, sha256=hashlib.sha256(path.read_bytes()).hexdigest())


def test_cifar_is_downloaded_verified_and_kept(tmp_path, mirror):
    (served, url), root = mirror, tmp_path / "data"
    with pytest.raises(ValueError, match=f"put it at {root}/cifar-10-binary.tar.gz"):
        official.load_cifar(SPEC, root, url)
    archive = pack(write_cifar(tmp_path, SPEC.binary), served / SPEC.remote.name)
    with pytest.raises(ValueError, match="checksum is wrong"):
        official.load_cifar(SPEC, root, url)
    spec = SPEC._replace(remote=as_remote(SPEC.remote, archive))
    assert_is_cifar(official.load_cifar(spec, root, url))
    archive.unlink()
    assert_is_cifar(official.load_cifar(spec, root, url))


def test_fashion_mnist_is_downloaded(tmp_path, mirror, monkeypatch):
    served, url = mirror
    for remote, array in zip(official.FASHION, [PIXELS[..., 0], np.uint8(LABELS)] * 2, strict=True):
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        (served / remote.name).write_bytes(gzip.compress(header + array.tobytes()))
    monkeypatch.setattr(
        official, "FASHION", [as_remote(remote, served / remote.name) for remote in official.FASHION]
    )
    np.testing.assert_array_equal(
        load_dataset("fashion_mnist", DataOptions(tmp_path / "data", url)).train[0], PIXELS[..., :1]
    )


def test_our_checksums_are_those_of_tfds():
    from tensorflow_datasets.core.download import checksums

    for remote in (*official.FASHION, *(spec.remote for spec in official.CIFAR.values())):
        info = checksums.get_all_url_infos()[remote.url]
        assert (info.size, info.checksum) == (remote.size, remote.sha256)


def test_real_cifar100_reads_alike_in_both_layouts(shared, tmp_path):
    found = []
    for flags in ([], ["--python"]):
        root = tmp_path / str(len(flags))
        subprocess.run([sys.executable, shared / "cifar100/unpack.py", root, *flags], check=True)
        splits = split_dataset(load_dataset("cifar100", DataOptions(root)), DataOptions(group_copies=False))
        found.append(splits.fingerprint)
        assert [set(np.bincount(split.y)) for split in (splits.train, splits.val, splits.test)] == [
            {450},
            {50},
            {100},
        ]
        assert splits.class_names[0] == "apple"
        np.testing.assert_allclose(splits.statistics["mean"] / 255, [0.5071, 0.4865, 0.4409], atol=2e-3)
    assert found[0] == found[1]


def test_the_embedded_splits_are_disjoint_and_stratified():
    splits = split_dataset(load_dataset("fashion_mnist_mini"))
    assert [set(np.bincount(split.y)) for split in (splits.train, splits.val, splits.test)] == [
        {300},
        {200},
        {500},
    ]
    assert (
        len({image.tobytes() for split in (splits.train, splits.val, splits.test) for image in split.x})
        == 10_000
    )


def test_missing_splits_are_carved_in_proportion():
    splits = split_dataset(
        Dataset((np.arange(1000.0)[:, None], np.arange(1000) < 100)),
        DataOptions(train_size=360, val_size=0.1),
    )
    assert [np.bincount(split.y).tolist() for split in (splits.train, splits.val, splits.test)] == [
        [324, 36],
        [72, 8],
        [180, 20],
    ]
    assert (
        len(np.unique(np.concatenate([split.x for split in (splits.train, splits.val, splits.test)]))) == 640
    )
    assert splits.statistics["mean"] == pytest.approx(splits.train.x.mean())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x, y: {"train": (x, y[1:])}, "139 labels"),
        (lambda x, y: {"train": (x, y - 1)}, "whole number from 0"),
        (lambda x, y: {"train": (x, y + 1), "val": None}, "class 0 has no"),
        (lambda x, y: {"test": (x, y + 1)}, "not a class. The 3 classes"),
        (lambda x, y: {"test": (x[:, 1:], y)}, "shape"),
        (lambda x, y: {"train": (np.where(x > 2, np.nan, x), y)}, "NaN"),
        (lambda x, y: {"train": (x, np.where(y, "a", None))}, "is missing"),
        (lambda x, y: {"train": (x, 0 * y), "val": None}, "two classes"),
    ],
)
def test_bad_arrays_are_named(change, cause):
    with pytest.raises(ValueError, match=cause):
        split_dataset(tiny.dataset((6,), **change(*tiny.splits((6,))["train"])))


def test_an_npz_without_pickles_and_within_memory(tmp_path):
    np.savez(tmp_path / "a.npz", x=PIXELS, y=LABELS, class_names=NAMES)
    assert split_dataset(load_dataset(str(tmp_path / "a.npz"))).class_names == tuple(NAMES)
    np.savez(tmp_path / "b.npz", x=PIXELS, y=LABELS.astype(object))
    np.savez(tmp_path / "c.npz", x=PIXELS, y=LABELS, x_test=PIXELS)
    with zipfile.ZipFile(tmp_path / "d.npz", "w") as archive:
        for name in ("x.npy", "y.npy"):
            with archive.open(name, "w") as file:
                np.lib.format.write_array_header_1_0(
                    file, {"descr": "u1", "fortran_order": False, "shape": (10**13,)}
                )
    for name, cause in {"b": "pickled", "c": "y_test", "d": "20,000.0 GB"}.items():
        with pytest.raises(ValueError, match=cause):
            load_dataset(str(tmp_path / f"{name}.npz"))


def test_a_folder_of_mixed_images(tmp_path, monkeypatch):
    red = Image.new("RGB", (20, 30), "red")
    images = {
        "bus/a.png": red.convert("P"),
        "bus/b.png": Image.new("RGBA", (9, 9), (0, 0, 0, 0)),
        "train/a.bmp": Image.new("L", (40, 12), 7),
        "train/b.png": Image.fromarray(np.full((8, 8), 0x8000, np.uint16)),
    }
    for name, image in images.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        image.save(tmp_path / name)
    for litter in (".DS_Store", "bus/.DS_Store", "bus/Thumbs.db", "bus/notes.txt"):
        (tmp_path / litter).write_text("x")
    x, y = load_dataset(str(tmp_path)).train
    assert x.shape == (4, 20, 20, 3) and y.tolist() == ["bus", "bus", "train", "train"]
    np.testing.assert_allclose(x[:, 5, 5], [[255, 0, 0], [255] * 3, [7] * 3, [127.5] * 3], atol=0.01)
    (tmp_path / "bus/c.jpg").write_text("broken")
    with pytest.raises(ValueError, match="c.jpg is not a readable image"):
        load_dataset(str(tmp_path))
    (tmp_path / "bus/c.jpg").unlink()
    monkeypatch.setattr(memory, "_limit", lambda: 1000)
    with pytest.raises(ValueError, match="4 images of 20×20×3.*image_size"):
        load_dataset(str(tmp_path))


@pytest.mark.skipif(sys.platform != "linux", reason="array_record is built for Linux alone.")
def test_a_tfds_set_is_prepared_and_read_without_tensorflow(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    class AdacalShapes(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "image": tfds.features.Image(shape=(32, 32, 3), encoding_format="png"),
                "label": tfds.features.ClassLabel(names=NAMES),
            }
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, _):
            return {
                "train": self._generate_examples(range(50)),
                "test": self._generate_examples(range(50, 60)),
            }

        def _generate_examples(self, rows):
            return ((row, {"image": Image.fromarray(PIXELS[row]), "label": LABELS[row]}) for row in rows)

    for _ in ("prepares", "reads what is prepared"):
        dataset = load_dataset("tfds:adacal_shapes", DataOptions(tmp_path))
        found = {
            x.tobytes(): y for split in (dataset.train, dataset.test) for x, y in zip(*split, strict=True)
        }
        assert found == {x.tobytes(): y for x, y in zip(PIXELS, LABELS, strict=True)}
        assert dataset.class_names == NAMES
    streamed = load_dataset("tfds:adacal_shapes", DataOptions(tmp_path, stream=True))
    assert not isinstance(streamed.train[0], np.ndarray)
    assert split_dataset(streamed).fingerprint == split_dataset(dataset).fingerprint


def test_split_folders_are_told_from_classes(tmp_path):
    for name in ("seg_train/cat", "seg_train/dog", "test/cat", "test/dog"):
        (tmp_path / name).mkdir(parents=True)
        Image.new("L", (8, 8)).save(tmp_path / name / "a.png")
    with pytest.raises(ValueError, match="look like splits"):
        load_dataset(str(tmp_path))
    (tmp_path / "seg_train").rename(tmp_path / "train")
    assert load_dataset(str(tmp_path)).test[1].tolist() == ["cat", "dog"]


def test_augmentation_shifts_by_up_to_four_and_mirrors_half():
    images = np.zeros((2000, 12, 12, 1), np.uint8)
    images[:, 5, 5] = 1
    _, rows, columns, _ = np.asarray(augment.crop(jax.random.key(0), images)).nonzero()
    assert len(set(zip(rows, columns, strict=True))) == 81 and (rows.min(), columns.max()) == (1, 9)
    assert augment.flip(jax.random.key(0), images)[:, 5, 6].mean() == pytest.approx(0.5, abs=0.04)


def test_the_crop_has_no_gather():
    assert "gather" not in jax.jit(augment.crop).lower(jax.random.key(0), PIXELS).as_text()


def test_a_stalled_download_ends_in_a_message(tmp_path, monkeypatch):
    monkeypatch.setattr(download, "STALL_SECONDS", 0.1)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(ValueError, match=r"Could not download .*timed out"),
    ):
        official.load_cifar(SPEC, tmp_path, f"http://127.0.0.1:{silent.getsockname()[1]}")


@pytest.mark.parametrize(
    ("count", "rows", "released"), [(500, 100, 40), (5000, 500, 400), (10_000, 800, 800)]
)
def test_small_data_gets_more_validation_rows_but_old_runs_keep_theirs(count, rows, released):
    data = Dataset((np.arange(1.0 * count)[:, None], np.arange(count) % 2))
    assert [len(split_dataset(data, DataOptions(**old)).val.y) for old in ({}, FORMAT_1_READ_OPTIONS)] == [
        rows,
        released,
    ]


def test_a_tfds_set_of_mixed_sizes_says_how_it_is_resized(tmp_path):
    import tensorflow_datasets as tfds

    class AdacalMixed(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(num_classes=2)}
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, _):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            return ((k, {"image": Image.new("RGB", (80 + k, 90)), "label": k}) for k in range(2))

    with pytest.warns(UserWarning, match="resized to 64×64"):
        load_dataset("tfds:adacal_mixed", DataOptions(tmp_path))


def test_a_tfds_error_keeps_the_cause_from_its_later_lines(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("Failed to construct dataset.\nDid you mean: mnsit -> mnist ?")

    monkeypatch.setattr("tensorflow_datasets.builder", fail)
    with pytest.raises(ValueError, match="Did you mean"):
        load_dataset("tfds:mnsit", DataOptions(tmp_path))


def test_a_sweep_can_tell_that_an_npz_file_holds_texts_before_it_picks_defaults(tmp_path):
    np.savez(tmp_path / "texts.npz", x=np.array(["late parcel", "cannot sign in"]), y=[0, 1])
    np.savez(tmp_path / "numbers.npz", x=np.zeros((2, 3)), y=[0, 1])
    assert sources.input_type_of(str(tmp_path / "texts.npz"), text_column=None) is Text
    assert sources.input_type_of(str(tmp_path / "numbers.npz"), text_column=None) is not Text


def test_a_key_that_only_contains_the_word_test_asks_for_no_test_split(tmp_path):
    x, y = np.zeros((4, 3)), np.array([0, 1, 0, 1])
    np.savez(tmp_path / "a.npz", x=x, y=y, x_val=x, y_val=y, val_latest=y)
    assert load_dataset(str(tmp_path / "a.npz")).test is None


@pytest.mark.parametrize("key", ["x_val", "x_valid", "x_validation", "y_valid", "x_test"])
def test_half_of_a_split_is_refused_under_each_of_its_names(tmp_path, key):
    np.savez(tmp_path / "a.npz", x=np.zeros((4, 3)), y=[0, 1, 0, 1], **{key: np.zeros((4, 3))})
    with pytest.raises(ValueError, match=f"holds x, y, {key}. It needs"):
        load_dataset(str(tmp_path / "a.npz"))


def test_a_valid_mask_asks_for_no_validation_split(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros((4, 3)), y=[0, 1, 0, 1], valid_mask=np.ones(4, bool))
    assert load_dataset(str(tmp_path / "a.npz")).val is None
