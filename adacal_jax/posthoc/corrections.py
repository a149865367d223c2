"""Per-segment corrections to a calibrator, shrunk towards zero where data is scarce (empirical Bayes)."""

import numpy as np
from scipy import sparse, special

from adacal_jax.metrics.arguments import Array
from adacal_jax.metrics.log_space import log_softmax, losses, probabilities
from adacal_jax.posthoc.multiclass import minimise
from adacal_jax.posthoc.sample import Sample, is_masked

_SIGNIFICANCE_LEVEL = 0.05
_MAX_VALUES = 2_000_000


def corrected(table: Array, numbers: Array, logs: Array) -> Array:
    """Applies each row's segment correction: `logs * exp(log_scale) + bias`.

    Args:
      table: one row per segment, holding its log-scale and then a bias for each column of `logs`.
      numbers: each row's segment index, `[N]`.
      logs: `[N, 1]` log-odds or `[N, K]` log-probabilities.

    Returns:
      Corrected log-odds or logits, in the shape of `logs`.
    """
    xp = logs.__array_namespace__()
    row_parameters = xp.take(xp.asarray(table, dtype=logs.dtype), numbers, axis=0)
    return logs * xp.exp(row_parameters[:, :1]) + row_parameters[:, 1:]


def _group_sum_matrix(numbers: np.ndarray, weights: np.ndarray, size: int) -> sparse.csc_array:
    """Returns a sparse `[size, N]` matrix that computes the weighted sum of the rows with each index."""
    return sparse.csc_array((weights, numbers, np.arange(len(numbers) + 1)), shape=(size, len(numbers)))


def _row_gradients(logs: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's NLL gradient and Hessian diagonal with respect to the log-scale and the biases."""
    fitted = np.asarray(probabilities(logs))
    truth = labels[:, None] if logs.shape[1] == 1 else labels[:, None] == np.arange(logs.shape[1])
    logs = np.where(is_masked(logs), 0, logs)
    mean = (fitted * logs).sum(1)
    gradient = np.column_stack([((fitted - truth) * logs).sum(1), fitted - truth])
    return gradient, np.column_stack([(fitted * logs**2).sum(1) - mean**2, fitted * (1 - fitted)])


def _precision(gradient: np.ndarray, curvature: np.ndarray, noise: float, copies: int) -> float:
    """Estimates the prior's precision from the segments' gradients, by the method of moments.

    Returns infinity, meaning no correction, if a chi-squared test cannot tell the gradients from noise.
    `noise` is a gradient's variance divided by its curvature: 1 for i.i.d. rows, but not with weights or
    groups. `copies` divides the test's statistic and degrees of freedom, to allow for correlation.
    """
    informative = curvature > noise
    statistic = (gradient[informative] ** 2 / curvature[informative]).sum() / noise
    count = informative.sum()
    if (
        not count
        or special.chdtrc(count / copies, statistic / copies) > _SIGNIFICANCE_LEVEL / 2
        or statistic <= count
    ):
        return np.inf
    return curvature[informative].sum() / (statistic - count)


def fit_correction(logs: np.ndarray, sample: Sample, numbers: np.ndarray, size: int) -> np.ndarray:
    """Fits a log-scale and biases for each segment, with a Gaussian prior centred on zero.

    Args:
      logs: the output of the calibrator fitted on all segments together, `[N, 1]` or `[N, K]`.
      sample: supplies the labels, weights and groups.
      numbers: each row's segment index, `[N]`.
      size: the number of segments.

    Returns:
      A table for `corrected` with `size + 1` rows. The last row is zeros, for unseen segments.
    """
    part = Sample(logs, sample.labels, sample.weights, sample.groups, {"": numbers}).thinned(_MAX_VALUES)
    logs, numbers = part.logs.astype(np.float64), part.segments[""]
    logs = logs if part.is_binary else np.asarray(log_softmax(logs))
    by_segment = _group_sum_matrix(numbers, part.weights, size + 1)
    gradients, curvatures = _row_gradients(logs, part.labels)
    units = np.arange(len(part)) if part.groups is None else part.groups
    variance = ((_group_sum_matrix(units, part.weights, units.max() + 1) @ gradients) ** 2).sum(0)
    gradient, curvature = by_segment @ gradients, by_segment @ curvatures
    precision = np.empty(gradient.shape[1])
    for columns in (slice(0, 1), slice(1, None)):
        noise = max(variance[columns].sum(), 1e-300) / max(curvature[:, columns].sum(), 1e-300)
        # The per-class bias gradients are correlated, so halve their degrees of freedom.
        copies = 2 if columns.start and logs.shape[1] > 1 else 1
        precision[columns] = _precision(gradient[:, columns], curvature[:, columns], noise, copies)
    free = np.isfinite(precision)
    if not free.any():
        return np.zeros_like(gradient)
    precision = np.where(free, precision, 0)

    def objective(table: np.ndarray) -> tuple[float, np.ndarray]:
        corrected_logs = np.asarray(corrected(table, numbers, logs))
        by_row, _ = _row_gradients(corrected_logs, part.labels)
        by_row[:, 0] -= (by_row[:, 1:] * table[numbers, 1:]).sum(1)  # The bias is not scaled.
        penalty = (precision * table**2).sum() / 2
        return part.weights @ losses(corrected_logs, part.labels) + penalty, free * (
            by_segment @ by_row + precision * table
        )

    return minimise(objective, curvature + precision + 1e-6)
