"""Loading any TFDS image classification dataset without TensorFlow."""

import io
import threading
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from adacal_jax._io.claim import lock_folder
from adacal_jax._io.files import make_folder
from adacal_jax.data.dataset import Annotated
from adacal_jax.data.images.encoder import Images
from adacal_jax.data.images.image_format import ImageFormat, common_size
from adacal_jax.data.images.streamed import Streamed, loaded_if_small
from adacal_jax.data.options import DataOptions
from adacal_jax.errors import UserError, one_line


def _builder(tfds: Any, name: str, root: Path) -> Any:
    """Returns a builder whose data is on disk, downloading it only if it has not been prepared already."""
    folder = root.joinpath(*name.replace(":", "/").split("/"))  # NAME/CONFIG:VERSION as nested folders.
    # A prepared copy is in a folder named after its version, which `name` may or may not include.
    info_files = [*folder.glob("dataset_info.json"), *folder.glob("*/dataset_info.json")]
    prepared = [file.parent for file in info_files if tfds.core.Version.is_valid(file.parent.name)]
    if prepared:
        return tfds.builder_from_directory(max(prepared, key=lambda path: tfds.core.Version(path.name)))
    make_folder(root, "data_dir")
    with lock_folder(root, ".download", wait=True):
        builder = tfds.builder(name, data_dir=root, file_format="array_record")
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    return builder


def _streamed(
    records: Any, image_key: str, image_format: ImageFormat, read_lock: threading.Lock, where: str
) -> Streamed:
    """Returns the images of one split's undecoded `records`. `where` names the split in messages."""

    def decode(row: int) -> np.ndarray:
        try:
            with read_lock:  # Threads decode in parallel, but read one at a time.
                image_bytes = records[row][image_key]
            with Image.open(io.BytesIO(image_bytes)) as image:
                # As arrays, bilevel, palette and CMYK images would not be grey levels or RGB.
                pixels = np.asarray(
                    image.convert("L" if image_format.grey else "RGB")
                    if image.mode in ("1", "P", "CMYK")
                    else image
                )
            # An image made from the bare pixels has none of the file's metadata, such as EXIF rotation.
            return image_format.to_array(Image.fromarray(pixels))
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(f"Record {row} of {where} is not a readable image ({error}).") from error

    return Streamed(decode, np.arange(len(records)), image_format.shape, image_format.dtype)


def load_tfds(name: str, root: Path, options: DataOptions) -> Annotated:
    """Loads the TFDS dataset `name` from `root`, downloading it if needed. Skips an unlabelled test split."""
    import tensorflow_datasets as tfds  # Imported lazily, because it takes seconds.

    try:
        builder = _builder(tfds, name, root)
        sources = builder.as_data_source()
    except Exception as error:  # A builder runs the dataset's own code.
        why = one_line(error)
        if "No module named 'tensorflow'" in str(error):
            why = (
                "its builder needs TensorFlow. In an environment that has it, run "
                f"`tfds build {name} --file_format=array_record --data_dir={root}` once."
            )
        raise UserError(f"TFDS could not open {name!r} in {root}: {why}") from error
    features = builder.info.features
    image_key, label_key = builder.info.supervised_keys or ("image", "label")
    required_types = {image_key: tfds.features.Image, label_key: tfds.features.ClassLabel}
    if "train" not in sources or not all(
        key in features and isinstance(features[key], feature_type)
        for key, feature_type in required_types.items()
    ):
        raise UserError(
            f"tfds:{name} needs a train split, an image and a class label. It has {sorted(features.keys())}."
        )

    height, width, channels = features[image_key].shape
    # The height and width are None if the images vary in size, which `common_size` is told by an empty list.
    size = common_size([(width, height)] if height and width else [], options)
    split_names = [split for split in ("train", "validation", "test") if split in sources]
    # Competitions hide their test labels as -1, so drop a test split whose first label is negative.
    split_names = [split for split in split_names if split != "test" or sources[split][0][label_key] >= 0]
    image_format = ImageFormat(size, grey=channels == 1, bicubic=options.bicubic, draft=False, high_byte=True)

    # Open the splits again, with each image as its encoded bytes, so that reading a label decodes nothing.
    records = builder.as_data_source(decoders={image_key: tfds.decode.SkipDecoding()})
    read_lock = threading.Lock()
    streamed = {
        split: _streamed(
            records[split], image_key, image_format, read_lock, f"the {split} split of tfds:{name}"
        )
        for split in split_names
    }
    pairs = {
        split: (images, np.array([records[split][row][label_key] for row in range(len(images))]))
        for split, images in loaded_if_small(streamed, options.stream).items()
    }
    return Annotated(
        train=pairs["train"],
        test=pairs.get("test"),
        val=pairs.get("validation"),
        class_names=features[label_key].names,
        name=f"tfds:{name}",
        input_type=Images.from_format(image_format),
    )
