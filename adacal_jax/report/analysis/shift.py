"""MetricSet on data that is not like the training data. The temperature is that of clean validation."""

import numpy as np

from adacal_jax._io.files import Json
from adacal_jax.metrics.log_space import as_logits, log_softmax
from adacal_jax.metrics.offline.outcomes import Outcomes
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.metrics.offline.summary import epoch_metrics

SEVERITIES = range(1, 6)
_FIGURES = ("ece", "nll", "noise_floor")


def shifted_metrics(rows: Rows, temperature: float, num_bins: int) -> Json:
    raw, scaled = (
        epoch_metrics(rows.with_values(rows.values / np.float32(t)), num_bins) for t in (1, temperature)
    )
    return {name: raw[name] for name in ("count", "accuracy", *_FIGURES)} | {
        f"scaled_{name}": scaled[name] for name in _FIGURES
    }


def by_severity(corruptions: dict[str, list[Json]]) -> list[Json]:
    """The mean of each figure over the corruptions."""
    return [
        {name: float(np.mean([found[name] for found in at])) for name in at[0]}
        for at in zip(*corruptions.values(), strict=True)
    ]


def _doubt(logits: np.ndarray) -> np.ndarray:
    """One less the confidence, without rounding the small ones to 0."""
    others = np.sort(log_softmax(as_logits(logits.astype(np.float64))), axis=1)[:, :-1]
    return np.exp(others).sum(1)


def ood_metrics(own: np.ndarray, foreign: np.ndarray, temperature: float) -> Json:
    """How well low confidence tells foreign inputs from the test split's, from the logits of both."""
    found: Json = {"count": len(foreign)}
    for prefix, divisor in (("", 1), ("scaled_", temperature)):
        doubt = _doubt(np.concatenate([own, foreign]) / divisor)
        curve, _ = Outcomes(doubt, np.arange(len(doubt)) >= len(own), 1).curve(doubt)
        found |= {
            f"{prefix}auroc": float(curve.auroc()),
            f"{prefix}confidence": float(1 - doubt[len(own) :].mean()),
        }
    return found
