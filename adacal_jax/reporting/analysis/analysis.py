"""From `Predictions` to `Results`."""

import dataclasses
import math
from collections.abc import Callable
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
from adacal_jax.reporting.analysis.calibration import Fits, Scaling, can_be_fitted, is_identity
from adacal_jax.reporting.analysis.classes import BaseRate, base_rate
from adacal_jax.reporting.analysis.decision import decided_by, decision, default_confusion
from adacal_jax.reporting.analysis.guarantees import DEFAULT_MAX_ERROR, guarantees
from adacal_jax.reporting.analysis.limits import binary_limits, limits
from adacal_jax.reporting.analysis.scored import ScoredPredictions, score
from adacal_jax.reporting.analysis.segments import SegmentTable, segment_table
from adacal_jax.reporting.analysis.verdict import Verdict, overall_verdict, too_few_units, with_segments
from adacal_jax.reporting.results import SAVED, Analysis, Fit, RunFacts, Variant

_LARGE_INPUT = 1_000_000  # Progress is printed for inputs with at least this many values.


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
                checked(field, getattr(self, field.name))
        # A `calibrator` that is not a method's name is a path or, without a file suffix, a misspelt method.
        if self.scores_saved_calibrator and not Path(str(self.calibrator)).suffix:
            raise unknown("calibrator", self.calibrator, (*METHODS, "or the path of a calibrator.json"))

    @property
    def scores_saved_calibrator(self) -> bool:
        return self.calibrator not in (None, *METHODS)


