"""Resolving a config: filling in the defaults that depend on the dataset, the model and the method."""

import dataclasses
import math
from typing import TypeVar

from adacal_jax import methods
from adacal_jax._io.files import Json
from adacal_jax.data.images.encoder import Images
from adacal_jax.data.input_type import InputType
from adacal_jax.methods import Method
from adacal_jax.models import pretrained
from adacal_jax.models.family import FineTuning
from adacal_jax.runs.config import Config
from adacal_jax.training.optimizer import OPTIMIZERS
from adacal_jax.training.schedule import scaled_epoch
from adacal_jax.training.settings import OptimizerSettings, TrainingSettings

T = TypeVar("T")

_CIFAR = ("cifar10", "cifar100")
_THESIS_ADAPT_START = 30  # Of the 150 epochs of the thesis's runs.
_AMPLE_STEPS = 1000  # Fine-tuning for fewer steps raises the default learning rate.


class ResolvedConfig(Config):
    """A config in which None means that the setting makes no difference, or is the method's own choice."""

    method: str | Method
    epochs: int
    augment: str


def _or_default(value: T | None, default: T) -> T:
    return default if value is None else value


def _fine_tuning(config: Config) -> FineTuning | None:
    return None if config.pretrained is None else pretrained.default_settings(config.pretrained)


def _default_method(config: Config) -> str:
    """Returns adacal, or linear_probe for a pretrained model if no setting implies training by epochs."""
    wants_training = config.freeze is False or config.augment or config.members or config.learned_epochs
    return "linear_probe" if config.pretrained is not None and not wants_training else "adacal"


def _basic_settings(config: Config, method: Method, fine_tuning: FineTuning | None) -> Json:
    """Returns the settings on which other defaults depend: freeze, epochs, augment and optimizer."""
    freeze = config.freeze or method.probe
    if fine_tuning and not freeze:
        epochs, augment = fine_tuning.epochs, fine_tuning.augment
    elif config.dataset in _CIFAR and not freeze:
        epochs, augment = 150, "crop_flip"
    else:
        epochs, augment = 30, "none"
    return {
        "freeze": freeze or None,  # False means the same as unset, so both are stored as None.
        # A linear probe (`method.probe`) fits only the last layer, to convergence, so epochs do not apply.
        "epochs": 1 if method.probe else _or_default(config.epochs, epochs),
        "augment": _or_default(config.augment, augment),
        # A pretrained model's default optimiser is its family's. Otherwise None leaves it to the method.
        "optimizer": config.optimizer or (fine_tuning.optimizer if fine_tuning else None),
    }


def method_defaults(method: Method, epochs: int) -> Json:
    """Returns the defaults of a method's regularisation strength, and of how it adapts during training."""
    default_strength = method.regularizer.default  # None for a combination such as ls+mixup.
    return {
        "strength": default_strength,
        "adapt_rate": None if default_strength is None else method.regularizer.adapt_rate,
        "adapt_start": scaled_epoch(_THESIS_ADAPT_START, epochs),  # A fifth of the way through the run.
        "class_signal": "predicted",  # A per-class strength follows the examples predicted as its class.
    }


def _method_settings(config: Config, method: Method, epochs: int) -> Json:
    """Returns the method's settings with defaults filled in, and None for those that it does not use."""
    # These are the regularisation "strength", and the settings for how it adapts during training.
    settings = {
        name: _or_default(getattr(config, name), default) if name in method.settings else None
        for name, default in method_defaults(method, epochs).items()
    }
    has_one_strength = method.regularizer.default is not None  # A combination, "ls@0.1+mixup", does not.
    # A single strength is in `settings["strength"]`, so the name can drop it: "ls@0.1" becomes "ls".
    use_bare_name = has_one_strength and not isinstance(config.method, Method)
    return settings | {
        "method": method.name if use_bare_name else config.method,
        # `class_signal` says which classes' strengths a validation example updates: for example, its `top_r`
        # most probable classes, or those whose probability is above `threshold`.
        "top_r": _or_default(config.top_r, 3) if settings["class_signal"] == "top_r" else None,
        "threshold": _or_default(config.threshold, 0.1) if settings["class_signal"] == "threshold" else None,
        "members": None if config.members == 1 else config.members,  # An ensemble of one is a plain run.
    }


