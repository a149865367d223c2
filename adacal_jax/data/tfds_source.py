"""Any image classification set of TFDS, read without TensorFlow."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from adacal_jax.claim import claim
from adacal_jax.data.dataset import Dataset
from adacal_jax.data.images import check_images_fit, common_size, to_array
from adacal_jax.errors import UserError
from adacal_jax.files import make_folder


def _builder(tfds: Any, name: str, root: Path) -> Any:
    """A builder whose data is on disk. What is prepared already is opened without the network."""
    folder = root.joinpath(*name.replace(":", "/").split("/"))
    prepared = [path.parent for pattern in ("", "*/") for path in folder.glob(f"{pattern}dataset_info.json")]
    prepared = [path for path in prepared if tfds.core.Version.is_valid(path.name)]
    if prepared:
        return tfds.builder_from_directory(max(prepared, key=lambda path: tfds.core.Version(path.name)))
    make_folder(root, "data_dir")
    with claim(root, ".download", wait=True):
        builder = tfds.builder(name, data_dir=root, file_format="array_record")
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    return builder


def load_tfds(name: str, root: Path, image_size: int | None = None) -> Dataset:
    import tensorflow_datasets as tfds  # Seconds to import.

    try:
        builder = _builder(tfds, name, root)
        sources = builder.as_data_source()
    except Exception as error:  # A builder runs the dataset's own code.
        why = (str(error).strip() or repr(error)).splitlines()[0]
        if "No module named 'tensorflow'" in str(error):
            why = (
                "its builder needs TensorFlow. In an environment that has it, run "
                f"`tfds build {name} --file_format=array_record --data_dir={root}` once."
            )
        raise UserError(f"TFDS could not open {name!r} in {root}: {why}") from error
    features = builder.info.features
    image_key, label_key = builder.info.supervised_keys or ("image", "label")
    kinds = {image_key: tfds.features.Image, label_key: tfds.features.ClassLabel}
    if "train" not in sources or not all(
        key in features and isinstance(features[key], k) for key, k in kinds.items()
    ):
        raise UserError(
            f"tfds:{name} needs a train split, an image and a class label. It has {sorted(features.keys())}."
        )

    height, width, channels = features[image_key].shape
    size = common_size([(width, height)], image_size if height and width else image_size or 64)
    wanted = [split for split in ("train", "validation", "test") if split in sources]
    # Competitions hide their test labels as -1.
    wanted = [split for split in wanted if split != "test" or sources[split][0][label_key] >= 0]
    grey = channels == 1
    check_images_fit(sum(len(sources[split]) for split in wanted), size, 1 if grey else 3)

    def read(source: Any) -> tuple[np.ndarray, np.ndarray]:
        x, y = (
            np.empty((len(source), size[1], size[0], 1 if grey else 3), np.uint8),
            np.empty(len(source), int),
        )
        for row in range(len(source)):
            example = source[row]
            pixels = example[image_key]
            x[row] = to_array(
                Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels), size, grey
            )
            y[row] = example[label_key]
        return x, y

    splits = {split: read(sources[split]) for split in wanted}
    return Dataset(
        splits["train"],
        splits.get("test"),
        splits.get("validation"),
        features[label_key].names,
        f"tfds:{name}",
    )
