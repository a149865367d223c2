"""Per-segment corrections to a calibrator, shrunk towards zero where data is scarce (empirical Bayes)."""

import dataclasses

import numpy as np
from scipy import sparse, special

from adacal_jax.metrics.arguments import Array
from adacal_jax.metrics.log_space import log_softmax, losses, probabilities
from adacal_jax.metrics.temperature import is_masked
from adacal_jax.posthoc.multiclass import minimise
from adacal_jax.posthoc.sample import Sample

_LEVEL_PER_TEST = 0.05 / 2  # The log-scale and the biases are tested separately, and share 5% (Bonferroni).
_MAX_VALUES = 2_000_000
_LOG_SCALE, _BIASES = slice(0, 1), slice(1, None)  # The columns of a table of corrections.


def apply_correction(table: Array, segment_indices: Array, logs: Array) -> Array:
    """Applies each row's segment correction: `logs * exp(log_scale) + bias`.

    Args:
      table: one row per segment, holding its log-scale and then a bias for each column of `logs`.
      segment_indices: each row's segment index, `[N]`.
      logs: `[N, 1]` log-odds or `[N, K]` log-probabilities.

    Returns:
      Corrected log-odds or logits, in the shape of `logs`.
    """
    xp = logs.__array_namespace__()
    row_parameters = xp.take(xp.asarray(table, dtype=logs.dtype), segment_indices, axis=0)
    return logs * xp.exp(row_parameters[:, _LOG_SCALE]) + row_parameters[:, _BIASES]


def _group_sum_matrix(row_groups: np.ndarray, weights: np.ndarray, num_groups: int) -> sparse.csc_array:
    """Returns a sparse `[num_groups, N]` matrix M, such that `M @ x` is each group's weighted sum of x."""
    # In CSC form (data, indices, indptr): column i has one entry, `weights[i]`, in row `row_groups[i]`.
    return sparse.csc_array(
        (weights, row_groups, np.arange(len(row_groups) + 1)), shape=(num_groups, len(row_groups))
    )


