"""Choosing a calibrator by cross-validation."""

from collections.abc import Sequence

import numpy as np

from adacal_jax._io.threads import in_parallel
from adacal_jax.metrics.log_space import losses
from adacal_jax.metrics.noise import effective_size
from adacal_jax.metrics.offline.outcomes import Outcomes
from adacal_jax.metrics.offline.resampling import NullDraws, Resampler
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.posthoc.binary import Parameters
from adacal_jax.posthoc.evidence import FEW_EVENTS, design_effect, rare_outcome_count
from adacal_jax.posthoc.sample import Sample
from adacal_jax.posthoc.table import MAPS, fit_cautiously, maps_for

# Their fits are shrunk towards the identity by their own evidence, so training NLL can compare them.
_SIMPLE_METHODS = ("identity", "temperature", "platt")
_PLATT_PENALTY = 1.0  # The nats by which Platt scaling must beat a temperature.
_STANDARD_ERRORS = 0.5  # A more flexible candidate must beat a simpler one by this many.
# It must also gain this much total held-out log-likelihood over the identity, or over any simpler binary map.
_MIN_GAIN_OVER_IDENTITY, _MIN_BINARY_GAIN = 5.0, 3.5
_MAX_VALUES, _MAX_ROWS = 3_000_000, 300_000


