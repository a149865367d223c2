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
    """Fits a logistic regression for each label, shrunk towards the labels' mean.

    `features` is `[N, L, D]`: rows, labels and features. Each label's loss is its NLL plus
    `sum(penalty * (coefficients - mean over labels) ** 2)`. Newton's method minimises them all in one batch.
    Returns `[D, L]` slopes and `[L]` intercepts.
    """
    _, num_labels, num_features = features.shape
    # Every label starts from one regression on all the (row, label) cells.
    cells = Sample(
        values=sample.log_scores.reshape(-1, 1),
        labels=sample.labels.ravel(),
        weights=sample.weights.repeat(num_labels),
    )
    pooled = logistic_regression(features.reshape(-1, num_features), cells)
    # From here on, labels are the batch axis. With a column of ones for the intercept, `design` is
    # `[L, N, D + 1]` and `coefficients` `[L, D + 1]`. The copy makes each label's matrix contiguous.
    design = np.concatenate([features, np.ones((*sample.labels.shape, 1))], 2).transpose(1, 0, 2).copy()
    penalty = np.array([_SLOPE_PENALTY] * num_features + [_INTERCEPT_PENALTY])
    coefficients = np.tile(np.append(pooled.slopes, pooled.intercept), (num_labels, 1))

    for _ in range(100):
        probs = special.expit((design @ coefficients[..., None])[..., 0])  # `[L, N]`, as are the next two.
        residuals = sample.weights * (probs - sample.labels.T)
        variances = sample.weights * probs * (1 - probs)
        # For a label's design X, gradient = `residuals @ X` and Hessian = `X.T @ diag(variances) @ X`.
        gradient = (residuals[:, None] @ design)[:, 0]  # `[L, D + 1]`
        hessian = (design * variances[..., None]).transpose(0, 2, 1) @ design  # `[L, D + 1, D + 1]`
        # The Newton steps on the penalised loss, as columns: `[L, D + 1, 1]`.
        steps = np.linalg.solve(
            hessian + np.diag(2 * penalty),
            (gradient + 2 * penalty * (coefficients - coefficients.mean(0)))[..., None],
        )
        odds_change = np.abs(design @ steps).mean((1, 2))
        # Damp the step, so that a label's log-odds move by at most 1 on average.
        coefficients -= steps[..., 0] / np.maximum(odds_change, 1)[:, None]
        if odds_change.max() < 1e-3:
            break
    return {"slopes": coefficients[:, :-1].T, "intercepts": coefficients[:, -1]}


def fit_platt(sample: Sample) -> Parameters:
    sample = sample.subsampled(_MAX_VALUES)
    return _shrunk_fits(sample.log_scores[..., None], sample)


def platt(parameters: Parameters, odds: Array) -> Array:
    return parameters["slopes"] * odds + parameters["intercepts"][None]


def fit_beta(sample: Sample) -> Parameters:
    """Fits beta calibration for each label: a logistic regression on log(p) and -log(1 - p)."""
    sample = sample.subsampled(_MAX_VALUES)
    log_odds = sample.log_scores
    log_p, log_not_p = -softplus(-log_odds), -softplus(log_odds)
    return _shrunk_fits(np.stack([log_p, -log_not_p], axis=2), sample)


def beta(parameters: Parameters, odds: Array) -> Array:
    """Applies each label's `a * log(p) - b * log(1 - p) + intercept` to `[N, L]` log-odds."""
    a, b = parameters["slopes"][:, None]  # Each is `[1, L]`.
    return b * softplus(odds) - a * softplus(-odds) + parameters["intercepts"][None]
