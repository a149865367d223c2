"""Errors and warnings that are raised before training starts."""

import warnings
from typing import NamedTuple

import numpy as np
import optax

from adacal_jax import methods
from adacal_jax.data.dataset import Splits
from adacal_jax.data.images.encoder import Images
from adacal_jax.data.text.encoder import Text
from adacal_jax.devices import Devices
from adacal_jax.errors import UserError
from adacal_jax.methods import Method
from adacal_jax.models.network import Network, Variables
from adacal_jax.models.pretrained import read_card
from adacal_jax.posthoc.sample import FOLDS
from adacal_jax.predictions.tasks import task_with_positive
from adacal_jax.runs.config import Config, decision_flags
from adacal_jax.runs.defaults import ResolvedConfig
from adacal_jax.runs.identity import METHOD_SETTINGS
from adacal_jax.training.settings import TrainingSettings

_MIN_VAL_ROWS_PER_CLASS = 20


class UserObjects(NamedTuple):
    """The Python objects that a caller passed to `train` in place of the config's names."""

    network: Network | None = None
    optimizer: optax.GradientTransformation | None = None
    variables: Variables | None = None  # Initial weights for a built-in model.
    own_data: bool = False


def check_given(config: Config, user_objects: UserObjects) -> None:
    """Checks the objects passed to `train` against the config, before any data is loaded."""
    if config.pretrained is not None and (
        user_objects.network is not None or user_objects.variables is not None or config.model is not None
    ):
        raise UserError("pretrained sets the network and its weights. Do not also pass model or variables.")
    if user_objects.optimizer is None:
        return
    if not (hasattr(user_objects.optimizer, "init") and hasattr(user_objects.optimizer, "update")):
        raise UserError(
            "optimizer must be an optax transformation, such as optax.adam(1e-3). "
            "Put a name in Config(optimizer=...)."
        )
    optimizer_settings = ("optimizer", "learning_rate", "schedule", "warmup_epochs", "weight_decay")
    # `Config`'s class attributes are the defaults.
    if ignored := [name for name in optimizer_settings if getattr(config, name) != getattr(Config, name)]:
        warnings.warn(f"Your own optimizer takes the place of {', '.join(ignored)}.", stacklevel=3)


def _check_probe(config: ResolvedConfig, splits: Splits, objects: UserObjects) -> None:
    """Raises `UserError` if the linear probe cannot be fitted with these settings, or on so few rows."""
    has_backbone = config.pretrained or config.model or objects.network
    if isinstance(splits.input_type, Images) and not has_backbone:
        raise UserError(
            "A linear probe of images needs a backbone, such as --pretrained=facebook/dinov2-small."
        )
    if objects.optimizer is not None or config.learned_epochs:  # `learned_epochs` tracks examples by epoch.
        raise UserError("linear_probe is fitted to convergence, so it takes no optimizer, and has no epochs.")
    if config.members:
        raise UserError(
            "linear_probe has no randomness, so its members would all be the same. Leave members out."
        )
    # The probe is fitted on the validation rows too, unless `train_size` has fixed the number of rows.
    fitted_on = [splits.train] if config.train_size else [splits.train, splits.val]
    groups = [split.annotations.groups for split in fitted_on if split.annotations.groups is not None]
    # Each fold needs a row or, if the rows have group IDs, a whole group.
    count = len(np.unique(np.concatenate(groups))) if groups else sum(len(split.y) for split in fitted_on)
    if count < FOLDS:
        raise UserError(
            f"linear_probe cross-validates over {FOLDS} folds, but has only {count} rows or groups."
        )


def _check_images(config: ResolvedConfig, method: Method, splits: Splits) -> None:
    """Raises `UserError` if a setting works only on images, and the inputs are not usable images."""
    # Each key is a setting as the error message names it. The first one that needs images is reported.
    needs_images = {
        f"augment={config.augment}": config.augment != "none",
        f"model={config.model}": config.model not in (None, "mlp"),
        f"method={method.name}": method.regularizer.needs_images,
        "pretrained": config.pretrained is not None and not isinstance(splits.input_type, Text),
    }
    setting = next((name for name, needs in needs_images.items() if needs), None)
    if setting is None:
        return
    shape = splits.train.x.shape
    if not isinstance(splits.input_type, Images):
        raise UserError(
            f"{setting} needs images [N, H, W, C], but the inputs have shape {shape}. For tables use "
            "model=mlp, augment=none."
        )
    channels = splits.input_type.channels
    if shape[1] in (1, 3) and channels > 4:  # The height looks like channels, and the channels do not.
        raise UserError(f"Images of shape {shape} seem to have channels first. Pass x.transpose(0, 2, 3, 1).")
    if config.pretrained is not None and channels not in (1, 3):
        raise UserError(
            f"A pretrained network takes grey or colour images, and these have {channels} channels."
        )