class _Variants:
    """Scores the raw predictions, then each rescaled version (variant) of them.

    Attributes:
      events: the rows to score. For multi-label data, one for each cell.
      resampler: the bootstrap, shared so that comparisons between variants are paired.
      scored: each variant's predictions and metrics, by its name.
      fits: the scaling or calibrator behind each variant other than "raw".
      notes: warnings about those fits, for the report.
    """

    def __init__(self, predictions: Predictions, num_bins: int, announce: Callable[[str], None]):
        self._num_bins, self._announce = num_bins, announce
        self.events = predictions.task.events(predictions.test)
        self.resampler = Resampler(len(self.events), self.events.groups)
        self.raw = self.score(predictions, "the predictions")
        self.scored: dict[str, ScoredPredictions] = {"raw": self.raw}
        self.fits: dict[str, Fit] = {}
        self.notes: list[str] = []

    def score(self, predictions: Predictions, description: str) -> ScoredPredictions:
        self._announce(f"Scoring {description}")
        return score(predictions, self._num_bins, self.resampler)

    def add_temperature(self, scaling: Scaling, scaled: Predictions, fitted_on: str) -> None:
        """Adds the "temperature" variant, given the fitted `scaling` and the `scaled` predictions."""
        scored = self.scored["temperature"] = self.score(scaled, "the temperature-scaled predictions")
        # Temperature scaling is judged by top-label ECE, even for a binary task.
        effect = advice.scaling_outcome(
            "Temperature scaling",
            before=(self.raw.top_label.values["ece"], self.raw.top_label.floors["ece"]),
            after=(scored.top_label.values["ece"], scored.top_label.floors["ece"]),
        )
        self.fits["temperature"] = Fit(
            method="temperature",
            fitted_on=fitted_on,
            helped=effect.helped,
            text=effect.text,
            converged=scaling.converged,
            parameters=scaling.parameters,
        )
        if not scaling.converged:
            self.notes.append(
                "The temperature fit found no optimum between 0.01 and 100. "
                "Do not rely on the metrics after temperature scaling."
            )

    def _add_platt(self, fits: Fits) -> None:
        """Fits Platt scaling and adds the "platt" variant, or a note if the fit does not converge."""
        scaling, predictions = fits.platt()
        if not scaling.converged:
            self.notes.append(
                "Platt scaling cannot be computed: its fit has no finite optimum on these rows."
            )
            return
        scored = self.scored["platt"] = self.score(predictions, "the Platt-scaled predictions")
        effect = advice.scaling_outcome("Platt scaling", before=self.raw.ece, after=scored.ece)
        self.fits["platt"] = Fit(
            method="platt",
            fitted_on=fits.fitted_on,
            helped=effect.helped,
            text=effect.text,
            converged=scaling.converged,
            parameters=scaling.parameters,
        )

    def add_fitted(self, fits: Fits) -> Calibrator:
        """Fits and adds the "calibrated" variant, and "temperature" and "platt" if the task compares them.

        Returns the calibrator to save.
        """
        scalings = self.raw.predictions.task.scalings
        if "temperature" in scalings:
            scaling, scaled = fits.temperature()
            self.add_temperature(scaling, scaled, fits.fitted_on)
        self._announce("Choosing and fitting a calibrator")
        calibrator, calibrated = fits.calibrator()
        self._add_calibrated(calibrator, calibrated, fits.fitted_on, fits.warning)
        if "platt" in scalings:
            self._add_platt(fits)
        return calibrator

    def add_saved(self, calibrator: Calibrator) -> None:
        """Adds the "calibrated" variant, from the probabilities that `predict` would write."""
        raw = self.raw.predictions
        probs = np.asarray(
            calibrator.predict(raw.test.values, raw.test.segments, from_logits=raw.from_logits)
        )
        predictions = dataclasses.replace(raw, test=raw.test.with_values(probs), from_logits=False)
        self._add_calibrated(calibrator, predictions, fitted_on=SAVED, warning=None)

    def _add_calibrated(
        self, calibrator: Calibrator, predictions: Predictions | None, fitted_on: str, warning: str | None
    ) -> None:
        """Adds the calibrator's output, `predictions`. None means that it equals the raw predictions.

        `fitted_on` is "validation", "cross-fitted", or `SAVED` for a calibrator that was loaded from a file.
        """
        scored = self.raw if predictions is None else self.score(predictions, "the calibrated predictions")
        nll_change = comparison.differences(scored, self.raw, self.resampler).get("nll")
        self.scored["calibrated"] = scored
        effect = advice.calibrator_outcome(calibrator, self.raw, scored, nll_change)
        if fitted_on == SAVED and is_identity(calibrator):
            effect = advice.Effect(
                helped=False, text="The saved calibrator leaves the model's probabilities as they are."
            )
        elif warning:
            self.notes.append(f"Warning: {warning}")
        self.fits["calibrated"] = Fit(
            method=calibrator.method,
            fitted_on=fitted_on,
            helped=effect.helped,
            text=effect.text,
            candidates=dict(calibrator.candidates),
            segment_columns=[cut.column for cut in calibrator.cuts],
        )


def _normalised(predictions: Predictions) -> Predictions:
    """Drops the rows of weight 0, rescales the other weights, and numbers the groups from 0."""
    weights, notes = predictions.test.weights, predictions.notes
    for rows in (predictions.test, predictions.val):
        if rows is not None and rows.weights is not None and not rows.weights.any():
            raise UserError(f"Every row of {predictions.name} has weight 0.")
    if weights is not None and not weights.all():
        notes += (f"{np.sum(weights == 0):,} rows of weight 0 were left out.",)
    val = None if predictions.val is None else predictions.val.normalised()
    return dataclasses.replace(predictions, test=predictions.test.normalised(), val=val, notes=notes)


def _with_rule(
    rule: Rule, predictions: Predictions, fits: Fits | None, calibrator: Calibrator | None
) -> Calibrator:
    """Fits the rule's thresholds, and returns the calibrator to save with it.

    `fits` and `calibrator` are None if there were too few rows to fit one. The rule is then saved with a
    calibrator that leaves the probabilities as they are.
    """
    if fits is None or calibrator is None:
        # The test rows stand in for validation rows, as there are too few to cross-fit on.
        fits = Fits(dataclasses.replace(predictions, val=predictions.test), method="identity")
        calibrator, _ = fits.calibrator()
    if rule.kind != "costs":  # A rule from costs has no threshold to fit.
        # A threshold must hold for the rows' probabilities both from the saved calibrator and out of fold.
        rule = with_thresholds(rule, fits.rows, fits.for_thresholds(), predictions.class_names)
    return dataclasses.replace(calibrator, rule=rule)


