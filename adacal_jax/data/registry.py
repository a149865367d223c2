"""The input types by name, and how they are saved in and restored from `config.json`."""

from pathlib import Path

from adacal_jax._io.files import Json
from adacal_jax.data.array_encoder import Array
from adacal_jax.data.images.encoder import Images
from adacal_jax.data.input_type import InputType
from adacal_jax.data.tables.encoder import TableEncoder
from adacal_jax.data.text.encoder import Text

INPUT_TYPES: dict[str, type[InputType]] = {kind.name: kind for kind in (Array, Images, TableEncoder, Text)}


def type_of_arrays(shape: tuple[int, ...]) -> type[Array]:
    """Returns the input type of a user's arrays, given one example's shape.

    `Dataset` and `.npz` files have no field for the type. Their documented convention is that `[N, H, W]` and
    `[N, H, W, C]` are images. This is the only place that applies it.
    """
    return Images if len(shape) in (2, 3) else Array


def save_input_type(input_type: InputType) -> Json:
    """Returns the entries of `config.json`'s `data` that describe an input type."""
    record: Json = {
        "input_type": input_type.name,
        "input_shape": list(input_type.shape),
        "input_dtype": input_type.dtype,
    }
    if input_type.preprocessing is not None:
        record["preprocessing"] = input_type.preprocessing
    return record


def load_input_type(record: Json, folder: Path) -> InputType:
    """The inverse of `save_input_type`."""
    input_class = INPUT_TYPES[record["input_type"]]
    return input_class.restore(
        tuple(record["input_shape"]), record["input_dtype"], record.get("preprocessing", {}), folder
    )
