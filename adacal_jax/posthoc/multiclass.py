"""Calibrators for any number of classes. They map log-probabilities `[N, K]` to logits."""

import math
import weakref
from collections.abc import Callable, MutableMapping

import numpy as np
from scipy import optimize

from adacal_jax.metrics.arguments import Array
from adacal_jax.metrics.inputs import EitherArray
from adacal_jax.metrics.log_space import (
    column_major_if_narrow,
    expand_log_odds,
    log_softmax,
    probabilities,
    row_slices,
)
from adacal_jax.metrics.temperature import TEMPERATURE_BOUNDS, is_masked, temperature_derivatives
from adacal_jax.posthoc.binary import Parameters
from adacal_jax.posthoc.sample import Sample

_VECTOR_L2 = 25.0
_MAX_FULL_MATRIX_CLASSES = 128
_MAX_VALUES = 10_000_000
_WARM_START_VALUES = 2_000_000
# Several methods start from a sample's temperature, so it is fitted once for each smoothing factor.
_TEMPERATURES: MutableMapping[Sample, dict[float, tuple[float, bool]]] = weakref.WeakKeyDictionary()


def _derivatives(sample: Sample, inverse: float, smoothing: float) -> tuple[float, float]:
    """Returns the first and second derivative of the summed NLL with respect to `inverse`, which is 1 / T.

    Under `softmax(logits / T)`, a row's are `E[logit] - true_logit` and `Var[logit]`.
    """
    slope = curvature = 0.0
    for rows in row_slices(sample.log_scores):
        logits = column_major_if_narrow(np.asarray(expand_log_odds(sample.log_scores[rows])))
        logits = logits - logits.max(1, keepdims=True)
        true_logit = np.take_along_axis(logits, sample.labels[rows, None], 1)[:, 0]
        if smoothing:  # Label smoothing moves the target towards the mean logit of the possible classes.
            is_possible = logits > -1000  # Not masked by -inf, or by a stand-in such as -1e4.
            true_logit = true_logit + smoothing * (logits.mean(1, where=is_possible) - true_logit)
        row_slopes, row_curvatures = temperature_derivatives(logits, true_logit, inverse)
        slope += sample.weights[rows] @ row_slopes
        curvature += sample.weights[rows] @ row_curvatures
    return slope, curvature


def best_temperature(sample: Sample, smoothing: float = 0.0) -> tuple[float, bool]:
    """Returns the temperature that minimises the NLL, and whether it is inside `TEMPERATURE_BOUNDS`.

    `smoothing` is a label smoothing factor. The result is cached for each sample and factor.
    """
    if smoothing not in (cache := _TEMPERATURES.setdefault(sample, {})):
        cache[smoothing] = _newton_temperature(sample, smoothing)
    return cache[smoothing]


def _newton_temperature(sample: Sample, smoothing: float) -> tuple[float, bool]:
    """Returns the temperature that minimises the NLL, and whether it is inside `TEMPERATURE_BOUNDS`.

    The NLL is convex in `inverse`, which is 1 / T, so this finds the zero of its slope by Newton's method,
    safeguarded by bisection. `smoothing` is a label smoothing factor.
    """
    min_inverse, max_inverse = 1 / TEMPERATURE_BOUNDS[1], 1 / TEMPERATURE_BOUNDS[0]
    left, right = min_inverse, max_inverse  # The bracket that holds the optimum.
    inverse = 1.0
    subsample = sample.subsampled(most_values=_WARM_START_VALUES)
    if len(subsample) < len(sample):  # Warm-start a large sample from its subsample. This recurses only once.
        inverse = 1 / _newton_temperature(subsample, smoothing)[0]
    for _ in range(60):
        slope, curvature = _derivatives(sample, inverse, smoothing)
        if slope == 0 and curvature <= 0:  # Every row is either certain and correct, or uniform.
            return 1 / inverse, False
        left, right = (left, inverse) if slope > 0 else (inverse, right)  # Keep the downhill side.
        step = slope / max(curvature, 1e-300)
        proposed = float(inverse - step)
        if abs(step) < 3e-4 * inverse and min_inverse < proposed < max_inverse:  # Converged, to 0.03%.
            return 1 / proposed, True
        if right < left * 1.00001:  # The bracket has closed on a bound, to within 0.001%.
            break
        # Take the Newton step if it stays in the bracket. Otherwise bisect, at the geometric mean.
        inverse = proposed if left < proposed < right else math.sqrt(left * right)
    return 1 / inverse, False


def fit_temperature(sample: Sample) -> Parameters:
    """Fits temperature scaling.

    If every prediction is correct the optimum is T = 0. It then refits with label smoothing of 1 / (N + 1).
    """
    best, converged = best_temperature(sample)
    if not converged and best <= 1:
        best, _ = best_temperature(sample, smoothing=1 / (sample.total_weight + 1))
    return {"temperature": np.asarray(best)}


