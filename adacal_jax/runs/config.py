"""The settings of a run. Each field is also a flag of the same name."""

import dataclasses
import enum

from adacal_jax import methods
from adacal_jax._io.settings import borrowed, checked, setting
from adacal_jax.controller.signals import CLASS_SIGNALS
from adacal_jax.data import sources
from adacal_jax.data.images.augment import AUGMENTATIONS
from adacal_jax.decisions.flags import DecisionFlags
from adacal_jax.errors import UserError
from adacal_jax.methods import Method
from adacal_jax.models import MODELS
from adacal_jax.training.optimizer import OPTIMIZERS
from adacal_jax.training.schedule import SCHEDULES


class Role(enum.Enum):
    """How a setting affects a run's identity.

    A setting with no role is part of the setup, which runs must share to be in one column of a sweep's
    tables.
    """

    METHOD = "makes another row of a sweep's tables"
    REPEAT = "makes another run in the same cell"
    FREE = "may change when a run resumes"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of a run. None selects the default for the dataset, model or method.

    Each field is also a command-line flag, and is described by `python -m adacal_jax.main --help`.
    """

    dataset: str = setting(
        "fashion_mnist_mini",
        f"One of {', '.join(sources.NAMED)}; tfds:NAME; an .npz file; a table; "
        "or a folder with one subfolder per class.",
        is_path=True,
    )
    data_dir: str | None = setting(
        None,
        "Where named datasets are kept. Default: $TFDS_DATA_DIR or ~/tensorflow_datasets.",
        role=Role.FREE,
        is_path=True,
    )
    mirror: str | None = setting(
        None, "A mirror URL to download the named datasets' archives from.", role=Role.FREE
    )
    train_size: int | None = setting(None, "Train on a fixed, stratified subset of this size.", least=1)
    eval_size: int | None = setting(
        None, "The maximum number of examples in each of the validation and test splits.", least=1
    )
    image_size: int | None = setting(
        None,
        "Resize images to this height and width. Default when fine-tuning: the pretrained model's size.",
        least=1,
        below=2049,
    )
    val_size: float | None = setting(
        None,
        "The fraction of the training data held out for validation. "
        "Default: 10%, or up to 25% to reach 500 rows.",
        above=0,
        below=1,
    )
    test_data: str | None = setting(
        None,
        "Your own test set, like --dataset: a table, an image folder, or an .npz file with x and y.",
        is_path=True,
    )
    text_column: str | None = setting(None, "The column of a table that holds the texts to classify.")
    label_column: str | None = setting(
        None, "The label column, in a table or in an image folder's metadata.csv."
    )
    group_column: str | None = setting(
        None, "The column of group IDs, such as patients. All rows of a group go into the same split."
    )
    weight_column: str | None = setting(
        None, "The column of sample weights: how much of the population each row represents."
    )
    segment_columns: str | None = setting(
        None,
        "Comma-separated columns. The report checks calibration separately for each of their values.",
        accumulates=True,
    )
    ignore_columns: str | None = setting(
        None, "Comma-separated columns of a table to exclude from the features.", accumulates=True
    )
    categorical_columns: str | None = setting(
        None,
        "Comma-separated columns whose numbers are codes, such as postcodes, and not quantities.",
        accumulates=True,
    )
    stream: bool | None = setting(
        None,
        "Decode images on demand instead of holding them in memory. Default: on if they exceed 256 MB.",
        role=Role.FREE,
    )
    encoding: str | None = setting(
        None, "A table's text encoding, such as cp949. Default: detected.", role=Role.FREE
    )
    delimiter: str | None = setting(
        None, "A table's delimiter character, or 'tab'. Default: detected.", role=Role.FREE
    )
    quoted: bool = setting(
        True,
        "Parse quotes in a table as CSV quoting. With --noquoted they are ordinary characters.",
        role=Role.FREE,
    )
    sheet: str | None = setting(None, "The sheet to read, if the workbook has several.")
    augment: str | None = setting(
        None,
        "The data augmentation. Default: flip when fine-tuning, crop_flip for CIFAR, else none.",
        choices=tuple(AUGMENTATIONS),
    )

    method: str | Method | None = setting(
        None,
        "Default: adacal, or linear_probe for text or a pretrained model. "
        f"One of {', '.join(methods.METHODS)}. Write a+b to combine methods, and a@0.1 to set a strength.",
        role=Role.METHOD,
    )
    members: int | None = setting(
        None,
        "Train this many seeds into one ensemble, and calibrate their mean.",
        least=1,
        below=101,
        role=Role.METHOD,
    )
    flip_tta: bool | None = setting(
        None,
        "Predict each image together with its mirror image. Default: on for adacal, if --augment flips.",
        role=Role.METHOD,
    )
    strength: float | None = setting(
        None,
        "The regularisation strength, or its initial value if it adapts. Default: depends on the method.",
        role=Role.METHOD,
    )
    adapt_rate: float | None = setting(
        None,
        "The step size of the strength update (equation 4.4). "
        "Default: 0.5, 10 for adaptive_focal, 2 for adaptive_augmix.",
        least=0,
        role=Role.METHOD,
    )
    adapt_start: int | None = setting(
        None,
        "The strength is first updated after this epoch. Default: epochs / 5.",
        least=0,
        role=Role.METHOD,
    )
    class_signal: str | None = setting(
        None,
        "The validation signal that updates per-class strengths. Default: predicted.",
        choices=CLASS_SIGNALS,
        role=Role.METHOD,
    )
    top_r: int | None = setting(
        None,
        "With class_signal=top_r, an example counts towards its r most probable classes. Default: 3.",
        least=1,
        role=Role.METHOD,
    )
    threshold: float | None = setting(
        None,
        "With class_signal=threshold, an example counts towards the classes whose probability "
        "exceeds this. Default: 0.1.",
        least=0,
        below=1,
        role=Role.METHOD,
    )

    model: str | None = setting(
        None,
        "The architecture. Default: vgg11 for CIFAR, mlp for tables, else small_cnn.",
        choices=tuple(MODELS),
    )
    width: int | None = setting(
        None,
        "The number of channels or units in the first layer. Default: 16 for small_cnn, else 64.",
        least=1,
    )
    precision: str = setting(
        "float32", "The dtype of a built-in model's activations.", choices=("float32", "bfloat16")
    )

    pretrained: str | None = setting(
        None,
        "A pretrained model instead of --model, by Hugging Face name or folder: a timm ResNet, DINOv2, ViT "
        "or BERT-style encoder. Default for text: sentence-transformers/all-MiniLM-L6-v2.",
    )
    freeze: bool | None = setting(
        None, "Freeze the backbone and train only the last layer, on features computed once."
    )

    epochs: int | None = setting(
        None,
        "The number of training epochs. Default: 150 for CIFAR, 4 to 10 when fine-tuning, else 30.",
        least=1,
    )
    batch_size: int | None = setting(
        None,
        "Examples per step, summed over all devices. Default: 128; 32 when fine-tuning; "
        "with muon 32 to 512, by the number of examples.",
        least=1,
    )
    optimizer: str | None = setting(
        None,
        "The optimiser. Default: sgd; muon for adacal on images; adamw when fine-tuning.",
        choices=tuple(OPTIMIZERS),
    )
    learning_rate: float | None = setting(
        None,
        "The peak learning rate. Default: 0.1 with sgd; 2.5 / sqrt(steps) with muon; 0.001 with adamw, or up "
        "to 0.003 for a short fine-tuning run. For a vision transformer it is 2e-5, and for text 5e-5.",
        above=0,
    )
    schedule: str | None = setting(
        None,
        "The learning-rate schedule. Default: linear (to zero) for adacal and muon, "
        "cosine with adamw, else step, "
        "which divides the learning rate by 10 after 50% and 77% of the epochs.",
        choices=tuple(SCHEDULES),
    )
    warmup_epochs: float | None = setting(
        None,
        "Epochs of linear learning-rate warm-up. Default: 0 with the step schedule, "
        "3% of the run with linear, else 1.",
        least=0,
    )
    average: bool | None = setting(
        None, "Validate and serve a running average of the weights. Default: on for adacal and averaged."
    )
    weight_decay: float | None = setting(
        None,
        "The weight decay. With sgd it is coupled (L2), applies to every parameter, and defaults to 5e-4. "
        "With adamw it applies only to weight matrices, and defaults to 0.05. muon needs none.",
        least=0,
    )
    clip_norm: float | None = setting(
        None, "Clip the gradient of the mean loss to this global norm.", above=0
    )
    seed: int = setting(
        0,
        "The seed for weight initialisation, shuffling and augmentation. It does not affect the splits.",
        least=0,
        below=2**32,
        role=Role.REPEAT,
    )

    num_bins: int = setting(15, "The number of bins for the reported ECE.", least=1, below=1001)
    unfamiliar_rate: float = setting(
        0.03,
        "The share of inputs like the training data that predict flags as unfamiliar by mistake.",
        above=0,
        below=1,
        role=Role.REPEAT,
    )
    learned_epochs: bool = setting(
        False,
        "Record the epoch from which each training example stays correctly classified. "
        "Costs one extra pass over the training data per epoch.",
        role=Role.REPEAT,
    )
    workdir: str | None = setting(
        None, "The run folder. Default: a name under adacal_runs/.", role=Role.FREE, is_path=True
    )
    tensorboard: bool = setting(True, "Write TensorBoard scalars into the run folder.", role=Role.FREE)
    progress: bool = setting(True, "Show progress on stderr.", role=Role.FREE)
    steps_per_dispatch: int | None = setting(
        None, "Training steps per call to the device. Default: 1 on CPU, else 32.", least=1, role=Role.FREE
    )
    compile_cache: str | None = setting(
        None, "A folder for JAX's persistent compile cache.", role=Role.FREE, is_path=True
    )
    shift: bool = setting(
        False, "Also score the test split under ten corruptions at five severities.", role=Role.FREE
    )
    test_sets: str | None = setting(
        None,
        "Extra test sets, as comma-separated [NAME=]PATH. "
        "Each is an image folder, a table, or an .npz file with x and y.",
        accumulates=True,
        role=Role.FREE,
    )
    ood: str | None = setting(
        None,
        "Out-of-distribution inputs, as comma-separated [NAME=]PATH. "
        "Reports the AUROC of distinguishing each from the test split.",
        accumulates=True,
        role=Role.FREE,
    )
    checkpoint_minutes: float = setting(
        5.0,
        "Minutes between checkpoints of a model too large to save every epoch. 0 saves every epoch.",
        least=0,
        role=Role.FREE,
    )
    report: bool = setting(
        True, "Draw the plots and report.html. The metrics are saved either way.", role=Role.FREE
    )

    positive_label: str | None = setting(
        None, "Of two classes, the one that a cost, a precision or a recall refers to.", role=Role.FREE
    )
    cost_false_negative: float | None = borrowed(DecisionFlags, "cost_false_negative", Role.FREE)
    cost_false_positive: float | None = borrowed(DecisionFlags, "cost_false_positive", Role.FREE)
    costs: str | None = borrowed(DecisionFlags, "costs", Role.FREE)
    cost_referral: float | None = borrowed(DecisionFlags, "cost_referral", Role.FREE)
    max_error: float | None = borrowed(DecisionFlags, "max_error", Role.FREE)
    min_precision: float | None = borrowed(DecisionFlags, "min_precision", Role.FREE)
    min_recall: float | None = borrowed(DecisionFlags, "min_recall", Role.FREE)
    maximize: str | None = borrowed(DecisionFlags, "maximize", Role.FREE)
    certainty: float = borrowed(DecisionFlags, "certainty", Role.FREE)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            # `checked` validates and converts plain values, so it would reject a `Method` object.
            if not (field.name == "method" and isinstance(self.method, Method)):
                object.__setattr__(self, field.name, checked(field, getattr(self, field.name)))
        decision_flags(self)  # Raises if the decision-rule settings, such as costs and max_error, conflict.
        if self.method is None:
            return
        method = methods.get(self.method)  # Looks up a name, and returns a `Method` object unchanged.
        is_users_own = isinstance(self.method, Method) and method is not methods.METHODS.get(method.name)
        if is_users_own and method.name in methods.METHODS:
            raise UserError(f"Your method cannot be named {method.name!r}: a built-in method has that name.")
        if self.strength is not None and "strength" in method.settings:  # Other methods ignore it.
            method.check_strength(self.strength)


def decision_flags(config: Config) -> DecisionFlags:
    """Returns the settings that ask for a decision rule."""
    return DecisionFlags(**{f.name: getattr(config, f.name) for f in dataclasses.fields(DecisionFlags)})
