"""Post-hoc calibration for a report. No row is scored by a choice or a fit that has seen it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from adacal_jax.metrics.log_space import as_logits
from adacal_jax.posthoc.binary import logistic_regression
from adacal_jax.posthoc.calibrator import Calibrator
from adacal_jax.posthoc.fitting import Fitter
from adacal_jax.posthoc.multiclass import best_temperature
from adacal_jax.posthoc.sample import FOLDS, finite_logs
from adacal_jax.predictions.predictions import Predictions

T = TypeVar("T")

FEWEST_ROWS = 50


@dataclasses.dataclass(frozen=True)
class Scaling:
    """A temperature or a Platt fit. Of several, the parameters are the medians."""

    parameters: dict[str, float]
    converged: bool


def can_be_fitted(predictions: Predictions) -> bool:
    test = predictions.test
    enough = len(test) >= FEWEST_ROWS and (test.groups is None or test.groups.max() + 1 >= FOLDS)
    return predictions.task.can_be_calibrated and (predictions.val is not None or enough)


class Fits:
    """Fits on the validation rows, or else for each fifth of the test rows on the other four."""

    def __init__(self, predictions: Predictions, method: str):
        self._predictions = predictions
        rows = predictions.test if predictions.val is None else predictions.val
        self._fitter = Fitter(predictions.task, rows, predictions.from_logits, method)
        self._left_out: Sequence[int | None] = range(FOLDS) if predictions.val is None else [None]
        self.fitted_on = "cross-fitted" if predictions.val is None else "validation"
        self._logs = self._fitter.sample.logs
        if predictions.val is not None:
            self._logs = finite_logs(predictions.test.values, predictions.from_logits, self._fitter.limits)[0]

    def _applied(
        self, fits: list[T], apply: Callable[[T, np.ndarray, np.ndarray], np.ndarray]
    ) -> Predictions:
        """The test rows as logits, each fit applied to the rows that it did not see."""
        logs = np.empty_like(self._logs)
        for fold, fit in zip(self._left_out, fits, strict=True):
            rows = np.arange(len(logs)) if fold is None else np.flatnonzero(self._fitter.folds == fold)
            logs[rows] = apply(fit, self._logs[rows], rows)
        given, logits = self._predictions, np.asarray(as_logits(logs))
        if given.from_logits and logs.shape[1] > 1:
            logits[np.isneginf(given.test.values)] = -np.inf
        return dataclasses.replace(given, test=given.test.with_values(logits), from_logits=True, val=None)

    def temperature(self) -> tuple[Scaling, Predictions]:
        fits = [best_temperature(self._fitter.condensed(fold)) for fold in self._left_out]
        median = float(np.median([temperature for temperature, _ in fits]))
        scaling = Scaling({"temperature": median}, all(converged for _, converged in fits))
        return scaling, self._applied(fits, lambda fit, logs, _: logs / fit[0])

    def platt(self) -> tuple[Scaling, Predictions]:
        fits = [logistic_regression(rows.logs, rows) for rows in map(self._fitter.condensed, self._left_out)]
        slope, intercept = np.median([(fit.slopes[0], fit.intercept) for fit in fits], axis=0).tolist()
        parameters = {
            "slope": slope,
            "intercept": intercept if self._predictions.task.positive else -intercept,
        }
        scaling = Scaling(parameters, all(fit.converged for fit in fits))
        return scaling, self._applied(fits, lambda fit, logs, _: fit.slopes[0] * logs + fit.intercept)

    def calibrator(self) -> tuple[Calibrator, Predictions | None]:
        """The calibrator to keep, fitted on all rows, and the test rows if it changes them."""
        given = self._predictions
        fits = [self._fitter.fit(fold) for fold in self._left_out]
        kept = self._fitter.fit() if given.val is None else fits[0]
        kept = dataclasses.replace(kept, columns=given.columns)
        if all(fit.method == "identity" and not fit.cuts for fit in fits):
            return kept, None
        numbers = {
            cut.column: np.asarray(cut.numbers(given.test.segments[cut.column])) for cut in self._fitter.cuts
        }

        def apply(fit: Calibrator, logs: np.ndarray, rows: np.ndarray) -> np.ndarray:
            return np.asarray(fit.mapped(logs, {name: column[rows] for name, column in numbers.items()}))

        return kept, self._applied(fits, apply)
