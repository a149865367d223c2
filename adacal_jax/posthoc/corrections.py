"""Per-segment corrections to a calibrator, shrunk towards zero where data is scarce (empirical Bayes)."""

import dataclasses

import numpy as np
from scipy import sparse, special

from adacal_jax.metrics.arguments import Array
from adacal_jax.metrics.log_space import log_softmax, losses, probabilities
from adacal_jax.posthoc.multiclass import minimise
from adacal_jax.posthoc.sample import Sample, is_masked

_SIGNIFICANCE_LEVEL = 0.05
_MAX_VALUES = 2_000_000
_LOG_SCALE, _BIASES = slice(0, 1), slice(1, None)  # The columns of a table of corrections.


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
    return logs * xp.exp(row_parameters[:, _LOG_SCALE]) + row_parameters[:, _BIASES]


def _group_sum_matrix(row_groups: np.ndarray, weights: np.ndarray, num_groups: int) -> sparse.csc_array:
    """Returns a sparse `[num_groups, N]` matrix M, such that `M @ x` is each group's weighted sum of x."""
    # In CSC form (data, indices, indptr): column i has one entry, `weights[i]`, in row `row_groups[i]`.
    return sparse.csc_array(
        (weights, row_groups, np.arange(len(row_groups) + 1)), shape=(num_groups, len(row_groups))
    )


def _row_gradients(logs: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's NLL gradient and Hessian diagonal, at a correction of zero.

    Both are `[N, 1 + K]` for `[N, K]` logs: the log-scale first, and then the biases.
    """
    probs = np.asarray(probabilities(logs))
    one_hot = labels[:, None] if logs.shape[1] == 1 else labels[:, None] == np.arange(logs.shape[1])
    logs = np.where(is_masked(logs), 0, logs)  # A masked class (a logit of -inf) contributes nothing.
    mean_log = (probs * logs).sum(1)
    gradient = np.column_stack([((probs - one_hot) * logs).sum(1), probs - one_hot])
    # The Fisher information: the variance under `probs` of the logs, and of each class's indicator.
    return gradient, np.column_stack([(probs * logs**2).sum(1) - mean_log**2, probs * (1 - probs)])


def _prior_precision(gradient: np.ndarray, curvature: np.ndarray, noise: float, redundancy: int) -> float:
    """Estimates the precision (1 / variance) of the corrections' Gaussian prior, by the method of moments.

    Args:
      gradient: each segment's summed NLL gradient, `[segments, parameters]`.
      curvature: its Hessian diagonal, in the same shape.
      noise: a gradient's variance over its curvature: 1 for i.i.d. rows, but not with weights or groups.
      redundancy: divides the test's statistic and degrees of freedom, to allow for correlated parameters.

    Returns:
      Infinity, meaning no correction, if a chi-squared test cannot tell the gradients from noise.
    """
    # Leave out the (segment, parameter) pairs that have too little data to test.
    informative = curvature > noise
    chi_squared = (gradient[informative] ** 2 / curvature[informative]).sum() / noise
    degrees = informative.sum()  # Of freedom, which is also the statistic's mean under noise alone.
    # The log-scale and the biases are tested separately, so each test gets half the level (Bonferroni).
    p_value = special.chdtrc(degrees / redundancy, chi_squared / redundancy)
    if degrees == 0 or p_value > _SIGNIFICANCE_LEVEL / 2:
        return np.inf
    # Real differences add `prior_variance * sum(curvature) / noise` to the statistic's mean. So this is
    # `noise / prior_variance`: the prior counts for more where the summed NLL is noisier.
    return curvature[informative].sum() / (chi_squared - degrees)


def _prior_precisions(sample: Sample, by_segment: sparse.csc_array) -> tuple[np.ndarray, np.ndarray]:
    """Returns each parameter's prior precision, `[1 + K]`, and the NLL's curvature, `[segments, 1 + K]`.

    The parameters are a log-scale, which has one prior, and then K biases, which share another.
    `by_segment @ x` is each segment's weighted sum of the rows of x.
    """
    row_gradients, row_curvatures = _row_gradients(sample.logs, sample.labels)
    # The sampling variance of the summed gradient comes from the independent units: groups, or else rows.
    units = np.arange(len(sample)) if sample.groups is None else sample.groups
    by_unit = _group_sum_matrix(units, sample.weights, num_groups=units.max() + 1)
    variance = ((by_unit @ row_gradients) ** 2).sum(0)
    gradient, curvature = by_segment @ row_gradients, by_segment @ row_curvatures
    precision = np.empty(gradient.shape[1])
    for columns in (_LOG_SCALE, _BIASES):
        # This ratio is about 1 for independent, unweighted rows.
        noise = max(variance[columns].sum(), 1e-300) / max(curvature[:, columns].sum(), 1e-300)
        # The per-class bias gradients are correlated, so halve their degrees of freedom.
        redundancy = 2 if columns == _BIASES and not sample.is_binary else 1
        precision[columns] = _prior_precision(gradient[:, columns], curvature[:, columns], noise, redundancy)
    return precision, curvature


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
    # Subsample a large input. `logs` and `numbers` go into the sample, so that they keep the same rows.
    sample = dataclasses.replace(sample, values=logs, segments={"numbers": numbers}).thinned(_MAX_VALUES)
    logs, numbers = sample.logs.astype(np.float64), sample.segments["numbers"]
    logs = logs if sample.is_binary else np.asarray(log_softmax(logs))
    by_segment = _group_sum_matrix(numbers, sample.weights, size + 1)
    precision, curvature = _prior_precisions(dataclasses.replace(sample, values=logs), by_segment)
    is_free = np.isfinite(precision)  # The other parameters get no gradient, so they stay at zero.
    if not is_free.any():
        return np.zeros_like(curvature)
    precision = np.where(is_free, precision, 0)

    def penalised_nll_and_gradient(table: np.ndarray) -> tuple[float, np.ndarray]:
        corrected_logs = np.asarray(corrected(table, numbers, logs))
        row_gradients, _ = _row_gradients(corrected_logs, sample.labels)  # `[N, 1 + K]`, log-scale first.
        # Column 0 assumes that the scale multiplies all of `corrected_logs`. Take out the biases' share.
        row_gradients[:, 0] -= (row_gradients[:, _BIASES] * table[numbers, _BIASES]).sum(1)
        loss = sample.weights @ losses(corrected_logs, sample.labels) + (precision * table**2).sum() / 2
        return loss, is_free * (by_segment @ row_gradients + precision * table)

    return minimise(penalised_nll_and_gradient, curvature=curvature + precision + 1e-6)
