"""A run's identity: the settings that decide its result, as given by the roles of `Config`'s fields."""

import dataclasses
import hashlib
import json
import math
import re
from pathlib import Path

from adacal_jax import methods
from adacal_jax._io.files import Json
from adacal_jax.compat.runs import records_initial_weights
from adacal_jax.data import sources
from adacal_jax.runs.config import Config, Role
from adacal_jax.runs.defaults import ResolvedConfig, resolve
from adacal_jax.runs.records import Description

_FIELDS = dataclasses.fields(Config)
METHOD_SETTINGS = tuple(f.name for f in _FIELDS if f.metadata["role"] is Role.METHOD and f.name != "method")


def as_dict(config: Config) -> Json:
    """Returns the config as a JSON-compatible dict, with the method as its name."""
    return {f.name: getattr(config, f.name) for f in _FIELDS} | {"method": methods.get(config.method).name}


def identity(settings: Json) -> Json:
    """Returns the settings that decide a run's result. Those missing from older runs take their defaults."""
    return {f.name: settings.get(f.name, f.default) for f in _FIELDS if f.metadata["role"] is not Role.FREE}


def model_title(settings: Json) -> str:
    """Returns the name of the built-in or pretrained model, or "custom" for a user's backbone."""
    return settings["model"] or Path(settings.get("pretrained") or "custom").name


def setup(settings: Json) -> Json:
    """Returns the settings that runs must share for their methods to be comparable, omitting None values."""
    shared = {f.name: settings.get(f.name, f.default) for f in _FIELDS if f.metadata["role"] is None}
    shared |= {"dataset": Path(shared["dataset"]).name, "model": model_title(settings), "pretrained": None}
    shared["test_data"] = shared["test_data"] and Path(shared["test_data"]).name
    return {name: value for name, value in shared.items() if value is not None}


def variant(config: ResolvedConfig) -> Json:
    """Returns the method's settings that differ from its defaults."""
    unset: Json = dict.fromkeys(METHOD_SETTINGS)
    settings = as_dict(config)
    defaults = as_dict(resolve(dataclasses.replace(config, **unset)))
    return {name: settings[name] for name in METHOD_SETTINGS if settings[name] != defaults[name]}


def folder_name(config: ResolvedConfig, *extra: str) -> str:
    """Returns a readable folder name that is unique to the config.

    Args:
      config: the run's settings.
      *extra: fingerprints of data or models passed from Python, which are added to the name's hash.
    """
    settings, dataset = identity(as_dict(config)), config.dataset
    if sources.is_path(dataset) and not extra:
        path = Path(dataset).expanduser().resolve()
        settings["dataset"], dataset = str(path), path.stem
    defaults = identity({})
    changed = {name: value for name, value in settings.items() if value != defaults[name]}
    digest = hashlib.sha256(json.dumps([changed, *extra], sort_keys=True).encode()).hexdigest()[:8]
    words = (dataset, model_title(settings), settings["method"], f"seed{config.seed}", digest)
    return "-".join(re.sub(r"[^\w+.]", "_", word, flags=re.ASCII)[:48] for word in words)


def differences(stored: Description, requested: Description) -> list[str]:
    """Describes each difference between a stored run and a requested one. Empty if they are the same run.

    Paths and devices are ignored, because data is compared by the fingerprint of its content.
    """
    before, now = identity(stored["config"]), identity(requested["config"])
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
    if records_initial_weights(stored) and stored["model"].get("weights") != requested["model"].get(
        "weights"
    ):
        changes.append("the initial weights differ")
    stored_signature, signature = stored.get("optimizer", []), requested.get("optimizer", [])
    if len(stored_signature) != len(signature) or not all(
        math.isclose(a, b, rel_tol=1e-3) for a, b in zip(stored_signature, signature, strict=True)
    ):
        changes.append("the optimiser differs")
    return changes
