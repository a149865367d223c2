"""Run configuration, and the functions that train, load and sweep runs."""

from typing import TYPE_CHECKING

from adacal_jax._io.lazy import lazy_exports

if TYPE_CHECKING:
    from adacal_jax.runs.config import Config
    from adacal_jax.runs.run import Run, load
    from adacal_jax.runs.train_run import train
    from adacal_jax.sweeps.grid import Sweep, run_sweep

__all__ = ["Config", "Run", "Sweep", "load", "run_sweep", "train"]

__getattr__ = lazy_exports(
    __name__,
    {
        "Config": "runs.config",
        "Run": "runs.run",
        "Sweep": "sweeps.grid",
        "load": "runs.run",
        "run_sweep": "sweeps.grid",
        "train": "runs.train_run",
    },
)
