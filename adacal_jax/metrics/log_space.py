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
from adacal_jax.metrics.temperature import MASK_THRESHOLD, is_masked

_BLOCK_VALUES = 1 << 17
_SATURATED_LOG_ODDS = 37.0  # The log-odds beyond which a float64 probability is 1.
_CERTAIN_LOG_ODDS = 745.0  # The log-odds beyond which the other class's float64 probability is 0.
_LARGEST_STAND_IN = 0.05  # A probability of 0 is never replaced by more than this.


def row_slices(values: np.ndarray) -> Iterator[slice]:
    """Returns slices that split the rows into blocks small enough for the CPU cache."""
    rows_per_block = max(1, _BLOCK_VALUES // math.prod(values.shape[1:]))
    return (slice(start, start + rows_per_block) for start in range(0, len(values), rows_per_block))


def column_major_if_narrow(values: np.ndarray) -> np.ndarray:
    """Lays out `[N, K]` values by column if K is small, since NumPy then reduces the rows much faster."""
    return np.asfortranarray(values, np.float64) if values.shape[1] < 32 else values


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
    """Converts probabilities or logits to `[N, 1]` log-odds if binary, or else to `[N, K]` log-probabilities.

    Binary input has one column or two. Probabilities of exactly 0 or 1 can give infinite results, which
    `Limits.applied` makes finite.
    """
    xp = values.__array_namespace__()
    num_columns = values.shape[-1]
    with np.errstate(divide="ignore"):
        if num_columns == 1:
            return values if from_logits else xp.log(values) - xp.log1p(-values)
        logits = values if from_logits else xp.log(values)
    if num_columns > 2:
        return log_softmax(logits)
    return logits[..., 1:] - logits[..., :1]  # The log-odds of class 1.


def _stand_in_for_log_zero(logs: np.ndarray, default: float) -> float | None:
    """Returns a finite value to replace the -inf in log-probabilities or log-odds.

    The result is None if all the `logs` lie above the `default` replacement, which will then do.

    It is the log of half the smallest positive probability (or odds). If that is still large, as when all
    the scores are 0 or 1, it is the log of `_LARGEST_STAND_IN`.
    """
    if logs.min() > default:
        return None
    smallest_finite = float(logs.min(where=~is_masked(logs), initial=np.inf))  # -1e9 stands for -inf too.
    return min(smallest_finite - math.log(2), math.log(_LARGEST_STAND_IN))


class Limits(NamedTuple):
    """Clipping bounds in log space, which replace the infinities from probabilities of exactly 0 or 1.

    A bound is None unless the fitted rows had such a probability, or one very near it. It lies about halfway
    between 0 (or 1) and the nearest other score. For rounded scores or votes, that is half of the last digit.
    """

    low: float | None = None
    high: float | None = None

    @classmethod
    def of(cls, logs: np.ndarray, from_logits: bool) -> "Limits":
        """Returns the bounds at which to clip infinite `[N, 1]` log-odds or `[N, K]` log-probabilities.

        A bound is None if there is nothing to clip on that side.
        """
        if logs.shape[1] > 1:
            # Log-probabilities are never +inf. A -inf from logits masks its class on purpose, so it is kept.
            return cls(low=None if from_logits else _stand_in_for_log_zero(logs, math.log(PROBABILITY_FLOOR)))
        # Log-odds can be infinite on both sides. The upper bound is the lower bound of `-logs`, mirrored.
        default = MASK_THRESHOLD if from_logits else -_SATURATED_LOG_ODDS  # Only a mask bounds logits.
        mirrored_high = _stand_in_for_log_zero(-logs, default)
        return cls(
            low=_stand_in_for_log_zero(logs, default), high=None if mirrored_high is None else -mirrored_high
        )

    def applied(self, logs: Array, from_logits: bool) -> Array:
        """Clips `[N, 1]` log-odds or `[N, K]` log-probabilities to the bounds, and replaces infinities.

        `from_logits` says whether `logs` were computed from logits or from probabilities.
        """
        xp = logs.__array_namespace__()
        if self.low is not None:
            logs = xp.maximum(logs, self.low)
        if self.high is not None:
            logs = xp.minimum(logs, self.high)
        # Infinities remain on a side that has no bound.
        is_log_odds = logs.shape[-1] == 1
        if is_log_odds:
            largest = _CERTAIN_LOG_ODDS if from_logits else _SATURATED_LOG_ODDS  # A 1 may be rounded up.
            return xp.where(xp.isinf(logs), xp.sign(logs) * largest, logs)
        if from_logits:  # A logit of -inf masks its class on purpose, so it is kept.
            return logs
        # A probability of 0 may only have been rounded down, so its class stays possible.
        return xp.where(xp.isinf(logs), math.log(PROBABILITY_FLOOR), logs)


def binary_nll(log_odds: np.ndarray, positive: np.ndarray, from_logits: bool) -> np.ndarray:
    """Returns each outcome's NLL. A probability, unlike a logit, counts as at least 1e-12."""
    nll = np.asarray(softplus(np.where(positive, -log_odds, log_odds)))
    return nll if from_logits else np.minimum(nll, -math.log(PROBABILITY_FLOOR))
