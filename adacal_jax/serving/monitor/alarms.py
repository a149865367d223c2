"""The tests behind the alarms. An alarm needs a change that is both significant and large enough to matter.

Every test allows for sampling noise in the reference rows too, which does not average out over the periods.
Each function splits its `level` among its tests (Bonferroni).

Probabilities are `[N, L, K]`: rows, labels and classes. L is 1 unless they are multi-label, and then K is 2.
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
from adacal_jax.posthoc.reference import positive_or_top_prob, sample_indices
from adacal_jax.serving.monitor.performance import scored_class_is_true
from adacal_jax.serving.monitor.reading import Baseline
from adacal_jax.serving.rows import NewRows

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


def _test_names(calibrator: Calibrator, what: str) -> list[str]:
    return [f"{what} of {name!r}" for name in calibrator.class_names] if calibrator.multilabel else [what]


def _change(reference: Histogram, new_bins: np.ndarray, rows: NewRows) -> Change:
    """Compares the reference's histogram with the new rows, given the bin of each."""
    new_shares = reference.shares_of(new_bins, rows.weights)
    return compare_shares(np.array(reference.shares), reference.rows, new_shares, rows.effective_sample_size)


def drift(
    rows: NewRows, calibrator: Calibrator, baseline: Baseline, shift: NewPriors, level: float
) -> tuple[list[Drift], list[Drift]]:
    """Tests the new rows for drift from the reference. `level` is the alpha of all the tests together.

    Returns:
      The tests of histograms: of the scores, the predicted classes and each input column. And the tests of
      the class priors that `shift` estimates: one, or if multi-label one for each label.
    """
    reference, scores = baseline.reference, positive_or_top_prob(rows.probs, calibrator.positive)
    changes = {  # By name, a PSI (population stability index) and its p-value.
        name: _change(histogram, histogram.bins(column), rows)
        for name, histogram, column in zip(
            _test_names(calibrator, "scores"), reference.scores, scores.T, strict=True
        )
    }
    if (class_histogram := reference.top_classes) is not None:  # Multi-class, so `probs` is `[N, 1, K]`.
        changes["predicted classes"] = _change(class_histogram, rows.probs[:, 0].argmax(1), rows)
    changes |= {
        f"input {name!r}": _change(feature.histogram, rows.inputs[name], rows)
        for name, feature in baseline.inputs.items()
        if feature.histogram
    }
    alpha = level / (len(changes) + len(shift.p_values))  # Of each test (Bonferroni).
    histogram_drifts = [
        Drift(name, psi, p_value, alarm=psi >= MIN_PSI and p_value <= alpha)
        for name, (psi, p_value) in changes.items()
    ]
    prior_drifts = []
    for name, old, new, p_value in zip(
        _test_names(calibrator, "class priors"), reference.priors, shift.priors, shift.p_values, strict=True
    ):
        total_variation = float(np.abs(new - old).sum() / 2)
        # With two classes, a large factor in either rate counts too, so that a rare class's change is seen.
        is_large = total_variation >= _MIN_PRIOR_CHANGE or (
            len(old) == 2 and np.abs(np.log(new / old)).max() >= math.log(_MIN_PRIOR_RATIO)
        )
        prior_drifts.append(
            Drift(name, total_variation, float(p_value), alarm=bool(is_large and p_value <= alpha))
        )
    return histogram_drifts, prior_drifts


def _one_sided_p(outcomes: Outcomes, residual_sum: float, inflation: float) -> float:
    """Returns the normal tail beyond a sum of residuals, whose standard error is widened by `inflation`."""
    return special.ndtr(-outcomes.standard_score(residual_sum) / inflation)


def _is_miscalibrated(outcomes: Outcomes, inflation: float, level: float) -> bool:
    """Whether some range of scores is too high or too low, both significantly and by enough to matter.

    This is Kuiper's test: the statistic is the largest |sum of (probability - outcome)| over adjacent bins.
    `inflation` multiplies the standard error, for noise in the reference rows. `level` is the alpha.
    """
    bin_residuals = outcomes.equal_mass_bins.sum(outcomes.weighted_residuals)  # From low scores to high.
    kuiper = float(np.ptp(np.append(0, bin_residuals.cumsum())))  # Max - min of a running sum from 0.
    rate = outcomes.mean(outcomes.probs)
    # The error per row must reach an absolute size, or a share of the rate of the rarer outcome.
    is_large = kuiper / outcomes.total_weight >= min(_MIN_ERROR, _MIN_RELATIVE_ERROR * min(rate, 1 - rate))
    # If calibrated, the running sum is Brownian, so P(range > z) is about 8 P(normal > z) (Feller 1951).
    return bool(is_large and 8 * _one_sided_p(outcomes, kuiper, inflation) <= level)


