"""A run's identity: the settings that decide its result, as given by the roles of `Config`'s fields."""

import dataclasses
import hashlib
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path

from adacal_jax import methods
from adacal_jax._io.files import Json
from adacal_jax.data import sources
from adacal_jax.runs.config import Config, Role
from adacal_jax.runs.defaults import ResolvedConfig, method_defaults
from adacal_jax.runs.migrations import stored_method
from adacal_jax.runs.records import Description, MethodRecord

_FIELDS = dataclasses.fields(Config)
# What earlier releases had as defaults. The names of their folders depend on these.
_FROZEN_DEFAULTS = {"method": "adaptive_ls", "batch_size": 128, "learning_rate": 0.1, "weight_decay": 5e-4}
_TRACED_BY = ("adacal_jax", "jax", "flax", "optax")  # Other versions trace the same code differently.
_DEFAULTS = {f.name: f.default for f in _FIELDS} | _FROZEN_DEFAULTS
# The settings that compared runs must share. The others have a role: method, repeat or free to change.
_SETUP_SETTINGS = tuple(f.name for f in _FIELDS if f.metadata["role"] is None)
METHOD_SETTINGS = tuple(f.name for f in _FIELDS if f.metadata["role"] is Role.METHOD and f.name != "method")


def as_dict(config: ResolvedConfig) -> Json:
    """Returns the config as a JSON-compatible dict, with the method as its name."""
    return {f.name: getattr(config, f.name) for f in _FIELDS} | {"method": methods.get(config.method).name}


def result_settings(settings: Json) -> Json:
    """Returns the settings that decide a run's result. Missing or unset ones take their defaults."""
    names = (f.name for f in _FIELDS if f.metadata["role"] is not Role.FREE)
    return {name: _DEFAULTS[name] if settings.get(name) is None else settings[name] for name in names}


def model_title(settings: Json) -> str:
    """Returns the name of the built-in or pretrained model, or "custom" for a user's backbone."""
    return settings["model"] or Path(settings.get("pretrained") or "custom").name


def shared_settings(settings: Json, ignored: Sequence[str] = ()) -> Json:
    """Returns the dataset, model, epochs and other settings that runs must share to be compared in a sweep.

    None values are omitted. Settings named in `ignored`, such as Muon's learning rate, are reset to their
    defaults, so that runs may differ in them and still be compared.
    """
    with_defaults = result_settings(settings | dict.fromkeys(ignored, None))
    shared = {name: with_defaults[name] for name in _SETUP_SETTINGS}
    # Keep only the last part of each path, so that runs stay comparable if the files move.
    shared |= {name: Path(shared[name]).name for name in ("dataset", "test_data") if shared[name]}
    shared |= {"model": model_title(settings), "pretrained": None}  # The title names a pretrained model too.
    return {name: value for name, value in shared.items() if value is not None}


def describe_method(config: ResolvedConfig) -> MethodRecord:
    """Decides where a run goes in a sweep's table, whose rows are methods and whose columns are setups.

    A setup is the dataset, the model and the other shared settings. Muon and SGD are compared as two rows of
    one column, whereas AdamW gets a column of its own.
    """
    method, settings = methods.get(config.method), as_dict(config)
    defaults = method_defaults(method, config.epochs)
    label_settings = {
        name: settings[name] for name in METHOD_SETTINGS if settings[name] not in (None, defaults.get(name))
    }
    ignored_for_column, is_from_scratch = [], config.pretrained is None
    # From scratch, `resolve` sets the default optimiser to None, so a name here is the user's override.
    if config.optimizer == "muon" or (config.optimizer == "sgd" and is_from_scratch):
        label_settings["optimizer"] = config.optimizer
        ignored_for_column.append("optimizer")
    hyperparameters = ("batch_size", "learning_rate", "weight_decay")
    unset = [name for name in hyperparameters if settings[name] is None]
    # From scratch, only Muon leaves any unset: its defaults depend on the size of the data.
    is_muon_by_default = is_from_scratch and bool(unset)
    if config.optimizer == "muon" or is_muon_by_default:
        ignored_for_column += unset
        # An ignored batch_size counts as SGD's default, 128. So a run that sets 128 lands in the same column
        # as one that leaves it unset, and needs the value in its label to get a row of its own.
        label_settings |= {
            name: settings[name] for name in hyperparameters if settings[name] == _DEFAULTS[name]
        }
    return MethodRecord(
        scaled=method.scaled,  # Whether it applies temperature scaling.
        steered=method.steering is not None,  # Whether its strength adapts.
        variant=label_settings,  # Shown in the row's label, as in "ls (strength 0.2)".
        own=ignored_for_column,
    )