def _row_gradients(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's NLL gradient and Hessian diagonal, at a correction of zero.

    The correction is `logits * exp(log_scale) + biases`. Both results are `[N, 1 + K]`: the log-scale first,
    and then the biases. `logits` is `[N, K]`, or `[N, 1]` log-odds with labels of 0 and 1.
    """
    probs = np.asarray(probabilities(logits))
    targets = labels[:, None] if logits.shape[1] == 1 else labels[:, None] == np.arange(logits.shape[1])
    logits = np.where(is_masked(logits), 0, logits)  # A masked class (a logit of -inf) contributes nothing.
    mean_logit = (probs * logits).sum(1)
    # The NLL's gradient for a logit is `probs - targets`. A logit changes at the rate `logits` with the
    # log-scale, and at the rate 1 with its bias.
    gradient = np.column_stack([((probs - targets) * logits).sum(1), probs - targets])
    # The Fisher information: the variance under `probs` of the logits, and of each class's indicator.
    return gradient, np.column_stack([(probs * logits**2).sum(1) - mean_logit**2, probs * (1 - probs)])


def _estimate_l2_penalty(
    gradient: np.ndarray, curvature: np.ndarray, variance_inflation: float, redundancy: int
) -> float:
    """Estimates how strongly to shrink the segments' corrections towards zero: the weight of an L2 penalty.

    A segment that needs no correction has an NLL gradient of 0, up to noise. The more the gradients exceed
    that noise, by a chi-squared statistic, the weaker the penalty (empirical Bayes, method of moments).

    Args:
      gradient: each segment's summed NLL gradient at zero correction, `[segments, parameters]`.
      curvature: its Hessian diagonal, in the same shape.
      variance_inflation: the factor by which weights and groups raise a gradient's variance. 1 if i.i.d.
      redundancy: 2 if the gradients may come in pairs that say the same thing, or 1 if they are independent.

    Returns:
      The penalty. It is infinite, meaning no correction, unless the gradients significantly exceed the noise.
    """
    # A correction's standard error is `sqrt(variance_inflation / curvature)`. Use only those below 1.
    has_enough_data = curvature > variance_inflation
    gradient, curvature = gradient[has_enough_data], curvature[has_enough_data]
    chi_squared = (gradient**2 / curvature).sum() / variance_inflation
    degrees_of_freedom = has_enough_data.sum()
    p_value = special.chdtrc(degrees_of_freedom / redundancy, chi_squared / redundancy)
    if degrees_of_freedom == 0 or p_value > _LEVEL_PER_TEST:
        return np.inf
    # On average, noise adds 1 per parameter to `chi_squared`, and real corrections add `curvature / penalty`.
    return curvature.sum() / (chi_squared - degrees_of_freedom)


def _l2_penalties_and_curvature(
    sample: Sample, segment_sum_matrix: sparse.csc_array
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each parameter's L2 penalty, `[1 + K]`, and the NLL's Hessian diagonal, `[segments, 1 + K]`.

    Each segment (a subset of the rows) has a log-scale and then K biases, which the penalties shrink to 0.
    The log-scale gets one penalty and the biases share another. A penalty is weak if the segments' gradients
    at 0 are larger than noise would explain. `segment_sum_matrix @ x` is each segment's weighted sum of x.
    """
    row_gradients, row_curvatures = _row_gradients(sample.log_scores, sample.labels)
    gradient, curvature = segment_sum_matrix @ row_gradients, segment_sum_matrix @ row_curvatures
    # The cluster-robust variance of the total gradient. Without groups, each row is its own cluster.
    clusters = np.arange(len(sample)) if sample.groups is None else sample.groups
    by_cluster = _group_sum_matrix(clusters, sample.weights, num_groups=clusters.max() + 1)
    variance = ((by_cluster @ row_gradients) ** 2).sum(0)

    l2_penalty = np.empty(gradient.shape[1])
    for columns in (_LOG_SCALE, _BIASES):  # Two slices: column 0, and the rest.
        # How much noisier weights and groups make the gradients. Near 1 if i.i.d. The 1e-300 avoids 0 / 0.
        variance_inflation = max(variance[columns].sum(), 1e-300) / max(curvature[:, columns].sum(), 1e-300)
        # The classes' bias gradients sum to 0, so they are not independent. At worst, classes are confused
        # in pairs, and each gradient only mirrors its partner's.
        redundancy = 2 if columns == _BIASES and not sample.is_binary else 1
        l2_penalty[columns] = _estimate_l2_penalty(
            gradient[:, columns], curvature[:, columns], variance_inflation, redundancy
        )
    return l2_penalty, curvature


def fit_correction(sample: Sample, column: str, num_segments: int) -> np.ndarray:
    """Fits a log-scale and biases for each segment, with a Gaussian prior centred on zero.

    Args:
      sample: the rows, whose `values` are the output to correct: `[N, 1]` log-odds or `[N, K]` logits.
      column: the name of the column that divides the rows into segments.
      num_segments: how many segments that column has.

    Returns:
      A table for `apply_correction` of shape `[num_segments + 1, 1 + K]`. A row holds a segment's log-scale
      and then its K biases. The last row is zeros, for unseen segments.
    """
    sample = sample.subsampled(_MAX_VALUES)
    segment_indices = sample.segments[column]  # `[N]`
    logits = sample.values.astype(np.float64)
    logits = logits if sample.is_binary else np.asarray(log_softmax(logits))  # As at prediction time.
    segment_sum_matrix = _group_sum_matrix(segment_indices, sample.weights, num_groups=num_segments + 1)
    l2_penalty, curvature = _l2_penalties_and_curvature(
        dataclasses.replace(sample, values=logits), segment_sum_matrix
    )
    is_free = np.isfinite(l2_penalty)  # An infinite penalty pins a parameter at 0, with no gradient.
    if not is_free.any():
        return np.zeros_like(curvature)
    l2_penalty = np.where(is_free, l2_penalty, 0)

    def penalised_nll_and_gradient(table: np.ndarray) -> tuple[float, np.ndarray]:
        new_logits = np.asarray(apply_correction(table, segment_indices, logits))  # `logits * scale + biases`
        # `[N, 1 + K]`: the gradients for scaling `new_logits` as a whole, and then for shifting each of them.
        row_gradients, _ = _row_gradients(new_logits, sample.labels)
        # The log-scale does not scale the biases, so take out the part of its gradient that comes from them.
        from_scaling_biases = (row_gradients[:, _BIASES] * table[segment_indices, _BIASES]).sum(1)
        row_gradients[:, 0] -= from_scaling_biases
        loss = sample.weights @ losses(new_logits, sample.labels) + (l2_penalty * table**2).sum() / 2
        return loss, is_free * (segment_sum_matrix @ row_gradients + l2_penalty * table)

    # L-BFGS from a table of zeros, preconditioned by the Hessian's diagonal. 1e-6 is for an empty segment.
    return minimise(penalised_nll_and_gradient, curvature=curvature + l2_penalty + 1e-6)