def divide_by_temperature(parameters: Parameters, logs: Array) -> Array:
    return logs / parameters["temperature"].astype(logs.dtype)


def minimise(
    objective: Callable[[np.ndarray], tuple[float, np.ndarray]], curvature: np.ndarray
) -> np.ndarray:
    """Minimises `objective` by preconditioned L-BFGS, starting from zero.

    Args:
      objective: maps the parameters to the loss and its gradient.
      curvature: an estimate of the Hessian's diagonal, in the shape of the parameters.

    Returns:
      The fitted parameters.
    """
    unit = np.maximum(curvature, 1e-12).astype(np.float64) ** -0.5  # In this unit, each curvature is 1.

    def preconditioned(flat: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = objective(flat.reshape(unit.shape) * unit)
        return value, (gradient * unit).ravel()

    result = optimize.minimize(
        preconditioned,
        np.zeros(unit.size),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": 300, "ftol": 2e-8, "gtol": 1e-3},
    )
    return result.x.reshape(unit.shape) * unit


def loss_and_gradient(
    logits: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """Returns the weighted sum of the NLL, and its gradient `weight * (softmax - one_hot)` in the logits.

    To save memory it overwrites the `[N, K]` logits: `exps` and `gradient` reuse their array.
    """
    at_label = np.arange(len(labels)), labels
    logits -= logits.max(1, keepdims=True)
    true_logit = logits[at_label]
    exps = np.exp(logits, out=logits)
    exp_sum = exps.sum(1)
    gradient = np.multiply(exps, (weights / exp_sum).astype(exps.dtype)[:, None], out=exps)
    gradient[at_label] -= weights  # From `weight * softmax`, subtract `weight * one_hot`.
    return weights @ (np.log(exp_sum) - true_logit), gradient


def _logit_curvature(logits: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns `weight * p * (1 - p)`, `[N, K]`: the diagonal of the NLL's Hessian in the logits."""
    fitted = np.asarray(probabilities(logits))
    return fitted * (1 - fitted) * weights[:, None].astype(logits.dtype)


def _vector_scaling_loss(
    logs: np.ndarray, sample: Sample, scale: np.ndarray, bias: np.ndarray
) -> tuple[float, np.ndarray]:
    """Returns the summed NLL of `scale * logs + bias`, and its `[2, K]` gradient for the scale and bias."""
    total, gradient = 0.0, np.zeros((2, logs.shape[1]))
    scale, bias = scale.astype(logs.dtype), bias.astype(logs.dtype)
    for rows in row_slices(logs):
        loss, logit_grad = loss_and_gradient(
            logs[rows] * scale + bias, sample.labels[rows], sample.weights[rows]
        )
        total += loss
        gradient[0] += np.einsum("nk,nk->k", logit_grad, logs[rows])
        gradient[1] += logit_grad.sum(0)
    return total, gradient


def _log_odds_to_log_probs(logs: Array) -> Array:
    """Expands `[N, 1]` log-odds to `[N, 2]` log-probabilities. `[N, K]` ones stay as they are."""
    return log_softmax(expand_log_odds(logs)) if logs.shape[-1] == 1 else logs


def in_form_of(logits: Array, logs: Array) -> Array:
    """Converts two-class `logits` back to log-odds if `logs` holds log-odds."""
    return logits[..., 1:] - logits[..., :1] if logs.shape[-1] == 1 else logits


def keep_masked(logits: Array, logs: Array) -> Array:
    """Returns calibrated `logits`, in which the classes that are masked in the input `logs` stay masked."""
    if logs.shape[-1] == 1:  # Log-odds have no masked classes.
        return logits
    return logs.__array_namespace__().where(is_masked(logs), logs, logits)


def fit_vector(sample: Sample) -> Parameters:
    """Fits a per-class scale and bias, with a Gaussian prior centred on temperature scaling.

    This is the NumPy counterpart of `fit_vector_scaling`.
    """
    sample = sample.subsampled(_MAX_VALUES)
    log_probs = np.asarray(_log_odds_to_log_probs(sample.log_scores))
    inverse = 1 / float(fit_temperature(sample)["temperature"])

    def objective(offsets: np.ndarray) -> tuple[float, np.ndarray]:
        """Returns the penalised NLL and its gradient. `offsets` is `[log(scale * T), bias]`."""
        scale = inverse * np.exp(offsets[0])
        loss, gradient = _vector_scaling_loss(log_probs, sample, scale, offsets[1])
        gradient[0] *= scale  # The chain rule, from the scale to its log.
        return loss + _VECTOR_L2 / 2 * (offsets**2).sum(), gradient + _VECTOR_L2 * offsets

    # Precondition the search by the Hessian's diagonal at the start, `[2, K]` like `offsets`. A parameter's
    # is `sum(logit_curvature * rate ** 2)`: a logit changes at the rate `log_probs / T` with its log-scale,
    # and 1 with its bias.
    logit_curvature = _logit_curvature(inverse * log_probs, sample.weights)
    curvature = np.stack(
        [inverse**2 * np.einsum("nk,nk,nk->k", logit_curvature, log_probs, log_probs), logit_curvature.sum(0)]
    )
    offsets = minimise(objective, curvature + _VECTOR_L2)
    return {"scale": inverse * np.exp(offsets[0]), "bias": offsets[1]}


def scale_classes(log_probs: EitherArray, scale: EitherArray, bias: EitherArray) -> EitherArray:
    """Vector scaling: `scale * log_probs + bias`, with `[K]` parameters and `[..., K]` log-probabilities."""
    shape = (1,) * (log_probs.ndim - 1) + (-1,)
    scale, bias = scale.astype(log_probs.dtype), bias.astype(log_probs.dtype)
    return log_probs * scale.reshape(shape) + bias.reshape(shape)


def vector(parameters: Parameters, logs: Array) -> Array:
    return in_form_of(
        scale_classes(_log_odds_to_log_probs(logs), parameters["scale"], parameters["bias"]), logs
    )


def _smoothed_log_probs(parameters: Parameters, logs: Array) -> Array:
    """Returns `log((1 - mix) * softmax(logs / T) + mix / K)`, for log-probabilities or `[N, 1]` log-odds."""
    tempered = probabilities(expand_log_odds(divide_by_temperature(parameters, logs)))
    mix = parameters["mix"].astype(logs.dtype)
    return logs.__array_namespace__().log((1 - mix) * tempered + mix / tempered.shape[-1])


def fit_matrix(sample: Sample) -> Parameters:
    """Fits structured matrix scaling (Berta et al., 2025): `logs + logs @ matrix + bias`.

    `logs` are the log-probabilities after temperature scaling and a slight mix with the uniform distribution.
    Above 128 classes the matrix is diagonal, and is stored as `[1, K]`.
    """
    sample = sample.subsampled(_MAX_VALUES)
    # The uniform distribution gets the weight of one extra row, which keeps every probability above 0.
    preprocessing = fit_temperature(sample) | {"mix": np.asarray(1 / (sample.total_weight + 1))}
    logs = np.asarray(_smoothed_log_probs(preprocessing, sample.log_scores))
    num_classes = logs.shape[1]
    logit_curvature = _logit_curvature(logs, sample.weights)  # `[N, K]`: weight * p * (1 - p).
    is_full = num_classes <= _MAX_FULL_MATRIX_CLASSES

    # The optimiser takes one array: the matrix, with the bias as an extra last row. The Hessian's diagonal,
    # in that shape, preconditions it.
    if is_full:
        matrix_curvature = (logs**2).T @ logit_curvature  # `[K, K]`
    else:
        matrix_curvature = np.einsum("nk,nk,nk->k", logit_curvature, logs, logs)  # The diagonal of that.
    curvature = np.vstack([matrix_curvature, logit_curvature.sum(0)])
    # A parameter's L2 coefficient is the size of its group: K biases, K on the diagonal, K * (K - 1) off it.
    penalty = np.full(curvature.shape, num_classes)
    if is_full:
        penalty[:-1][~np.eye(num_classes, dtype=bool)] = num_classes * (num_classes - 1)

    def objective(packed: np.ndarray) -> tuple[float, np.ndarray]:
        """Returns the penalised NLL and its gradient."""
        matrix, bias = packed[:-1], packed[-1]
        if is_full:
            logits = logs + logs @ matrix.astype(logs.dtype) + bias.astype(logs.dtype)
            loss, logit_grad = loss_and_gradient(logits, sample.labels, sample.weights)
            gradient = np.vstack([logs.T @ logit_grad, logit_grad.sum(0)])
        else:  # A diagonal matrix only scales each class.
            loss, gradient = _vector_scaling_loss(logs, sample, scale=1 + matrix[0], bias=bias)
        return loss + (penalty * packed**2).sum(), gradient + 2 * penalty * packed

    packed = minimise(objective, curvature=curvature + 2 * penalty)
    return preprocessing | {"matrix": packed[:-1], "bias": packed[-1]}


def matrix(parameters: Parameters, logs: Array) -> Array:
    """Applies matrix scaling, `x + x @ weights + bias`, to tempered and smoothed log-probabilities x.

    `logs` is `[N, K]` log-probabilities or, for two classes, `[N, 1]` log-odds. The result has its shape.
    """
    xp = logs.__array_namespace__()
    x = _smoothed_log_probs(parameters, logs)  # `[N, K]`, so `[N, 2]` for log-odds.
    weights = parameters["matrix"].astype(logs.dtype)
    if len(weights) == 1:  # A diagonal matrix, stored as `[1, K]`.
        product = x * weights
    else:  # By default, a GPU or TPU would multiply in reduced precision.
        product = x @ weights if xp is np else xp.matmul(x, weights, precision="highest")
    logits = x + product + parameters["bias"].astype(logs.dtype)[None]
    return in_form_of(keep_masked(logits, logs), logs)
