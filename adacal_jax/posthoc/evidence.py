"""The cautious fits of `method="auto"`, which shrink towards no change when the evidence is weak."""

import math

import numpy as np

from adacal_jax.metrics.log_space import losses, probabilities, row_slices
from adacal_jax.metrics.noise import effective_size
from adacal_jax.posthoc import binary, multiclass
from adacal_jax.posthoc.binary import Parameters
from adacal_jax.posthoc.sample import Sample

# The log-likelihood gain, in nats, below which a correction is nothing. Chance seldom gives as much.
_MIN_GAIN = 4.0
# The lower bar where the rarer class gets too much probability, and how clear that must be for it to apply.
_MIN_GAIN_IF_RESAMPLED, _RESAMPLED_THRESHOLD = 2.2, 0.25
_LEAST_SLOPE = 0.001  # It keeps the order of the rows, even if the scores say nothing.
_PSEUDO_ROWS = 0.5  # Of each class. They keep a fitted shift finite if a class is absent.
_FEW_GROUPS = 3
FEW_EVENTS = 10


def design_effect(gains: np.ndarray, weights: np.ndarray, groups: np.ndarray | None) -> float:
    """Returns the factor by which dependence within groups inflates the variance of the mean of `gains`.

    So this many rows are worth one independent row. All the arguments are `[N]`: each row's gain in
    log-likelihood from one model to another, its weight, and its group's index.
    """
    if groups is None:
        return 1.0
    residuals = weights * (gains - np.average(gains, weights=weights))
    # The cluster-robust variance, over the variance for independent rows.
    observed = (np.bincount(groups, residuals) ** 2).sum() / max(residuals @ residuals, 1e-300)
    num_groups = effective_size(np.bincount(groups, weights))
    rows_per_group = effective_size(weights) / num_groups
    # With few groups `observed` is unreliable, so add a share of the worst case: identical rows in a group
    # raise the factor by `rows_per_group - 1`. The share is 1 up to 3 groups, and 0.1 for 30.
    return max(observed, 1) + (rows_per_group - 1) * min(1, _FEW_GROUPS / num_groups)


def _fraction_to_keep(
    sample: Sample, before: np.ndarray, after: np.ndarray, min_gain: float = _MIN_GAIN
) -> float:
    """Returns how much, from 0 to 1, to keep of a change in the predictions from `before` to `after`.

    It is `1 - (min_gain / gain) ** 3`, where `gain` is the total improvement in log-likelihood. So a gain of
    up to `min_gain` nats is put down to chance and keeps nothing, and twice that gain keeps 7/8.
    `before` and `after` are `[N, 1]` log-odds or `[N, K]` logits.
    """
    gains = losses(before, sample.labels) - losses(after, sample.labels)
    independent_rows = sample.effective_sample_size / design_effect(gains, sample.weights, sample.groups)
    total_gain = independent_rows * (sample.weights @ gains) / sample.weights.sum()  # Rows times mean gain.
    return 1 - (min_gain / total_gain) ** 3 if total_gain > min_gain else 0.0


def shrunk_temperature(sample: Sample) -> Parameters:
    """Fits a temperature, and shrinks its inverse towards 1 unless it clearly improves the likelihood."""
    inverse = 1 / float(multiclass.fit_temperature(sample)["temperature"])
    subset = sample.subsampled(most_values=1_000_000)
    # For speed, the gain in log-likelihood is summed over a subset, so its threshold is scaled down to match.
    kept = _fraction_to_keep(
        subset,
        before=subset.log_scores,
        after=inverse * subset.log_scores,
        min_gain=_MIN_GAIN * len(subset) / len(sample),
    )
    return {"temperature": np.asarray(1 / (1 + kept * (inverse - 1)))}


def _fraction_of_shift_to_keep(sample: Sample, shift: float) -> float:
    """Returns the fraction, from 0 to 1, to keep of a `shift` that is added to the sample's log-odds.

    It grows with the shift's gain in log-likelihood. A model trained on rebalanced classes overpredicts the
    rarer class, so a shift that clearly lowers that class's probability is plausible, and needs less gain.
    """
    positive_rate = sample.weights @ sample.labels / sample.total_weight
    drop_of_rarer_class = -shift if positive_rate < 0.5 else shift  # In log-odds.
    # The drop times the imbalance: the rarer the class, the smaller the drop that counts as clear.
    seems_resampled = drop_of_rarer_class * abs(positive_rate - 0.5) > _RESAMPLED_THRESHOLD
    return _fraction_to_keep(
        sample,
        before=sample.log_scores,
        after=sample.log_scores + shift,
        min_gain=_MIN_GAIN_IF_RESAMPLED if seems_resampled else _MIN_GAIN,
    )


