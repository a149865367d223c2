"""Choosing a calibrator by cross-validation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from adacal_jax._io.threads import in_parallel
from adacal_jax.metrics.log_space import losses
from adacal_jax.metrics.noise import effective_size
from adacal_jax.metrics.offline.outcomes import Outcomes
from adacal_jax.metrics.offline.resampling import NullDraws, Resampler
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.posthoc.evidence import FEW_EVENTS, design_effect, rarer_events
from adacal_jax.posthoc.sample import FOLDS, Sample
from adacal_jax.posthoc.table import MAPS, auto_fits, maps_for

# These are shrunk by their own evidence, so the choice among them needs no cross-validation.
_SHRUNK = ("identity", "temperature", "platt")
_PLATT_MARGIN = 1.0  # The nats by which Platt scaling must beat a temperature.
_STANDARD_ERRORS = 0.5  # A more flexible candidate must beat a simpler one by this many.
# It must also gain this much total held-out log-likelihood over the identity, or over any simpler binary map.
_NATS_OVER_IDENTITY, _NATS_OVER_BINARY = 5.0, 3.5
_MAX_VALUES, _MAX_ROWS = 3_000_000, 300_000


class Choice(NamedTuple):
    method: str
    scores: dict[str, float]  # Each candidate's cross-validated NLL.


def _row_scores(logs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns `[3, N]` NLL, confidence and correctness. For binary or multi-label scores, `[1, N]` NLL."""
    nll = losses(logs, labels)
    if logs.shape[1] == 1 or labels.ndim == 2:
        return nll[None].astype(np.float32)
    top_minus_true = logs.max(1) - logs[np.arange(len(labels)), labels]
    # The top probability, without another softmax: log(p_top) = log(p_true) + top_minus_true.
    confidence = np.exp(np.minimum(top_minus_true - nll, 0))
    return np.array([nll, confidence, logs.argmax(1) == labels], np.float32)


