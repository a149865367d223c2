"""The scale of calibrators: `[N, 1]` log-odds for two classes, `[N, K]` log-probabilities for more.

The functions take NumPy's arrays or JAX's.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from adacal_jax.metrics.arguments import Array
from adacal_jax.metrics.scores import PROBABILITY_FLOOR

_BLOCK_VALUES = 1 << 17
_SURE = 37.0  # The log-odds beyond which a float64 probability is 1.
_HIGHEST_FLOOR = 0.05


def blocks(values: np.ndarray) -> Iterator[slice]:
    """Runs of rows that fit the CPU's cache."""
    size = max(1, _BLOCK_VALUES // math.prod(values.shape[1:]))
    return (slice(start, start + size) for start in range(0, len(values), size))


def softplus(x: Array) -> Array:
    xp = x.__array_namespace__()
    return xp.maximum(x, 0) + xp.log1p(xp.exp(-xp.abs(x)))


def log_softmax(logits: Array) -> Array:
    xp = logits.__array_namespace__()
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(-1, keepdims=True))


def probabilities(logs: Array) -> Array:
    """Of the same shape: P(class 1) from log-odds, or every class's probability from logits."""
    xp = logs.__array_namespace__()
    if logs.shape[-1] == 1:
        return xp.exp(-softplus(-logs))
    weights = xp.exp(logs - logs.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def as_logits(logs: Array) -> Array:
    """`[N, K]` logits, with two columns for log-odds."""
    xp = logs.__array_namespace__()
    return xp.concat([xp.minimum(-logs, 0), xp.minimum(logs, 0)], axis=-1) if logs.shape[-1] == 1 else logs


def losses(logs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each row's negative log-likelihood."""
    if logs.shape[1] == 1:
        return np.asarray(softplus(logs[:, 0] * (1 - 2 * labels)))
    parts = [np.take_along_axis(log_softmax(logs[rows]), labels[rows, None], 1) for rows in blocks(logs)]
    return -np.concatenate(parts)[:, 0].astype(np.float64)


def to_logs(values: Array, from_logits: bool) -> Array:
    """From `[N, K]` values or `[N, 1]` scores. A probability of exactly 0 or 1 is still infinite here."""
    xp = values.__array_namespace__()
    if not from_logits:
        with np.errstate(divide="ignore"):
            if values.shape[-1] == 1:
                return xp.log(values) - xp.log1p(-values)
            values = xp.log(values)
    if values.shape[-1] <= 2:
        return values if values.shape[-1] == 1 else values[..., 1:] - values[..., :1]
    return log_softmax(values)


class Limits(NamedTuple):
    """What stands in for the logarithm of an exact 0 or 1, where the rows that were fitted on had any.

    It is half of the nearest other score: for rounded scores or votes, half of the last digit.
    """

    low: float | None = None
    high: float | None = None

    @classmethod
    def of(cls, logs: np.ndarray, from_logits: bool) -> "Limits":
        def below(side: np.ndarray) -> float | None:
            if side.min() > -np.inf:
                return None
            nearest = float(side.min(where=np.isfinite(side), initial=np.inf))
            return min(nearest - math.log(2), math.log(_HIGHEST_FLOOR))

        if logs.shape[1] > 1:
            return cls(None if from_logits else below(logs))  # A logit of -inf masks its class.
        mirrored = below(-logs)
        return cls(below(logs), None if mirrored is None else -mirrored)

    def applied(self, logs: Array, from_logits: bool) -> Array:
        xp = logs.__array_namespace__()
        if self.low is not None:
            logs = xp.maximum(logs, self.low)
        if self.high is not None:
            logs = xp.minimum(logs, self.high)
        if logs.shape[-1] == 1:
            return xp.where(xp.isinf(logs), xp.sign(logs) * _SURE, logs)
        return logs if from_logits else xp.where(xp.isinf(logs), math.log(PROBABILITY_FLOOR), logs)
