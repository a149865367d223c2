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


def identity(settings: Json) -> Json:
    """Returns the settings that decide a run's result. Missing or unset ones take their defaults."""
    names = (f.name for f in _FIELDS if f.metadata["role"] is not Role.FREE)
    return {name: _DEFAULTS[name] if settings.get(name) is None else settings[name] for name in names}


def model_title(settings: Json) -> str:
    """Returns the name of the built-in or pretrained model, or "custom" for a user's backbone."""
    return settings["model"] or Path(settings.get("pretrained") or "custom").name


def setup(settings: Json, own: Sequence[str] = ()) -> Json:
    """Returns the settings that runs must share for their methods to be comparable, omitting None values.

    The settings named in `own` belong to the method, so their values are ignored in favour of the defaults.
    """
    # `identity` fills in the default of each missing setting. Many of those defaults are None.
    values = identity({name: value for name, value in settings.items() if name not in own})
    shared = {name: values[name] for name in _SETUP_SETTINGS}
    # Paths are cut to their names, so that runs stay comparable if the files move. "model" holds the name of
    # a pretrained model too, so "pretrained", which may be a path, is dropped.
    shared |= {"dataset": Path(shared["dataset"]).name, "model": model_title(settings), "pretrained": None}
    shared["test_data"] = shared["test_data"] and Path(shared["test_data"]).name
    return {name: value for name, value in shared.items() if value is not None}


def describe_method(config: ResolvedConfig) -> MethodRecord:
    """Records which settings count as part of the method when a sweep compares runs.

    A sweep's table has a row for each method, and a column for each setup (the dataset, model and so on).
    The record's `variant` holds the settings that extend the row's label, such as `{"strength": 0.2}`. Its
    `own` names the optimiser settings that are left out of the setup. So Muon and SGD are compared as two
    rows of one column, whereas AdamW gets a column of its own.
    """
    method, settings = methods.get(config.method), as_dict(config)
    defaults = method_defaults(method, config.epochs)
    variant = {
        name: settings[name] for name in METHOD_SETTINGS if settings[name] not in (None, defaults.get(name))
    }
    left_out_of_setup, is_from_scratch = [], config.pretrained is None
    # From scratch, `resolve` sets the default optimiser to None, so a name here is the user's override.
    if config.optimizer == "muon" or (config.optimizer == "sgd" and is_from_scratch):
        variant["optimizer"] = config.optimizer
        left_out_of_setup.append("optimizer")
    hyperparameters = ("batch_size", "learning_rate", "weight_decay")
    unset = [name for name in hyperparameters if settings[name] is None]
    is_muon_by_default = is_from_scratch and bool(unset)  # `resolve` fills them in for any other optimiser.
    if config.optimizer == "muon" or is_muon_by_default:
        left_out_of_setup += unset
        # A setup shows an unset batch size as 128, which is SGD's default but not Muon's. So an explicit 128
        # must go in the label, or the two runs would look the same. Likewise for the other two.
        variant |= {name: settings[name] for name in hyperparameters if settings[name] == _DEFAULTS[name]}
    return MethodRecord(
        scaled=method.scaled, steered=method.steering is not None, variant=variant, own=left_out_of_setup
    )


def folder_name(config: ResolvedConfig, *fingerprints: str) -> str:
    """Returns a readable folder name that is unique to the config.

    Args:
      config: the run's settings.
      *fingerprints: those of data or models passed from Python, which are added to the name's hash.
    """
    settings, dataset = identity(as_dict(config)), config.dataset
    # Identify a data file by its absolute path. A run with data or a model from Python does not need that,
    # because in both cases one of its fingerprints is a hash of the data.
    if sources.is_path(dataset) and not fingerprints:
        path = Path(dataset).expanduser().resolve()
        settings["dataset"], dataset = str(path), path.stem
    changed = {name: value for name, value in settings.items() if value != _DEFAULTS[name]}
    # `changed` omits batch_size=128, say, because that is SGD's default. With Muon, an explicit 128 and an
    # unset batch size are different runs, so these three settings are hashed exactly as given.
    if config.optimizer == "muon" or methods.get(config.method).optimizer == "muon":
        changed["recipe"] = [config.batch_size, config.learning_rate, config.weight_decay]
    digest = hashlib.sha256(json.dumps([changed, *fingerprints], sort_keys=True).encode()).hexdigest()[:8]
    words = (dataset, model_title(settings), settings["method"], f"seed{config.seed}", digest)
    return "-".join(re.sub(r"[^\w+.]", "_", word, flags=re.ASCII)[:48] for word in words)


def differences(stored: Description, requested: Description) -> list[str]:
    """Describes each difference between a stored run and a requested one. Empty if they are the same run.

    Paths and devices are ignored, because data is compared by the fingerprint of its content.
    """
    before = identity(stored["config"] | {"method": stored_method(stored)})
    now = identity(requested["config"])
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
