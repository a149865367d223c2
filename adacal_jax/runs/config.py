"""The settings of a run. Each field is also a flag of the same name."""

import dataclasses
import hashlib
import json
import math
import numbers
import os
import re
import typing
from pathlib import Path
from typing import Any

from adacal_jax import methods
from adacal_jax.data import sources
from adacal_jax.data.augment import AUGMENTATIONS
from adacal_jax.errors import UserError, unknown
from adacal_jax.methods import Method
from adacal_jax.models import MODELS
from adacal_jax.reporting.run_files import METHOD_SETTINGS
from adacal_jax.signals import CLASS_SIGNALS
from adacal_jax.training.state import scaled_epoch

_THESIS_START = 30


def _field(default: Any, text: str, **rules: Any) -> Any:
    """Rules: `least`, `above`, `below`, `choices`; and `free` for what may change when a run resumes."""
    return dataclasses.field(default=default, metadata={"help": text, **rules})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """A run's settings. None means the default for the dataset, model or method."""

    dataset: str = _field(
        "fashion_mnist_mini",
        f"One of {', '.join(sources.NAMED)}; tfds:NAME; an .npz file; or a folder with a subfolder a class.",
    )
    data_dir: str | None = _field(
        None, "Where named datasets are kept. Default: $TFDS_DATA_DIR or ~/tensorflow_datasets.", free=True
    )
    mirror: str | None = _field(
        None, "A URL to download the official archives from, in place of their homes.", free=True
    )
    train_size: int | None = _field(None, "Train on a fixed, stratified subset of this size.", least=1)
    eval_size: int | None = _field(None, "Cap the validation and the test split at this size.", least=1)
    image_size: int | None = _field(
        None, "Resize the images of a folder or tfds: set to this square.", least=1
    )
    augment: str | None = _field(
        None, "Default: crop_flip for CIFAR, else none.", choices=tuple(AUGMENTATIONS)
    )

    method: str | Method = _field(
        "adaptive_ls",
        f"One of {', '.join(methods.METHODS)}. a+b combines methods; a@0.1 sets one's strength.",
    )
    strength: float | None = _field(
        None, "The regulariser's strength, or first strength. Default: the method's."
    )
    adapt_rate: float | None = _field(
        None, "The step of equation 4.4. Default: 0.5, or 10 for adaptive_focal.", least=0
    )
    adapt_start: int | None = _field(
        None, "The strength first moves after this epoch. Default: epochs / 5.", least=0
    )
    class_signal: str | None = _field(
        None, "What steers a strength a class. Default: predicted.", choices=CLASS_SIGNALS
    )
    top_r: int | None = _field(None, "The r of class_signal=top_r. Default: 3.", least=1)
    threshold: float | None = _field(
        None, "The bar of class_signal=threshold. Default: 0.1.", least=0, below=1
    )

    model: str | None = _field(
        None, "Default: vgg11 for CIFAR, mlp for tables, else small_cnn.", choices=tuple(MODELS)
    )
    width: int | None = _field(
        None, "The first layer's channels. Default: 16 for small_cnn, else 64.", least=1
    )
    precision: str = _field(
        "float32", "The type of a built-in model's activations.", choices=("float32", "bfloat16")
    )

    epochs: int | None = _field(None, "Default: 150 for CIFAR, else 30.", least=1)
    batch_size: int = _field(128, "Examples a step, over all devices.", least=1)
    learning_rate: float = _field(
        0.1, "The first rate. It drops tenfold after 50% and 77% of the epochs.", above=0
    )
    weight_decay: float = _field(5e-4, "Coupled, on every parameter.", least=0)
    clip_norm: float | None = _field(None, "Clip the gradient of the mean loss to this global norm.", above=0)
    seed: int = _field(
        0, "Seeds the weights, the order and the augmentation, but not the splits.", least=0, below=2**32
    )

    num_bins: int = _field(15, "Bins of the reported ECE.", least=1, below=1001)
    learned_epochs: bool = _field(
        False, "Record when each training example is learned. Costs a pass an epoch."
    )
    workdir: str | None = _field(None, "The run folder. Default: a name under adacal_runs/.", free=True)
    tensorboard: bool = _field(True, "Write TensorBoard scalars into the run folder.", free=True)
    progress: bool = _field(True, "Show progress on stderr.", free=True)
    steps_per_dispatch: int | None = _field(
        None, "Steps a device call. Default: 1 on CPU, else 32.", least=1, free=True
    )
    compile_cache: str | None = _field(None, "A folder for JAX's persistent compile cache.", free=True)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _checked(field, getattr(self, field.name)))
        method = methods.get(self.method)
        if methods.METHODS.get(method.name, method) is not method and isinstance(self.method, Method):
            raise UserError(f"Your method cannot be named {method.name!r}: a built-in method has that name.")
        if self.strength is not None and "strength" in method.settings:
            method.check_strength(self.strength)