def _model_settings(config: Config, method: Method, input_type: type[InputType], own_model: bool) -> Json:
    """Returns the built-in model's name and width, or None for both if the run uses no built-in model."""
    is_probe_of_inputs = method.probe and not config.model  # A linear probe needs no backbone.
    if own_model or config.pretrained is not None or is_probe_of_inputs:
        return {"model": None, "width": None}
    model = _or_default(config.model, "vgg11" if config.dataset in _CIFAR else input_type.default_model)
    return {"model": model, "width": _or_default(config.width, 16 if model == "small_cnn" else 64)}


def _training_defaults(config: Config, method: Method, input_type: type[InputType]) -> Json:
    """Returns the method's defaults for the optimiser, schedule, warm-up, weight averaging and flip TTA."""
    has_own_optimizer = method.optimizer != "sgd"  # Such as Muon. A method that names none has "sgd".
    if has_own_optimizer:  # Its schedule is the default even if the run uses another optimiser.
        schedule = OPTIMIZERS[method.optimizer].schedule
    elif method.averaged:  # Averaging the weights takes the place of decaying the learning rate.
        schedule = "constant"
    else:  # The schedule follows the user's choice of optimiser.
        schedule = OPTIMIZERS[config.optimizer or "sgd"].schedule
    # The epochs of warm-up, by schedule. A schedule that is not listed warms up for 1 epoch.
    warmups = {"step": 0.0, "linear": 0.03 * (config.epochs or 0)}
    return {
        # A method's own optimiser is the default only for images. On tables, Muon loses to SGD.
        "optimizer": method.optimizer if input_type is Images else "sgd",
        "schedule": schedule,
        "warmup_epochs": warmups.get(_or_default(config.schedule, schedule), 1.0),
        "average": method.averaged,
        "flip_tta": method.flip_tta and config.augment != "none",
    }


def _optimizer_settings(config: Config, optimizer_name: str, fine_tuning: FineTuning | None) -> Json:
    """Returns the learning rate, weight decay and batch size, with the optimiser's defaults filled in."""
    optimizer = OPTIMIZERS[optimizer_name]
    rate = optimizer.learning_rate
    # Muon has no fixed defaults. They depend on the size of the data, so `training_settings` fills them in.
    if rate is None:
        return {}
    if fine_tuning and not config.freeze and optimizer_name == "adamw":
        rate = fine_tuning.learning_rate  # If None, it too is left for `training_settings`.
    return {
        "learning_rate": _or_default(config.learning_rate, rate),
        "weight_decay": _or_default(config.weight_decay, optimizer.weight_decay),
        "batch_size": _or_default(config.batch_size, fine_tuning.batch_size if fine_tuning else 128),
    }


