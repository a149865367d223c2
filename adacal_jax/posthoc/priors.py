"""Label shift: estimating new class priors from unlabelled rows, and correcting probabilities for them."""

from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike
from scipy import optimize, special

from adacal_jax.errors import UserError
from adacal_jax.metrics.offline.histograms import compare_shares
from adacal_jax.posthoc.calibrator import Calibrator
from adacal_jax.posthoc.reference import (
    Reference,
    effective_rows,
    max_sample_rows,
    positive_or_top_prob,
    sample_indices,
)
from adacal_jax.posthoc.segments import Segments
from adacal_jax.predictions.checked import checked_weights, per_row

_MIN_MIXTURE_PSI = 0.02  # A smaller population stability index is ignored, even if it is significant.


class NewPriors(NamedTuple):
    """`[L, K]` estimated priors, and `[L]` p-values of likelihood-ratio tests that they are unchanged."""

    priors: np.ndarray
    p_values: np.ndarray


def _maximum_likelihood_priors(
    probs: np.ndarray, old_priors: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, float]:
    """Returns the maximum-likelihood class priors, and their mean log-likelihood gain over `old_priors`.

    `probs` is `[N, K]`, and the row `weights` sum to 1. With `ratios = new_priors / old_priors`, a row's
    likelihood is `probs @ ratios`. L-BFGS minimises `sum(new_priors) - mean(log(likelihood))`. The first term
    is the Lagrange term of the constraint that the priors sum to 1, whose multiplier is exactly 1.
    EM (Saerens et al., 2002) finds the same priors, but more slowly.
    """
    # The optimiser works on `scaled_ratios = ratios / scale`, so that rare classes converge as fast as common
    # ones. For a confident model, the curvature in a ratio is about its old prior, and this makes it 1.
    scale = old_priors**-0.5

    def loss_and_gradient(scaled_ratios: np.ndarray) -> tuple[float, np.ndarray]:
        ratios = scaled_ratios * scale
        likelihoods = np.maximum(probs @ ratios, 1e-300)
        gradient = old_priors - (weights / likelihoods) @ probs
        # `old_priors @ ratios` is `sum(new_priors)`.
        return old_priors @ ratios - weights @ np.log(likelihoods), gradient * scale

    # Start from ratios of 1, which give the old priors, and keep every ratio at 1e-6 or more.
    start, lower_bounds = 1 / scale, 1e-6 / scale
    fit = optimize.minimize(
        loss_and_gradient,
        start,
        jac=True,
        bounds=optimize.Bounds(lower_bounds, np.inf),
        options={"ftol": 1e-12, "gtol": 1e-7},
    )
    ratios = fit.x * scale
    new_priors = ratios * old_priors
    start_loss, _ = loss_and_gradient(start)
    return new_priors / new_priors.sum(), max(start_loss - fit.fun, 0.0)


def new_priors(
    reference: Reference,
    probs: np.ndarray,
    weights: np.ndarray | None = None,
    groups: np.ndarray | None = None,
) -> NewPriors:
    """Estimates the class priors of `[N, L, K]` calibrated probabilities. L is 1 unless they are multi-label.

    The estimate is shrunk towards the reference's priors (James-Stein), so that it costs little where nothing
    has changed. It also returns the p-values of a likelihood-ratio test that the priors are unchanged.
    """
    subset = sample_indices(len(probs), max_sample_rows(width=probs[0].size))
    probs = probs[subset]
    weights = None if weights is None else weights[subset]
    groups = None if groups is None else groups[subset]
    # The new rows and the reference's are both noisy. Variances add, and so do inverse sample sizes.
    sample_size = 1 / (1 / effective_rows(len(probs), weights, groups) + 1 / reference.rows)
    row_shares = np.full(len(probs), 1 / len(probs)) if weights is None else weights / weights.sum()
    degrees_of_freedom = probs.shape[-1] - 1
    estimates, p_values = [], []
    for label, old_priors in enumerate(np.array(reference.priors)):
        priors, log_likelihood_gain = _maximum_likelihood_priors(
            probs[:, label].astype(np.float64), old_priors, row_shares
        )
        chi_squared = 2 * sample_size * log_likelihood_gain  # The likelihood-ratio statistic.
        shrinkage = degrees_of_freedom / max(chi_squared, degrees_of_freedom)  # 1 keeps the old priors.
        estimates.append(old_priors + (priors - old_priors) * (1 - shrinkage))
        p_values.append(special.chdtrc(degrees_of_freedom, chi_squared))
    return NewPriors(priors=np.array(estimates), p_values=np.array(p_values))