def value_type(field: dataclasses.Field) -> type:
    return (typing.get_args(field.type) or (field.type,))[0]  # type: ignore[return-value]


def _checked(field: dataclasses.Field, value: Any) -> Any:
    kind, rules, name = value_type(field), field.metadata, field.name
    if (value is None and field.default is None) or (name == "method" and isinstance(value, Method)):
        return value
    accepted: Any = {int: numbers.Integral, float: numbers.Real, str: (str, os.PathLike), bool: bool}[kind]
    if not isinstance(value, accepted) or (isinstance(value, bool) and kind is not bool):
        raise UserError(f"{name} must be of type {kind.__name__}, not {value!r}.")
    value = kind(value)
    if kind is float and not math.isfinite(value):
        raise UserError(f"{name} must be finite, not {value}.")
    if value not in rules.get("choices", (value,)):
        raise unknown(name, value, rules["choices"])
    for rule, words, holds in (
        ("least", "at least", "__ge__"),
        ("above", "above", "__gt__"),
        ("below", "below", "__lt__"),
    ):
        if rule in rules and not getattr(value, holds)(rules[rule]):
            raise UserError(f"{name} must be {words} {rules[rule]}, not {value}.")
    return value


def _or(value: Any, default: Any) -> Any:
    return default if value is None else value


def resolve(config: Config, tabular: bool = False, own_model: bool = False) -> Config:
    """Fills in the defaults, and clears the settings that make no difference to this run."""
    cifar, method = config.dataset in ("cifar10", "cifar100"), methods.get(config.method)
    epochs = _or(config.epochs, 150 if cifar else 30)
    model = _or(config.model, "vgg11" if cifar else "mlp" if tabular else "small_cnn")
    several = method.regularizer.default is None  # Each part then keeps a rate of its own.
    signal = _or(config.class_signal, "predicted") if "class_signal" in method.settings else None
    settings: dict[str, Any] = {
        "strength": _or(config.strength, method.regularizer.default),
        "adapt_rate": _or(config.adapt_rate, None if several else method.regularizer.adapt_rate),
        "adapt_start": _or(config.adapt_start, scaled_epoch(_THESIS_START, epochs)),
    }
    settings |= dict.fromkeys(settings.keys() - method.settings)
    return dataclasses.replace(
        config,
        method=config.method if several or isinstance(config.method, Method) else method.name,
        epochs=epochs,
        augment=_or(config.augment, "crop_flip" if cifar else "none"),
        model=None if own_model else model,
        width=None if own_model else _or(config.width, 16 if model == "small_cnn" else 64),
        class_signal=signal,
        top_r=_or(config.top_r, 3) if signal == "top_r" else None,
        threshold=_or(config.threshold, 0.1) if signal == "threshold" else None,
        **settings,
    )


def variant(config: Config) -> dict[str, Any]:
    """Those of a resolved config's method settings that are not the method's defaults."""
    unset: dict[str, Any] = dict.fromkeys(METHOD_SETTINGS)
    defaults = resolve(dataclasses.replace(config, **unset))
    return {
        name: getattr(config, name)
        for name in METHOD_SETTINGS
        if getattr(config, name) != getattr(defaults, name)
    }


def as_dict(config: Config) -> dict[str, Any]:
    values = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    return values | {"method": methods.get(config.method).name}


def identity(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that decide a run's result. One that an older folder lacks has its default."""
    return {
        f.name: settings.get(f.name, f.default)
        for f in dataclasses.fields(Config)
        if not f.metadata.get("free")
    }


def folder_name(config: Config, *extra: str) -> str:
    """A readable name for a resolved config, which no other config shares."""
    settings, dataset = identity(as_dict(config)), config.dataset
    if sources.is_path(dataset) and not extra:
        path = Path(dataset).expanduser().resolve()
        settings["dataset"], dataset = str(path), path.stem
    changed = {
        f.name: settings[f.name]
        for f in dataclasses.fields(Config)
        if settings.get(f.name, f.default) != f.default
    }
    digest = hashlib.sha256(json.dumps([changed, *extra], sort_keys=True).encode()).hexdigest()[:8]
    words = (dataset, config.model or "custom", settings["method"], f"seed{config.seed}", digest)
    return "-".join(re.sub(r"[^\w+.]", "_", word, flags=re.ASCII)[:48] for word in words)
