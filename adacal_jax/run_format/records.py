"""The records of a run folder's JSON files. They are dicts, which is how users have them too."""

from typing import Any, NotRequired, TypedDict

from adacal_jax._io.files import Json

FORMAT_VERSION = 3  # Of `config.json` and the checkpoints.
RESULTS_VERSION = 1


class MethodRecord(TypedDict):
    scaled: bool
    steered: bool
    variant: Json  # Those of the method's settings that are not its defaults.


class DataRecord(TypedDict):
    fingerprint: str
    sizes: dict[str, int]
    input_type: NotRequired[str]  # A key of `INPUT_TYPES`. `compat` supplies it for older formats.
    input_shape: list[int]
    input_dtype: str
    standardized: bool
    class_names: list[str]
    preprocessing: NotRequired[Json]  # The `images`' format, or a table's `features`.
    read_options: NotRequired[Json]  # `DataOptions` that `compat` set, to match an older run's data.


class ModelRecord(TypedDict):
    fingerprint: str
    name: str
    parameters: int
    init: NotRequired[str]  # How the weights were first drawn, where that is not as PyTorch's layers do it.
    weights: NotRequired[str]  # The fingerprint of given first weights.
    card: NotRequired[Json]  # What a pretrained checkpoint says of itself.


class Description(TypedDict):
    """`config.json`."""

    format_version: int
    config: Json
    method: MethodRecord
    data: DataRecord
    model: ModelRecord
    versions: dict[str, str]
    devices: Json
    optimizer: NotRequired[list[float]]  # The signature of a user's own.


class Epoch(TypedDict):
    """A line of `history.jsonl`."""

    epoch: int
    strength: Any  # As trained in this epoch. `methods.strength` reads it.
    train_loss: float
    val: dict[str, float]
    seconds: float


class Failure(TypedDict):
    """`failure.json`, which a sweep leaves in the folder of a run that failed."""

    error: str
    traceback: str
    time: float
    job: str | None
    config: Json
    method: MethodRecord
