"""Configs, run folders, and the calls that make and open them."""

from adacal_jax.runs.config import Config
from adacal_jax.runs.run import Run, load
from adacal_jax.runs.single import train
from adacal_jax.runs.sweeping import Sweep, run_sweep

__all__ = ["Config", "Run", "Sweep", "load", "run_sweep", "train"]