def resolve(config: Config, input_type: type[InputType] = Images, own_model: bool = False) -> ResolvedConfig:
    """Returns the canonical form of a config, so that configs for the same run are equal.

    - An unset setting gets the default for this dataset, model and method.
    - A setting that makes no difference to this run becomes None.
    - The optimiser, schedule, warm-up, averaging and flip TTA are None if they are the method's defaults,
      and `training_settings` fills them in later. A sweep can then compare two methods that each use their
      own default schedule, since both have `schedule=None`.

    Args:
      config: the settings as the user gave them.
      input_type: the kind of inputs, which decides the default model.
      own_model: whether the user passed their own backbone.
    """
    config = dataclasses.replace(config, pretrained=config.pretrained or input_type.default_pretrained)
    name_or_method = config.method or _default_method(config)
    method = methods.get(name_or_method)
    fine_tuning = _fine_tuning(config)  # The defaults of the pretrained model's family, or None without one.
    basics = _basic_settings(config, method, fine_tuning)
    config = dataclasses.replace(config, method=name_or_method, **basics)

    training_defaults = _training_defaults(config, method, input_type)
    settings = (
        vars(config)
        | _model_settings(config, method, input_type, own_model)
        | _method_settings(config, method, basics["epochs"])
        | _optimizer_settings(config, config.optimizer or training_defaults["optimizer"], fine_tuning)
    )
    # Store the method's defaults as None. The exception is a pretrained model's optimiser, whose default
    # comes from the model's family and not from the method.
    for name, default in training_defaults.items():
        is_pretrained_optimizer = name == "optimizer" and fine_tuning is not None
        if settings[name] == default and not is_pretrained_optimizer:
            settings[name] = None
    return ResolvedConfig(**settings)


def _muon_batch_size(examples: int) -> int:
    """Returns the power of two nearest to 2 sqrt(N), from 32 to 512. Large batches save costly Muon steps."""
    return min(max(2 ** round(math.log2(2 * math.sqrt(examples))), 32), 512)


def _default_learning_rate(optimizer: str, steps: int) -> float:
    """Returns the default learning rate of Muon or of AdamW fine-tuning: c / sqrt(total steps), clipped."""
    if optimizer == "muon":
        rate = min(2.5 / math.sqrt(steps), 0.15)
    else:  # 1e-3 for a long run, and up to three times that for a short one.
        rate = 1e-3 * min(max(math.sqrt(_AMPLE_STEPS / steps), 1), 3)
    return float(f"{rate:.2g}")  # Two significant digits.


def training_settings(
    config: ResolvedConfig, examples: int, input_type: type[InputType] = Images
) -> TrainingSettings:
    """Returns what `training.fit` needs, for a training split of `examples` rows.

    This fills in the two kinds of default that a resolved config leaves as None: the method's own choices,
    such as its schedule, and the hyperparameters that wait for the size of the data.
    """
    method, fine_tuning = methods.get(config.method), _fine_tuning(config)
    # The settings that the method has a default for: the config's value, or else that default.
    defaults = _training_defaults(config, method, input_type)
    chosen = {name: _or_default(getattr(config, name), default) for name, default in defaults.items()}
    optimizer_name = chosen["optimizer"]
    # `resolve` has set the batch size for every optimiser but Muon, whose default depends on `examples`.
    batch_size = config.batch_size or _muon_batch_size(examples)
    steps = max(config.epochs * (examples // batch_size), 1)
    return TrainingSettings(
        method=method,
        optimizer=OptimizerSettings(
            name=optimizer_name,
            schedule=chosen["schedule"],
            warmup_epochs=chosen["warmup_epochs"],
            average=chosen["average"],
            learning_rate=config.learning_rate or _default_learning_rate(optimizer_name, steps),
            weight_decay=_or_default(config.weight_decay, OPTIMIZERS[optimizer_name].weight_decay),
            clip_norm=config.clip_norm,
        ),
        epochs=config.epochs,
        batch_size=batch_size,
        augment=config.augment,
        flip_tta=chosen["flip_tta"],
        seed=config.seed,
        strength=config.strength,
        adapt_rate=config.adapt_rate,
        adapt_start=config.adapt_start,
        class_signal=config.class_signal,
        top_r=config.top_r,
        threshold=config.threshold,
        freeze=config.freeze,
        # Whether fine-tuning initialises the head with a linear probe.
        from_probe=bool(fine_tuning and fine_tuning.from_probe and not config.freeze),
        train_size=config.train_size,
        unfamiliar_rate=config.unfamiliar_rate,
        num_bins=config.num_bins,
        learned_epochs=config.learned_epochs,
        steps_per_dispatch=config.steps_per_dispatch,
    )
