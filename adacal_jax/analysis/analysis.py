"""From `Predictions` to `Results`."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from adacal_jax._io.console import say
from adacal_jax._io.errors import UserError
from adacal_jax._io.settings import checked, setting
from adacal_jax._io.threads import on_one_thread
from adacal_jax.analysis import advice, comparison
from adacal_jax.analysis.calibration import Fits, can_be_fitted
from adacal_jax.analysis.classes import base_rate, class_table
from adacal_jax.analysis.guarantees import guarantees
from adacal_jax.analysis.limits import binary_limits, limits
from adacal_jax.analysis.results import Calibrated, Rescaled, Results, RunFacts
from adacal_jax.analysis.segments import segment_table
from adacal_jax.analysis.verdict import overall_verdict
from adacal_jax.analysis.version import ScoredPredictions
from adacal_jax.metrics.offline.resampling import Resampler
from adacal_jax.posthoc.table import METHODS
from adacal_jax.predictions.predictions import Predictions

_LONG_WORK = 1_000_000  # Values, from which on each stage is announced.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """What to compute. Each field is also a flag of `evaluate`."""

    num_bins: int = setting(15, "Bins of ECE.", least=1, below=1001)
    calibrator: str | None = setting(None, "The calibrator to fit and save. Default: auto.", choices=METHODS)
    coverage: float = setting(0.9, "How often prediction sets must hold the true class.", above=0, below=1)
    max_error: float = setting(0.05, "The error rate to stay under by abstaining.", above=0, below=1)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(Options):
            checked(field, getattr(self, field.name))


class _Analyst:
    def __init__(self, predictions: Predictions, options: Options, announce: Callable[[str], None]):
        self.predictions, self.options, self.announce = predictions, options, announce
        self.resampler = Resampler(len(predictions.test), predictions.test.groups)
        self.notes = limits(predictions)
        self.raw = self.version(predictions, "the predictions")

    def version(self, predictions: Predictions, what: str) -> ScoredPredictions:
        self.announce(f"Scoring {what}")
        return ScoredPredictions.of(predictions, self.options.num_bins, self.resampler)

    def tempered(self, fits: Fits) -> Rescaled:
        self.announce("Fitting a temperature")
        scaling, predictions = fits.temperature()
        version = self.version(predictions, "them at that temperature")
        if not scaling.converged:
            self.notes.append(
                "The temperature fit found no optimum between 0.01 and 100. "
                "Do not rely on the figures after temperature scaling."
            )
        return Rescaled(
            scaling,
            predictions,
            version,
            advice.scaling_outcome("Temperature scaling", self.raw, version, False),
        )

    def platt(self, fits: Fits) -> Rescaled | None:
        scaling, predictions = fits.platt()
        if not scaling.converged:
            self.notes.append(
                "Platt scaling cannot be computed: its fit has no finite optimum on these rows."
            )
            return None
        version = self.version(predictions, "them after Platt scaling")
        return Rescaled(
            scaling, predictions, version, advice.scaling_outcome("Platt scaling", self.raw, version, True)
        )

    def calibrated(self, fits: Fits) -> Calibrated:
        self.announce("Choosing and fitting a calibrator")
        calibrator, changed = fits.calibrator()
        version = self.raw if changed is None else self.version(changed, "them after calibration")
        nll = comparison.differences(version, self.raw, self.resampler).get("nll")
        return Calibrated(
            calibrator,
            changed or self.predictions,
            version,
            advice.calibrator_outcome(calibrator, self.raw, version, nll),
        )

    def compared(self, tested: ScoredPredictions, baseline: Predictions) -> comparison.Comparison:
        return comparison.compare(
            tested, self.version(baseline, "the baseline"), baseline.name, self.resampler
        )


def _ready(predictions: Predictions) -> Predictions:
    """Drops the rows of weight 0, and puts weights and groups as the figures need them."""
    weights, notes = predictions.test.weights, predictions.notes
    if any(
        rows is not None and rows.weights is not None and not rows.weights.any()
        for rows in (predictions.test, predictions.val)
    ):
        raise UserError(f"Every row of {predictions.name} has weight 0.")
    if weights is not None and not weights.all():
        notes += (f"{np.sum(weights == 0):,} rows of weight 0 were left out.",)
    val = None if predictions.val is None else predictions.val.normalised()
    return dataclasses.replace(predictions, test=predictions.test.normalised(), val=val, notes=notes)


@on_one_thread
def analyse(
    predictions: Predictions,
    options: Options,
    baseline: Predictions | None = None,
    run: RunFacts | None = None,
    progress: bool = False,
) -> Results:
    baseline = None if baseline is None else _ready(comparison.aligned(baseline, predictions))
    predictions = _ready(predictions)
    is_long = progress and predictions.test.values.size >= _LONG_WORK
    analyst = _Analyst(predictions, options, lambda stage: say(f"{stage}...") if is_long else None)
    fits = tempered = platt = calibrated = None
    if can_be_fitted(predictions):
        fits = Fits(predictions, options.calibrator or "auto")
        tempered = analyst.tempered(fits)
        calibrated = analyst.calibrated(fits)
        platt = analyst.platt(fits) if "platt" in predictions.task.scalings else None
    tested = tempered.version if tempered and run and run.is_scaled else analyst.raw

    classes = class_table(predictions, tested.scored)
    base = base_rate(predictions)
    segments = segment_table(
        predictions.test.segments, tested.outcomes, calibrated.version.outcomes if calibrated else None
    )
    best_nll = min(
        v.figures.values.get("nll", math.inf) for v in (tested, calibrated.version if calibrated else tested)
    )
    verdict = overall_verdict(tested, classes, segments, base, best_nll)
    notes = [
        *predictions.notes,
        *analyst.notes,
        *(binary_limits(tested.positive.figures) if tested.positive else ()),
    ]
    if run and run.is_steered and run.history[-1]["strength"] == 0 and verdict.kind == "underconfident":
        notes.append(
            "The strength ended at 0, so steering could raise the confidence no further. Train for longer, "
            "or use the calibrator."
        )

    # A cross-fitted calibrator has seen every row, so no guarantee would hold for its output.
    fresh = calibrated if predictions.val is not None else None
    rows, top = (
        (fresh.predictions, fresh.version.scored.top) if fresh else (predictions, analyst.raw.scored.top)
    )
    return Results(
        predictions=predictions,
        num_bins=options.num_bins,
        raw=analyst.raw,
        tested=tested,
        fitted_on=fits.fitted_on if fits else None,
        tempered=tempered,
        platt=platt,
        calibrated=calibrated,
        verdict=verdict,
        base_rate=base,
        classes=classes,
        segments=segments,
        comparison=analyst.compared(tested, baseline) if baseline else None,
        guarantees=guarantees(rows, top, fresh is not None, options.coverage, options.max_error),
        notes=notes,
        run=run,
    )