def _check_freeze(config: ResolvedConfig, method: Method, objects: UserObjects) -> None:
    """Raises `UserError` if the frozen backbone has no weights, or if its inputs would have to vary."""
    has_weights = (
        config.pretrained is not None
        or objects.variables is not None
        or (objects.network and objects.network.variables)
    )
    if (config.model or objects.network) and not has_weights:
        raise UserError("freeze needs a backbone with weights: give pretrained, or variables.")
    if config.augment != "none" or method.regularizer.needs_images:
        setting = f"method={method.name}" if config.augment == "none" else f"augment={config.augment}"
        raise UserError(
            f"With freeze the features are computed once, so {setting} has no effect. Remove one of the two."
        )


def check_run(
    config: ResolvedConfig, settings: TrainingSettings, splits: Splits, objects: UserObjects, devices: Devices
) -> None:
    """Raises `UserError` if the settings conflict with the data, the devices or each other."""
    method = settings.method
    is_text = isinstance(splits.input_type, Text)
    if len(splits.train.y) < settings.batch_size and not method.probe:
        raise UserError(
            f"The training set has {splits.train.x.shape[0]} examples, fewer than one batch. "
            f"Lower batch_size from {settings.batch_size}."
        )
    if settings.batch_size % devices.mesh.size:
        raise UserError(
            f"batch_size {settings.batch_size} must be a multiple of the {devices.mesh.size} devices."
        )
    if is_text and (objects.network is not None or objects.variables is not None):
        raise UserError("Texts need a pretrained encoder. For your own model, pass token IDs as arrays.")
    if config.pretrained is not None and not is_text and read_card(config.pretrained).reads_text:
        raise UserError(f"{config.pretrained} is a text model. Name the texts with --text_column.")
    if method.probe:  # A linear probe.
        _check_probe(config, splits, objects)
    if settings.flip_tta and config.augment == "none":
        raise UserError(
            "flip_tta is for networks that train on mirror images. Add --augment=flip, or leave it out."
        )
    _check_images(config, method, splits)
    if config.freeze:
        _check_freeze(config, method, objects)
    if objects.network is not None and config.precision != "float32":
        raise UserError("precision applies to the built-in models. Set the dtype inside your own backbone.")
    # These raise if `positive_label` is not a class, or if a requested decision rule does not suit the data.
    task = task_with_positive(config.dataset, splits.class_names, config.positive_label)
    decision_flags(config).requested_rule(task, splits.repeated_id)


def warn_about_run(requested: Config, config: ResolvedConfig, splits: Splits) -> None:
    """Warns about ignored settings, adaptation that never starts, and too small a validation set.

    Some methods adapt their regularisation strength from the validation set, which is also called steering.

    Args:
      requested: the config as the user gave it.
      config: the same config, resolved.
      splits: the run's data.
    """
    method = methods.get(config.method)
    # `resolve` marks a setting as ignored by changing it to None. `members` and `flip_tta` are not checked,
    # because it also changes those to None when they merely equal their defaults.
    method_settings = [name for name in METHOD_SETTINGS if name not in ("members", "flip_tta")]
    for name in (*method_settings, "model", "width"):
        if getattr(requested, name) is not None and getattr(config, name) is None:
            warnings.warn(f"{name} has no effect on this run of {method.name}, and is ignored.", stacklevel=4)
    if method.probe and requested.epochs not in (None, 1):
        warnings.warn(
            "linear_probe has no epochs, so that setting is ignored. --method=adacal fine-tunes.",
            stacklevel=4,
        )
    if config.adapt_start is not None and config.adapt_start >= config.epochs:
        warnings.warn(
            f"The strength will not adapt: training is too short for adapt_start={config.adapt_start}.",
            stacklevel=4,
        )
    val_rows = len(splits.val.y)
    # With `class_signal` each class has its own strength, and needs rows of its own.
    per_class_minimum = _MIN_VAL_ROWS_PER_CLASS * len(splits.class_names) if config.class_signal else 0
    needed = 0 if method.steering is None else max(method.steering.min_rows, per_class_minimum)
    if val_rows < needed:
        warnings.warn(
            f"The validation set is too small to steer by: with {val_rows} examples the strength will follow "
            f"noise. Use at least {needed}, with more data or a larger val_size.",
            stacklevel=4,
        )
