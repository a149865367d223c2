"""Corrections that grow with their evidence. These are the fits that `auto` chooses among."""

import math

import numpy as np

from adacal_jax.metrics.log_space import blocks, losses, probabilities
from adacal_jax.metrics.noise import effective_size
from adacal_jax.posthoc import binary, multiclass
from adacal_jax.posthoc.binary import Parameters
from adacal_jax.posthoc.sample import Sample

# The log-likelihood gain, in nats, below which a correction is nothing. Chance seldom gives as much.
_CHANCE_GAIN = 4.0
_CHANCE_USUAL_GAIN, _USUAL_IMBALANCE = 2.2, 0.25
_LEAST_SLOPE = 0.001  # It keeps the order of the rows, even if the scores say nothing.
_FEW_GROUPS = 3
FEW_EVENTS = 10


def design_effect(gains: np.ndarray, weights: np.ndarray, groups: np.ndarray | None) -> float:
    """Returns how many rows are worth one independent row, as evidence for their mean gain.

    A few groups cannot show how their rows depend on each other, so each then counts as little over one row.
    """
    if groups is None:
        return 1.0
    terms = weights * (gains - np.average(gains, weights=weights))
    observed = (np.bincount(groups, terms) ** 2).sum() / max(terms @ terms, 1e-300)
    count = effective_size(np.bincount(groups, weights))
    size = effective_size(weights) / count
    return max(observed, 1) + (size - 1) * min(1, _FEW_GROUPS / count)


def _trust(sample: Sample, before: np.ndarray, after: np.ndarray, chance: float = _CHANCE_GAIN) -> float:
    """Returns how much of the step from the logs `before` to `after` to take, from 0 to 1."""
    gains = losses(before, sample.labels) - losses(after, sample.labels)
    rows = sample.effective / design_effect(gains, sample.weights, sample.groups)
    evidence = rows * (sample.weights @ gains) / sample.total
    return 1 - (chance / evidence) ** 3 if evidence > chance else 0.0


def shrunk_temperature(sample: Sample) -> Parameters:
    """Fits a temperature, and shrinks its inverse towards 1."""
    inverse = 1 / float(multiclass.fit_temperature(sample)["temperature"])
    part = sample.thinned(1_000_000)
    trust = _trust(part, part.logs, inverse * part.logs, _CHANCE_GAIN * len(part) / len(sample))
    return {"temperature": np.asarray(1 / (1 + trust * (inverse - 1)))}


def shrunk_platt(sample: Sample) -> Parameters:
    """Fits Platt scaling with a positive slope, and shrinks it towards the identity.

    A few positives can show that the base rate is wrong, but not the slope, so each is weighed apart. Too
    much probability for the rarer class needs less evidence, since class weights and resampling cause it.
    """
    odds = sample.logs
    slope = max(binary.logistic_regression(odds, sample, smooth=True).slopes[0], _LEAST_SLOPE)
    shift, intercept = (binary.fit_shift(x, sample, prior=0.5) for x in (odds, slope * odds))
    is_usual = shift * (sample.weights @ sample.labels / sample.total - 0.5) > _USUAL_IMBALANCE
    shift_trust = _trust(sample, odds, odds + shift, _CHANCE_USUAL_GAIN if is_usual else _CHANCE_GAIN)
    slope = 1 + (slope - 1) * _trust(sample, odds + shift, slope * odds + intercept)
    intercept = binary.fit_shift(slope * odds, sample, prior=0.5)
    trust = max(shift_trust, _trust(sample, odds, slope * odds + intercept, _CHANCE_GAIN + 1))
    return {"slope": np.asarray(1 + trust * (slope - 1)), "intercept": np.asarray(trust * intercept)}


def rising_quadratic(sample: Sample) -> Parameters:
    """Fits quadratic scaling, and holds it level where it would fall."""
    fit = binary.fit_quadratic(sample)
    (linear, square), (low, high) = fit["slopes"], fit["range"]
    vertex = np.clip(-linear / (2 * square or 1e-300), low, high)
    return fit | {"range": np.array([low, vertex] if square < 0 else [vertex, high])}


def rarer_events(sample: Sample) -> float:
    """Returns the effective count of the rarer class of two, or of the errors among more classes."""
    if sample.is_multilabel:
        return min(sample.labels.sum(), (1 - sample.labels).sum())
    is_event = sample.labels == 1 if sample.is_binary else sample.logs.argmax(1) != sample.labels
    return min(
        effective_size(sample.weights[is_event]),
        effective_size(sample.weights[~is_event]) if sample.is_binary else math.inf,
    )


def absent_classes(sample: Sample) -> np.ndarray:
    """Returns the indices of the classes that no row of positive weight belongs to."""
    return np.flatnonzero(np.bincount(sample.labels, sample.weights, max(sample.logs.shape[1], 2)) == 0)


def filtered_classes(sample: Sample) -> np.ndarray:
    """Returns the absent classes that the temperature-scaled model expects too often for that to be
    chance.
    """
    if not len(absent := absent_classes(sample)):
        return absent
    temperature, _ = multiclass.best_temperature(sample)
    shares = sum(
        sample.weights[rows] @ probabilities(sample.logs[rows] / temperature) for rows in blocks(sample.logs)
    )
    expected = np.asarray(shares)[absent] / sample.total * effective_size(sample.weights)
    return absent[expected > math.log(100 * sample.logs.shape[1])]  # Poisson, at 1% over all classes.
