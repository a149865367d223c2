"""The settings of a run. Each field is also a flag of the same name."""

import dataclasses
import enum

from adacal_jax import methods
from adacal_jax._io.errors import UserError
from adacal_jax._io.settings import checked, setting
from adacal_jax.controller.signals import CLASS_SIGNALS
from adacal_jax.data import sources
from adacal_jax.data.augment import AUGMENTATIONS
from adacal_jax.methods import Method
from adacal_jax.models import MODELS
from adacal_jax.training.optimizer import OPTIMIZERS
from adacal_jax.training.schedule import SCHEDULES


class UnsetInt(int):
    """The thesis's value as a default. Another default may replace it, but not the same value if given."""


class UnsetFloat(float):
    """As `UnsetInt`."""


class Role(enum.Enum):
    """What a setting has to do with a run's identity. One without a role is part of the setup."""

    METHOD = "makes another row of a sweep's tables"
    REPEAT = "makes another run in the same cell"
    FREE = "may change when a run resumes"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """A run's settings. None means the default for the dataset, model or method."""

    dataset: str = setting(
        "fashion_mnist_mini",
        f"One of {', '.join(sources.NAMED)}; tfds:NAME; an .npz file; a table; "
        "or a folder with a subfolder a class.",
        is_path=True,
    )
    data_dir: str | None = setting(
        None,
        "Where named datasets are kept. Default: $TFDS_DATA_DIR or ~/tensorflow_datasets.",
        role=Role.FREE,
        is_path=True,
    )
    mirror: str | None = setting(
        None, "A URL to download the official archives from, in place of their homes.", role=Role.FREE
    )
    train_size: int | None = setting(None, "Train on a fixed, stratified subset of this size.", least=1)
    eval_size: int | None = setting(None, "Cap the validation and the test split at this size.", least=1)
    image_size: int | None = setting(
        None, "Resize images to this square. When fine-tuning, the default is the checkpoint's.", least=1
    )
    val_size: float | None = setting(
        None,
        "The share of the training data that validates. Default: 10%, or up to 25% to reach 500 rows.",
        above=0,
        below=1,
    )
    label_column: str | None = setting(
        None, "The column of labels, of a table or of an image folder's metadata.csv."
    )
    group_column: str | None = setting(
        None, "The column of groups, such as patients. A group lies in one split."
    )
    weight_column: str | None = setting(
        None, "The column that says how much of the population a row stands for."
    )
    segment_columns: str | None = setting(
        None, "Columns, with commas, whose values the report checks one by one."
    )
    ignore_columns: str | None = setting(None, "Columns of a table, with commas, that are not features.")
    stream: bool | None = setting(
        None, "Decode images as they are needed. Default: if they take over 256 MB.", role=Role.FREE
    )
    encoding: str | None = setting(
        None, "A table's text encoding, such as cp949. Default: detected.", role=Role.FREE
    )
    delimiter: str | None = setting(
        None, "The character between a table's cells, or 'tab'. Default: detected.", role=Role.FREE
    )
    quoted: bool = setting(
        True, "Quotes enclose a table's cells. With --noquoted they are plain text.", role=Role.FREE
    )
    sheet: str | None = setting(None, "The sheet to read, of a workbook that has several.")
    augment: str | None = setting(
        None, "Default: flip when fine-tuning, crop_flip for CIFAR, else none.", choices=tuple(AUGMENTATIONS)
    )

    method: str | Method = setting(
        "adaptive_ls",
        f"One of {', '.join(methods.METHODS)}. a+b combines methods; a@0.1 sets one's strength.",
        role=Role.METHOD,
    )
    strength: float | None = setting(
        None, "The regulariser's strength, or first strength. Default: the method's.", role=Role.METHOD
    )
    adapt_rate: float | None = setting(
        None,
        "The step of equation 4.4. Default: 0.5, 10 for adaptive_focal, 2 for adaptive_augmix.",
        least=0,
        role=Role.METHOD,
    )
    adapt_start: int | None = setting(
        None, "The strength first moves after this epoch. Default: epochs / 5.", least=0, role=Role.METHOD
    )
    class_signal: str | None = setting(
        None, "What steers a strength a class. Default: predicted.", choices=CLASS_SIGNALS, role=Role.METHOD
    )
    top_r: int | None = setting(None, "The r of class_signal=top_r. Default: 3.", least=1, role=Role.METHOD)
    threshold: float | None = setting(
        None, "The bar of class_signal=threshold. Default: 0.1.", least=0, below=1, role=Role.METHOD
    )

    model: str | None = setting(
        None, "Default: vgg11 for CIFAR, mlp for tables, else small_cnn.", choices=tuple(MODELS)
    )
    width: int | None = setting(
        None, "The first layer's channels. Default: 16 for small_cnn, else 64.", least=1
    )
    precision: str = setting(
        "float32", "The type of a built-in model's activations.", choices=("float32", "bfloat16")
    )

    pretrained: str | None = setting(
        None,
        "Fine-tune this in place of --model: timm/resnet18.a1_in1k, timm/resnet50.a1_in1k, "
        "or a folder of one.",
    )
    freeze: bool | None = setting(None, "Train the last layer alone, on features that are computed once.")

    epochs: int | None = setting(None, "Default: 150 for CIFAR, 10 when fine-tuning, else 30.", least=1)
    batch_size: int = setting(
        UnsetInt(128), "Examples a step, over all devices. When fine-tuning, 32.", least=1
    )
    optimizer: str | None = setting(
        None, "Default: sgd, or adamw when fine-tuning.", choices=tuple(OPTIMIZERS)
    )
    learning_rate: float = setting(
        UnsetFloat(0.1), "The peak rate. With adamw, 0.001, or up to 0.003 for a short fine-tuning.", above=0
    )
    schedule: str | None = setting(
        None,
        "Default: constant for adacal, cosine with adamw, else step, "
        "which drops tenfold after 50% and 77% of the epochs.",
        choices=tuple(SCHEDULES),
    )
    warmup_epochs: float | None = setting(
        None, "The rate rises over these. Default: 0 with the step schedule, else 1.", least=0
    )
    average: bool | None = setting(
        None, "Validate and serve a running average of the weights. Default: for adacal."
    )
    weight_decay: float = setting(
        UnsetFloat(5e-4),
        "With sgd, coupled and on every parameter. With adamw, 0.05 on the matrices.",
        least=0,
    )
    clip_norm: float | None = setting(
        None, "Clip the gradient of the mean loss to this global norm.", above=0
    )
    seed: int = setting(
        0,
        "Seeds the weights, the order and the augmentation, but not the splits.",
        least=0,
        below=2**32,
        role=Role.REPEAT,
    )

    num_bins: int = setting(15, "Bins of the reported ECE.", least=1, below=1001)
    learned_epochs: bool = setting(
        False, "Record when each training example is learned. Costs a pass an epoch.", role=Role.REPEAT
    )
    workdir: str | None = setting(
        None, "The run folder. Default: a name under adacal_runs/.", role=Role.FREE, is_path=True
    )
    tensorboard: bool = setting(True, "Write TensorBoard scalars into the run folder.", role=Role.FREE)
    progress: bool = setting(True, "Show progress on stderr.", role=Role.FREE)
    steps_per_dispatch: int | None = setting(
        None, "Steps a device call. Default: 1 on CPU, else 32.", least=1, role=Role.FREE
    )
    compile_cache: str | None = setting(
        None, "A folder for JAX's persistent compile cache.", role=Role.FREE, is_path=True
    )
    shift: bool = setting(
        False, "Also score the test split under ten corruptions at five severities.", role=Role.FREE
    )
    test_sets: str | None = setting(
        None, "Also score these, with commas: [NAME=]FOLDER, table, or .npz of x and y.", role=Role.FREE
    )
    ood: str | None = setting(
        None,
        "Foreign inputs, with commas, for the AUROC of telling them from the test split.",
        role=Role.FREE,
    )
    checkpoint_minutes: float = setting(
        5.0, "A large model is saved about this often; 0 saves every epoch.", least=0, role=Role.FREE
    )
    report: bool = setting(
        True, "Draw the plots and report.html. The figures are saved either way.", role=Role.FREE
    )

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if not (field.name == "method" and isinstance(self.method, Method)):
                object.__setattr__(self, field.name, checked(field, getattr(self, field.name)))
        method = methods.get(self.method)
        if methods.METHODS.get(method.name, method) is not method and isinstance(self.method, Method):
            raise UserError(f"Your method cannot be named {method.name!r}: a built-in method has that name.")
        if self.strength is not None and "strength" in method.settings:
            method.check_strength(self.strength)
