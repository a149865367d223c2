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


def shared_settings(settings: Json, own: Sequence[str] = ()) -> Json:
    """Returns the dataset, model, epochs and other settings that runs must share to be compared in a sweep.

    None values are omitted. `own` names settings that count as part of the method, such as Muon's learning
    rate. They are reset to their defaults, so that runs may differ in them and still be compared.
    """
    with_defaults = result_settings({name: value for name, value in settings.items() if name not in own})
    shared = {name: with_defaults[name] for name in _SETUP_SETTINGS}
    # Paths are cut to their names, so that runs stay comparable if the files move. "model" holds the name of
    # a pretrained model too, so "pretrained", which may be a path, is dropped.
    shared |= {"dataset": Path(shared["dataset"]).name, "model": model_title(settings), "pretrained": None}
    shared["test_data"] = shared["test_data"] and Path(shared["test_data"]).name
    return {name: value for name, value in shared.items() if value is not None}


def describe_method(config: ResolvedConfig) -> MethodRecord:
    """Decides where a run goes in a sweep's table, whose rows are methods and whose columns are setups.

    A setup is the dataset, the model and the other shared settings. Muon and SGD are compared as two rows of
    one column, whereas AdamW gets a column of its own.

    Returns:
      A record whose `variant` is the settings shown in the row's label, as in "ls (strength 0.2)", and whose
      `own` names the optimiser settings to ignore when choosing the column.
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
    is_muon_by_default = is_from_scratch and bool(unset)  # `resolve` fills them in for any other optimiser.
    if config.optimizer == "muon" or is_muon_by_default:
        ignored_for_column += unset
        # Muon runs with batch_size unset and with batch_size=128 (SGD's default) differ, yet share a column.
        # So a value that equals SGD's default goes in the label, to give them separate rows.
        label_settings |= {
            name: settings[name] for name in hyperparameters if settings[name] == _DEFAULTS[name]
        }
    return MethodRecord(
        scaled=method.scaled,
        steered=method.steering is not None,
        variant=label_settings,
        own=ignored_for_column,
    )


def folder_name(config: ResolvedConfig, *fingerprints: str) -> str:
    """Returns "DATASET-MODEL-METHOD-seedN-HASH", where the hash is of the non-default settings.

    Args:
      config: the run's settings.
      *fingerprints: strings that identify any data or model passed from Python. They are hashed too.
    """
    settings, dataset = result_settings(as_dict(config)), config.dataset
    # Identify a data file by its absolute path, unless there are fingerprints to identify the run.
    if sources.is_path(dataset) and not fingerprints:
        path = Path(dataset).expanduser().resolve()
        settings["dataset"], dataset = str(path), path.stem
    non_default = {name: value for name, value in settings.items() if value != _DEFAULTS[name]}
    # The defaults above are SGD's. Muon's differ, so its three hyperparameters are always hashed.
    if config.optimizer == "muon" or methods.get(config.method).optimizer == "muon":
        non_default["recipe"] = [config.batch_size, config.learning_rate, config.weight_decay]
    digest = hashlib.sha256(json.dumps([non_default, *fingerprints], sort_keys=True).encode()).hexdigest()[:8]
    words = (dataset, model_title(settings), settings["method"], f"seed{config.seed}", digest)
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
