"""What makes a run the run that it is. It all follows from the roles of `Config`'s fields."""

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
    return {f.name: getattr(config, f.name) for f in _FIELDS} | {"method": methods.get(config.method).name}


def identity(settings: Json) -> Json:
    """The settings that decide a run's result. One that an older folder lacks has its default."""
    return {f.name: settings.get(f.name, f.default) for f in _FIELDS if f.metadata["role"] is not Role.FREE}


def model_title(settings: Json) -> str:
    return settings["model"] or Path(settings.get("pretrained") or "custom").name


def setup(settings: Json) -> Json:
    """The settings in use that runs must share for their methods to be compared."""
    found = {f.name: settings.get(f.name, f.default) for f in _FIELDS if f.metadata["role"] is None}
    found |= {"dataset": Path(found["dataset"]).name, "model": model_title(settings), "pretrained": None}
    return {name: value for name, value in found.items() if value is not None}


def variant(config: ResolvedConfig) -> Json:
    """Those of the method's settings that are not its defaults."""
    unset: Json = dict.fromkeys(METHOD_SETTINGS)
    given = as_dict(config)
    defaults = as_dict(resolve(dataclasses.replace(config, **unset)))
    return {name: given[name] for name in METHOD_SETTINGS if given[name] != defaults[name]}


def folder_name(config: ResolvedConfig, *extra: str) -> str:
    """A readable name, which no other config shares. `extra` tells apart data or models given in Python."""
    settings, dataset = identity(as_dict(config)), config.dataset
    if sources.is_path(dataset) and not extra:
        path = Path(dataset).expanduser().resolve()
        settings["dataset"], dataset = str(path), path.stem
    defaults = identity({})
    changed = {name: value for name, value in settings.items() if value != defaults[name]}
    digest = hashlib.sha256(json.dumps([changed, *extra], sort_keys=True).encode()).hexdigest()[:8]
    words = (dataset, model_title(settings), settings["method"], f"seed{config.seed}", digest)
    return "-".join(re.sub(r"[^\w+.]", "_", word, flags=re.ASCII)[:48] for word in words)


def differences(stored: Description, wanted: Description) -> list[str]:
    """How two runs differ. Paths and devices do not count: data is known by its content."""
    before, now = identity(stored["config"]), identity(wanted["config"])
    found = [
        f"{key} is {before[key]} there and {now[key]} here"
        for key in now
        if before[key] != now[key] and key not in ("dataset", "pretrained")
    ]
    if stored["data"]["fingerprint"] != wanted["data"]["fingerprint"]:
        found.append(f"the data differs (dataset {before['dataset']} there, {now['dataset']} here)")
    if stored["model"]["fingerprint"] != wanted["model"]["fingerprint"]:
        found.append(f"the model differs ({stored['model']['name']} there, {wanted['model']['name']} here)")
    if records_initial_weights(stored) and stored["model"].get("weights") != wanted["model"].get("weights"):
        found.append("the first weights differ")
    one, other = stored.get("optimizer", []), wanted.get("optimizer", [])
    if len(one) != len(other) or not all(
        math.isclose(a, b, rel_tol=1e-3) for a, b in zip(one, other, strict=True)
    ):
        found.append("the optimiser differs")
    return found
