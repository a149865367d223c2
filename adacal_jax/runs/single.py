"""One run, from a config to a finished folder."""

import dataclasses
import sys
import warnings
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from adacal_jax import methods
from adacal_jax.data import Dataset
from adacal_jax.data.dataset import Splits, split_dataset
from adacal_jax.data.sources import check_exists, load_dataset
from adacal_jax.errors import UserError
from adacal_jax.files import make_folder
from adacal_jax.models import Classifier, build_backbone
from adacal_jax.runs.config import METHOD_SETTINGS, Config, folder_name, resolve
from adacal_jax.runs.fingerprint import describe_run, outline
from adacal_jax.runs.folder import RunFolder
from adacal_jax.runs.run import Run, load
from adacal_jax.training.loop import Snapshot, fit
from adacal_jax.training.sharding import Devices, is_lead, on_lead
from adacal_jax.training.state import Recipe
from adacal_jax.training.trainer import Trainer

RUNS_FOLDER = "adacal_runs"
_ACCELERATOR_STEPS = 32
_STEERABLE = 500
_STEERABLE_A_CLASS = 20


def load_splits(config: Config, dataset: Dataset | None = None) -> Splits:
    if dataset is None:
        dataset = load_dataset(config.dataset, config.data_dir, config.image_size, config.mirror)
    elif not isinstance(dataset, Dataset):
        raise UserError(
            "dataset must be an adacal_jax.Dataset(train=(x, y), ...). Put a name in Config(dataset=...)."
        )
    return split_dataset(dataset, config.train_size, config.eval_size)


def _check(config: Config, splits: Splits, devices: Devices) -> None:
    shape = splits.train.x.shape
    if len(splits.train.y) < config.batch_size:
        raise UserError(
            f"The training set has {shape[0]} examples, fewer than one batch. Lower batch_size from "
            f"{config.batch_size}."
        )
    if config.batch_size % devices.mesh.size:
        raise UserError(
            f"batch_size {config.batch_size} must be a multiple of the {devices.mesh.size} devices."
        )
    if config.augment != "none" or config.model not in (None, "mlp"):
        user = f"augment={config.augment}" if config.augment != "none" else f"model={config.model}"
        if len(shape) not in (3, 4):
            raise UserError(
                f"{user} needs images [N, H, W, C], but the inputs have shape {shape}. For tables use "
                "model=mlp, augment=none."
            )
        if len(shape) == 4 and shape[1] in (1, 3) and shape[3] > 4:
            raise UserError(
                f"Images of shape {shape} seem to have channels first. Pass x.transpose(0, 2, 3, 1)."
            )
    if config.model is None and config.precision != "float32":
        raise UserError("precision applies to the built-in models. Set the dtype inside your own backbone.")


def _warn(given: Config, config: Config, splits: Splits) -> None:
    method, count = methods.get(config.method), len(splits.val.y)
    for name in (*METHOD_SETTINGS, "model", "width"):
        if getattr(given, name) is not None and getattr(config, name) is None:
            warnings.warn(f"{name} has no effect on this run of {method.name}, and is ignored.", stacklevel=4)
    if config.adapt_start is not None and config.epochs is not None and config.adapt_start >= config.epochs:
        warnings.warn(
            f"The strength will not move: it first would after epoch {config.adapt_start}.", stacklevel=4
        )
    needed = max(_STEERABLE, _STEERABLE_A_CLASS * len(splits.class_names) if config.class_signal else 0)
    if method.steering is not None and count < needed:
        warnings.warn(
            f"The validation set is too small to steer by: with {count} examples the strength will follow "
            f"noise. Use at least {needed}.",
            stacklevel=4,
        )


def build_trainer(config: Config, splits: Splits, backbone: nn.Module | None, devices: Devices) -> Trainer:
    """The trainer of a resolved config."""
    settings: Any = config  # Resolved, so the fields used here are not None.
    steps = len(splits.train.y) // config.batch_size
    recipe = Recipe(
        settings.epochs,
        steps,
        config.batch_size,
        config.learning_rate,
        config.weight_decay,
        config.clip_norm,
        settings.augment,
    )
    plan = methods.Plan(
        recipe.learning_rates, steps, **{n: getattr(config, n) for n in METHOD_SETTINGS if n != "strength"}
    )
    if backbone is None:
        backbone = build_backbone(settings.model, settings.width, config.precision, devices.platform)
    chunk = config.steps_per_dispatch or (1 if devices.platform == "cpu" else _ACCELERATOR_STEPS)
    model = Classifier(backbone, len(splits.class_names))
    return Trainer(model, methods.get(config.method), recipe, plan, splits, devices, config.seed, chunk)


