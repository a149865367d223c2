"""The tests behind the alarms. An alarm needs a change that is both significant and large enough to matter.

Every test allows for sampling noise in the reference rows too, which does not average out over the periods.
Each function splits its `level` among its tests (Bonferroni).
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from adacal_jax.metrics.offline.histograms import Change, Histogram, compare_shares
from adacal_jax.metrics.offline.outcomes import Outcomes
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.posthoc import Calibrator
from adacal_jax.posthoc.priors import NewPriors
from adacal_jax.posthoc.reference import sampled_rows, tracked_scores
from adacal_jax.serving.monitor.performance import events
from adacal_jax.serving.monitor.reading import Baseline
from adacal_jax.serving.monitor.rows import NewRows

MIN_PSI = 0.1
_MIN_PRIOR_CHANGE, _MIN_PRIOR_RATIO = 0.05, 1.5  # The share of rows that change class, or a rate's factor.
_MIN_ERROR, _MIN_RELATIVE_ERROR = 0.02, 0.25  # Of calibration: absolute, or relative to the rarer outcome.
_MAX_TESTED_VALUES = 2_000_000


class Drift(NamedTuple):
    """The change in one distribution. `size` is its PSI, or for the priors their total variation."""

    name: str
    size: float
    p_value: float
    alarm: bool


def _subjects(calibrator: Calibrator, what: str) -> list[str]:
    return [f"{what} of {name!r}" for name in calibrator.class_names] if calibrator.multilabel else [what]


def _change(histogram: Histogram, bins: np.ndarray, rows: NewRows) -> Change:
    new_shares = histogram.shares_of(bins, rows.weights)
    return compare_shares(np.array(histogram.shares), histogram.rows, new_shares, rows.effective)


def drift(
    rows: NewRows, calibrator: Calibrator, baseline: Baseline, priors: NewPriors, level: float
) -> list[Drift]:
    """Tests the scores, the predicted classes, the input columns and the class priors."""
    reference, scores = baseline.reference, tracked_scores(rows.probs, calibrator.positive)
    changes = {
        name: _change(histogram, histogram.bins(column), rows)
        for name, histogram, column in zip(
            _subjects(calibrator, "scores"), reference.scores, scores.T, strict=True
        )
    }
    if reference.top_classes is not None:
        changes["predicted classes"] = _change(reference.top_classes, rows.probs[:, 0].argmax(1), rows)
    changes |= {
        f"input {name!r}": _change(x.histogram, rows.inputs[name], rows)
        for name, x in baseline.inputs.items()
        if x.histogram
    }
    level /= len(changes) + len(priors.priors)
    found = [Drift(name, *x, x.size >= MIN_PSI and x.p_value <= level) for name, x in changes.items()]
    for name, old, new, p_value in zip(
        _subjects(calibrator, "class priors"), reference.priors, *priors, strict=True
    ):
        moved = float(np.abs(new - old).sum() / 2)
        is_large = moved >= _MIN_PRIOR_CHANGE or (
            len(old) == 2 and np.abs(np.log(new / old)).max() >= math.log(_MIN_PRIOR_RATIO)
        )
        found.append(Drift(name, moved, float(p_value), bool(is_large and p_value <= level)))
    return found


class CalibrationTest(NamedTuple):
    ece: float
    miscalibrated: bool


def calibration(rows: NewRows, positive: int, reference_rows: float, level: float) -> CalibrationTest:
    """Tests labelled rows: each score by Kuiper's statistic and, with many classes, each class's total."""
    rows = rows.take(sampled_rows(len(rows), _MAX_TESTED_VALUES // rows.probs[0, :, 1:].size))
    assert rows.labels is not None
    sampling = Rows(rows.probs, rows.labels, rows.weights, rows.groups).normalised()
    inflation, (_, num_labels, num_classes) = math.sqrt(1 + rows.effective / reference_rows), rows.probs.shape

    def outcomes(probs: np.ndarray, hits: np.ndarray) -> Outcomes:
        return Outcomes(probs.astype(np.float64), hits, 15, sampling.weights, sampling.groups)

    def tail(tested: Outcomes, distance: float) -> float:
        return special.ndtr(-tested.standard_score(distance) / inflation)

    level /= num_labels + (num_classes > 2)
    errors, alarm = [], False
    for scores, hits in zip(tracked_scores(rows.probs, positive).T, events(rows, positive).T, strict=True):
        tested = outcomes(scores, hits)
        residuals = tested.equal_mass.sum(tested.residuals)
        # As in a report: equal-mass bins for a binary score, and equal-width bins for a confidence.
        shown = residuals if num_classes == 2 else tested.equal_width.sum(tested.residuals)
        errors.append(np.abs(shown).sum() / tested.total)
        distance, rate = float(np.ptp(np.append(0, residuals.cumsum()))), tested.mean(tested.probs)
        is_large = distance / tested.total >= min(_MIN_ERROR, _MIN_RELATIVE_ERROR * min(rate, 1 - rate))
        alarm |= bool(is_large and 8 * tail(tested, distance) <= level)  # The range of a Brownian motion.
    if num_classes > 2:
        classes = [outcomes(rows.probs[:, 0, k], rows.labels[:, 0] == k) for k in range(num_classes)]
        excess = np.array([abs(x.residuals.sum()) for x in classes])
        if excess.sum() / 2 / classes[0].total >= _MIN_ERROR:
            alarm |= bool(2 * num_classes * min(map(tail, classes, excess)) <= level)
    return CalibrationTest(float(np.mean(errors)), alarm)