def _class_counts_differ(one_vs_rest: list[Outcomes], inflation: float, level: float) -> bool:
    """Whether the classes' observed counts differ from their summed probabilities, enough for an alarm.

    `one_vs_rest[k]` has every row's probability of class k, and whether that is its class. `inflation`
    multiplies the standard error, for noise in the reference rows. `level` is the alpha.
    """
    # For each class, |expected count - observed count|, as a residual is probability - outcome.
    count_errors = np.array([abs(one_class.weighted_residuals.sum()) for one_class in one_vs_rest])
    # The total variation distance is half the L1 distance of the shares. Every entry has the same rows.
    total_variation = count_errors.sum() / 2 / one_vs_rest[0].total_weight
    p_values = (_one_sided_p(one_vs_rest[k], error, inflation) for k, error in enumerate(count_errors))
    # The factor 2 makes each test two-sided, and the number of classes is Bonferroni's correction.
    return bool(total_variation >= _MIN_ERROR and 2 * len(one_vs_rest) * min(p_values) <= level)


def calibration(rows: NewRows, positive: int, reference_size: float, level: float) -> tuple[float, bool]:
    """Returns the ECE of labelled rows, and whether to raise a calibration alarm.

    It is raised if a score is miscalibrated or, with over two classes, if the classes' observed counts differ
    from their summed probabilities.

    `positive` is the positive class, and `reference_size` the effective size of the reference.
    """
    _, num_labels, num_classes = rows.probs.shape  # `[N, L, K]`, where L is 1 unless multi-label.
    # A large period is sampled. K probabilities sum to 1, so they count as K - 1 values towards the limit.
    rows = rows.take(sample_indices(len(rows), _MAX_TESTED_VALUES // (num_labels * (num_classes - 1))))
    assert rows.labels is not None
    # Rescales the weights to act as counts, and numbers the groups from 0, as `Outcomes` needs.
    clean = Rows(rows.probs, rows.labels, rows.weights, rows.groups).with_clean_weights()
    # The reference's noise adds to each variance, which goes from 1 / n to 1 / n + 1 / reference_size.
    inflation = math.sqrt(1 + rows.effective_sample_size / reference_size)

    def as_outcomes(probs: np.ndarray, hits: np.ndarray) -> Outcomes:
        return Outcomes(
            probs.astype(np.float64), hits, num_bins=15, weights=clean.weights, groups=clean.groups
        )

    # Bonferroni: one test for each label and, with over two classes, one for all the class counts.
    level /= (num_labels + 1) if num_classes > 2 else num_labels
    # Both are `[N, L]`. With two classes: the positive class's probability, and whether that class is true.
    # With more: the top class's probability, and whether that class is true.
    scores, occurred = positive_or_top_prob(rows.probs, positive), scored_class_is_true(rows, positive)
    eces, alarm = [], False
    for label in range(num_labels):
        outcomes = as_outcomes(scores[:, label], occurred[:, label])
        # As in a report: equal-mass bins for a binary score, and otherwise equal-width bins.
        bins = outcomes.equal_mass_bins if (num_labels, num_classes) == (1, 2) else outcomes.equal_width_bins
        eces.append(float(outcomes.bin_sums(bins).ece()))
        alarm |= _is_miscalibrated(outcomes, inflation, level)
    if num_classes > 2:
        class_probs, true_class = rows.probs[:, 0], rows.labels[:, 0]  # `[N, K]` and `[N]`, since L is 1.
        one_vs_rest = [as_outcomes(class_probs[:, k], true_class == k) for k in range(num_classes)]
        alarm |= _class_counts_differ(one_vs_rest, inflation, level)
    return float(np.mean(eces)), alarm
