"""Calibration of the positive class's probability. Top-label ECE reads backwards when positives are rare."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from adacal_jax.metrics.log_space import softplus
from adacal_jax.metrics.noise import Z95
from adacal_jax.metrics.offline.outcomes import Outcomes
from adacal_jax.metrics.offline.resampling import Floor, NullDraws, Resampler
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.metrics.offline.summary import binned_intervals, rate_interval
from adacal_jax.metrics.scores import PROBABILITY_FLOOR
from adacal_jax.posthoc.binary import logistic_regression
from adacal_jax.posthoc.sample import Sample, finite_logs
from adacal_jax.tasks.task import Binary


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval."""

    value: float
    low: float
    high: float


@dataclasses.dataclass(frozen=True)
class Normal(Estimate):
    error: float

    @classmethod
    def of(cls, value: float, error: float) -> "Normal":
        return cls(value, value - Z95 * error, value + Z95 * error, error)


@dataclasses.dataclass(frozen=True)
class Slope(Normal):
    joint_intercept: float


@dataclasses.dataclass(frozen=True)
class BinaryMetrics:
    """One that cannot be computed is None."""

    count: int
    positives: int
    accuracy: float
    observed_rate: Estimate
    mean_prediction: float
    predicted_over_observed: Estimate | None
    rate_p_value: float
    slope: Slope | None
    intercept: Normal | None
    equal_mass_ece: Estimate
    noise_floor: Floor
    nll: float
    squared_error: float
    auroc: Normal | None
    average_precision: float | None


class PositiveClass(NamedTuple):
    """The metrics of the positive class, and the per-row terms that a paired comparison needs."""

    metrics: BinaryMetrics
    losses: dict[str, np.ndarray]
    auroc_terms: np.ndarray | None


def _errors(design: np.ndarray, odds: np.ndarray, outcomes: Outcomes) -> np.ndarray:
    """The standard errors of a logistic regression; with weights or groups, by the sandwich formula."""
    fitted = special.expit(odds)
    information = design.T @ (design * outcomes.weighted(fitted * (1 - fitted))[:, None])
    covariance = np.linalg.inv(information + 1e-300 * np.eye(len(information)))
    if outcomes.is_iid:
        return np.sqrt(np.diag(covariance))
    influence = design @ covariance * outcomes.weighted(fitted - outcomes.hits)[:, None]
    return np.array([np.linalg.norm(outcomes.by_unit(column)) for column in influence.T])


def _intercept(odds: np.ndarray, outcomes: Outcomes, sample: Sample) -> Normal:
    """Calibration in the large: the shift of log-odds that brings the mean score to the observed rate."""

    def excess(shift: float) -> float:
        return sample.weights @ (special.expit(sample.logs[:, 0] + shift) - sample.labels)

    reach = np.abs(odds).max() + 40
    shift = optimize.brentq(excess, -reach, reach, maxiter=500)
    return Normal.of(shift, _errors(np.ones((len(odds), 1)), odds + shift, outcomes)[0])


def _slope(odds: np.ndarray, outcomes: Outcomes, sample: Sample) -> Slope | None:
    fit = logistic_regression(sample.logs, sample)
    if not fit.converged or not odds.std() > 1e-9:
        return None
    slope, intercept = float(fit.slopes[0]), float(fit.intercept)
    design = np.column_stack([odds - odds.mean(), np.ones(len(odds))])
    found = Normal.of(slope, _errors(design, slope * odds + intercept, outcomes)[0])
    return Slope(**vars(found), joint_intercept=intercept)


def _rate_p_value(outcomes: Outcomes) -> float:
    """A binomial varies more than unequal probabilities of the same mean, so the plain test is cautious."""
    if not outcomes.is_iid:
        return float(special.erfc(outcomes.standard_score(outcomes.residuals.sum()) / math.sqrt(2)))
    hits = int(outcomes.hits.sum())
    count = len(outcomes)
    mean = outcomes.probs.mean()
    return float(min(1, 2 * special.bdtr(hits, count, mean), 2 * special.bdtr(count - hits, count, 1 - mean)))


def _ranking(odds: np.ndarray, outcomes: Outcomes) -> tuple[Normal, float, np.ndarray]:
    """AUROC with DeLong's error, average precision, and each row's term of that error."""
    curve, places = outcomes.curve(odds)
    area = float(curve.auroc())
    (hits, misses) = (np.asarray(x / x.sum()) for x in curve)
    as_hit = (1 - misses.cumsum() + misses / 2 - area) / curve.hits.sum()
    as_miss = (hits.cumsum() - hits / 2 - area) / curve.misses.sum()
    terms = outcomes.weighted(np.where(outcomes.hits, as_hit[places], as_miss[places]))
    found = Normal.of(area, float(np.linalg.norm(outcomes.by_unit(terms))))
    return (
        dataclasses.replace(found, low=max(found.low, 0), high=min(found.high, 1)),
        float(curve.average_precision()),
        terms,
    )


def positive_class_metrics(
    task: Binary, rows: Rows, from_logits: bool, outcomes: Outcomes, resampler: Resampler
) -> PositiveClass:
    """Computes the metrics of P(positive), given the task's `outcomes` for these rows."""
    exact, chances = task.log_odds(rows, from_logits), outcomes.probs
    odds = finite_logs(exact[:, None], True)[0][:, 0]
    nll = np.asarray(softplus(np.where(outcomes.hits, -exact, exact)))
    nll = nll if from_logits else np.where(np.isinf(nll), -math.log(PROBABILITY_FLOOR), nll)
    losses = {"nll": nll, "squared_error": (chances - outcomes.hits) ** 2}

    positives, mean = int(outcomes.hits.sum()), outcomes.mean(chances)
    rate = Estimate(outcomes.mean(outcomes.hits), *rate_interval(outcomes, resampler))
    slope = intercept = auroc = precision = terms = None
    if 0 < positives < len(rows):
        sample = Sample(
            odds[:, None], outcomes.hits.astype(np.intp), outcomes.weighted(np.ones(len(rows)))
        ).condensed()
        slope = _slope(odds, outcomes, sample)
        intercept = _intercept(odds, outcomes, sample)
        auroc, precision, terms = _ranking(odds, outcomes)
    bins = outcomes.equal_mass
    error = Estimate(
        float(outcomes.sums(bins).ece()), *binned_intervals(outcomes, bins, resampler, "ece")["ece"]
    )
    metrics = BinaryMetrics(
        count=len(rows),
        positives=positives,
        accuracy=outcomes.mean((exact > 0) == outcomes.hits),
        observed_rate=rate,
        mean_prediction=mean,
        predicted_over_observed=Estimate(mean / rate.value, mean / rate.high, mean / rate.low)
        if positives
        else None,
        rate_p_value=_rate_p_value(outcomes),
        slope=slope,
        intercept=intercept,
        equal_mass_ece=error,
        noise_floor=NullDraws(outcomes, resampler).floor("equal_mass_ece"),
        nll=outcomes.mean(nll),
        squared_error=outcomes.mean(losses["squared_error"]),
        auroc=auroc,
        average_precision=precision,
    )
    return PositiveClass(metrics, losses, terms)