def _decision_masks(rule: Rule, decided: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """Returns `[N]` masks of the cases that the rule called "positive", "referred" or got "wrong"."""
    masks = {"positive": decided == rule.positive} if rule.num_classes == 2 else {}
    if (decided == REFER).any():
        masks["referred"] = decided == REFER
    return masks | {"wrong": (decided != labels) & (decided != REFER)}


def _to_save(
    calibrator: Calibrator, rule: Rule | None, predictions: Predictions, options: Options
) -> Calibrator:
    """Returns the calibrator with the rule, and with the names of its label, weight and group columns.

    The names go in `reference`, its summary of the fitting rows, for `monitor` to look for in new rows.
    """
    assert calibrator.reference is not None
    # The options of `evaluate` name these columns. Those of a training run have no such fields.
    columns = {name: getattr(options, name, None) for name in ("weight_column", "group_column")}
    reference = dataclasses.replace(calibrator.reference, label_column=predictions.label_column, **columns)  # type: ignore[arg-type]
    return dataclasses.replace(calibrator, rule=rule, reference=reference)


def _verdict(
    tested: ScoredPredictions,
    calibrated: ScoredPredictions | None,
    segments: SegmentTable,
    base: BaseRate | None,
) -> Verdict:
    """Judges the `tested` predictions: overall, by segment, and against predicting the class frequencies.

    `base` holds the scores of the latter, and `calibrated` is the calibrator's output, if there is one.
    """
    # A model counts as informative if its NLL beats the base rate's, before or after calibration.
    best_nll = min(scored.top_label.values.get("nll", math.inf) for scored in (tested, calibrated or tested))
    # A base rate accuracy of 1 means that all rows are of one class, so no model could beat it.
    why_uninformative = tested.why_uninformative(base, best_nll) if base and base.accuracy < 1 else None
    # If there are too few independent rows to judge by, the verdict says only that.
    return too_few_units(tested.outcomes) or overall_verdict(tested.verdict(), segments, why_uninformative)


def _run_notes(run: RunFacts, verdict: Verdict, rule: Rule | None, predictions: Predictions) -> list[str]:
    notes = []
    # A steered method adapts its regularisation strength during training.
    if run.is_steered and run.history[-1]["strength"] == 0 and verdict.kind == "underconfident":
        notes.append(
            "The strength ended at 0, so steering could raise the confidence no further. Train for longer, "
            "or use the calibrator."
        )
    # A rule refers inputs that are unlike the training data. Older runs did not record which those are.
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
    baseline = None if baseline is None else _normalised(comparison.aligned(baseline, predictions))
    predictions = _normalised(predictions)
    is_large = progress and predictions.test.values.size >= _LARGE_INPUT
    variants = _Variants(
        predictions, options.num_bins, announce=lambda stage: say(f"{stage}...") if is_large else None
    )
    rule = options.requested_rule(predictions.task, predictions.repeated_id)
    if options.calibrate_by and (run or isinstance(predictions.task, MultiLabel)):
        raise UserError("The calibrator of a run or of multi-label scores takes no --calibrate_by.")
    # If no flag asks for a rule, use the run's saved one, provided that it has the same positive class.
    if rule is None and run and run.rule and run.rule.positive == predictions.task.positive:
        rule = run.rule

    # Calibrate: with the saved calibrator, with a temperature fitted while reading, or with new fits.
    calibrator = fits = None
    if saved is not None:
        variants.add_saved(saved)
        rule = saved.rule
    elif (scaled := predictions.scaled) is not None:
        variants.add_temperature(
            Scaling({"temperature": scaled.temperature}, scaled.converged),
            dataclasses.replace(predictions, test=scaled.rows.normalised()),
            scaled.fitted_on,
        )
    elif can_be_fitted(predictions):
        fits = Fits(predictions, options.calibrator or "auto", options.calibrate_by or ())
        calibrator = variants.add_fitted(fits)
    # The verdict is about the model's own output, which for some runs' methods is temperature-scaled.
    tested_name = "temperature" if run and run.is_scaled and calibrator else "raw"
    tested, calibrated = variants.scored[tested_name], variants.scored.get("calibrated")
    shipped = calibrated or variants.raw  # What `predict` would write.

    # Fit the decision rule, and apply it to the test rows.
    decision_masks, rule_results = {}, None
    is_held_out = predictions.val is not None or saved is not None  # Nothing is fitted on the test rows.
    if rule is not None:
        if saved is None:
            calibrator = _with_rule(rule, predictions, fits, calibrator)
            rule = calibrator.rule or rule
        decided = decided_by(rule, shipped)
        if is_held_out:  # Add a warning to the rule if these rows refute its guarantee.
            rule = with_refutations(rule, predictions.test, decided, predictions.class_names)
        rule_results = decision(rule, decided, variants.raw, is_held_out)
        decision_masks = _decision_masks(rule, decided.ravel(), variants.events.labels)
    if calibrator is not None:
        calibrator = _to_save(calibrator, rule, predictions, options)

    # Judge the calibration, and collect the notes.
    base = base_rate(predictions)
    segments = segment_table(
        variants.events.segments, tested.outcomes, calibrated.outcomes if calibrated else None, decision_masks
    )
    verdict = _verdict(tested, calibrated, segments, base)
    calibrated_verdict = None
    if calibrated is not None:
        calibrated_verdict = too_few_units(calibrated.outcomes) or with_segments(
            calibrated.verdict(), segments, calibrated=True
        )
    notes = [*predictions.notes, *limits(predictions), *variants.notes, *binary_limits(tested.binary)]
    if run:
        notes += _run_notes(run, verdict, rule, predictions)
    elif fits and not isinstance(predictions.task, MultiLabel):
        notes += advice.segment_advice(segments, options.calibrate_by or ())
    compared = None
    if baseline is not None:
        scored_baseline = variants.score(baseline, "the baseline")
        compared = comparison.compare(tested, scored_baseline, baseline.name, variants.resampler)

    # Fit conformal sets. Rows that share an ID are not independent, so they get no guarantee.
    conformal = None
    if not saved and not predictions.repeated_id:
        # Whether the folds' calibrators, or the one fitted on all the test rows, change the predictions.
        is_cross_fitted = not is_held_out and (
            shipped is not variants.raw or (calibrator is not None and calibrator.method != "identity")
        )
        conformal = guarantees(
            shipped,
            is_calibrated=calibrated is not None,
            saved_probabilities=fits.probabilities if fits and is_cross_fitted else None,
            coverage=options.coverage,
            max_error=options.max_error or DEFAULT_MAX_ERROR,
            certainty=options.certainty,
        )
    return Analysis(
        task=predictions.task.name,
        positive_label=predictions.class_names[predictions.task.positive] if tested.binary else None,
        num_bins=options.num_bins,
        reading=predictions.reading,
        variants={
            name: Variant(scored.top_label, scored.binary, variants.fits.get(name))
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
        confusion=default_confusion(shipped) if predictions.task.can_be_calibrated else None,
        decision=rule_results,
        guarantees=conformal,
        notes=notes,
        strength=run.history[-1]["strength"] if run else None,
        shift=run.shift if run else None,
        scored=variants.scored,
        calibrator=calibrator,
        applied=saved or calibrator,
        run=run,
    )