def folder_name(config: ResolvedConfig, *fingerprints: str) -> str:
    """Returns "DATASET-MODEL-METHOD-seedN-HASH", where the hash is of the non-default settings.

    Args:
      config: the run's settings.
      *fingerprints: strings that identify any data or model passed from Python. They are hashed too.
    """
    settings, dataset_name = result_settings(as_dict(config)), config.dataset
    # Identify a data file by its absolute path, unless there are fingerprints to identify the run.
    if sources.is_path(config.dataset) and not fingerprints:
        settings["dataset"] = str(Path(config.dataset).expanduser().resolve())
        dataset_name = Path(settings["dataset"]).stem
    non_default = {name: value for name, value in settings.items() if value != _DEFAULTS[name]}
    # `_DEFAULTS` holds SGD's hyperparameters. Muon's differ, so they are always hashed.
    if config.optimizer == "muon" or methods.get(config.method).optimizer == "muon":
        non_default["recipe"] = [config.batch_size, config.learning_rate, config.weight_decay]
    digest = hashlib.sha256(json.dumps([non_default, *fingerprints], sort_keys=True).encode()).hexdigest()[:8]
    words = (dataset_name, model_title(settings), settings["method"], f"seed{config.seed}", digest)
    # Replace the characters that are unsafe in a file name, and limit each word's length.
    return "-".join(re.sub(r"[^\w+.]", "_", word, flags=re.ASCII)[:48] for word in words)


def differences(stored: Description, requested: Description) -> list[str]:
    """Describes each difference between a stored run and a requested one. Empty if they are the same run.

    Paths and devices are ignored, because data is compared by the fingerprint of its content.
    """
    before = result_settings(stored["config"] | {"method": stored_method(stored)})
    now = result_settings(requested["config"])
    changes = [
        f"{key} is {before[key]} there and {now[key]} here"
        for key in now
        if before[key] != now[key] and key not in ("dataset", "test_data", "pretrained")
    ]
    if stored["data"]["fingerprint"] != requested["data"]["fingerprint"]:
        changes.append(f"the data differs (dataset {before['dataset']} there, {now['dataset']} here)")
    if stored["model"]["fingerprint"] != requested["model"]["fingerprint"]:
        changes.append(
            f"the model differs ({stored['model']['name']} there, {requested['model']['name']} here)"
        )
    has_same_weights = stored["model"].get("weights") == requested["model"].get("weights")
    if stored["format_version"] > 1 and not has_same_weights:  # Format 1 recorded no initial weights.
        changes.append("the initial weights differ")
    # A user's own code is fingerprinted by its jaxpr, which is comparable only between equal versions.
    if all(stored["versions"].get(name) == requested["versions"][name] for name in _TRACED_BY):
        code, new_code = stored.get("own_code", {}), requested.get("own_code", {})
        changes += [
            f"the {part} computes something else" for part in code if code[part] != new_code.get(part)
        ]
    # A user's own optimiser is identified by the sizes of its updates on synthetic gradients.
    stored_signature, signature = stored.get("optimizer", []), requested.get("optimizer", [])
    if len(stored_signature) != len(signature) or not all(
        math.isclose(a, b, rel_tol=1e-3) for a, b in zip(stored_signature, signature, strict=True)
    ):
        changes.append("the optimiser differs")
    return changes
