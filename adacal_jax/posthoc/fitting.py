"""Fitting a calibrator to predictions and labels."""

import dataclasses
import warnings
from collections.abc import Sequence

import numpy as np
from jax.typing import ArrayLike

from adacal_jax._io.tables.table import listed
from adacal_jax._io.threads import on_one_thread
from adacal_jax.errors import UserError
from adacal_jax.metrics.log_space import row_slices
from adacal_jax.metrics.offline.rows import Rows
from adacal_jax.posthoc.calibrator import Calibrator
from adacal_jax.posthoc.choice import CrossValidation
from adacal_jax.posthoc.corrections import fit_correction
from adacal_jax.posthoc.evidence import FEW_EVENTS, absent_classes, filtered_out_classes, rare_outcome_count
from adacal_jax.posthoc.reference import Reference, max_sample_rows, sample_indices
from adacal_jax.posthoc.sample import Sample, finite_log_scores, fold_numbers, row_weights
from adacal_jax.posthoc.segments import Cut, Segments, named_columns
from adacal_jax.posthoc.table import MAPS, candidates, fit_cautiously, maps_for
from adacal_jax.predictions.checked import checked_rows, column_names, per_row
from adacal_jax.predictions.tasks import MultiLabel, Task


def _why_untrusted(method: str, sample: Sample, class_names: Sequence[str]) -> str | None:
    """Returns a warning if a class seems to be filtered out, or if a named method has too little evidence."""
    if method == "identity":
        return None
    if sample.is_multiclass and len(filtered := filtered_out_classes(sample)):
        outcome = "The model is left as it is" if method == "auto" else f"The {method} calibrator may do harm"
        return (
            f"{outcome}: no row is of class {listed([class_names[k] for k in filtered], 5)}, "
            "although the model often predicts it, so those rows were probably filtered out."
        )
    if method != "auto" and (events := rare_outcome_count(sample)) < FEW_EVENTS:
        return (
            f"The {method} calibrator was fitted as asked, but may do harm: it rests on only "
            f"{events:.0f} {'errors' if sample.is_multiclass else 'rows of the rarer outcome'}."
        )
    return None


def _has_zero_true_class_prob(probs: np.ndarray, sample: Sample) -> bool:
    """Returns whether any row's true class has probability 0, which makes the uncalibrated NLL infinite."""
    if probs.size == sample.labels.size:  # Binary scores: 0 for a positive, or 1 for a negative.
        is_impossible = probs == 1 - sample.labels.reshape(probs.shape)
    else:
        is_impossible = probs[np.arange(len(sample)), sample.labels] == 0
    return bool(is_impossible[sample.weights > 0].any())


def _safe_candidates(names: list[str], sample: Sample, probs: np.ndarray | None) -> list[str]:
    """Leaves out the methods that `auto` must not choose. `probs` is None if the model gave logits."""
    if probs is not None and _has_zero_true_class_prob(probs, sample):
        names = [name for name in names if name != "identity"]  # Its NLL is infinite.
    if sample.is_multiclass and len(absent_classes(sample)):
        # Per-class parameters would learn never to predict an absent class.
        names = [name for name in names if MAPS[name].keeps_order]
    return names


