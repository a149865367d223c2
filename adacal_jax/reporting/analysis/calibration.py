"""Post-hoc calibration for a report. Every row is scored by a calibrator chosen and fitted without it."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from adacal_jax._io.cells import normalised_name
from adacal_jax._io.threads import in_parallel
from adacal_jax.metrics.log_space import expand_log_odds
from adacal_jax.posthoc.binary import logistic_regression
from adacal_jax.posthoc.calibrator import Calibrator
from adacal_jax.posthoc.fitting import Fitter
from adacal_jax.posthoc.multiclass import best_temperature
from adacal_jax.posthoc.sample import FOLDS, finite_log_scores
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.reporting.results import FitSummary

T = TypeVar("T")

FEWEST_ROWS = 50


def can_be_fitted(predictions: Predictions) -> bool:
    """Returns whether the task allows calibration, with validation data or enough rows to cross-fit."""
    test = predictions.test
    # A group stays in one fold, so there must be a group for each fold.
    can_cross_fit = len(test) >= FEWEST_ROWS and (test.groups is None or test.groups.max() + 1 >= FOLDS)
    return predictions.task.can_be_calibrated and (predictions.val is not None or can_cross_fit)


def is_identity(calibrator: Calibrator) -> bool:
    """Returns whether a calibrator has neither an overall map nor corrections for segments."""
    return calibrator.method == "identity" and not calibrator.cuts


class Fits:
    """Fits calibrators on the validation rows or, without any, by five-fold cross-fitting on test rows.

    Attributes:
      rows: the fitting rows, with only the segment columns that `calibrate_by` names.
      warning: why the calibrator should not be trusted, or None.
      fitted_on: "validation" or "cross-fitted".
    """

    def __init__(self, predictions: Predictions, method: str, calibrate_by: Sequence[str] = ()):
        self._predictions = predictions
        rows = predictions.test if predictions.val is None else predictions.val
        # The fitter corrects for every segment column that it gets, so keep only those that were asked for.
        wanted = set(map(normalised_name, calibrate_by))
        self.rows = dataclasses.replace(
            rows,
            segments={
                name: column for name, column in rows.segments.items() if normalised_name(name) in wanted
            },
        )
        self._fitter = Fitter(predictions.task, self.rows, predictions.from_logits, method)
        self.warning = self._fitter.warning
        self._fit_without_fold = functools.cache(self._fitter.fit)
        self.fitted_on = "cross-fitted" if predictions.val is None else "validation"
        # Cross-fitting holds out each fold in turn. Validation data gets one fit, which holds out None.
        self._held_out_folds: Sequence[int | None] = range(FOLDS) if predictions.val is None else [None]
        # The test rows as finite log-probabilities or log-odds.
        if predictions.val is None:  # They are the fitting rows.
            self._test_log_scores = self._fitter.sample.log_scores
        else:
            self._test_log_scores, _ = finite_log_scores(
                predictions.test.values,
                predictions.from_logits,
                limits=self._fitter.limits,  # What replaces a probability of 0 or 1, as in the fitting rows.
                multilabel=self._fitter.sample.is_multilabel,
            )

    def _map_folds(self, function: Callable[[int | None], T]) -> list[T]:
        return in_parallel(function, self._held_out_folds, self._test_log_scores.size)

    def _calibrate_test_rows(
        self, fits: list[T], apply: Callable[[T, np.ndarray, np.ndarray], np.ndarray]
    ) -> Predictions:
        """Returns the out-of-fold calibrated test predictions.

        Args:
          fits: for each fold, what was fitted on the other folds. With validation data it is a single fit,
            whose fold is None, and which is applied to all the test rows.
          apply: `apply(fit, log_scores, row_indices)` calibrates those rows' log-probabilities or log-odds.
        """
        calibrated = np.empty_like(self._test_log_scores)
        fit_of_fold = dict(zip(self._held_out_folds, fits, strict=True))

        def fill_fold(fold: int | None) -> None:
            rows = np.arange(len(calibrated)) if fold is None else np.flatnonzero(self._fitter.folds == fold)
            calibrated[rows] = apply(fit_of_fold[fold], self._test_log_scores[rows], rows)

        self._map_folds(fill_fold)
        original, logits = self._predictions, np.asarray(expand_log_odds(calibrated))
        # Restore the logits of -inf, which were made finite for fitting. A single column holds the log-odds
        # of a binary task, which stay finite.
        if original.from_logits and calibrated.shape[1] > 1:
            logits[np.isneginf(original.test.values)] = -np.inf
        rows = original.test.with_values(logits)
        # A test row may have a probability of 0 that the validation rows lacked, and that stays about 0.
        # As a probability, its NLL is capped like the model's own.
        if original.val is not None and not original.from_logits:
            probs = original.task.probabilities(rows, from_logits=True)
            return dataclasses.replace(original, test=rows.with_values(probs), val=None)
        return dataclasses.replace(original, test=rows, from_logits=True, val=None)

    def temperature(self) -> tuple[FitSummary, Predictions]:
        """Fits temperature scaling. Returns a summary of the fits, and the scaled test predictions."""
        # A (temperature, converged) pair for each held-out fold.
        fits = self._map_folds(lambda fold: best_temperature(self._fitter.condensed(without=fold)))
        temperatures = [temperature for temperature, _ in fits]
        scaling = FitSummary(
            method="temperature",
            fitted_on=self.fitted_on,
            parameters={"temperature": float(np.median(temperatures))},
            converged=all(converged for _, converged in fits),
        )
        return scaling, self._calibrate_test_rows(
            temperatures, apply=lambda temperature, log_scores, _row_indices: log_scores / temperature
        )

    def platt(self) -> tuple[FitSummary, Predictions]:
        """Fits Platt scaling. Returns a summary of the fits, and the scaled test predictions."""
        # For each held-out fold, the sample of the rows outside it, with near-equal rows merged for speed.
        samples = (self._fitter.condensed(without=fold) for fold in self._held_out_folds)
        fits = [logistic_regression(sample.log_scores, sample) for sample in samples]
        # The medians over the folds are only reported. Each test row is scaled by the fit of its own fold.
        slope, intercept = np.median([(fit.slopes[0], fit.intercept) for fit in fits], axis=0).tolist()
        scaling = FitSummary(
            method="platt",
            fitted_on=self.fitted_on,
            parameters={
                "slope": slope,
                # The fit is on the log-odds of class 1. If class 0 is the positive one, the sign flips.
                "intercept": intercept if self._predictions.task.positive == 1 else -intercept,
            },
            converged=all(fit.converged for fit in fits),
        )
        return scaling, self._calibrate_test_rows(
            fits, apply=lambda fit, log_odds, _row_indices: fit.slopes[0] * log_odds + fit.intercept
        )

    @property
    def calibrator(self) -> Calibrator:
        """The calibrator to save, chosen and fitted on all the fitting rows."""
        return dataclasses.replace(
            self._fit_without_fold(None),
            columns=self._predictions.columns,
            input_width=self._predictions.input_width,
        )

    def calibrated(self) -> Predictions | None:
        """Returns the calibrated test predictions, or None if every fold's calibrator is the identity."""
        calibrators = [self._fit_without_fold(fold) for fold in self._held_out_folds]
        if all(is_identity(calibrator) for calibrator in calibrators):
            return None
        # Each test row's segment index, by column. A cut is the rule that divides a column into segments.
        segment_ids = {
            cut.column: np.asarray(cut.segment_indices(self._predictions.test.segments[cut.column]))
            for cut in self._fitter.cuts
        }

        def apply(calibrator: Calibrator, log_scores: np.ndarray, rows: np.ndarray) -> np.ndarray:
            return np.asarray(  # Calibrated logits or log-odds.
                calibrator.mapped(log_scores, {name: ids[rows] for name, ids in segment_ids.items()})
            )

        return self._calibrate_test_rows(calibrators, apply)

    def predict_rows(self, rows: np.ndarray, without: int | None = None) -> np.ndarray:
        """Returns the calibrated probabilities of the fitting rows at the indices `rows`.

        They come from the saved calibrator or, if `without` is a fold, from the one fitted without that fold.
        """
        segments = {name: column[rows] for name, column in self.rows.segments.items()}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # These values were checked when they were read.
            return np.asarray(self._fit_without_fold(without).predict(self.rows.values[rows], segments))

    def probs_for_thresholds(self) -> list[np.ndarray]:
        """Returns the fitting rows' calibrated probabilities as `[in-sample, out-of-fold]`.

        A decision threshold must meet its target on both. In-sample ones come from the saved calibrator, as
        in `predict`, but are optimistic, since it has seen these labels. Out-of-fold ones are not, but come
        from slightly different fits.
        """
        in_sample = self.predict_rows(np.arange(len(self.rows)))
        # If the saved calibrator is the identity, it cannot overfit, so one version is enough.
        if is_identity(self._fit_without_fold(None)):
            return [in_sample]
        out_of_fold = in_sample.copy()
        for fold in np.unique(self._fitter.folds).tolist():
            in_fold = self._fitter.folds == fold
            if not in_fold.all():  # Otherwise no row would be left to fit on.
                out_of_fold[in_fold] = self.predict_rows(np.flatnonzero(in_fold), without=fold)
        return [in_sample, out_of_fold]