def _row_scores(logs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns `[3, N]` NLL, confidence and correctness. For binary or multi-label scores, `[1, N]` NLL."""
    nll = losses(logs, labels)
    if logs.shape[1] == 1 or labels.ndim == 2:
        return nll[None].astype(np.float32)
    top_minus_true = logs.max(1) - logs[np.arange(len(labels)), labels]
    # The top probability, without another softmax: log(p_top) = log(p_true) + top_minus_true.
    confidence = np.exp(np.minimum(top_minus_true - nll, 0))
    return np.array([nll, confidence, logs.argmax(1) == labels], np.float32)


def _is_calibrated(scores: np.ndarray, sample: Sample) -> bool:
    """Whether a candidate's top-label ECE is no higher than a calibrated model's would be by chance.

    `scores` is its `[3, N]` held-out NLL, confidence and correctness on the rows of `sample`.
    """
    _, confidence, correctness = scores
    # Drop the rows of weight 0, and rescale the other weights to act as counts.
    rows = Rows(
        values=confidence, labels=correctness == 1, weights=sample.weights, groups=sample.groups
    ).with_clean_weights()
    outcomes = Outcomes(
        probs=rows.values.astype(np.float64),
        hits=rows.labels,
        num_bins=15,
        weights=rows.weights,
        groups=rows.groups,
    )
    # Null hypothesis: each row is correct with the probability of its confidence. Simulate the ECE under it.
    return NullDraws(outcomes, Resampler(len(outcomes), outcomes.groups)).noise_floor("ece").p_value > 0.05


def _within_noise(name: str, excess_nll: np.ndarray, sample: Sample) -> bool:
    """Whether the calibration method `name` counts as tied with the method of lowest held-out NLL.

    `excess_nll` is its NLL minus the best method's, on each row of `sample`. It is a tie if the mean excess
    is small next to its standard error. For the identity, and for any method on binary scores, it is also a
    tie if the total excess is only a few nats: too little to justify a more complex calibrator.
    """
    weights = sample.weights / sample.total_weight
    mean_excess = excess_nll @ weights
    variance_inflation = design_effect(excess_nll, weights, sample.groups)  # 1 for independent rows.
    standard_error = np.sqrt(variance_inflation) * np.linalg.norm(weights * (excess_nll - mean_excess))
    # Summed over the equivalent number of independent rows.
    total_excess_nats = mean_excess * effective_size(weights) / variance_inflation
    return (
        mean_excess <= _STANDARD_ERRORS * standard_error
        or (name == "identity" and total_excess_nats < _MIN_GAIN_OVER_IDENTITY)
        or (sample.is_binary and total_excess_nats < _MIN_BINARY_GAIN)
    )


class CrossValidation:
    """Selects a calibration method by cross-validation, on all folds or (nested) on all but one.

    Fits are cached by their held-out folds. With five folds, the overall selection and the five nested ones
    need only 15 fits per candidate.
    """

    def __init__(self, sample: Sample, folds: np.ndarray, names: Sequence[str]):
        """Takes each row's fold, `[N]`, and the names of the candidate methods from the simplest up."""
        # The folds pose as a segment column, so that they are subsampled with the rows.
        with_folds = Sample(
            sample.log_scores, sample.labels, sample.weights, sample.groups, segments={"fold": folds}
        )
        # For speed, keep at most `_MAX_ROWS` rows, and at most `_MAX_VALUES` entries (rows times columns).
        self._sample = with_folds.subsampled(min(_MAX_VALUES, _MAX_ROWS * sample.log_scores.shape[1]))
        self._folds = self._sample.segments["fold"]
        self._names = names
        # Each method's parameters, by the folds left out: {test fold, outer fold or None if not nested}.
        self._fits: dict[frozenset[int | None], dict[str, Parameters]] = {}

    def _held_out_scores(self, fold: int, without: int | None) -> np.ndarray:
        """Scores every candidate on `fold`, after fitting it on the folds other than that and `without`.

        Returns:
          `[candidates, scores, rows]`. The scores are NLL and, if multi-class, confidence and correctness.
        """
        left_out = frozenset({fold, without})
        if left_out not in self._fits:
            train = self._sample.take(np.flatnonzero((self._folds != fold) & (self._folds != without)))
            # For speed, `condensed` merges near-equal binary scores into weighted rows.
            self._fits[left_out] = fit_cautiously(self._names, train.condensed())
        test = self._sample.take(np.flatnonzero(self._folds == fold))
        methods = maps_for(test.is_multilabel)  # The calibration methods, by name.
        calibrated = (
            methods[name].apply(parameters, test.log_scores)
            for name, parameters in self._fits[left_out].items()
        )
        return np.stack([_row_scores(np.asarray(logits), test.labels) for logits in calibrated])

    def _eligible(self, without: int | None) -> Sequence[str]:
        """Returns the methods that cross-validation may choose, from the simplest up.

        They are the best simple method (identity, temperature or Platt), and all the more flexible methods.
        The best simple method has the lowest training NLL on all the folds except `without`.
        """
        if self._sample.is_multilabel:  # Its Platt scaling is not simple: it has parameters for every label.
            return self._names
        unmerged = self._sample.take(np.flatnonzero(self._folds != without))
        train = unmerged.condensed()  # For speed, near-equal binary scores are merged.
        fitted = fit_cautiously([name for name in self._names if name in _SIMPLE_METHODS], train)
        # Rescale the weights to sum to the effective sample size, so that `total_nll` is in nats of evidence.
        weights = train.effective_sample_size / train.total_weight * train.weights
        total_nll = {
            name: weights @ losses(np.asarray(MAPS[name].apply(parameters, train.log_scores)), train.labels)
            for name, parameters in fitted.items()
        }
        # Platt scaling pays for its extra parameter. Rounding lets the simplest method win a near-exact tie.
        best_simple = min(
            total_nll, key=lambda name: round(total_nll[name], 6) + (_PLATT_PENALTY if name == "platt" else 0)
        )
        # A handful of positives can be separated by chance, which a flexible map would take for a pattern.
        if train.is_binary and rare_outcome_count(unmerged) < FEW_EVENTS:
            return [best_simple]
        return [name for name in self._names if name == best_simple or name not in _SIMPLE_METHODS]

    def choose(self, without: int | None = None) -> tuple[str, dict[str, float]]:
        """Selects the simplest candidate whose NLL is not worse than the best by more than sampling noise.

        Among several such multi-class candidates, it prefers one whose ECE is within its noise floor.

        Args:
          without: a fold to exclude from both fitting and scoring, or None to use all folds.

        Returns:
          The method and all candidates' NLLs. With under two non-empty folds, the simplest and no NLLs.
        """
        folds = sorted(set(self._folds[self._sample.weights > 0].tolist()) - {without})
        if len(folds) < 2:
            return self._names[0], {}
        by_fold = in_parallel(
            lambda fold: self._held_out_scores(fold, without), folds, self._sample.log_scores.size
        )
        # `[candidates, scores, rows]`. Score 0 is the NLL. Multi-class rows add confidence and correctness.
        scores = np.concatenate(by_fold, axis=-1)
        # The rows that were scored, in the same order.
        held_out = self._sample.take(np.concatenate([np.flatnonzero(self._folds == fold) for fold in folds]))
        weights = held_out.weights / held_out.total_weight
        mean_nll = dict(zip(self._names, (scores[:, 0] @ weights).tolist(), strict=True))
        scores_of = dict(zip(self._names, scores, strict=True))

        eligible = self._eligible(without)
        best = min(eligible, key=lambda name: mean_nll[name])
        tied = [
            name
            for name in eligible
            if _within_noise(name, excess_nll=scores_of[name][0] - scores_of[best][0], sample=held_out)
        ]
        chosen = tied[0]  # The simplest.
        # If the identity is among the tied, nothing clearly improves the NLL, so the model is left alone.
        if held_out.is_multiclass and len(tied) > 1 and chosen != "identity":
            chosen = next((name for name in tied if _is_calibrated(scores_of[name], held_out)), chosen)
        return chosen, mean_nll
