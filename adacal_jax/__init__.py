"""Train calibrated classifiers, and measure calibration honestly, in JAX.

The names here load on first use, so that `import adacal_jax.metrics` stays light.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from adacal_jax import controller, losses, methods, metrics, posthoc, reporting
    from adacal_jax.data import Dataset
    from adacal_jax.runs import Config, load, run_sweep, train

__version__ = "0.1.0"

__all__ = [
    "Config",
    "Dataset",
    "controller",
    "load",
    "losses",
    "methods",
    "metrics",
    "posthoc",
    "reporting",
    "run_sweep",
    "train",
]

_HOMES = {"Config": "runs", "Dataset": "data", "load": "runs", "run_sweep": "runs", "train": "runs"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