class Fitter:
    """Fits calibrators on validated rows: on all of them, or with one fold held out.

    Attributes:
      warning: why the result should not be trusted, or None.
    """

    def __init__(self, task: Task, rows: Rows, from_logits: bool, method: str):
        # Convert the rows to a `Sample`: scores in log space, with weights, group and segment indices.
        multilabel = isinstance(task, MultiLabel)
        # `limits` are the bounds that keep the logs finite where a probability is exactly 0 or 1.
        logs, self.limits = finite_log_scores(rows.values, from_logits, multilabel=multilabel)
        segments = {} if multilabel else rows.segments  # Multi-label has no per-segment corrections.
        # How each segment column is divided: into its categories, or into quantile bins.
        self.cuts = tuple(Cut.of(name, column) for name, column in segments.items())
        groups = None if rows.groups is None else np.unique(rows.groups, return_inverse=True)[1]
        self.sample = Sample(
            values=logs,
            labels=rows.labels,
            weights=row_weights(logs, rows.labels, rows.weights),
            groups=groups,
            segments={cut.column: np.asarray(cut.segment_indices(segments[cut.column])) for cut in self.cuts},
        )
        # `row_weights` gives 0 to a row whose true class is masked by a logit of -inf.
        if self.sample.total_weight == 0:
            raise UserError("There is nothing to fit on: every row has weight 0, or its true class masked.")
        self.folds = fold_numbers(len(rows), groups)
        self._raw_rows = rows  # The predictions as given, whereas `sample` holds them in log space.
        self._condensed_cache: dict[int | None, Sample] = {}  # `condensed()`'s results, by held-out fold.

        # What all the fits share. `fit` fills in the method and its parameters.
        self._template = Calibrator(
            method="identity",
            parameters={},
            class_names=task.class_names,
            from_logits=from_logits,
            limits=self.limits,
            positive=task.positive,  # The class that a binary score is for.
            multilabel=multilabel,
            input_width=rows.values.shape[1],
        )

        # Decide how `fit` gets its method: a named one is the only candidate, and "auto" cross-validates.
        self._candidates = candidates(method, self.sample.is_binary, multilabel)
        self._validation: CrossValidation | None = None
        self.warning = _why_untrusted(method, self.sample, task.class_names)
        if method == "auto" and self.warning:  # It warns only of a filtered-out class. Do not calibrate then.
            self._candidates, self.cuts = ["identity"], ()
        elif method == "auto":
            # Drop the methods that would fail here, such as "identity" if a true class has probability 0.
            self._validation = CrossValidation(
                self.sample,
                self.folds,
                _safe_candidates(self._candidates, self.sample, probs=None if from_logits else rows.values),
            )

    def training_rows(self, without: int | None = None) -> Sample:
        """Returns all rows, except those in the fold `without` if one is given."""
        return self.sample if without is None else self.sample.take(np.flatnonzero(self.folds != without))

    def condensed(self, without: int | None = None) -> Sample:
        """Returns the training rows: all but those of the held-out fold number `without`, if one is given.

        For speed, binary rows with near-equal scores are merged into weighted rows, and the result is cached.
        """
        if not self.sample.is_binary:
            return self.training_rows(without)
        if without not in self._condensed_cache:
            self._condensed_cache[without] = self.training_rows(without).condensed()
        return self._condensed_cache[without]

    def fit(self, without: int | None = None) -> Calibrator:
        """Selects and fits a calibrator. Neither step uses the labels of the held-out fold `without`."""
        merged = self.condensed(without)  # For speed, rows with near-equal binary scores are merged.
        if self._validation is not None:
            method, nll_by_method = self._validation.choose(without)
            # Some methods are shrunk towards the identity if the evidence is weak.
            parameters = fit_cautiously([method], merged)[method]
        else:  # There is only one candidate.
            method, nll_by_method = self._candidates[0], {}
            parameters = maps_for(merged.is_multilabel)[method].fit(merged)
        calibrator = dataclasses.replace(
            self._template, method=method, parameters=parameters, candidates=tuple(nll_by_method.items())
        )
        # A cut divides one column into segments. Its correction is fitted on top of the earlier cuts'.
        for cut in self.cuts:
            unmerged = self.training_rows(without)  # Merging loses the rows' segments.
            # Calibrate the rows with all that is fitted so far, and fit what is left to correct.
            calibrated = np.asarray(calibrator.mapped(unmerged.log_scores, dict(unmerged.segments)))
            correction = fit_correction(
                dataclasses.replace(unmerged, values=calibrated),
                column=cut.column,
                num_segments=len(cut.names),
            )
            if correction.any():  # It is all zeros unless the segments differ significantly.
                calibrator = dataclasses.replace(
                    calibrator,
                    cuts=(*calibrator.cuts, cut),
                    corrections=(*calibrator.corrections, correction),
                )
        # Only the fit on all the rows keeps a summary of its predictions, for monitoring.
        return calibrator if without is not None else with_reference(calibrator, self._raw_rows)


