import numpy as np
import pytest
import tiny
from PIL import ExifTags, Image

from adacal_jax.data.images import corruptions
from adacal_jax.data.images.folders import load_folder
from adacal_jax.data.options import DataOptions
from adacal_jax.data.splitting import split_dataset
from adacal_jax.runs.migrations import FORMAT_1_READ_OPTIONS

AS_RELEASED = DataOptions(**FORMAT_1_READ_OPTIONS)


def save(root, image, name="0.png", **options):
    for label in "ab":
        (root / label).mkdir(exist_ok=True)
        image.save(root / label / name, **options)
    return root


@pytest.mark.parametrize("bits", [10, 12, 16])
def test_deep_pixels_keep_their_levels(tmp_path, bits):
    ramp = np.linspace(0, 2**bits - 1, 1024).astype(np.uint16).reshape(32, 32)
    x, _ = load_folder(save(tmp_path, Image.fromarray(ramp)), DataOptions()).train
    np.testing.assert_allclose(x[0, ..., 0], ramp / (2**bits - 1) * 255, rtol=1e-6)
    np.testing.assert_array_equal(load_folder(tmp_path, AS_RELEASED).train[0][0, ..., 0], ramp >> 8)


def test_a_turned_photo_is_upright_and_whole(tmp_path):
    pixels, exif = np.zeros((16, 32), np.uint8), Image.Exif()
    pixels[:, :8], exif[ExifTags.Base.Orientation] = 255, 6
    x, _ = load_folder(save(tmp_path, Image.fromarray(pixels), "0.jpg", exif=exif), DataOptions()).train
    assert x.shape == (2, 32, 16, 1) and x[0, :8].min() > 240 and x[0, 8:].max() < 15
    assert load_folder(tmp_path, AS_RELEASED).train[0].shape == (2, 16, 32, 1)


def test_linked_folders_are_read_and_loops_are_not(tmp_path):
    root, more = tiny.image_folder(tmp_path / "data", (2, 2)), tiny.image_folder(tmp_path / "more", (3,))
    (root / "a/linked").symlink_to(more / "a")
    (root / "a/loop").symlink_to(root)
    assert load_folder(root, DataOptions()).train[1].tolist() == list("aaaaabb")
    assert load_folder(root, AS_RELEASED).train[1].tolist() == list("aabb")


def test_large_photos_are_resized_and_the_run_says_to_what(tmp_path):
    with pytest.warns(UserWarning, match="resized to 224×168"):
        assert load_folder(save(tmp_path, Image.new("RGB", (4000, 3000)), "0.jpg"), DataOptions()).train[
            0
        ].shape == (2, 168, 224, 3)


def test_metadata_gives_groups_that_never_straddle_and_weights_and_segments(tmp_path):
    root = tiny.image_folder(tmp_path, (160, 32, 16))
    names = sorted(str(path.relative_to(root)) for path in root.rglob("*.png"))
    columns = {
        "file_name": names,
        "patient": np.arange(208) // 4,
        "w": np.arange(208),
        "site": ["x", "y"] * 104,
    }
    tiny.write_csv(root / "metadata.csv", {name: np.asarray(cells)[::-1] for name, cells in columns.items()})
    options = DataOptions(group_column="patient", weight_column="w", segment_columns="site")
    splits = split_dataset(load_folder(root, options), options)
    parts = splits.train, splits.val, splits.test
    assert sum(len(set(split.annotations.groups)) for split in parts) == 52 and all(
        set(split.y) == {0, 1, 2} for split in parts
    )
    assert [
        names[int(weight)] for weight in splits.test.annotations.weights
    ] == splits.test.annotations.ids.tolist()
    with pytest.warns(UserWarning, match="metadata.csv is not used"):
        load_folder(root, DataOptions())
    assert set(load_folder(root, DataOptions(label_column="site")).train[1]) == {"x", "y"}
    (root / "a/00000.png").rename(root / "a/new.png")
    with pytest.raises(ValueError, match="no row for .*new.png"):
        load_folder(root, options)


def test_a_group_in_two_given_splits_is_refused(tmp_path):
    for split in ("train", "test"):
        root = tiny.image_folder(tmp_path / split, (2, 2))
        tiny.write_csv(
            root / "metadata.csv",
            {"file_name": [path.name for path in root.rglob("*.png")], "patient": ["p7", 1, 2, 3]},
        )
    with pytest.raises(ValueError, match="is in both train and test"):
        split_dataset(load_folder(tmp_path, DataOptions(group_column="patient")))


@pytest.mark.parametrize("name", corruptions.CORRUPTIONS)
@pytest.mark.parametrize("shape", [(32, 32, 3), (28, 28)])
def test_a_corruption_grows_with_its_severity(name, shape):
    images = np.random.default_rng(0).integers(40, 200, size=(4, *shape), dtype=np.uint8)
    found = [corruptions.corrupted(images, 255, name, level, np.random.default_rng(0)) for level in (1, 3, 5)]
    mild, middling, severe = (np.abs(1.0 * x - images).mean() for x in found)
    assert 0 < mild < middling < severe < 80 and (found[0].dtype, found[0].shape) == (
        images.dtype,
        images.shape,
    )


def test_corruptions_have_cifar_cs_constants():
    grey, rng = np.full((50, 32, 32, 3), 0.5, np.float32), np.random.default_rng(0)
    for name, deviation in {
        "gaussian_noise": 0.1,
        "speckle_noise": 0.1,
        "shot_noise": 0.1,
        "impulse_noise": 0.5 * 0.07**0.5,
    }.items():
        assert corruptions.corrupted(grey, 1, name, 5, rng).std() == pytest.approx(deviation, rel=0.03)
    assert corruptions.corrupted(grey * np.float32([1, 0.5, 0]), 1, "brightness", 5, rng)[
        0, 0, 0
    ] == pytest.approx([0.8, 0.4, 0])


def test_listed_images_that_are_absent_are_counted(tmp_path):
    root = tiny.image_folder(tmp_path, (4, 4, 4))
    paths = sorted(root.rglob("*.png"))
    tiny.write_csv(
        root / "metadata.csv", {"file_name": [path.name for path in paths], "kind": list("xxxxyyyyzzzz")}
    )
    for path in paths[-3:]:
        path.unlink()
    with pytest.warns(UserWarning, match="3 of 12 images that do not exist"):
        load_folder(root, DataOptions(label_column="kind"))
    paths[-4].unlink()
    with pytest.raises(ValueError, match="No image of 'z' is left"):
        load_folder(root, DataOptions(label_column="kind"))
