"""Train calibrated classifiers, and measure calibration honestly, in JAX.

The names here load on first use, so that `import adacal_jax.metrics` stays light.
"""

from typing import TYPE_CHECKING

from adacal_jax._io.lazy import lazy_exports

if TYPE_CHECKING:
    from adacal_jax import (
        averaging,
        conformal,
        controller,
        decisions,
        losses,
        methods,
        metrics,
        mixing,
        posthoc,
        reporting,
    )
    from adacal_jax.data import Dataset
    from adacal_jax.runs import Config, load, run_sweep, train

__version__ = "0.2.0"

__all__ = [
    "Config",
    "Dataset",
    "averaging",
    "conformal",
    "controller",
    "decisions",
    "load",
    "losses",
    "methods",
    "metrics",
    "mixing",
    "posthoc",
    "reporting",
    "run_sweep",
    "train",
]

_HOMES = {"Config": "runs", "Dataset": "data", "load": "runs", "run_sweep": "runs", "train": "runs"}
__getattr__ = lazy_exports(__name__, {name: _HOMES.get(name, name) for name in __all__})


def __dir__() -> list[str]:
    return sorted(__all__)