def _shrunk_slope(odds: np.ndarray, sample: Sample, shift: float) -> float:
    """Fits Platt's slope, and shrinks it towards 1 unless it clearly beats adding `shift` to the log-odds."""
    # `smooth` fits Platt's soft targets, which keep the slope finite even if the classes are separable.
    slope = max(binary.logistic_regression(odds, sample, smooth=True).slopes[0], _LEAST_SLOPE)
    intercept = binary.fit_shift(slope * odds, sample, prior=_PSEUDO_ROWS)
    return 1 + (slope - 1) * _fraction_to_keep(sample, before=odds + shift, after=slope * odds + intercept)


def shrunk_platt(sample: Sample) -> Parameters:
    """Fits Platt scaling with a positive slope, and shrinks it towards the identity.

    A few positives can show that the base rate is wrong, but not the slope. So the slope is first shrunk
    towards 1 by its own evidence, and then the whole map is shrunk towards the identity.
    """
    odds = sample.log_scores  # `[N, 1]` log-odds.
    # `fit_shift` finds the best intercept for a fixed slope. `prior` adds pseudo-counts of each class.
    shift_alone = binary.fit_shift(odds, sample, prior=_PSEUDO_ROWS)
    slope = _shrunk_slope(odds, sample, shift_alone)
    intercept = binary.fit_shift(slope * odds, sample, prior=_PSEUDO_ROWS)

    # Two parameters gain more log-likelihood by chance than one, so they must gain a nat more.
    kept_for_both = _fraction_to_keep(
        sample, before=odds, after=slope * odds + intercept, min_gain=_MIN_GAIN + 1
    )
    # Either test can show miscalibration, so take the stronger. 0 gives the identity, and 1 the whole map.
    kept = max(_fraction_of_shift_to_keep(sample, shift_alone), kept_for_both)
    return {"slope": np.asarray(1 + kept * (slope - 1)), "intercept": np.asarray(kept * intercept)}


def rising_quadratic(sample: Sample) -> Parameters:
    """Fits a parabola to the log-odds, and makes it monotonic so that a higher score never maps lower.

    `binary.quadratic` clips its input to "range", so it is enough to cut that range at the vertex.
    """
    fit = binary.fit_quadratic(sample)
    (linear, square), (low, high) = fit["slopes"], fit["range"]
    vertex = np.clip(-linear / (2 * square or 1e-300), low, high)  # `or` avoids a division by 0.
    # A parabola rises before its vertex if it opens downwards, and after it otherwise.
    return fit | {"range": np.array([low, vertex] if square < 0 else [vertex, high])}


def rare_outcome_count(sample: Sample) -> float:
    """Returns the effective number of minority-class rows or, if multi-class, of misclassified rows."""
    if sample.is_multilabel:  # The cells of all labels are pooled.
        return min(sample.labels.sum(), (1 - sample.labels).sum())
    if sample.is_binary:
        return min(
            effective_size(sample.weights[sample.labels == 1]),
            effective_size(sample.weights[sample.labels != 1]),
        )
    return effective_size(sample.weights[sample.log_scores.argmax(1) != sample.labels])


def absent_classes(sample: Sample) -> np.ndarray:
    """Returns the indices of the classes that no row of positive weight belongs to."""
    return np.flatnonzero(
        np.bincount(sample.labels, sample.weights, minlength=max(sample.log_scores.shape[1], 2)) == 0
    )


def filtered_out_classes(sample: Sample) -> np.ndarray:
    """Returns the classes that have no row, although the model expects too many for that to be chance."""
    if not len(absent := absent_classes(sample)):
        return absent
    temperature, _converged = multiclass.best_temperature(sample)
    # Each class's expected total weight under the temperature-scaled model, summed in blocks of rows.
    class_mass = sum(
        sample.weights[rows] @ probabilities(sample.log_scores[rows] / temperature)
        for rows in row_slices(sample.log_scores)
    )
    expected_rows = np.asarray(class_mass)[absent] / sample.total_weight * effective_size(sample.weights)
    # A Poisson count is 0 with probability exp(-expected_rows). Require that to be under 1% / K.
    return absent[expected_rows > math.log(100 * sample.log_scores.shape[1])]
