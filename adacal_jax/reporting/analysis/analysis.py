"""From `Predictions` to `Results`."""

import dataclasses
import math
from pathlib import Path

import numpy as np

from adacal_jax._io.console import say
from adacal_jax._io.settings import checked, setting
from adacal_jax._io.threads import on_one_thread
from adacal_jax.decisions.fitting import with_refutations, with_thresholds
from adacal_jax.decisions.flags import DecisionFlags
from adacal_jax.decisions.rule import REFER, Rule
from adacal_jax.errors import UserError, unknown
from adacal_jax.metrics.offline.resampling import Resampler
from adacal_jax.posthoc.calibrator import Calibrator
from adacal_jax.posthoc.table import METHODS
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.predictions.tasks import MultiLabel
from adacal_jax.reporting.analysis import advice, comparison
from adacal_jax.reporting.analysis.calibration import Fits, can_be_fitted, is_identity
from adacal_jax.reporting.analysis.classes import BaseRate, base_rate
from adacal_jax.reporting.analysis.decision import decided_by, default_confusion, evaluate_rule
from adacal_jax.reporting.analysis.guarantees import DEFAULT_MAX_ERROR, Guarantees, fit_guarantees
from adacal_jax.reporting.analysis.limits import binary_caveats, data_caveats
from adacal_jax.reporting.analysis.scored import ScoredPredictions, score
from adacal_jax.reporting.analysis.segments import SegmentTable, segment_table
from adacal_jax.reporting.analysis.verdict import Verdict, overall_verdict
from adacal_jax.reporting.results import SAVED, Analysis, FitSummary, RunFacts, Variant

