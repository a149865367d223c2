"""From predictions and labels to a calibrator."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from jax.typing import ArrayLike

from adacal_jax._io.errors import UserError
from adacal_jax._io.threads import on_one_thread
from adacal_jax.metrics.arguments import as_array, detach_tensor
from adacal_jax.posthoc.calibrator import Calibrator, refuse_invalid
from adacal_jax.posthoc.choice import Choice, CrossValidation
from adacal_jax.posthoc.corrections import fit_correction
from adacal_jax.posthoc.sample import Sample, finite_logs, fold_numbers, row_weights
from adacal_jax.posthoc.scaling import checked_form
from adacal_jax.posthoc.segments import Cut, Segments, named_columns
from adacal_jax.posthoc.table import MAPS, candidates


class Fitter:
    """Fits calibrators on checked rows: on all of them, or on all but a fold."""

    def __init__(
        self,
        values: np.ndarray,
        labels: np.ndarray,
        from_logits: bool,
        method: str,
        weights: np.ndarray | None,
        groups: np.ndarray | None,
        segments: Mapping[str, np.ndarray],
    ):
        logs, self.limits = finite_logs(values, from_logits)
        self.cuts = tuple(Cut.of(name, column) for name, column in segments.items())
        numbers = {cut.column: np.asarray(cut.numbers(segments[cut.column])) for cut in self.cuts}
        groups = None if groups is None else np.unique(groups, return_inverse=True)[1]
        self.sample = Sample(logs, labels, row_weights(logs, labels, weights), groups, numbers)
        self.folds = fold_numbers(len(labels), groups)
        if not self.sample.total:
            raise UserError("There is nothing to fit on: every row has weight 0, or its true class masked.")
        self._names = candidates(method, self.sample.is_binary)
        if (
            len(self._names) > 1
            and not from_logits
            and _rules_out_the_truth(values, labels, self.sample.weights)
        ):
            self._names.remove("identity")
        self._validation = CrossValidation(self.sample, self.folds, self._names) if method == "auto" else None
        self._condensed: dict[int | None, Sample] = {}
        names = tuple(map(str, range(max(values.shape[1], 2))))
        self._blank = Calibrator("identity", {}, names, from_logits, limits=self.limits)

    def rows(self, without: int | None = None) -> Sample:
        return self.sample if without is None else self.sample.take(np.flatnonzero(self.folds != without))

    def condensed(self, without: int | None = None) -> Sample:
        """`rows`, fewer where that loses nothing. Binary ones are kept for the next fit."""
        if not self.sample.is_binary:
            return self.rows(without)
        if without not in self._condensed:
            self._condensed[without] = self.rows(without).condensed()
        return self._condensed[without]

    def fit(self, without: int | None = None) -> Calibrator:
        """Neither the choice nor the fit sees a label of the fold `without`."""
        choice = Choice(self._names[0], {}) if self._validation is None else self._validation.choose(without)
        parameters = MAPS[choice.method].fit(self.condensed(without))
        found = dataclasses.replace(
            self._blank, method=choice.method, parameters=parameters, candidates=tuple(choice.scores.items())
        )
        for cut in self.cuts:
            sample = self.rows(without)
            logs = np.asarray(found.mapped(sample.logs, dict(sample.segments)))
            if (table := fit_correction(logs, sample, sample.segments[cut.column], len(cut.names))).any():
                found = dataclasses.replace(
                    found, cuts=(*found.cuts, cut), corrections=(*found.corrections, table)
                )
        return found


def _rules_out_the_truth(values: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> bool:
    """Whether some row's true class has probability 0, so that the model as it is has infinite NLL."""
    own = abs(1 - labels - values[:, 0]) if values.shape[1] == 1 else values[np.arange(len(labels)), labels]
    return bool((own[weights > 0] == 0).any())


def checked_rows(
    probs: ArrayLike, labels: ArrayLike, from_logits: bool, weights: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """`[N, K]` values or `[N, 1]` scores, with their labels and weights, as checked NumPy arrays."""
    values = np.asarray(as_array(probs, "probs"))
    targets = np.asarray(as_array(labels, "labels"))
    if values.shape in (targets.shape, (*targets.shape, 1)):
        values = values.reshape(-1, 1)
    elif values.shape[:-1] == targets.shape:
        values = np.asarray(checked_form(values, from_logits)).reshape(-1, values.shape[-1])
    else:
        raise UserError(
            f"probs has shape {values.shape} and labels {targets.shape}: give [N, K] or [N], and [N]."
        )
    if not values.size:
        raise UserError("There is nothing to fit on: the arrays are empty.")
    values = values if values.dtype == np.float32 else values.astype(np.float64)
    refuse_invalid(values, from_logits)
    targets, classes = targets.ravel(), max(values.shape[1], 2)
    if not (known := np.isin(targets, np.arange(classes))).all():
        raise UserError(
            f"Row {known.argmin()} has label {targets[known.argmin()]}, not one from 0 to {classes - 1}."
        )
    if weights is not None:
        weights = _per_row(as_array(weights, "weights"), "weights", len(values)).astype(np.float64)
        if not (np.isfinite(weights) & (weights >= 0)).all() or not weights.any():
            raise UserError("weights must be finite and 0 or more, and not all 0.")
    return values if from_logits else values.clip(0, 1), targets.astype(np.int64), weights


def _per_row(column: object, name: str, count: int) -> np.ndarray:
    array = np.asarray(detach_tensor(column)).ravel()
    if len(array) != count:
        raise UserError(f"{name} has {len(array)} values, but there are {count} rows.")
    return array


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
) -> Calibrator:
    """Fits a calibrator. Give it rows that the model was not trained on, and score it on others.

    Args:
      probs: `[N, K]` probabilities, or `[N]` scores of class 1.
      labels: class numbers `[N]`.
      method: "identity", "temperature", "vector" or "matrix"; for two classes also "platt", "beta",
        "quadratic" or "isotonic". "auto" takes the simplest whose cross-validated NLL is near the best.
      from_logits: `probs` holds logits, or log-odds.
      weights: how much of the population each row stands for.
      groups: rows with the same value stay in one fold.
      segments: a column `[N]`, or columns by name. Where their segments differ beyond noise, each gets a
        shrunk correction. Floats are cut into fifths.
      class_names: saved with it, so that `predict` can match a table's columns.

    >>> calibrator = calibrate([0.9] * 100 + [0.1] * 100, [1, 1, 1, 0] * 25 + [0, 0, 0, 1] * 25)
    >>> print(calibrator.method, calibrator.predict([0.9, 0.1]).round(2))
    temperature [0.75 0.25]
    """
    values, targets, weights = checked_rows(probs, labels, from_logits, weights)
    if groups is not None:
        groups = _per_row(groups, "groups", len(values))
        groups = groups.astype(str) if groups.dtype == object else groups
    columns = {name: _per_row(x, "segments", len(values)) for name, x in named_columns(segments).items()}
    found = Fitter(values, targets, from_logits, method, weights, groups, columns).fit()
    names = tuple(map(str, class_names)) or found.class_names
    if len(set(names)) != len(found.class_names):
        raise UserError(
            f"There are {len(set(names))} distinct class_names for {len(found.class_names)} classes."
        )
    return dataclasses.replace(found, class_names=names)