def contradicts_label_shift(
    reference: Reference,
    scores: np.ndarray,
    priors: np.ndarray,
    weights: np.ndarray | None,
    rows: float,
    level: float,
) -> bool:
    """Whether the new scores differ from those that a change of class priors alone would give.

    Args:
      reference: holds each class's distribution of scores.
      scores: `[N, L]`, the new rows' probability of the positive class, or else their confidence. L is 1
        unless they are multi-label.
      priors: their estimated class priors, `[L, K]`.
      weights: their sample weights, `[N]`.
      rows: their effective number.
      level: the significance level, for the L tests together.
    """
    for label, new_scores in enumerate(scores.T):
        histogram = reference.scores[label]  # Its bin edges are reused for the new scores.
        # The share of each bin, if the classes' `[K, bins]` old histograms are mixed by the new priors.
        expected = priors[label] @ np.array(reference.scores_by_class[label])
        observed = histogram.shares_of(histogram.bins(new_scores), weights)  # Each bin's weighted share.
        # Each distribution comes with its effective sample size.
        change = compare_shares(expected, reference.rows, observed, rows)
        # `size` is the population stability index. Dividing the level is a Bonferroni correction.
        if change.size >= _MIN_MIXTURE_PSI and change.p_value <= level / len(priors):
            return True
    return False


def checked_priors(
    reference: Reference,
    probs: np.ndarray,
    positive: int,
    weights: np.ndarray | None,
    groups: np.ndarray | None,
) -> np.ndarray:
    """Estimates the class priors of new rows, and raises `UserError` if they contradict label shift.

    Label shift means that the classes' shares may have changed since the fit, but not each class's
    distribution of scores. `reference` summarises the rows of the fit, and `positive` is the positive class.

    `probs` is `[N, L, K]`: rows, labels (1 unless multi-label) and classes. The result is `[L, K]`.
    """
    priors = new_priors(reference, probs, weights, groups).priors
    sample_size = effective_rows(len(probs), weights, groups)
    if contradicts_label_shift(
        reference, positive_or_top_prob(probs, positive), priors, weights, sample_size, level=0.001
    ):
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
    groups: ArrayLike | None = None,
) -> np.ndarray:
    """Estimates the class shares of unlabelled rows.

    It assumes label shift: the classes may have become more or less common, but each class's scores are
    distributed as before. It raises if the scores refute that.

    Args:
      calibrator: a fitted calibrator.
      new_probs: the model's uncalibrated predictions for the new rows, as `Calibrator.predict` takes them.
      segments: the new rows' segments, as for `Calibrator.predict`.
      weights: sample weights, `[N]`.
      groups: `[N]` group IDs, for rows that are not independent. A group counts as one row of evidence.

    Returns:
      `[K]` class shares, in the order of `class_names`. For multi-label scores, each label's rate.
    """
    if calibrator.reference is None:
        raise UserError("This calibrator is from an older release, and lacks its class priors. Fit it again.")
    # The calibrated probabilities as `[rows, labels, classes]`. There is one label, unless it is multi-label.
    probs = calibrator.distributions(np.asarray(calibrator.predict(new_probs, segments)))
    if not len(probs):
        raise UserError("There are no rows to estimate the priors from.")
    row_weights = None if weights is None else checked_weights(weights, len(probs))
    row_groups = None if groups is None else per_row(groups, "groups", len(probs))
    # Estimate the `[labels, classes]` priors. This raises if the scores refute label shift.
    priors = checked_priors(calibrator.reference, probs, calibrator.positive, row_weights, row_groups)
    # Each label of a multi-label calibrator has two classes: absent and present.
    return priors[:, 1] if calibrator.multilabel else priors[0]
