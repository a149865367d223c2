"""Resolving a config: filling in the defaults that depend on the dataset, the model and the method."""

import dataclasses
import math
from typing import TypeVar

from adacal_jax import methods
from adacal_jax._io.files import Json
from adacal_jax.inputs.images import Images
from adacal_jax.inputs.input_type import InputType
from adacal_jax.methods import Method
from adacal_jax.models import pretrained
from adacal_jax.models.family import FineTuning
from adacal_jax.runs.config import Config, UnsetFloat, UnsetInt
from adacal_jax.training.optimizer import OPTIMIZERS
from adacal_jax.training.schedule import scaled_epoch
from adacal_jax.training.settings import OptimizerSettings, TrainingSettings

T = TypeVar("T")

_THESIS_ADAPT_START = 30
_AMPLE_STEPS = 1000  # Fine-tuning for fewer steps raises the default learning rate.


class ResolvedConfig(Config):
    """A config in which None means that the setting makes no difference to this run."""

    epochs: int
    augment: str


def _or(value: T | None, default: T) -> T:
    return default if value is None else value


def _method_settings(config: Config, epochs: int) -> Json:
    """Returns the method's settings with defaults filled in, and None for those that it does not use."""
    method = methods.get(config.method)
    combined = method.regularizer.default is None  # Each combined method keeps its own adapt_rate.
    with_defaults = {
        "strength": _or(config.strength, method.regularizer.default),
        "adapt_rate": _or(config.adapt_rate, None if combined else method.regularizer.adapt_rate),
        "adapt_start": _or(config.adapt_start, scaled_epoch(_THESIS_ADAPT_START, epochs)),
        "class_signal": _or(config.class_signal, "predicted"),
    }
    settings = {name: value if name in method.settings else None for name, value in with_defaults.items()}
    return settings | {
        "method": config.method if combined or isinstance(config.method, Method) else method.name,
        "top_r": _or(config.top_r, 3) if settings["class_signal"] == "top_r" else None,
        "threshold": _or(config.threshold, 0.1) if settings["class_signal"] == "threshold" else None,
    }


def _model_settings(config: Config, default: str, own_model: bool) -> Json:
    if own_model or config.pretrained is not None or (methods.get(config.method).probe and not config.model):
        return {"model": None, "width": None}
    model = _or(config.model, default)
    return {"model": model, "width": _or(config.width, 16 if model == "small_cnn" else 64)}


def optimizer_settings(config: Config) -> OptimizerSettings:
    """Resolves the optimiser settings, whose defaults depend on the method and on each other."""
    averaged = methods.get(config.method).averaged
    name = _or(config.optimizer, "sgd")
    schedule = _or(config.schedule, "constant" if averaged else OPTIMIZERS[name].schedule)
    warmup = _or(config.warmup_epochs, 0.0 if schedule == "step" else 1.0)
    average = _or(config.average, averaged)
    return OptimizerSettings(
        name, schedule, warmup, average, config.learning_rate, config.weight_decay, config.clip_norm
    )


def training_settings(config: ResolvedConfig) -> TrainingSettings:
    """Extracts the settings that `training.fit` needs from a resolved config."""
    settings: Json = {
        field.name: getattr(config, field.name, None) for field in dataclasses.fields(TrainingSettings)
    }
    fine_tunes = config.pretrained is not None and not config.freeze
    settings["from_probe"] = fine_tunes and pretrained.default_settings(str(config.pretrained)).from_probe
    settings.update(method=methods.get(config.method), optimizer=optimizer_settings(config))
    return TrainingSettings(**settings)


def _optimizer_defaults(config: Config, fine_tuning: FineTuning | None) -> Json:
    """Returns the optimiser-related settings to override in `config`.

    A setting that equals the method's default becomes None. Methods with different defaults then have the
    same setup, so that a sweep can compare them.
    """
    name = _or(config.optimizer, fine_tuning.optimizer if fine_tuning else "sgd")
    defaults = {
        "learning_rate": OPTIMIZERS[name].learning_rate,
        "weight_decay": OPTIMIZERS[name].weight_decay,
        "batch_size": fine_tuning.batch_size if fine_tuning else 128,
    }
    settings: Json = {
        key: value
        for key, value in defaults.items()
        if isinstance(getattr(config, key), UnsetInt | UnsetFloat)
    }
    settings |= {
        "optimizer": None if name == "sgd" and not fine_tuning else name,
        "freeze": config.freeze or None,
    }
    config = dataclasses.replace(config, **settings)
    for key in ("schedule", "warmup_epochs", "average"):
        unset: Json = {key: None}
        if optimizer_settings(dataclasses.replace(config, **unset)) == optimizer_settings(config):
            settings |= unset
    return settings


def _fine_tuning_rate(base_rate: float, steps: int) -> float:
    """Raises the learning rate of a short run, which would otherwise end before it learns a rare class."""
    factor = min(max(math.sqrt(_AMPLE_STEPS / max(steps, 1)), 1), 3)
    return float(f"{base_rate * factor:.2g}")


def with_default_encoder(config: Config, input_type: type[InputType]) -> Config:
    """Fills in `pretrained` for an input type that cannot do without it."""
    return dataclasses.replace(config, pretrained=config.pretrained or input_type.default_pretrained)


def resolve(
    config: Config, input_type: type[InputType] = Images, own_model: bool = False, examples: int | None = None
) -> ResolvedConfig:
    """Fills in the defaults, and clears the settings that make no difference to this run.

    Args:
      config: the settings as the user gave them.
      input_type: the kind of inputs, which decides the default model.
      own_model: whether the user passed their own backbone.
      examples: the number of training examples. The default learning rate for fine-tuning depends on it, and
        stays unset without it.

    Returns:
      The resolved config.
    """
    if config.dataset in ("cifar10", "cifar100"):
        model, epochs, augment = "vgg11", 150, "crop_flip"
    else:
        model, epochs, augment = input_type.default_model, 30, "none"
    config = with_default_encoder(config, input_type)
    if methods.get(config.method).probe:
        config = dataclasses.replace(config, freeze=True, epochs=1)
    fine_tuning = None
    if config.pretrained is not None:
        fine_tuning = pretrained.default_settings(config.pretrained)
        epochs, augment = fine_tuning.epochs, fine_tuning.augment
    if config.freeze:
        epochs, augment = 30, "none"
    settings = {field.name: getattr(config, field.name) for field in dataclasses.fields(Config)}
    settings |= {"epochs": _or(config.epochs, epochs), "augment": _or(config.augment, augment)}
    settings |= _model_settings(config, model, own_model) | _optimizer_defaults(config, fine_tuning)
    settings |= _method_settings(config, settings["epochs"])
    fine_tunes = config.pretrained is not None and not config.freeze and settings["optimizer"] == "adamw"
    if fine_tunes and isinstance(config.learning_rate, UnsetFloat):
        if fine_tuning and fine_tuning.learning_rate:
            settings["learning_rate"] = fine_tuning.learning_rate
        elif examples is None:
            settings["learning_rate"] = config.learning_rate
        else:
            steps = settings["epochs"] * (examples // settings["batch_size"])
            settings["learning_rate"] = _fine_tuning_rate(settings["learning_rate"], steps)
    return ResolvedConfig(**settings)
