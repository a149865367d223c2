"""Calibrators for two classes. They map log-odds `[N, 1]` to log-odds."""

from typing import NamedTuple

import numpy as np
from scipy import optimize

from adacal_jax.metrics.arguments import Array
from adacal_jax.metrics.inputs import EitherArray
from adacal_jax.metrics.log_space import probabilities, softplus
from adacal_jax.posthoc.sample import Sample

Parameters = dict[str, np.ndarray]


class Regression(NamedTuple):
    slopes: np.ndarray
    intercept: np.ndarray
    converged: bool


def logistic_loss(
    coefficients: EitherArray, design: EitherArray, targets: EitherArray, weights: EitherArray
) -> EitherArray:
    """The weighted NLL of a logistic regression with `[N, D]` features and `[N]` targets in [0, 1]."""
    odds = design @ coefficients
    return weights @ (softplus(odds) - targets * odds)


def newton_step(
    coefficients: EitherArray, design: EitherArray, targets: EitherArray, weights: EitherArray
) -> EitherArray:
    """Returns the `[D]` Newton step of `logistic_loss`, to subtract from the coefficients."""
    fitted = probabilities((design @ coefficients)[:, None])[:, 0]  # The sigmoid, `[N]`.
    hessian = design.T @ (design * (weights * fitted * (1 - fitted))[:, None])
    gradient = design.T @ (weights * (fitted - targets))
    # Solve `hessian @ step = gradient`. Least squares copes with the singular Hessian of a constant feature.
    return design.__array_namespace__().linalg.lstsq(hessian, gradient, rcond=1e-13)[0]


def classes_overlap(scores: EitherArray, positive: EitherArray, negative: EitherArray) -> EitherArray:
    """Returns whether no threshold separates the classes' scores, which a finite logistic fit requires."""
    xp = scores.__array_namespace__()

    def reaches(one: EitherArray, other: EitherArray) -> EitherArray:
        """Whether the highest score in the mask `one` is above the lowest in the mask `other`."""
        return xp.where(one, scores, -xp.inf).max() > xp.where(other, scores, xp.inf).min()

    return reaches(positive, negative) & reaches(negative, positive)


def _newton(design: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, bool]:
    """Newton's method with step halving. Returns the coefficients, and whether they converged."""
    coefficients = np.zeros(design.shape[1])
    loss = logistic_loss(coefficients, design, targets, weights)
    for _ in range(40):
        step = newton_step(coefficients, design, targets, weights)
        if np.abs(step).max() < 1e-6:
            return coefficients - step, loss > 1e-9  # A loss of 0 means separable classes.
        while (new_loss := logistic_loss(coefficients - step, design, targets, weights)) > loss + 1e-14:
            step /= 2
        coefficients, loss = coefficients - step, new_loss
    return coefficients, False


def logistic_regression(features: np.ndarray, sample: Sample, smooth: bool = False) -> Regression:
    """Fits a weighted logistic regression on `[N, D]` features by maximum likelihood.

    With `smooth`, or if there is no optimum, as with separable classes, it fits Platt's smoothed targets
    instead and sets `converged` to False.
    """
    weights = sample.weights / sample.total_weight
    mean = weights @ features
    std = np.sqrt(weights @ (features - mean) ** 2)
    std = np.where(std > 1e-9, std, np.inf)  # A constant feature gets a slope of 0.
    design = np.column_stack([(features - mean) / std, np.ones(len(sample))])  # The intercept is last.
    has_weight, is_positive = sample.weights > 0, sample.labels == 1
    converged = False
    # The features derive from the log-odds. If a threshold on those separates the classes, no optimum exists.
    if not smooth and classes_overlap(
        sample.log_scores[:, 0], has_weight & is_positive, has_weight & ~is_positive
    ):
        coefficients, converged = _newton(design, sample.labels, weights)
    if not converged:
        positives = sample.weights @ sample.labels
        # Platt's targets for P positives and Q negatives: (P + 1) / (P + 2) for 1, and 1 / (Q + 2) for 0.
        targets = np.where(
            is_positive, (positives + 1) / (positives + 2), 1 / (sample.total_weight - positives + 2)
        )
        coefficients, _ = _newton(design, targets, weights)
    slopes = coefficients[:-1] / std  # Undo the standardisation.
    return Regression(slopes, np.asarray(coefficients[-1] - slopes @ mean), converged)


def fit_shift(odds: np.ndarray, sample: Sample, prior: float = 0.0) -> float:
    """Finds the shift of `[N, 1]` log-odds for which `mean(sigmoid(odds + shift))` is the positive rate.

    That rate is `(positives + prior) / (total + 2 * prior)`. The `prior` pseudo-counts keep the shift finite
    if a class is absent.
    """
    # Both sides of the equation are multiplied by the total weight, so they count positives.
    target_count = (
        (sample.weights @ sample.labels + prior) * sample.total_weight / (sample.total_weight + 2 * prior)
    )
    bound = np.abs(odds).max() + 40  # A shift this large makes every probability 0 or 1.

    def surplus_positives(shift: float) -> float:
        probs = (1 + np.tanh((odds[:, 0] + shift) / 2)) / 2  # The sigmoid, in half the time of SciPy's.
        return sample.weights @ probs - target_count

    return optimize.brentq(surplus_positives, -bound, bound, maxiter=500)


