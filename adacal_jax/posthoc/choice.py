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
from adacal_jax.posthoc.sample import FOLDS, Sample
from adacal_jax.posthoc.table import fit_each, maps_for

# By how many standard errors the best candidate must beat "identity", and any other simpler candidate.
_IDENTITY_MARGIN, _SIMPLER_MARGIN = 1.0, 0.5
# To replace "identity", it must also make the held-out labels this many nats more likely in total.
_MIN_LOG_RATIO = 2.5
_MAX_VALUES, _MAX_ROWS = 3_000_000, 300_000


class Choice(NamedTuple):
    method: str
    scores: dict[str, float]  # Each candidate's cross-validated NLL.


def _row_scores(logs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns `[3, N]` NLL, confidence and correctness. For binary scores, only the `[1, N]` NLL."""
    nll = losses(logs, labels)
    if logs.shape[1] == 1 or labels.ndim == 2:
        return nll[None].astype(np.float32)
    predicted = logs.argmax(1)
    lead = logs.max(1) - logs[np.arange(len(labels)), labels]
    return np.array([nll, np.exp(np.minimum(lead - nll, 0)), predicted == labels], np.float32)


class CrossValidation:
    """Selects a calibration method by cross-validation, on all folds or (nested) on all but one.

    Fits are cached by their held-out folds. With five folds, the overall selection and the five nested ones
    need only 15 fits per candidate.
    """

    def __init__(self, sample: Sample, folds: np.ndarray, names: Sequence[str]):
        part = Sample(sample.logs, sample.labels, sample.weights, sample.groups, {"": folds}).thinned(
            min(_MAX_VALUES, _MAX_ROWS * sample.logs.shape[1])
        )
        self._sample, self._folds, self._names = part, part.segments[""], names
        self._parts = [part.take(np.flatnonzero(self._folds == fold)) for fold in range(FOLDS)]
        self._scores: dict[frozenset[int], dict[int, np.ndarray]] = {}

    def _held_out(self, left_out: frozenset[int]) -> dict[int, np.ndarray]:
        """Fits without `left_out`. Returns `_row_scores` on each of those folds, `[candidates, 3, rows]`."""
        train = self._sample.take(np.flatnonzero(~np.isin(self._folds, list(left_out)))).condensed()
        fits, maps = fit_each(self._names, train), maps_for(train.is_multilabel)

        def scored(part: Sample) -> np.ndarray:
            outputs = (np.asarray(maps[name].apply(fit, part.logs)) for name, fit in fits.items())
            return np.stack([_row_scores(logs, part.labels) for logs in outputs])

        return {k: scored(self._parts[k]) for k in left_out if len(self._parts[k])}

    def _is_calibrated(self, scores: np.ndarray, rows: np.ndarray) -> bool:
        """Whether a candidate's held-out top-label ECE is within its noise floor."""
        held_out = Rows(
            scores[1],
            scores[2] == 1,
            self._sample.weights[rows],
            None if self._sample.groups is None else self._sample.groups[rows],
        ).normalised()
        outcomes = Outcomes(
            held_out.values.astype(np.float64), held_out.labels, 15, held_out.weights, held_out.groups
        )
        return NullDraws(outcomes, Resampler(len(outcomes), outcomes.groups)).floor("ece").p_value > 0.05

    def choose(self, without: int | None = None) -> Choice:
        """Selects the simplest candidate whose NLL is not worse than the best by more than sampling noise.

        Among several such multi-class candidates, it prefers one whose ECE is within its noise floor.

        Args:
          without: a fold to exclude from both fitting and scoring, or None to use all folds.

        Returns:
          The method and all candidates' NLLs. With under two non-empty folds, the simplest and no NLLs.
        """
        excluded = frozenset(() if without is None else (without,))
        folds = [k for k in range(FOLDS) if k != without and self._parts[k].total > 0]
        if len(folds) < 2:
            return Choice(self._names[0], {})
        missing = [left_out for fold in folds if (left_out := excluded | {fold}) not in self._scores]
        self._scores.update(
            zip(missing, in_parallel(self._held_out, missing, self._sample.logs.size), strict=True)
        )
        scores = np.concatenate([self._scores[excluded | {fold}][fold] for fold in folds], axis=-1)
        row_losses = scores[:, 0]
        rows = np.concatenate([np.flatnonzero(self._folds == fold) for fold in folds])
        weights = self._sample.weights[rows] / self._sample.weights[rows].sum()
        means = row_losses @ weights

        def within_noise(place: int) -> bool:
            excess = means[place] - means.min()
            terms = weights * (row_losses[place] - row_losses[means.argmin()] - excess)
            variance = independent_variance = terms @ terms
            if self._sample.groups is not None:
                variance = (np.bincount(self._sample.groups[rows], terms) ** 2).sum()
            if self._names[place] != "identity":
                return excess <= _SIMPLER_MARGIN * np.sqrt(variance)
            design_effect = max(1, variance / max(independent_variance, 1e-300))
            log_likelihood_ratio = excess * effective_size(weights) / design_effect
            return excess <= _IDENTITY_MARGIN * np.sqrt(variance) or log_likelihood_ratio < _MIN_LOG_RATIO

        tied = [place for place in range(len(self._names)) if within_noise(place)]
        if len(tied) > 1 and self._names[tied[0]] != "identity" and scores.shape[1] > 1:
            tied[0] = next((place for place in tied if self._is_calibrated(scores[place], rows)), tied[0])
        method = self._names[tied[0]]
        return Choice(method, dict(zip(self._names, means.tolist(), strict=True)))
