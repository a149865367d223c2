"""Label shift: estimating new class priors from unlabelled rows, and correcting probabilities for them."""

from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike
from scipy import optimize, special

from adacal_jax.errors import UserError
from adacal_jax.metrics.offline.histograms import compare_shares
from adacal_jax.posthoc.calibrator import Calibrator
from adacal_jax.posthoc.reference import Reference, effective_rows, most_rows, sampled_rows, tracked_scores
from adacal_jax.posthoc.segments import Segments
from adacal_jax.predictions.checked import checked_weights

_MIN_MIXTURE_PSI = 0.02


class NewPriors(NamedTuple):
    """`[L, K]` estimated priors, and `[L]` p-values of likelihood-ratio tests that they are unchanged."""

    priors: np.ndarray
    p_values: np.ndarray


def _most_likely(probs: np.ndarray, old: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Returns the maximum-likelihood priors, and the log-likelihood that they gain per row.

    This is the fixed point of the EM algorithm of Saerens et al. (2002), which L-BFGS reaches much sooner.
    The parameters are the ratios of new to old priors, scaled to similar curvature.
    """
    unit = old**-0.5

    def loss(scaled: np.ndarray) -> tuple[float, np.ndarray]:
        ratios = scaled * unit
        likelihoods = np.maximum(probs @ ratios, 1e-300)
        gradient = old - (weights / likelihoods) @ probs
        return old @ ratios - weights @ np.log(likelihoods), gradient * unit

    bounds = optimize.Bounds(1e-6 / unit, np.inf)
    fit = optimize.minimize(loss, 1 / unit, jac=True, bounds=bounds, options={"ftol": 1e-12, "gtol": 1e-7})
    priors = fit.x * unit * old
    return priors / priors.sum(), max(loss(1 / unit)[0] - fit.fun, 0.0)


def new_priors(
    reference: Reference,
    probs: np.ndarray,
    weights: np.ndarray | None = None,
    groups: np.ndarray | None = None,
) -> NewPriors:
    """Estimates the priors of `[N, L, K]` calibrated probabilities.

    The estimate is shrunk towards the reference's priors (James-Stein), so that it costs little where nothing
    has changed. The test allows for sampling noise in the reference rows too.
    """
    kept = sampled_rows(len(probs), most_rows(probs[0].size))
    probs, weights, groups = probs[kept], *(None if x is None else x[kept] for x in (weights, groups))
    rows = 1 / (1 / effective_rows(len(probs), weights, groups) + 1 / reference.rows)
    shares = np.full(len(probs), 1 / len(probs)) if weights is None else weights / weights.sum()
    estimates, p_values, freedom = [], [], probs.shape[-1] - 1
    for label, old in enumerate(np.array(reference.priors)):
        priors, gain = _most_likely(probs[:, label].astype(np.float64), old, shares)
        statistic = 2 * rows * gain
        estimates.append(old + (priors - old) * (1 - freedom / max(statistic, freedom)))
        p_values.append(special.chdtrc(freedom, statistic))
    return NewPriors(np.array(estimates), np.array(p_values))


def contradicts_label_shift(
    reference: Reference,
    scores: np.ndarray,
    priors: np.ndarray,
    weights: np.ndarray | None,
    rows: float,
    level: float,
) -> bool:
    """Whether `[N, L]` tracked scores are not a mixture of each class's reference scores, in these shares."""
    for label, column in enumerate(scores.T):
        histogram, mixture = (
            reference.scores[label],
            priors[label] @ np.array(reference.scores_by_class[label]),
        )
        change = compare_shares(
            mixture, reference.rows, histogram.shares_of(histogram.bins(column), weights), rows
        )
        if change.size >= _MIN_MIXTURE_PSI and change.p_value <= level / len(priors):
            return True
    return False


def checked_priors(
    reference: Reference, probs: np.ndarray, positive: int, weights: np.ndarray | None
) -> np.ndarray:
    """Returns the `[L, K]` new priors, and raises if the scores show that more than those changed."""
    priors, rows = new_priors(reference, probs, weights).priors, effective_rows(len(probs), weights, None)
    if contradicts_label_shift(reference, tracked_scores(probs, positive), priors, weights, rows, 0.001):
        raise UserError(
            "These scores are not the old classes in new shares, so the priors cannot be estimated. "
            "Were the rows selected by their score? If you know the rate, give --base_rate. Otherwise "
            "predict without adapting, or label some rows and fit again."
        )
    return priors


def reweighted(probs: np.ndarray, reference: Reference, priors: np.ndarray) -> np.ndarray:
    """Applies Bayes' rule for `[L, K]` new priors to `[N, L, K]` probabilities."""
    scaled = probs * (priors / reference.priors).astype(probs.dtype)
    return scaled / scaled.sum(-1, keepdims=True)


def estimate_priors(
    calibrator: Calibrator,
    new_probs: ArrayLike,
    segments: Segments | None = None,
    weights: ArrayLike | None = None,
) -> np.ndarray:
    """Estimates the class shares of unlabelled rows.

    It assumes label shift: the classes may have become more or less common, but each class's scores are
    distributed as before. It raises if the scores refute that.

    Args:
      calibrator: a fitted calibrator.
      new_probs: the model's uncalibrated predictions for the new rows, as `Calibrator.predict` takes them.
      segments: the new rows' segments, as for `Calibrator.predict`.
      weights: sample weights, `[N]`.

    Returns:
      `[K]` class shares, in the order of `class_names`. For multi-label scores, each label's rate.
    """
    if calibrator.reference is None:
        raise UserError("This calibrator is from an older release, and lacks its class priors. Fit it again.")
    probs = calibrator.distributions(np.asarray(calibrator.predict(new_probs, segments)))
    if not len(probs):
        raise UserError("There are no rows to estimate the priors from.")
    row_weights = None if weights is None else checked_weights(weights, len(probs))
    priors = checked_priors(calibrator.reference, probs, calibrator.positive, row_weights)
    return priors[:, 1] if calibrator.multilabel else priors[0]