def fit_platt(sample: Sample) -> Parameters:
    fit = logistic_regression(sample.log_scores, sample)  # The only feature is the log-odds.
    return {"slope": np.asarray(fit.slopes[0]), "intercept": fit.intercept}


def platt(parameters: Parameters, odds: Array) -> Array:
    return parameters["slope"] * odds + parameters["intercept"]


def fit_beta(sample: Sample) -> Parameters:
    """Fits beta calibration (Kull et al., 2017): a logistic regression on log p and -log(1 - p).

    A negative slope would make the map non-monotonic, so that feature is dropped and the rest is refitted.
    """
    # From the model's log-odds z: log(p) = -softplus(-z), and -log(1 - p) = softplus(z).
    features = np.hstack([-softplus(-sample.log_scores), softplus(sample.log_scores)])
    fit = logistic_regression(features, sample)
    while fit.slopes.min() < 0:
        features[:, fit.slopes.argmin()] *= 0  # A constant feature gets a slope of 0.
        fit = logistic_regression(features, sample)
    return {"slopes": fit.slopes, "intercept": fit.intercept}


def beta(parameters: Parameters, odds: Array) -> Array:
    """Applies beta calibration to log-odds: `a * log(p) - b * log(1 - p) + intercept`."""
    a, b = parameters["slopes"]
    return b * softplus(odds) - a * softplus(-odds) + parameters["intercept"]


def fit_quadratic(sample: Sample) -> Parameters:
    """Fits a logistic regression on the log-odds and their square. New log-odds are clipped to "range"."""
    fit = logistic_regression(np.hstack([sample.log_scores, sample.log_scores**2]), sample)
    return {
        "slopes": fit.slopes,
        "intercept": fit.intercept,
        "range": np.array([sample.log_scores.min(), sample.log_scores.max()]),
    }


def quadratic(parameters: Parameters, odds: Array) -> Array:
    """Applies the quadratic map. Inputs are clamped to the fitted range, beyond which it might reverse."""
    odds = odds.__array_namespace__().clip(odds, *parameters["range"])
    return parameters["intercept"] + odds * (parameters["slopes"][0] + parameters["slopes"][1] * odds)


def fit_isotonic(sample: Sample) -> Parameters:
    """Fits isotonic regression. Returns log-odds `knots` and their positive `rates`, kept off 0 and 1."""
    sample = sample.take(np.flatnonzero(sample.weights))
    # Pool the rows that have the same score. `odds` is sorted.
    odds, score_index = np.unique(sample.log_scores[:, 0], return_inverse=True)
    weights = np.bincount(score_index, sample.weights)
    observed_rates = np.bincount(score_index, sample.weights * sample.labels) / weights
    fit = optimize.isotonic_regression(observed_rates, weights=weights)
    # The fit is a staircase, and `blocks` holds the index at which each step starts, then `len(odds)`.
    # The first and last score of each step are enough to describe it.
    ends = np.unique([fit.blocks[:-1], fit.blocks[1:] - 1])
    margin = 0.5 / (sample.total_weight + 1)
    rates = fit.x[ends].clip(margin, 1 - margin)
    # One more knot, at the last rate, ensures that there are two to interpolate between.
    return {"knots": np.append(odds[ends], odds[-1] + 1), "rates": np.append(rates, rates[-1])}


def _fraction_between(odds: Array, left: Array, right: Array) -> Array:
    """Returns `(p - p_left) / (p_right - p_left)`, where each p is the sigmoid of those log-odds.

    Subtracting probabilities near 1 would lose their digits. So it uses these identities, whose common factor
    `p_left - 1` cancels:

        p       - p_left = (p_left - 1) * p       * expm1(left - odds)
        p_right - p_left = (p_left - 1) * p_right * expm1(left - right)
    """
    xp = odds.__array_namespace__()
    p_over_p_right = xp.exp(softplus(-right) - softplus(-odds))  # Since log(p) = -softplus(-odds).
    # The divisor is negative, as left < right. The minimum keeps it away from 0.
    return p_over_p_right * xp.expm1(left - odds) / xp.minimum(xp.expm1(left - right), -1e-30)


def isotonic(parameters: Parameters, odds: Array) -> Array:
    """Applies isotonic regression to log-odds, by linear interpolation of probabilities between the knots."""
    xp = odds.__array_namespace__()
    knots = xp.asarray(parameters["knots"])
    rates = xp.asarray(parameters["rates"])
    odds = xp.clip(odds, knots[0], knots[-1])
    upper = xp.clip(xp.searchsorted(knots, odds), 1, len(knots) - 1)  # The index of the knot on the right.
    fraction = _fraction_between(odds, left=xp.take(knots, upper - 1), right=xp.take(knots, upper))
    low, high = xp.take(rates, upper - 1), xp.take(rates, upper)
    rate = low + fraction * (high - low)
    return xp.log(rate) - xp.log1p(-rate)
