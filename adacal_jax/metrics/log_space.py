"""Conversions to and from log space, in which the calibrators work.

An array named `logs` holds `[N, 1]` log-odds for two classes, or `[N, K]` log-probabilities for more.
Functions annotated with `Array` accept NumPy and JAX arrays.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from adacal_jax.metrics.arguments import Array
from adacal_jax.metrics.scores import PROBABILITY_FLOOR

_BLOCK_VALUES = 1 << 17
_SATURATED_LOG_ODDS = 37.0  # The log-odds beyond which a float64 probability is 1.
_MAX_PROBABILITY_FLOOR = 0.05


def row_slices(values: np.ndarray) -> Iterator[slice]:
    """Returns slices that split the rows into blocks small enough for the CPU cache."""
    rows_per_block = max(1, _BLOCK_VALUES // math.prod(values.shape[1:]))
    return (slice(start, start + rows_per_block) for start in range(0, len(values), rows_per_block))


def softplus(x: Array) -> Array:
    xp = x.__array_namespace__()
    return xp.maximum(x, 0) + xp.log1p(xp.exp(-xp.abs(x)))  # log(1 + exp(x)), without overflow.


def log_softmax(logits: Array) -> Array:
    xp = logits.__array_namespace__()
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(-1, keepdims=True))


def probabilities(logs: Array) -> Array:
    """Returns the sigmoid of `[N, 1]` log-odds, or the softmax of `[N, K]` logits, in the same shape."""
    xp = logs.__array_namespace__()
    if logs.shape[-1] == 1:
        return xp.exp(-softplus(-logs))  # The sigmoid, without overflow.
    exponentials = xp.exp(logs - logs.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def expand_log_odds(logs: Array) -> Array:
    """Expands `[N, 1]` log-odds to `[N, 2]` logits. Returns `[N, K]` input unchanged."""
    xp = logs.__array_namespace__()
    # Log-odds z become the logits [0, z], shifted so that the larger of the two is 0.
    return xp.concat([xp.minimum(-logs, 0), xp.minimum(logs, 0)], axis=-1) if logs.shape[-1] == 1 else logs


def losses(logs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns each row's negative log-likelihood, `[N]`, from log-odds or logits."""
    # For log-odds z, the NLL is softplus(z) if the label is 0, and softplus(-z) if it is 1.
    if labels.ndim == 2:  # Multi-label log-odds: the sum over the labels.
        return np.asarray(softplus(logs * (1 - 2 * labels))).sum(1)
    if logs.shape[1] == 1:
        return np.asarray(softplus(logs[:, 0] * (1 - 2 * labels)))
    true_log_probs = [
        np.take_along_axis(log_softmax(logs[block]), labels[block, None], 1) for block in row_slices(logs)
    ]
    return -np.concatenate(true_log_probs)[:, 0].astype(np.float64)


def to_log_space(values: Array, from_logits: bool) -> Array:
    """Converts `[N, K]` predictions or `[N, 1]` binary scores to log space.

    Probabilities of exactly 0 or 1 can give infinite results, which `Limits.applied` makes finite.
    """
    xp = values.__array_namespace__()
    if not from_logits:
        with np.errstate(divide="ignore"):
            if values.shape[-1] == 1:
                return xp.log(values) - xp.log1p(-values)
            values = xp.log(values)
    if values.shape[-1] == 1:  # Already log-odds.
        return values
    if values.shape[-1] <= 2:  # Two classes become the log-odds of class 1.
        return values[..., 1:] - values[..., :1]
    return log_softmax(values)


class Limits(NamedTuple):
    """Clipping bounds in log space, which replace the infinities from probabilities of exactly 0 or 1.

    A bound is None unless the fitted rows had such a probability. It lies about halfway between 0 (or 1) and
    the nearest other score. For rounded scores or vote fractions, that is half of the last digit.
    """

    low: float | None = None
    high: float | None = None

    @classmethod
    def of(cls, logs: np.ndarray, from_logits: bool) -> "Limits":
        """Returns the bounds at which to clip infinite `[N, 1]` log-odds or `[N, K]` log-probabilities."""

        def lower_bound(values: np.ndarray) -> float | None:
            """Returns a finite stand-in for -inf, or None if `values` has no -inf.

            It is the log of half the smallest positive probability (or odds), and at most log 0.05.
            """
            if values.min() > -np.inf:
                return None
            smallest_finite = float(values.min(where=np.isfinite(values), initial=np.inf))
            return min(smallest_finite - math.log(2), math.log(_MAX_PROBABILITY_FLOOR))

        if logs.shape[1] > 1:  # Log-probabilities are at most 0, so they need no upper bound.
            return cls(low=None if from_logits else lower_bound(logs))  # A logit of -inf masks its class.
        other_class_low = lower_bound(-logs)  # One class's log-odds are minus the other's.
        return cls(low=lower_bound(logs), high=None if other_class_low is None else -other_class_low)

    def applied(self, logs: Array, from_logits: bool) -> Array:
        """Clips `logs` to the bounds, and makes any remaining infinity finite.

        The exception is a -inf among `[N, K]` values that came from logits. It stays, to rule its class out.
        """
        xp = logs.__array_namespace__()
        if self.low is not None:
            logs = xp.maximum(logs, self.low)
        if self.high is not None:
            logs = xp.minimum(logs, self.high)
        if logs.shape[-1] == 1:  # Infinite log-odds become ±37, beyond which a float64 probability is 1.
            return xp.where(xp.isinf(logs), xp.sign(logs) * _SATURATED_LOG_ODDS, logs)
        return logs if from_logits else xp.where(xp.isinf(logs), math.log(PROBABILITY_FLOOR), logs)


def binary_nll(log_odds: np.ndarray, positive: np.ndarray, from_logits: bool) -> np.ndarray:
    """Returns each outcome's NLL. A probability, unlike a logit, counts as at least 1e-12."""
    nll = np.asarray(softplus(np.where(positive, -log_odds, log_odds)))
    return nll if from_logits else np.minimum(nll, -math.log(PROBABILITY_FLOOR))
