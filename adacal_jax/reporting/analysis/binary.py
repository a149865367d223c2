"""Calibration of the positive class's probability.

Top-label ECE misleads when positives are rare: overpredicting them shows up as underconfidence.
"""

import dataclasses
import math

import numpy as np
from scipy import special

from adacal_jax.metrics.log_space import binary_nll
from adacal_jax.metrics.noise import Z95, NoiseFloor
from adacal_jax.metrics.offline.outcomes import Outcomes
from adacal_jax.metrics.offline.resampling import NullDraws, Resampler
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.metrics.offline.summary import binned_intervals, rate_interval
from adacal_jax.posthoc.binary import fit_shift, logistic_regression
from adacal_jax.posthoc.sample import Sample, finite_log_scores
from adacal_jax.predictions.tasks import Binary


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A value with its 95% confidence interval."""

    value: float
    low: float
    high: float


@dataclasses.dataclass(frozen=True)
class NormalEstimate(Estimate):
    """An estimate with a normal-approximation interval. `error` is its standard error."""

    error: float

    @classmethod
    def from_standard_error(cls, value: float, error: float) -> "NormalEstimate":
        return cls(value, value - Z95 * error, value + Z95 * error, error)


@dataclasses.dataclass(frozen=True)
class Slope(NormalEstimate):
    """The calibration slope, with the intercept of the same logistic regression."""

    joint_intercept: float


@dataclasses.dataclass(frozen=True)
class BinaryMetrics:
    """The metrics of the positive class. A metric that cannot be computed is None."""

    count: int
    positives: int
    accuracy: float
    observed_rate: Estimate
    mean_prediction: float
    predicted_over_observed: Estimate | None
    rate_p_value: float
    slope: Slope | None
    intercept: NormalEstimate | None
    equal_mass_ece: Estimate
    noise_floor: NoiseFloor
    nll: float
    squared_error: float
    auroc: NormalEstimate | None
    average_precision: float | None


def _sandwich_variances(influences: np.ndarray, fitted: np.ndarray, outcomes: Outcomes) -> np.ndarray:
    """Returns the cluster-robust (sandwich) variances of a logistic regression's `[P]` coefficients.

    `influences`, `[P, N]`, say how far each row's residual moves each coefficient, and `fitted` are the `[N]`
    fitted probabilities. Without groups, each row is its own cluster.
    """
    residuals = outcomes.weighted(fitted - outcomes.hits)  # `hits` are the 0/1 labels.
    from_residuals = np.array(
        [(outcomes.sum_by_group(influence * residuals) ** 2).sum() for influence in influences]
    )
    if outcomes.groups is None:
        return from_residuals
    # With a few large groups, that can be far too small by chance. So its lower limit is a model-based one:
    # each residual has the variance p (1 - p), and a group's rows have the estimated intraclass correlation.
    residual_stds = outcomes.weighted(np.sqrt(fitted * (1 - fitted)))
    model_based = [outcomes.correlated_variance(influence * residual_stds) for influence in influences]
    return np.maximum(from_residuals, model_based)


def _standard_errors(design: np.ndarray, log_odds: np.ndarray, outcomes: Outcomes) -> np.ndarray:
    """Returns the standard errors of a logistic regression's `[P]` coefficients.

    `design` is its `[N, P]` design matrix, and `log_odds` its `[N]` fitted values. Independent, unweighted
    rows use the inverse Fisher information. With weights or groups, it is the cluster-robust (sandwich)
    estimator, widened for small samples.
    """
    fitted = special.expit(log_odds)
    # The inverse Fisher information, with a tiny ridge in case it is 0.
    information = (design.T * outcomes.weighted(fitted * (1 - fitted))) @ design
    covariance = np.linalg.inv(information + 1e-300 * np.eye(len(information)))
    if outcomes.is_iid:  # No weights and no groups.
        return np.sqrt(np.diag(covariance))
    variances = _sandwich_variances(influences=(design @ covariance).T, fitted=fitted, outcomes=outcomes)

    # Callers build normal intervals, but a small sample needs Student's t. So the errors are widened by the
    # ratio of the two quantiles. Taking them at 0.99, and not a 95% interval's 0.975, errs on the wide side.
    degrees_of_freedom = max(outcomes.effective_sample_size - 2, 1)  # There are at most 2 coefficients.
    t_quantile, normal_quantile = special.stdtrit(degrees_of_freedom, 0.99), special.ndtri(0.99)
    return np.sqrt(variances) * t_quantile / normal_quantile


def _intercept(log_odds: np.ndarray, outcomes: Outcomes, merged: Sample) -> NormalEstimate:
    """Fits calibration-in-the-large: the log-odds shift that makes the mean score the observed rate.

    For speed it is fitted on `merged`: the log-odds and labels, with near-equal rows merged. The standard
    error needs the original `[N]` rows: `log_odds`, and the labels, weights and groups in `outcomes`.
    """
    shift = fit_shift(merged.log_scores, merged)
    (error,) = _standard_errors(np.ones((len(log_odds), 1)), log_odds + shift, outcomes)
    return NormalEstimate.from_standard_error(shift, error)


def _slope(log_odds: np.ndarray, outcomes: Outcomes, merged: Sample) -> Slope | None:
    """Fits the calibration slope: that of a logistic regression of the outcomes on the `[N]` log-odds.

    For speed it is fitted on `merged`: the log-odds and labels, with near-equal rows merged. Returns None if
    the fit fails or the scores are constant.
    """
    fit = logistic_regression(merged.log_scores, merged)
    scores_vary = log_odds.std() > 1e-9
    if not (fit.converged and scores_vary):
        return None
    slope, intercept = float(fit.slopes[0]), float(fit.intercept)
    # Centring the log-odds does not change the slope's standard error.
    design = np.stack([log_odds - log_odds.mean(), np.ones(len(log_odds))]).T  # Column-major is faster.
    slope_error, _ = _standard_errors(design, slope * log_odds + intercept, outcomes)
    return Slope(**vars(NormalEstimate.from_standard_error(slope, slope_error)), joint_intercept=intercept)


def _rate_p_value(outcomes: Outcomes) -> float:
    """Tests whether the mean prediction matches the observed rate, and returns the two-sided p-value.

    Independent, unweighted rows get a binomial test. It is conservative, because a binomial has more variance
    than a sum of Bernoulli variables with unequal probabilities of the same mean.
    """
    if not outcomes.is_iid:  # A z-test: under calibration, sum(probability - label) has mean 0.
        z_score = outcomes.standard_score(outcomes.weighted_residuals.sum())
        return float(special.erfc(z_score / math.sqrt(2)))  # Both normal tails.
    count, positives = len(outcomes), int(outcomes.hits.sum())  # A hit is a positive row.
    mean = outcomes.probs.mean()
    # `bdtr(k, n, p)` is the binomial CDF. At least this many positives means at most this many negatives.
    lower_tail = special.bdtr(positives, count, mean)
    upper_tail = special.bdtr(count - positives, count, 1 - mean)
    return float(min(1, 2 * lower_tail, 2 * upper_tail))


def _ranking(log_odds: np.ndarray, outcomes: Outcomes) -> tuple[NormalEstimate, float, np.ndarray]:
    """Measures how well the `[N]` log-odds rank the positives (hits) above the negatives (misses).

    Returns:
      AUROC with DeLong's standard error, the average precision, and `[N]` terms: each row's contribution to
      AUROC's sampling error.
    """
    # The weighted counts at each distinct score, from the highest down, and each row's index into them.
    counts, score_index = outcomes.counts_by_threshold(log_odds)
    # DeLong's method: a row's term is its influence on AUROC.
    if_positive, if_negative = counts.auroc_influences()
    terms = outcomes.weighted(np.where(outcomes.hits, if_positive[score_index], if_negative[score_index]))
    # The variance is the sum of the squared terms. A group's rows are not independent, so they form one term.
    auroc = NormalEstimate.from_standard_error(
        float(counts.auroc()), error=float(np.linalg.norm(outcomes.sum_by_group(terms)))
    )
    return (
        dataclasses.replace(auroc, low=max(auroc.low, 0), high=min(auroc.high, 1)),
        float(counts.average_precision()),
        terms,
    )


def positive_class_metrics(
    task: Binary, rows: Rows, from_logits: bool, outcomes: Outcomes, resampler: Resampler
) -> tuple[BinaryMetrics, dict[str, np.ndarray], np.ndarray | None]:
    """Computes the metrics of P(positive).

    In `outcomes`, `probs` is each row's P(positive), and `hits` is whether the row is positive.

    Returns:
      The metrics, and two things for a paired comparison of models: each loss's `[N]` values, and each row's
      contribution to AUROC's sampling error (None if only one class occurs).
    """
    exact_log_odds, probs = task.log_odds(rows, from_logits), outcomes.probs
    # A probability of 0 or 1 has infinite log-odds. The fits need finite ones, as `[N, 1]`.
    finite_log_odds, _ = finite_log_scores(exact_log_odds[:, None], from_logits=True)
    losses = {
        # `from_logits` only tells it whether to cap the loss, as it does if the input was probabilities.
        "nll": binary_nll(exact_log_odds, outcomes.hits, from_logits),
        "squared_error": (probs - outcomes.hits) ** 2,
    }

    positives, mean = int(outcomes.hits.sum()), outcomes.mean(probs)
    rate = Estimate(outcomes.mean(outcomes.hits), *rate_interval(outcomes, resampler))
    slope = intercept = auroc = average_precision = auroc_terms = None
    if 0 < positives < len(rows):  # These metrics need both classes.
        merged = Sample(
            values=finite_log_odds, labels=outcomes.hits.astype(np.intp), weights=outcomes.row_weights
        ).condensed()  # In a large sample, near-equal rows are merged, for faster fits.
        slope = _slope(finite_log_odds[:, 0], outcomes, merged)
        intercept = _intercept(finite_log_odds[:, 0], outcomes, merged)
        auroc, average_precision, auroc_terms = _ranking(finite_log_odds[:, 0], outcomes)
    ece_low, ece_high = binned_intervals(outcomes, outcomes.equal_mass_bins, resampler, "ece")["ece"]
    metrics = BinaryMetrics(
        count=len(rows),
        positives=positives,
        accuracy=outcomes.mean((exact_log_odds > 0) == outcomes.hits),
        observed_rate=rate,
        mean_prediction=mean,
        predicted_over_observed=Estimate(mean / rate.value, low=mean / rate.high, high=mean / rate.low)
        if positives
        else None,
        rate_p_value=_rate_p_value(outcomes),
        slope=slope,
        intercept=intercept,
        equal_mass_ece=Estimate(
            float(outcomes.bin_sums(outcomes.equal_mass_bins).ece()), low=ece_low, high=ece_high
        ),
        # The ECE that a perfectly calibrated model would show by chance, from simulated labels.
        noise_floor=NullDraws(outcomes, resampler).noise_floor("equal_mass_ece"),
        nll=outcomes.mean(losses["nll"]),
        squared_error=outcomes.mean(losses["squared_error"]),
        auroc=auroc,
        average_precision=average_precision,
    )
    return metrics, losses, auroc_terms