_LARGE_INPUT = 1_000_000  # Progress is printed for inputs with at least this many values.
_NOT_CONVERGED = {
    "temperature": "The temperature fit found no optimum between 0.01 and 100. "
    "Do not rely on the metrics after temperature scaling.",
    "platt": "Platt scaling cannot be computed: its fit has no finite optimum on these rows.",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(DecisionFlags):
    """What to compute. Each field is also a flag of `evaluate`."""

    num_bins: int = setting(15, "The number of bins for ECE.", least=1, below=1001)
    calibrator: str | None = setting(
        None,
        f"The calibrator to fit and save: {', '.join(METHODS)}. Default: auto. "
        "Or a saved calibrator.json, to score it and fit nothing.",
    )
    calibrate_by: list[str] | None = setting(
        None,
        "Segment columns to correct for. The probabilities and decisions then depend on them.",
        accumulates=True,
    )
    coverage: float = setting(0.9, "The target coverage of the conformal prediction sets.", above=0, below=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        for field in dataclasses.fields(Options):
            if field.name != "calibrate_by":  # It is a list, and `checked` validates single values.
                checked(field, getattr(self, field.name))  # Raises if the value is invalid.
        # `calibrator` is a method or a path. With no file suffix, an unknown one must be a misspelt method.
        if self.uses_saved_calibrator and not Path(str(self.calibrator)).suffix:
            raise unknown("calibrator", self.calibrator, valid=(*METHODS, "or the path of a calibrator.json"))

    @property
    def uses_saved_calibrator(self) -> bool:
        return self.calibrator not in (None, *METHODS)


class _Variants:
    """Scores the raw predictions, then each rescaled version (variant) of them.

    Attributes:
      cases: the test rows or, for multi-label data, their (row, label) pairs.
      resampler: the bootstrap, shared so that comparisons between variants are paired.
      scored: each variant's predictions and metrics, by its name.
      fit_summaries: the scaling or calibrator behind each variant other than "raw".
      notes: warnings about those fits, for the report.
    """

    def __init__(self, predictions: Predictions, num_bins: int, progress: bool):
        self._num_bins = num_bins
        self._prints_progress = progress and predictions.test.values.size >= _LARGE_INPUT
        self.cases = predictions.task.events(predictions.test)  # Flattens multi-label `[N, L]` to `[N * L]`.
        self.resampler = Resampler(len(self.cases), self.cases.groups)  # One bootstrap for all the variants.
        self.raw = self.score(predictions, "the predictions")
        self.scored: dict[str, ScoredPredictions] = {"raw": self.raw}
        self.fit_summaries: dict[str, FitSummary] = {}
        self.notes: list[str] = []

    def score(self, predictions: Predictions, description: str) -> ScoredPredictions:
        if self._prints_progress:
            say(f"Scoring {description}...")
        return score(predictions, self._num_bins, self.resampler)

    def calibrate(self, options: Options, saved: Calibrator | None) -> Fits | None:
        """Calibrates the raw predictions, and adds each scored result to `self.scored`.

        It applies the `saved` calibrator if there is one. Otherwise it fits a calibrator and, for comparison,
        temperature and Platt scaling if the task has them. Returns those fits, or None if it made none.
        """
        predictions = self.raw.predictions
        if saved is not None:  # Score the probabilities that `predict` would write.
            probs = np.asarray(
                saved.predict(
                    predictions.test.values, predictions.test.segments, from_logits=predictions.from_logits
                )
            )
            output = dataclasses.replace(
                predictions, test=predictions.test.with_values(probs), from_logits=False
            )
            self._add_calibrated(output, saved, fitted_on=SAVED)
        elif (streamed := predictions.scaled) is not None:
            # Logits too large for memory were temperature-scaled as they were read.
            fit = FitSummary(
                method="temperature",
                fitted_on=streamed.fitted_on,
                converged=streamed.converged,
                parameters={"temperature": streamed.temperature},
            )
            self._add_scaling(fit, dataclasses.replace(predictions, test=streamed.rows.with_clean_weights()))
        elif can_be_fitted(predictions):
            fits = Fits(predictions, options.calibrator or "auto", options.calibrate_by or ())
            if "temperature" in predictions.task.scalings:
                self._add_scaling(*fits.temperature())  # The fit's summary, and the scaled predictions.
            if self._prints_progress:
                say("Choosing and fitting a calibrator...")
            self._add_calibrated(fits.calibrated(), fits.calibrator, fits.fitted_on)
            if fits.warning:
                self.notes.append(f"Warning: {fits.warning}")
            if "platt" in predictions.task.scalings:
                self._add_scaling(*fits.platt())
            return fits
        return None

    def _add_scaling(self, fit: FitSummary, scaled: Predictions) -> None:
        """Adds the "temperature" or "platt" variant, and a note if its fit did not converge."""
        if not fit.converged:
            self.notes.append(_NOT_CONVERGED[fit.method])
        # A temperature is bounded, so it can be scored even then. Platt's parameters have no finite optimum.
        if fit.converged or fit.method == "temperature":
            self.scored[fit.method] = self.score(scaled, f"the {fit.method}-scaled predictions")
            self.fit_summaries[fit.method] = advice.with_scaling_effect(
                fit, self.raw, self.scored[fit.method]
            )

    def _add_calibrated(self, output: Predictions | None, calibrator: Calibrator, fitted_on: str) -> None:
        """Adds the calibrator's `output`. None means that it equals the raw predictions.

        `fitted_on` is "validation", "cross-fitted", or `SAVED` for a calibrator that was loaded from a file.
        """
        scored = self.raw if output is None else self.score(output, "the calibrated predictions")
        self.scored["calibrated"] = scored
        nll = comparison.differences(scored, self.raw, self.resampler).get("nll")
        if is_identity(calibrator):
            text = advice.identity_text(calibrator, fitted_on)
        else:
            text = advice.calibrator_text(calibrator, self.raw, scored, nll)
        self.fit_summaries["calibrated"] = FitSummary(
            method=calibrator.method,
            fitted_on=fitted_on,
            helped=not is_identity(calibrator) and nll is not None and nll.better == "model",
            text=text,
            candidates=dict(calibrator.candidates),
            segment_columns=[cut.column for cut in calibrator.cuts],
        )


def _with_clean_weights(predictions: Predictions) -> Predictions:
    """Drops the rows of weight 0, rescales the other weights, and numbers the groups from 0."""
    weights, notes = predictions.test.weights, predictions.notes
    for rows in (predictions.test, predictions.val):
        if rows is not None and rows.weights is not None and not rows.weights.any():
            raise UserError(f"Every row of {predictions.name} has weight 0.")
    if weights is not None and not weights.all():
        notes += (f"{np.sum(weights == 0):,} rows of weight 0 were left out.",)
    val = None if predictions.val is None else predictions.val.with_clean_weights()
    return dataclasses.replace(predictions, test=predictions.test.with_clean_weights(), val=val, notes=notes)


def _rule_to_fit(predictions: Predictions, options: Options, run: RunFacts | None) -> Rule | None:
    """Returns the decision rule that the flags ask for, or else the run's if its positive class matches."""
    rule = options.requested_rule(predictions.task, predictions.repeated_id_column)
    if rule is None and run and run.rule and run.rule.positive == predictions.task.positive:
        return run.rule
    return rule


def _decision_masks(rule: Rule, decided: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """Returns `[N]` masks of the cases that the rule called "positive", "referred" or got "wrong"."""
    masks = {"positive": decided == rule.positive} if rule.num_classes == 2 else {}
    if (decided == REFER).any():
        masks["referred"] = decided == REFER
    return masks | {"wrong": (decided != labels) & (decided != REFER)}


def _to_save(
    calibrator: Calibrator, rule: Rule | None, predictions: Predictions, options: Options
) -> Calibrator:
    """Returns the calibrator as it is saved: with the decision rule, and the input's column names.

    `monitor` uses those names to find the labels, weights and groups in new data. They are stored in
    `calibrator.reference`, the summary of the rows that the calibrator was fitted on.
    """
    assert calibrator.reference is not None
    reference = dataclasses.replace(
        calibrator.reference,
        label_column=predictions.label_column,
        # Only the options of `evaluate` have these two fields. Those of a training run do not.
        weight_column=getattr(options, "weight_column", None),
        group_column=getattr(options, "group_column", None),
    )
    return dataclasses.replace(calibrator, rule=rule, reference=reference)


def _verdict(
    tested: ScoredPredictions,
    calibrated: ScoredPredictions | None,
    segments: SegmentTable,
    base: BaseRate | None,
) -> Verdict:
    """Says whether the `tested` predictions are calibrated, overall and by segment, and beat the base rate.

    `base` holds the scores of always predicting the class frequencies. `calibrated` is `tested`'s counterpart
    after calibration, if there is a calibrator.
    """
    # A model counts as informative if its NLL beats the base rate's, before or after calibration.
    best_nll = min(
        scored.top_label_metrics.values.get("nll", math.inf) for scored in (tested, calibrated or tested)
    )
    # A base rate accuracy of 1 means that all rows are of one class, so no model could beat it.
    why_uninformative = tested.why_uninformative(base, best_nll) if base and base.accuracy < 1 else None
    return overall_verdict(tested.verdict(), tested.outcomes, segments, why_uninformative=why_uninformative)


def _guarantees(variants: _Variants, fits: Fits | None, options: Options) -> Guarantees | None:
    """Fits conformal sets and an abstention threshold, on the calibrated predictions if there are any."""
    if variants.raw.predictions.repeated_id_column:
        return None  # Rows that share an ID are not independent, so nothing can be guaranteed.
    scored = variants.scored.get("calibrated", variants.raw)
    # Cross-fitted predictions come from each fold's calibrator, but the saved one is fitted on all the rows.
    # If any of them changes the predictions, the thresholds must hold for the saved one's output too.
    predict_with_saved = None
    if fits is not None and fits.fitted_on == "cross-fitted":
        any_fold_calibrates = scored is not variants.raw  # If none does, the raw object is reused.
        if any_fold_calibrates or not is_identity(fits.calibrator):
            predict_with_saved = fits.predict_rows
    return fit_guarantees(
        scored,
        is_calibrated="calibrated" in variants.scored,
        predict_with_saved=predict_with_saved,
        coverage=options.coverage,
        max_error=options.max_error or DEFAULT_MAX_ERROR,
        certainty=options.certainty,
    )


def _run_notes(run: RunFacts, verdict: Verdict, rule: Rule | None, predictions: Predictions) -> list[str]:
    notes = []
    # A "steered" method tunes its regularisation strength during training, and 0 is the lowest it can go.
    if run.is_steered and run.history[-1]["strength"] == 0 and verdict.kind == "underconfident":
        notes.append(
            "The strength ended at 0, so steering could raise the confidence no further. Train for longer, "
            "or use the calibrator."
        )
    # A decision rule passes inputs that are unlike the training data to a person. Older runs did not save
    # the `unfamiliar` mask that marks them.
    if rule is not None and predictions.test.unfamiliar is None:
        notes.append("This run is from an older release, so the counts leave out its unfamiliar inputs.")
    return notes


@on_one_thread
def analyse(
    predictions: Predictions,
    options: Options,
    baseline: Predictions | None = None,
    run: RunFacts | None = None,
    progress: bool = False,
    saved: Calibrator | None = None,
) -> Analysis:
    """Computes everything that a report shows.

    Args:
      predictions: the model's test predictions, and optionally its validation predictions.
      options: what to compute.
      baseline: another model's predictions for the same rows.
      run: the training run that made the predictions, if any.
      progress: announce each stage on stderr, for large inputs.
      saved: a calibrator to score with its rule, in place of fitting any.

    Returns:
      The results, with the row-level data that plots and exports need.
    """
    baseline = None if baseline is None else _with_clean_weights(comparison.aligned(baseline, predictions))
    predictions = _with_clean_weights(predictions)
    variants = _Variants(predictions, options.num_bins, progress)
    rule = saved.rule if saved else _rule_to_fit(predictions, options, run)
    if options.calibrate_by and (run or isinstance(predictions.task, MultiLabel)):
        raise UserError("The calibrator of a run or of multi-label scores takes no --calibrate_by.")

    # Fit the calibrators. `fits` is None if there is a saved one, or if the data allows no fit.
    fits = variants.calibrate(options, saved)
    # The verdict tests the model's own output. For some training methods, that includes temperature scaling.
    tested_name = "temperature" if run and run.is_scaled and fits else "raw"
    tested, calibrated = variants.scored[tested_name], variants.scored.get("calibrated")
    final = calibrated or variants.raw  # What `predict` would write.

    # Fit the decision rule, unless it came with the saved calibrator.
    if rule is not None and saved is None:
        if fits is None:
            # Too few rows to calibrate, so the test rows stand in as validation data, and stay uncalibrated.
            fits = Fits(dataclasses.replace(predictions, val=predictions.test), method="identity")
        if rule.kind != "costs":  # A rule from costs has no threshold to fit.
            rule = with_thresholds(rule, fits.rows, fits.probs_for_thresholds(), predictions.class_names)

    # Apply the rule to the test rows.
    decision_masks, rule_summary = {}, None
    if rule is not None:
        chosen_classes = decided_by(rule, final)
        is_held_out = predictions.val is not None or saved is not None  # Nothing is fitted on the test rows.
        if is_held_out:  # Add a warning to the rule if these rows refute its guarantee.
            rule = with_refutations(rule, predictions.test, chosen_classes, predictions.class_names)
        rule_summary = evaluate_rule(rule, chosen_classes, variants.raw, is_held_out)
        decision_masks = _decision_masks(rule, chosen_classes.ravel(), variants.cases.labels)
    new_calibrator = _to_save(fits.calibrator, rule, predictions, options) if fits else None

    # Judge the calibration, and collect the notes.
    base = base_rate(predictions)
    segments = segment_table(
        variants.cases.segments, tested.outcomes, calibrated.outcomes if calibrated else None, decision_masks
    )
    verdict = _verdict(tested, calibrated, segments, base)
    calibrated_verdict = None
    if calibrated is not None:
        calibrated_verdict = overall_verdict(
            calibrated.verdict(), calibrated.outcomes, segments, calibrated=True
        )
    notes = [*predictions.notes, *data_caveats(predictions), *variants.notes, *binary_caveats(tested.binary)]
    if run:
        notes += _run_notes(run, verdict, rule, predictions)
    elif calibrated and not saved and not isinstance(predictions.task, MultiLabel):
        notes += advice.segment_advice(segments, options.calibrate_by or ())
    compared = None
    if baseline is not None:
        scored_baseline = variants.score(baseline, "the baseline")
        # A saved calibrator is part of the model under test, as it is for the conditions of `--fail_if`.
        compared = comparison.compare(
            final if saved else tested, scored_baseline, baseline.name, variants.resampler
        )

    return Analysis(
        task=predictions.task.name,
        positive_label=predictions.class_names[predictions.task.positive] if tested.binary else None,
        num_bins=options.num_bins,
        reading=predictions.read_summary,
        variants={
            name: Variant(scored.top_label_metrics, scored.binary, variants.fit_summaries.get(name))
            for name, scored in variants.scored.items()
        },
        tested=tested_name,
        verdict=verdict,
        base_rate=base,
        classes=tested.classes,
        segments=segments,
        comparison=compared,
        calibrated_verdict=calibrated_verdict,
        calibrated_classes=calibrated.classes if calibrated else [],
        confusion=default_confusion(final) if predictions.task.can_be_calibrated else None,
        decision=rule_summary,
        guarantees=None if saved else _guarantees(variants, fits, options),
        notes=notes,
        strength=run.history[-1]["strength"] if run else None,
        shift=run.shift if run else None,
        scored=variants.scored,
        calibrator=new_calibrator,
        applied_calibrator=saved or new_calibrator,
        run=run,
    )
