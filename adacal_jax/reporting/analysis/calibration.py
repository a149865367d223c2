"""Post-hoc calibration for a report. Every row is scored by a calibrator chosen and fitted without it."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from adacal_jax._io.cells import key
from adacal_jax._io.threads import in_parallel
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
    """A temperature or Platt fit. When cross-fitted, the parameters are the medians over the folds."""

    parameters: dict[str, float]
    converged: bool


def can_be_fitted(predictions: Predictions) -> bool:
    """Returns whether the task allows calibration, with validation data or enough rows to cross-fit."""
    test = predictions.test
    enough = len(test) >= FEWEST_ROWS and (test.groups is None or test.groups.max() + 1 >= FOLDS)
    return predictions.task.can_be_calibrated and (predictions.val is not None or enough)


class Fits:
    """Fits calibrators on the validation rows or, without any, by five-fold cross-fitting on test rows."""

    def __init__(self, predictions: Predictions, method: str, calibrate_by: Sequence[str] = ()):
        self._predictions = predictions
        rows = predictions.test if predictions.val is None else predictions.val
        wanted = set(map(key, calibrate_by))
        rows = dataclasses.replace(
            rows, segments={x: y for x, y in rows.segments.items() if key(x) in wanted}
        )
        self._fitter = Fitter(predictions.task, rows, predictions.from_logits, method)
        self.rows, self.warning = rows, self._fitter.warning
        self._fit = functools.cache(self._fitter.fit)
        self._held_out_folds: Sequence[int | None] = range(FOLDS) if predictions.val is None else [None]
        self.fitted_on = "cross-fitted" if predictions.val is None else "validation"
        self._logs = self._fitter.sample.logs
        if predictions.val is not None:
            self._logs = finite_logs(
                predictions.test.values,
                predictions.from_logits,
                self._fitter.limits,
                self._fitter.sample.is_multilabel,
            )[0]

    def _by_fold(self, fit: Callable[[int | None], T]) -> list[T]:
        return in_parallel(fit, self._held_out_folds, self._logs.size)

    def _applied(
        self, fits: list[T], apply: Callable[[T, np.ndarray, np.ndarray], np.ndarray]
    ) -> Predictions:
        """Applies each fit to its held-out test rows, and returns all the test rows as logits."""
        logs = np.empty_like(self._logs)
        by_fold = dict(zip(self._held_out_folds, fits, strict=True))

        def fill(fold: int | None) -> None:
            rows = np.arange(len(logs)) if fold is None else np.flatnonzero(self._fitter.folds == fold)
            logs[rows] = apply(by_fold[fold], self._logs[rows], rows)

        self._by_fold(fill)
        original, logits = self._predictions, np.asarray(as_logits(logs))
        if original.from_logits and logs.shape[1] > 1:
            logits[np.isneginf(original.test.values)] = -np.inf
        return dataclasses.replace(
            original, test=original.test.with_values(logits), from_logits=True, val=None
        )

    def temperature(self) -> tuple[Scaling, Predictions]:
        """Fits temperature scaling. Returns the fit and the scaled test predictions."""
        fits = self._by_fold(lambda fold: best_temperature(self._fitter.condensed(fold)))
        median = float(np.median([temperature for temperature, _ in fits]))
        scaling = Scaling({"temperature": median}, all(converged for _, converged in fits))
        return scaling, self._applied(fits, lambda fit, logs, _: logs / fit[0])

    def platt(self) -> tuple[Scaling, Predictions]:
        """Fits Platt scaling. Returns the fit and the scaled test predictions."""
        fits = [
            logistic_regression(rows.logs, rows) for rows in map(self._fitter.condensed, self._held_out_folds)
        ]
        slope, intercept = np.median([(fit.slopes[0], fit.intercept) for fit in fits], axis=0).tolist()
        parameters = {
            "slope": slope,
            "intercept": intercept if self._predictions.task.positive else -intercept,
        }
        scaling = Scaling(parameters, all(fit.converged for fit in fits))
        return scaling, self._applied(fits, lambda fit, logs, _: fit.slopes[0] * logs + fit.intercept)

    def calibrator(self) -> tuple[Calibrator, Predictions | None]:
        """Chooses and fits the calibrator.

        Returns:
          The calibrator to save, fitted on all the fitting rows, and the calibrated test predictions. The
          latter are None if every fit is the identity.
        """
        original = self._predictions
        fits = [self._fit(fold) for fold in self._held_out_folds]
        final = dataclasses.replace(
            self._fit(None), columns=original.columns, input_width=original.input_width
        )
        if all(fit.method == "identity" and not fit.cuts for fit in fits):
            return final, None
        segment_ids = {
            cut.column: np.asarray(cut.numbers(original.test.segments[cut.column]))
            for cut in self._fitter.cuts
        }

        def apply(fit: Calibrator, logs: np.ndarray, rows: np.ndarray) -> np.ndarray:
            return np.asarray(fit.mapped(logs, {name: column[rows] for name, column in segment_ids.items()}))

        return final, self._applied(fits, apply)

    def probabilities(self, rows: np.ndarray, without: int | None = None) -> np.ndarray:
        """Calibrates some fitting rows: with the saved calibrator, or with the one fitted without a fold."""
        segments = {name: column[rows] for name, column in self.rows.segments.items()}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # These values were checked when they were read.
            return np.asarray(self._fit(without).predict(self.rows.values[rows], segments))

    def for_thresholds(self) -> list[np.ndarray]:
        """Returns the fitting rows' probabilities from the saved calibrator, and out of fold.

        A threshold must pass on both. The first is what `predict` writes, but flatters a flexible calibrator,
        which has seen these labels. The second has not seen them, but comes from slightly different fits.
        """
        saved = self.probabilities(np.arange(len(self.rows)))
        if self._fit(None).method == "identity" and not self._fit(None).cuts:
            return [saved]
        out_of_fold = saved.copy()
        for fold in np.unique(self._fitter.folds).tolist():
            if not (is_held_out := self._fitter.folds == fold).all():
                out_of_fold[is_held_out] = self.probabilities(np.flatnonzero(is_held_out), fold)
        return [saved, out_of_fold]
