"""Choosing a calibrator by cross-validation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from adacal_jax.metrics.log_space import losses
from adacal_jax.metrics.noise import effective_size
from adacal_jax.posthoc.sample import FOLDS, Sample
from adacal_jax.posthoc.table import MAPS

# By how many standard errors the best candidate must beat "identity", and any other simpler candidate.
_IDENTITY_MARGIN, _SIMPLER_MARGIN = 1.0, 0.5
# To replace "identity", it must also make the held-out labels this many nats more likely in total.
_MIN_LOG_RATIO = 2.5
_MAX_VALUES = 3_000_000


class Choice(NamedTuple):
    method: str
    scores: dict[str, float]  # Each candidate's cross-validated NLL.


class CrossValidation:
    """Selects a calibration method by cross-validation, on all folds or (nested) on all but one.

    Fits are cached by their held-out folds. With five folds, the overall selection and the five nested ones
    need only 15 fits per candidate.
    """

    def __init__(self, sample: Sample, folds: np.ndarray, names: Sequence[str]):
        part = Sample(sample.logs, sample.labels, sample.weights, sample.groups, {"": folds}).thinned(
            _MAX_VALUES
        )
        self._sample, self._folds, self._names = part, part.segments[""], names
        self._parts = [part.take(np.flatnonzero(self._folds == fold)) for fold in range(FOLDS)]
        self._losses: dict[frozenset[int], dict[int, np.ndarray]] = {}

    def _held_out(self, fold: int, left_out: frozenset[int]) -> np.ndarray:
        """Returns `[candidates, rows]` losses on `fold`, from fits that exclude the folds in `left_out`."""
        if left_out not in self._losses:
            train = self._sample.take(np.flatnonzero(~np.isin(self._folds, list(left_out)))).condensed()
            fits = {name: MAPS[name].fit(train) for name in self._names}

            def scored(part: Sample) -> np.ndarray:
                outputs = (np.asarray(MAPS[name].apply(fit, part.logs)) for name, fit in fits.items())
                return np.stack([losses(logs, part.labels) for logs in outputs]).astype(np.float32)

            self._losses[left_out] = {k: scored(self._parts[k]) for k in left_out if len(self._parts[k])}
        return self._losses[left_out][fold]

    def choose(self, without: int | None = None) -> Choice:
        """Selects the simplest candidate whose NLL is not worse than the best by more than sampling noise.

        Args:
          without: a fold to exclude from both fitting and scoring, or None to use all folds.

        Returns:
          The method and all candidates' NLLs. With under two non-empty folds, the simplest and no NLLs.
        """
        excluded = frozenset(() if without is None else (without,))
        folds = [k for k in range(FOLDS) if k != without and self._parts[k].total > 0]
        if len(folds) < 2:
            return Choice(self._names[0], {})
        row_losses = np.hstack([self._held_out(fold, excluded | {fold}) for fold in folds])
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

        method = next(name for place, name in enumerate(self._names) if within_noise(place))
        return Choice(method, dict(zip(self._names, means.tolist(), strict=True)))
