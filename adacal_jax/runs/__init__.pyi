from .config import Config
from .run import Run, load
from .sweeps.grid import Sweep, run_sweep
from .train_run import train

__all__ = ["Config", "Run", "Sweep", "load", "run_sweep", "train"]
