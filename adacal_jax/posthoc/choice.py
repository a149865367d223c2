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
# A more flexible candidate must beat a simpler one by this many standard errors. It must also make the
# held-out labels more likely, in total, by these nats: than the identity does, or any simpler binary map.
_MARGIN, _OVER_IDENTITY, _OVER_BINARY = 0.5, 5.0, 3.5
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
        fits, maps = auto_fits(self._names, train), maps_for(train.is_multilabel)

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

    def _eligible(self, without: int | None) -> list[int]:
        """Returns the places of the best shrunk candidate, and of all the others."""
        if self._sample.is_multilabel:
            return list(range(len(self._names)))
        whole = self._sample.take(np.flatnonzero(self._folds != without))
        rows = whole.condensed()
        fits = auto_fits([name for name in self._names if name in _SHRUNK], rows)
        totals = {
            name: rows.effective
            / rows.total
            * rows.weights
            @ losses(np.asarray(MAPS[name].apply(fit, rows.logs)), rows.labels)
            for name, fit in fits.items()
        }
        simplest = min(totals, key=lambda name: round(totals[name], 6) + _PLATT_MARGIN * (name == "platt"))
        # A handful of positives can be separated by chance, which a flexible map would take for a pattern.
        only_shrunk = rows.is_binary and rarer_events(whole) < FEW_EVENTS
        return [
            k
            for k, name in enumerate(self._names)
            if name == simplest or not (only_shrunk or name in _SHRUNK)
        ]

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
        means, eligible = row_losses @ weights, self._eligible(without)
        best = min(eligible, key=lambda place: means[place])

        def within_noise(place: int) -> bool:
            gains, groups = row_losses[place] - row_losses[best], self._sample.groups
            excess = gains @ weights
            inflation = design_effect(gains, weights, None if groups is None else groups[rows])
            error = np.sqrt(inflation) * np.linalg.norm(weights * (gains - excess))
            least = (
                _OVER_IDENTITY if self._names[place] == "identity" else _OVER_BINARY * self._sample.is_binary
            )
            return excess <= _MARGIN * error or excess * effective_size(weights) / inflation < least

        tied = [place for place in eligible if within_noise(place)]
        if len(tied) > 1 and self._names[tied[0]] != "identity" and scores.shape[1] > 1:
            tied[0] = next((place for place in tied if self._is_calibrated(scores[place], rows)), tied[0])
        return Choice(self._names[tied[0]], dict(zip(self._names, means.tolist(), strict=True)))