class CrossValidation:
    """Selects a calibration method by cross-validation, on all folds or (nested) on all but one.

    Fits are cached by their held-out folds. With five folds, the overall selection and the five nested ones
    need only 15 fits per candidate.
    """

    def __init__(self, sample: Sample, folds: np.ndarray, names: Sequence[str]):
        """Takes each row's fold, `[N]`, and the names of the candidate methods from the simplest up."""
        # The folds pose as a segment column, so that they are subsampled with the rows.
        with_folds = Sample(
            sample.logs, sample.labels, sample.weights, sample.groups, segments={"fold": folds}
        )
        self._sample = with_folds.thinned(most_values=min(_MAX_VALUES, _MAX_ROWS * sample.logs.shape[1]))
        self._folds = self._sample.segments["fold"]
        self._names = names
        self._fold_samples = [self._sample.take(np.flatnonzero(self._folds == fold)) for fold in range(FOLDS)]
        # The cache: by the set of folds left out of a fit, then by one of those folds, the scores on it.
        self._scores: dict[frozenset[int], dict[int, np.ndarray]] = {}

    def _held_out(self, left_out: frozenset[int]) -> dict[int, np.ndarray]:
        """Fits every candidate without the folds `left_out`, and scores it on each of them that has rows.

        Returns:
          By fold, `[candidates, 3 or 1, rows]`: the NLL and, if multi-class, the confidence and correctness.
        """
        train = self._sample.take(np.flatnonzero(~np.isin(self._folds, list(left_out)))).condensed()
        fits, maps = auto_fits(self._names, train), maps_for(train.is_multilabel)

        def scored(test: Sample) -> np.ndarray:
            outputs = (np.asarray(maps[name].apply(fit, test.logs)) for name, fit in fits.items())
            return np.stack([_row_scores(logs, test.labels) for logs in outputs])

        return {fold: scored(self._fold_samples[fold]) for fold in left_out if len(self._fold_samples[fold])}

    def _is_calibrated(self, scores: np.ndarray, rows: np.ndarray) -> bool:
        """Whether a candidate's top-label ECE is no higher than a calibrated model's would be by chance.

        Args:
          scores: its `[3, len(rows)]` held-out NLL, confidence and correctness.
          rows: indices into the sample.
        """
        _, confidence, correctness = scores
        held_out = Rows(
            values=confidence,
            labels=correctness == 1,
            weights=self._sample.weights[rows],
            groups=None if self._sample.groups is None else self._sample.groups[rows],
        ).normalised()
        outcomes = Outcomes(
            probs=held_out.values.astype(np.float64),
            hits=held_out.labels,
            num_bins=15,
            weights=held_out.weights,
            groups=held_out.groups,
        )
        # The p-value compares the ECE with those of outcomes simulated from the confidences themselves.
        return NullDraws(outcomes, Resampler(len(outcomes), outcomes.groups)).floor("ece").p_value > 0.05

    def _eligible(self, without: int | None) -> list[int]:
        """Returns the indices of the candidates that compete in the cross-validation.

        Of the three in `_SHRUNK` (identity, temperature and Platt), only one competes: that with the lowest
        training NLL on all the folds except `without`. All the more flexible candidates do.
        """
        if self._sample.is_multilabel:
            return list(range(len(self._names)))
        unmerged = self._sample.take(np.flatnonzero(self._folds != without))
        train = unmerged.condensed()  # For speed, near-equal binary scores are merged.
        fits = auto_fits([name for name in self._names if name in _SHRUNK], train)
        counts = train.effective / train.total * train.weights  # They sum to the effective sample size.
        total_nll = {
            name: counts @ losses(np.asarray(MAPS[name].apply(fit, train.logs)), train.labels)
            for name, fit in fits.items()
        }
        # Rounding makes a fit that was shrunk to nothing tie with the simpler method, which comes first.
        best_shrunk = min(
            total_nll, key=lambda name: round(total_nll[name], 6) + (_PLATT_MARGIN if name == "platt" else 0)
        )
        # A handful of positives can be separated by chance, which a flexible map would take for a pattern.
        if train.is_binary and rarer_events(unmerged) < FEW_EVENTS:
            return [self._names.index(best_shrunk)]
        return [index for index, name in enumerate(self._names) if name == best_shrunk or name not in _SHRUNK]

    def _within_noise(self, name: str, excess_nll: np.ndarray, weights: np.ndarray, rows: np.ndarray) -> bool:
        """Whether the candidate `name` trails the best by too little to be ruled out.

        Args:
          name: the candidate.
          excess_nll: its held-out NLL minus the best candidate's, on each of `rows`.
          weights: those rows' weights, which sum to 1.
          rows: indices into the sample.
        """
        groups = None if self._sample.groups is None else self._sample.groups[rows]
        mean_excess = excess_nll @ weights
        variance_inflation = design_effect(excess_nll, weights, groups)  # 1 for independent rows.
        standard_error = np.sqrt(variance_inflation) * np.linalg.norm(weights * (excess_nll - mean_excess))
        # In nats, summed over the equivalent number of independent rows.
        total_excess = mean_excess * effective_size(weights) / variance_inflation
        return (
            mean_excess <= _STANDARD_ERRORS * standard_error
            or (name == "identity" and total_excess < _NATS_OVER_IDENTITY)
            or (self._sample.is_binary and total_excess < _NATS_OVER_BINARY)
        )

    def choose(self, without: int | None = None) -> Choice:
        """Selects the simplest candidate whose NLL is not worse than the best by more than sampling noise.

        Among several such multi-class candidates, it prefers one whose ECE is within its noise floor.

        Args:
          without: a fold to exclude from both fitting and scoring, or None to use all folds.

        Returns:
          The method and all candidates' NLLs. With under two non-empty folds, the simplest and no NLLs.
        """
        excluded = frozenset(() if without is None else (without,))
        folds = [fold for fold in range(FOLDS) if fold != without and self._fold_samples[fold].total > 0]
        if len(folds) < 2:
            return Choice(method=self._names[0], scores={})
        # Each fold is scored by a fit that leaves out that fold and `without`. That set is the cache's key.
        uncached = [excluded | {fold} for fold in folds if excluded | {fold} not in self._scores]
        self._scores.update(
            zip(uncached, in_parallel(self._held_out, uncached, self._sample.logs.size), strict=True)
        )
        # Out of fold, `[candidates, 3 or 1, rows]`: the NLL and, if multi-class, confidence and correctness.
        scores = np.concatenate([self._scores[excluded | {fold}][fold] for fold in folds], axis=-1)
        rows = np.concatenate([np.flatnonzero(self._folds == fold) for fold in folds])  # In that order.
        weights = self._sample.weights[rows] / self._sample.weights[rows].sum()
        row_nll = scores[:, 0]
        mean_nll = row_nll @ weights

        eligible = self._eligible(without)  # Indices of candidates, from the simplest up.
        best = min(eligible, key=lambda index: mean_nll[index])
        tied = [
            index
            for index in eligible
            if self._within_noise(self._names[index], row_nll[index] - row_nll[best], weights, rows)
        ]
        chosen = tied[0]  # The simplest.
        is_multiclass = scores.shape[1] > 1
        if is_multiclass and len(tied) > 1 and self._names[chosen] != "identity":
            chosen = next((index for index in tied if self._is_calibrated(scores[index], rows)), chosen)
        return Choice(
            method=self._names[chosen], scores=dict(zip(self._names, mean_nll.tolist(), strict=True))
        )
