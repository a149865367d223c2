"""A correction for each segment, shrunk towards none by how little its rows show (empirical Bayes)."""

import numpy as np
from scipy import sparse, special

from adacal_jax.metrics.arguments import Array
from adacal_jax.metrics.log_space import log_softmax, losses, probabilities
from adacal_jax.posthoc.multiclass import minimise
from adacal_jax.posthoc.sample import Sample, is_masked

_LEVEL = 0.05
_MOST_VALUES = 2_000_000


def corrected(table: Array, numbers: Array, logs: Array) -> Array:
    """Each row of `table` is a segment's log-scale, and then its bias for each column of `logs`."""
    xp = logs.__array_namespace__()
    own = xp.asarray(table, dtype=logs.dtype)[numbers]
    return logs * xp.exp(own[:, :1]) + own[:, 1:]


def _summing(numbers: np.ndarray, weights: np.ndarray, size: int) -> sparse.csc_array:
    return sparse.csc_array((weights, numbers, np.arange(len(numbers) + 1)), shape=(size, len(numbers)))


def _row_gradients(logs: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's gradient of the NLL by a log-scale and by the biases, and the curvature along each."""
    fitted = np.asarray(probabilities(logs))
    truth = labels[:, None] if logs.shape[1] == 1 else labels[:, None] == np.arange(logs.shape[1])
    logs = np.where(is_masked(logs), 0, logs)
    mean = (fitted * logs).sum(1)
    gradient = np.column_stack([((fitted - truth) * logs).sum(1), fitted - truth])
    return gradient, np.column_stack([(fitted * logs**2).sum(1) - mean**2, fitted * (1 - fitted)])


def _precision(gradient: np.ndarray, curvature: np.ndarray, noise: float, copies: int) -> float:
    """The prior's precision, from the moments of the segments' gradients; infinite if they are noise.

    `noise` is a gradient's variance over its curvature, which weights and groups move away from 1.
    """
    informed = curvature > noise
    statistic = (gradient[informed] ** 2 / curvature[informed]).sum() / noise
    count = informed.sum()
    if not count or special.chdtrc(count / copies, statistic / copies) > _LEVEL / 2 or statistic <= count:
        return np.inf
    return curvature[informed].sum() / (statistic - count)


def fit_correction(logs: np.ndarray, sample: Sample, numbers: np.ndarray, size: int) -> np.ndarray:
    """A table for `corrected`, its last row zeros for unseen segments. `logs` are the pooled calibrator's."""
    part = Sample(logs, sample.labels, sample.weights, sample.groups, {"": numbers}).thinned(_MOST_VALUES)
    logs, numbers = part.logs.astype(np.float64), part.segments[""]
    logs = logs if part.is_binary else np.asarray(log_softmax(logs))
    by_segment = _summing(numbers, part.weights, size + 1)
    gradients, curvatures = _row_gradients(logs, part.labels)
    units = np.arange(len(part)) if part.groups is None else part.groups
    variance = ((_summing(units, part.weights, units.max() + 1) @ gradients) ** 2).sum(0)
    gradient, curvature = by_segment @ gradients, by_segment @ curvatures
    precision = np.empty(gradient.shape[1])
    for columns in (slice(0, 1), slice(1, None)):
        noise = max(variance[columns].sum(), 1e-300) / max(curvature[:, columns].sum(), 1e-300)
        # The classes' gradients depend on each other.
        copies = 2 if columns.start and logs.shape[1] > 1 else 1
        precision[columns] = _precision(gradient[:, columns], curvature[:, columns], noise, copies)
    free = np.isfinite(precision)
    if not free.any():
        return np.zeros_like(gradient)
    precision = np.where(free, precision, 0)

    def objective(table: np.ndarray) -> tuple[float, np.ndarray]:
        found = np.asarray(corrected(table, numbers, logs))
        by_row, _ = _row_gradients(found, part.labels)
        by_row[:, 0] -= (by_row[:, 1:] * table[numbers, 1:]).sum(1)  # The scale leaves the bias as it is.
        penalty = (precision * table**2).sum() / 2
        return part.weights @ losses(found, part.labels) + penalty, free * (
            by_segment @ by_row + precision * table
        )

    return minimise(objective, curvature + precision + 1e-6)
