"""The types of a run folder's JSON files. They are plain dicts, as `Run` exposes them to users."""

from typing import NotRequired, TypedDict

from adacal_jax._io.files import Json

FORMAT_VERSION = 4  # The version of `config.json` and the checkpoints.


class MethodRecord(TypedDict):
    scaled: bool  # Whether predictions are temperature-scaled by default.
    steered: bool  # Whether the strength adapts during training.
    variant: Json  # The method's settings that differ from its defaults.
    own: NotRequired[list[str]]  # The optimiser's settings that are part of the method's recipe.


class DataRecord(TypedDict):
    fingerprint: str
    sizes: dict[str, int]
    input_type: NotRequired[str]  # A key of `INPUT_TYPES`. `migrations` supplies it for older formats.
    input_shape: list[int]
    input_dtype: str
    standardized: bool
    class_names: list[str]
    preprocessing: NotRequired[Json]  # The image format under `images`, or a table's `features`.
    read_options: NotRequired[Json]  # `DataOptions` that were set to match an older run's data.


class ModelRecord(TypedDict):
    fingerprint: str
    name: str
    parameters: int
    init: NotRequired[str]  # The initialisation, if it differs from PyTorch's default.
    weights: NotRequired[str]  # The fingerprint of pretrained or user-supplied initial weights.
    card: NotRequired[Json]  # A pretrained checkpoint's architecture and preprocessing.


class Description(TypedDict):
    """The content of `config.json`."""

    format_version: int
    config: Json
    method: MethodRecord
    flip_tta: NotRequired[bool]  # Whether an image is predicted together with its mirror image.
    data: DataRecord
    model: ModelRecord
    versions: dict[str, str]
    devices: Json
    own_code: NotRequired[dict[str, str]]  # Fingerprints of a user's own backbone and method.
    optimizer: NotRequired[list[float]]  # The signature of a user's own optimiser.


class Failure(TypedDict):
    """`failure.json`, which a sweep leaves in the folder of a run that failed."""

    error: str
    traceback: str
    format_version: NotRequired[int]
    time: float
    job: str | None
    config: Json
    method: MethodRecord
