"""Calibrators for `[N, L]` multi-label log-odds: one fit per label, shrunk towards the labels' mean fit.

A rare label has too few positives for a fit of its own, so it borrows strength from the others.
"""

import numpy as np
from scipy import special

from adacal_jax.metrics.arguments import Array
from adacal_jax.metrics.log_space import softplus
from adacal_jax.posthoc.binary import Parameters, logistic_regression
from adacal_jax.posthoc.sample import Sample

# Beside the summed NLL, the penalties on the squared distance of a label's slope and intercept from the mean.
_SLOPE_PENALTY, _INTERCEPT_PENALTY = 10.0, 0.5
_MAX_VALUES = 5_000_000


def _shrunk_fits(features: np.ndarray, sample: Sample) -> Parameters:
    """Fits a logistic regression on `[N, L, D]` features for each label, by Newton's method on all at
    once.
    """
    _, num_labels, width = features.shape
    cells = Sample(sample.logs.reshape(-1, 1), sample.labels.ravel(), sample.weights.repeat(num_labels))
    pooled = logistic_regression(features.reshape(-1, width), cells)
    design = np.concatenate([features, np.ones((*sample.labels.shape, 1))], 2).transpose(1, 0, 2).copy()
    penalty = 2 * np.array([_SLOPE_PENALTY] * width + [_INTERCEPT_PENALTY])
    fits = np.tile(np.append(pooled.slopes, pooled.intercept), (num_labels, 1))
    for _ in range(100):
        fitted = special.expit((design @ fits[..., None])[..., 0])
        gradient = ((sample.weights * (fitted - sample.labels.T))[:, None] @ design)[:, 0]
        curvature = (design * (sample.weights * fitted * (1 - fitted))[..., None]).transpose(0, 2, 1) @ design
        steps = np.linalg.solve(
            curvature + np.diag(penalty), (gradient + penalty * (fits - fits.mean(0)))[..., None]
        )
        shifts = np.abs(design @ steps).mean((1, 2))
        fits -= steps[..., 0] / np.maximum(shifts, 1)[:, None]  # The log-odds move by at most 1 on average.
        if shifts.max() < 1e-3:
            break
    return {"slopes": fits[:, :-1].T, "intercepts": fits[:, -1]}


def fit_platt(sample: Sample) -> Parameters:
    sample = sample.thinned(_MAX_VALUES)
    return _shrunk_fits(sample.logs[..., None], sample)


def platt(parameters: Parameters, odds: Array) -> Array:
    return parameters["slopes"] * odds + parameters["intercepts"][None]


def fit_beta(sample: Sample) -> Parameters:
    sample = sample.thinned(_MAX_VALUES)
    return _shrunk_fits(np.stack([-softplus(-sample.logs), softplus(sample.logs)], 2), sample)


def beta(parameters: Parameters, odds: Array) -> Array:
    low, high = parameters["slopes"][:, None]
    return high * softplus(odds) - low * softplus(-odds) + parameters["intercepts"][None]
