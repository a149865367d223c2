"""Calibration of the positive class's probability. Top-label ECE reads backwards when positives are rare."""

from typing import Any

import jax
import numpy as np
from scipy import optimize, special

from adacal_jax import metrics, posthoc
from adacal_jax.files import plain
from adacal_jax.metrics.bins import Z95, wilson_interval
from adacal_jax.reporting.figures import draws_for
from adacal_jax.reporting.predictions import Rows

_LARGEST_LOG_ODDS = 1e4


def positive_rows(rows: Rows, from_logits: bool, positive: int) -> Rows:
    """The positive class's log-odds, and whether each row is positive."""
    if from_logits:
        odds = (rows.values[:, positive] - rows.values[:, 1 - positive]).clip(
            -_LARGEST_LOG_ODDS, _LARGEST_LOG_ODDS
        )
    else:
        odds = np.asarray(posthoc.as_log_odds(rows.values[:, positive], from_logits=False))
    return Rows(odds, (rows.labels == positive).astype(np.int32))


def _estimate(value: float, error: float) -> dict[str, float]:
    return {"value": value, "low": value - Z95 * error, "high": value + Z95 * error, "error": error}


def _intercept(odds: np.ndarray, outcomes: np.ndarray) -> dict[str, float]:
    """Calibration in the large: the shift of log-odds that brings the mean score to the observed rate."""
    reach = np.abs(odds).max() + 40
    shift = optimize.brentq(lambda b: special.expit(odds + b).mean() - outcomes.mean(), -reach, reach)
    fitted = special.expit(odds + shift)
    return _estimate(shift, max((fitted * (1 - fitted)).sum(), 1e-300) ** -0.5)


def _slope(odds: np.ndarray, outcomes: np.ndarray) -> dict[str, float] | None:
    fit = posthoc.fit_platt(odds, outcomes, from_logits=True)
    if not fit.converged:
        return None
    fitted = special.expit(float(fit.slope) * odds + float(fit.intercept))
    weights = fitted * (1 - fitted)
    information = (weights * (odds - np.average(odds, weights=weights)) ** 2).sum()
    return _estimate(float(fit.slope), information**-0.5) | {"joint_intercept": float(fit.intercept)}


def binary_figures(rows: Rows, num_bins: int) -> dict[str, Any]:
    """Figures for log-odds and outcomes. One that cannot be computed is None."""
    odds, outcomes = rows.values.astype(np.float64), rows.labels
    scores, count, positives = special.expit(odds), len(outcomes), int(outcomes.sum())
    options: dict[str, Any] = {
        "metric": "equal_mass_ece",
        "num_bins": num_bins,
        "num_draws": draws_for(count),
        "top_label": True,
    }
    floor_key, interval_key = jax.random.split(jax.random.key(0))
    low, high = map(float, wilson_interval(np.float32(positives), np.float32(count)))  # type: ignore[arg-type]
    mean, both = scores.mean(), 0 < positives < count
    ratio = {"value": mean * count / positives, "low": mean / high, "high": mean / low} if positives else None
    return plain(
        {
            "count": count,
            "positives": positives,
            "accuracy": np.mean((odds > 0) == outcomes),
            "observed_rate": {"value": positives / count, "low": low, "high": high},
            "mean_prediction": mean,
            "predicted_over_observed": ratio,
            "slope": _slope(odds, outcomes) if both else None,
            "intercept": _intercept(odds, outcomes) if both else None,
            "equal_mass_ece": metrics.bootstrap_interval(interval_key, scores, outcomes, **options),
            "noise_floor": metrics.noise_floor(floor_key, scores, outcomes, **options),
            "nll": np.logaddexp(0, np.where(outcomes, -odds, odds)).mean(),
            "squared_error": np.square(scores - outcomes).mean(),
        }
    )
