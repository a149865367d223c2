"""What `config.json` says about a run, and whether two of them describe the same run."""

import dataclasses
import enum
import functools
import hashlib
import importlib.metadata
import platform
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np

import adacal_jax
from adacal_jax.data.dataset import Splits
from adacal_jax.methods import get
from adacal_jax.reporting.run_files import FORMAT_VERSION
from adacal_jax.runs.config import Config, as_dict, identity, variant
from adacal_jax.training.sharding import Devices

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def outline(value: Any) -> str:
    """A module's class and fields as text that is the same in every process."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        hidden = ("parent", "name") if isinstance(value, nn.Module) else ()
        fields = [field for field in dataclasses.fields(value) if field.name not in hidden]
        if type(value).__module__.startswith("flax."):  # Flax's layers gain fields between releases.
            fields = [field for field in fields if getattr(value, field.name) is not field.default]
        settings = ", ".join(f"{field.name}={outline(getattr(value, field.name))}" for field in fields)
        return f"{type(value).__name__}({settings})"
    if isinstance(value, functools.partial):
        return f"partial{outline([value.func, value.args, value.keywords])}"
    if isinstance(value, Mapping) or hasattr(value, "to_dict"):
        items = value.items() if isinstance(value, Mapping) else value.to_dict().items()
        return f"{{{', '.join(sorted(f'{key}: {outline(item)}' for key, item in items))}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(outline, value))}]"
    if isinstance(value, np.generic | np.ndarray | jax.Array):
        array = np.asarray(value)
        return repr(array.item()) if array.size == 1 else hashlib.sha256(array.tobytes()).hexdigest()[:8]
    if isinstance(value, bool | int | float | str | enum.Enum | np.dtype | None):
        return repr(value)
    return getattr(value, "__name__", type(value).__name__)


def describe_method(config: Config) -> dict[str, Any]:
    method = get(config.method)
    return {"scaled": method.scaled, "steered": method.steering is not None, "variant": variant(config)}


def describe_run(
    config: Config, splits: Splits, own_model: nn.Module | None, params: Any, devices: Devices
) -> dict[str, Any]:
    """The content of `config.json`."""
    shapes = [
        (jax.tree_util.keystr(p, simple=True, separator="/"), x.shape)
        for p, x in jax.tree.leaves_with_path(params)
    ]
    name = config.model if own_model is None else outline(own_model)
    return {
        "format_version": FORMAT_VERSION,
        "config": as_dict(config),
        "method": describe_method(config),
        "data": {
            "fingerprint": splits.fingerprint(),
            "sizes": {split: len(getattr(splits, split).y) for split in ("train", "val", "test")},
            "input_shape": splits.train.x.shape[1:],
            "input_dtype": str(splits.train.x.dtype),
            "standardized": bool(splits.statistics),
            "class_names": splits.class_names,
        },
        "model": {
            "fingerprint": hashlib.sha256(repr((name, shapes)).encode()).hexdigest()[:16],
            "name": name,
            "parameters": sum(leaf.size for leaf in jax.tree.leaves(params)),
        },
        "versions": {"adacal_jax": adacal_jax.__version__, "python": platform.python_version()}
        | {package: importlib.metadata.version(package) for package in _PACKAGES},
        "devices": {
            "count": devices.mesh.size,
            "kind": devices.mesh.devices[0].device_kind,
            "processes": jax.process_count(),
        },
    }


def differences(stored: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    """How two runs differ. Paths and devices do not count: data is known by its content."""
    before, now = identity(stored["config"]), identity(wanted["config"])
    found = [
        f"{key} is {before[key]} there and {now[key]} here"
        for key in now
        if before[key] != now[key] and key != "dataset"
    ]
    if stored["data"]["fingerprint"] != wanted["data"]["fingerprint"]:
        found.append(f"the data differs (dataset {before['dataset']} there, {now['dataset']} here)")
    if stored["model"]["fingerprint"] != wanted["model"]["fingerprint"]:
        found.append(f"the model differs ({stored['model']['name']} there, {wanted['model']['name']} here)")
    return found
