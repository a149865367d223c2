"""The results that Pearce (2021) reports in Tables 5.1 to 5.9, in those tables' units.

Where Table 5.8 or 5.9 repeats a cell with a different value, the earlier table's value is used.
"""

from adacal_jax._io.files import Json
from adacal_jax.runs.config import Config
from adacal_jax.runs.defaults import resolve
from adacal_jax.runs.identity import as_dict, shared_settings

_COLUMNS = (("cifar10", "vgg11"), ("cifar10", "resnet50"), ("cifar100", "vgg11"), ("cifar100", "resnet50"))
_REPORTED = {
    "accuracy": {
        "standard": (90.1, 93.58, 66.24, 71.91),
        "temperature_scaling": (90.17, 93.62, 66.22, 72.1),
        "ls": (90.65, 93.92, 67.59, 73.48),
        "mixup": (90.9, 93.91, 68.0, 73.46),
        "dropout": (90.32, 92.82, 67.84, 73.24),
        "adaptive_ls": (90.18, 93.91, 67.07, 73.33),
        "adaptive_mixup": (90.62, 93.94, 67.58, 73.77),
        "adaptive_dropout": (89.93, 92.63, 66.93, 73.6),
        "class_adaptive_ls": (90.24, 93.98, 67.78, 73.37),
    },
    "ece": {
        "standard": (6.92, 4.02, 19.07, 15.17),
        "temperature_scaling": (3.98, 2.86, 11.74, 5.74),
        "ls": (4.1, 3.96, 3.27, 5.61),
        "mixup": (7.31, 5.24, 3.46, 3.03),
        "dropout": (6.7, 4.54, 19.43, 15.02),
        "adaptive_ls": (4.65, 2.83, 1.96, 2.15),
        "adaptive_mixup": (2.03, 2.5, 1.95, 1.51),
        "adaptive_dropout": (2.38, 2.89, 6.15, 6.98),
        "class_adaptive_ls": (2.67, 1.72, 2.43, 1.82),
    },
    "confidence_balance": {
        "standard": (0.05, 0.53, 0.0, 0.0),
        "temperature_scaling": (0.0, 0.0, 0.0, 0.0),
        "ls": (90.86, 28.49, 0.15, 0.08),
        "mixup": (2.75, 2.18, 0.0, 49.35),
        "dropout": (0.0, 0.0, 0.0, 0.0),
        "adaptive_ls": (91.7, 96.58, 59.6, 23.56),
        "adaptive_mixup": (6.87, 45.89, 0.03, 87.24),
        "adaptive_dropout": (66.57, 1.48, 97.79, 77.04),
        "class_adaptive_ls": (58.61, 80.72, 62.33, 77.16),
    },
    "classwise_ece": {
        "standard": (1.54, 0.95, 0.52, 0.43),
        "temperature_scaling": (1.04, 0.92, 0.4, 0.34),
        "ls": (1.18, 1.15, 0.38, 0.38),
        "mixup": (1.99, 1.41, 0.38, 0.35),
        "dropout": (1.5, 1.03, 0.51, 0.45),
        "adaptive_ls": (1.23, 0.9, 0.37, 0.34),
        "adaptive_mixup": (0.9, 0.83, 0.37, 0.32),
        "adaptive_dropout": (1.0, 0.79, 0.32, 0.28),
        "class_adaptive_ls": (1.16, 0.83, 0.36, 0.33),
    },
    "nll": {
        "standard": (0.49, 0.28, 1.74, 1.31),
        "temperature_scaling": (0.33, 0.22, 1.61, 1.11),
        "ls": (0.36, 0.24, 1.38, 1.14),
        "mixup": (0.36, 0.24, 1.29, 1.11),
        "dropout": (0.46, 0.3, 1.75, 1.31),
        "adaptive_ls": (0.37, 0.24, 1.38, 1.1),
        "adaptive_mixup": (0.32, 0.21, 1.29, 1.02),
        "adaptive_dropout": (0.42, 0.29, 1.45, 1.15),
    },
    "top_label_brier": {
        "standard": (7.99, 4.94, 20.01, 16.73),
        "temperature_scaling": (6.98, 4.04, 16.54, 13.46),
        "ls": (6.7, 3.65, 15.43, 12.09),
        "mixup": (6.51, 3.47, 14.9, 11.83),
        "dropout": (7.73, 4.79, 19.66, 16.21),
        "adaptive_ls": (6.65, 3.42, 14.87, 11.63),
        "adaptive_mixup": (6.39, 3.27, 14.38, 11.55),
        "adaptive_dropout": (7.03, 4.34, 15.07, 12.01),
    },
    "final_strength": {
        "adaptive_ls": (0.053, 0.033, 0.036, 0.027),
        "adaptive_mixup": (0.1, 0.097, 0.186, 0.177),
        "adaptive_dropout": (0.966, 0.988, 0.962, 0.979),
    },
}


def follows_thesis(run_setup: Json) -> bool:
    """Returns whether a setup is the thesis's protocol: the defaults for CIFAR, in either precision."""
    if (run_setup["dataset"], run_setup["model"]) not in _COLUMNS:
        return False
    protocol = Config(
        method="standard",
        dataset=run_setup["dataset"],
        model=run_setup["model"],
        precision=run_setup["precision"],
    )
    return run_setup == shared_settings(as_dict(resolve(protocol)))


def thesis_figure(metric: str, method: str, run_setup: Json) -> float | None:
    """Returns the value that the thesis reports, or None if it has none or used a different setup."""
    by_column = _REPORTED.get(metric, {}).get(method)
    if by_column is None or not follows_thesis(run_setup):
        return None
    return by_column[_COLUMNS.index((run_setup["dataset"], run_setup["model"]))]