def train(
    config: Config | None = None, dataset: Dataset | None = None, model: nn.Module | None = None
) -> Run:
    """Trains one run, or resumes it, or opens it if it is finished.

    Args:
      config: the settings; by default `adaptive_ls` on the embedded data.
      dataset: your own arrays, in place of `config.dataset`.
      model: your own backbone, in place of `config.model`: a Flax Linen module that is called as
        `model(x, train=...)` and returns features. The last layer is added here.
    """
    config = config or Config()
    if model is not None and not isinstance(model, nn.Module):
        raise UserError("model must be an instance of a Flax Linen module. Put a name in Config(model=...).")
    if dataset is None:
        check_exists(config.dataset)
    on_lead(lambda: make_folder(Path(config.workdir or RUNS_FOLDER).expanduser(), "workdir"))
    splits = load_splits(config, dataset)
    if dataset is not None:
        return train_on(dataclasses.replace(config, dataset=dataset.name), splits, model, own_data=True)
    return train_on(config, splits, model)


def train_on(
    given: Config,
    splits: Splits,
    backbone: nn.Module | None = None,
    own_data: bool = False,
    claimed: bool = False,
) -> Run:
    """`train`, on data that is loaded and split. `claimed` says that the caller holds the folder's claim."""
    config = resolve(given, tabular=splits.train.x.ndim == 2, own_model=backbone is not None)
    if config.workdir is None:
        extra = [splits.fingerprint(), outline(backbone)] if own_data or backbone is not None else []
        config = dataclasses.replace(config, workdir=str(Path(RUNS_FOLDER, folder_name(config, *extra))))
    path, devices = Path(str(config.workdir)).expanduser().absolute(), Devices.of(jax.devices())
    shown = config.progress and is_lead()
    _check(config, splits, devices)
    _warn(given, config, splits)
    if config.compile_cache is not None:
        _use_compile_cache(Path(config.compile_cache).expanduser())

    trainer = build_trainer(config, splits, backbone, devices)
    last_wrong = np.zeros(len(splits.train.y), np.int32) if config.learned_epochs else None
    snapshot = Snapshot(trainer.init(config.strength), [], last_wrong)
    description = describe_run(config, splits, backbone, snapshot.state.params, devices)

    with RunFolder(path, config.tensorboard) as folder:
        if not on_lead(lambda: folder.open(description, claimed)):
            if (arrays := on_lead(folder.resume)) is not None:
                snapshot = snapshot.restored(arrays)
            del arrays
            on_lead(lambda: folder.log(snapshot.history))
            if shown:
                start = f"Resuming after epoch {len(snapshot.history)}" if snapshot.history else "Training"
                print(
                    f"{start} on {devices.mesh.size} × {description['devices']['kind']}, in {config.workdir}",
                    file=sys.stderr,
                )
            snapshot = fit(
                trainer, snapshot, lambda s: on_lead(lambda: folder.save(s)), config.num_bins, shown
            )
            state = devices.put(snapshot.state)
            predictions = {"val_logits": trainer.val_logits(state), "val_labels": splits.val.y}
            predictions |= {"logits": trainer.logits(state, splits.test.x), "labels": splits.test.y}
            on_lead(lambda: folder.finish(predictions, snapshot.learned_epochs()))
        elif shown:
            print(f"The run in {config.workdir} is finished already.", file=sys.stderr)
    return dataclasses.replace(on_lead(lambda: load(path)), _backbone=backbone)


def _use_compile_cache(folder: Path) -> None:
    if jax.config.jax_compilation_cache_dir != str(folder):  # type: ignore[attr-defined]
        make_folder(folder, "compile_cache")
        compilation_cache.reset_cache()  # JAX decides at its first compilation whether there is a cache.
        compilation_cache.set_cache_dir(str(folder))
