from . import (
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
from .data import Dataset
from .runs import Config, load, run_sweep, train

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
__version__: str