def with_reference(calibrator: Calibrator, rows: Rows) -> Calibrator:
    """Returns the calibrator with a summary of its output on these rows, to detect drift in new rows."""
    # Subsample if there are very many rows. The more columns there are, the lower the cap on the rows.
    sampled = sample_indices(len(rows), most=max_sample_rows(width=rows.values.shape[1]))
    if isinstance(sampled, np.ndarray):  # Otherwise it is a slice of all the rows.
        rows = rows.take(sampled)
    values = rows.values[..., None] if calibrator.multilabel else rows.values  # Multi-label: `[N, L, 1]`.
    segment_indices = {cut.column: cut.segment_indices(rows.segments[cut.column]) for cut in calibrator.cuts}
    # `calibrated` is `predict` without its checks, which these rows have passed.
    calibrated_blocks = [
        calibrator.calibrated(
            values[block].astype(np.float64),
            {name: indices[block] for name, indices in segment_indices.items()},
            calibrator.from_logits,
        )
        for block in row_slices(values)
    ]
    probs = calibrator.distributions(np.concatenate(calibrated_blocks))  # `[N, labels or 1, classes]`
    reference = Reference.of(probs, calibrator.positive, rows.weights, rows.groups)
    return dataclasses.replace(calibrator, reference=reference)


@on_one_thread
def calibrate(
    probs: ArrayLike,
    labels: ArrayLike,
    method: str = "auto",
    from_logits: bool = False,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    segments: Segments | None = None,
    class_names: Sequence[str] = (),
    multilabel: bool = False,
) -> Calibrator:
    """Selects and fits a post-hoc calibrator.

    Fit it on rows that the model was not trained on, and evaluate it on a separate set of rows.

    >>> calibrator = calibrate([0.9] * 100 + [0.1] * 100, [1, 1, 1, 0] * 25 + [0, 0, 0, 1] * 25)
    >>> print(calibrator.method, calibrator.predict([0.9, 0.1]).round(2))
    temperature [0.75 0.25]

    Args:
      probs: `[N, K]` probabilities, or `[N]` scores of class 1.
      labels: `[N]` class indices, `[N]` names from `class_names`, or `[N, K]` one-hot rows.
      method: "identity", "temperature", "vector" or "matrix"; for two classes also "platt", "beta",
        "quadratic" or "isotonic". "temperature_nonlinear", "vector_nonlinear" and "matrix_nonlinear" add a
        nonlinear stage. "platt_ovr" and "isotonic_ovr" calibrate each class against the rest.
        "auto" selects the simplest method whose cross-validated NLL is within
        sampling noise of the best, and shrinks it towards the identity as far as the evidence is weak. For
        two classes it keeps the order of the rows.
      from_logits: whether `probs` holds logits (log-odds, for binary scores).
      weights: sample weights, `[N]`: how much of the population each row represents.
      groups: group IDs, `[N]`. Rows of one group stay in the same cross-validation fold.
      segments: a column `[N]` that divides the rows into subpopulations, or several such columns by name. If
        a column's segments differ significantly in calibration, each gets a correction that is shrunk towards
        zero. A float column with over 12 distinct values (30 if all are whole) is split into quintiles.
      class_names: saved with the calibrator, so that `predict` can match a table's columns to classes.
      multilabel: whether `probs` and `labels` are `[N, L]`, with any number of labels per row. The methods
        are then "identity", "platt" and "beta", fitted per label and shrunk towards the labels' mean.

    Returns:
      The fitted `Calibrator`.
    """
    task, rows = checked_rows(probs, labels, from_logits, weights, groups, class_names, multilabel)
    if multilabel and segments is not None:
        raise UserError("Multi-label calibrators have no per-segment corrections. Leave segments out.")
    columns = {name: per_row(x, "segments", len(rows)) for name, x in named_columns(segments).items()}
    fitter = Fitter(task, dataclasses.replace(rows, segments=columns), from_logits, method)
    if fitter.warning:
        warnings.warn(fitter.warning, stacklevel=3)
    return dataclasses.replace(fitter.fit(), columns=column_names(probs))
