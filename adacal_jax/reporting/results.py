"""The typed results of a report.

Renderers and gates read these fields, and `released_keys` maps them to JSON keys.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from adacal_jax._io import file_names
from adacal_jax._io.files import Json, from_jsonable, json_text, jsonable
from adacal_jax.decisions.rule import Rule
from adacal_jax.metrics.offline.summary import MetricSet
from adacal_jax.posthoc.calibrator import Calibrator
from adacal_jax.reporting.analysis.binary import BinaryMetrics
from adacal_jax.reporting.analysis.classes import BaseRate, ClassRow
from adacal_jax.reporting.analysis.comparison import Comparison
from adacal_jax.reporting.analysis.confusion import Confusion
from adacal_jax.reporting.analysis.decision import Decision
from adacal_jax.reporting.analysis.guarantees import Guarantees
from adacal_jax.reporting.analysis.scored import ScoredPredictions
from adacal_jax.reporting.analysis.segments import SegmentTable
from adacal_jax.reporting.analysis.verdict import Verdict
from adacal_jax.reporting.released_keys import from_released_keys, to_released_keys
from adacal_jax.training.history import Epoch

SAVED = "saved"


class RunFacts(NamedTuple):
    """What a training run adds to the report on its predictions."""

    settings: Json
    is_scaled: bool  # The method serves temperature-scaled probabilities.
    is_steered: bool  # The method adapts its regularisation strength during training.
    history: list[Epoch]
    learned_epochs: np.ndarray | None
    shift: Json | None = None
    rule: Rule | None = None  # The run's saved rule. Its costs or target apply unless flags ask for others.


@dataclasses.dataclass(frozen=True)
class FitSummary:
    """The scaling or calibrator behind a variant.

    Attributes:
      method: its name in `posthoc.table.MAPS`.
      fitted_on: "validation", "cross-fitted", or `SAVED` for a calibrator that was loaded.
      helped: whether it improved the predictions by more than sampling noise.
      text: its effect, in a sentence.
      parameters: the parameters of a temperature or Platt fit. When cross-fitted, the folds' medians.
      candidates: the cross-validated NLL of each calibrator that `auto` tried.
      segment_columns: the columns whose segments got corrections.
    """

    method: str
    fitted_on: str
    helped: bool = False
    text: str = ""
    converged: bool = True
    parameters: dict[str, float] = dataclasses.field(default_factory=dict)
    candidates: dict[str, float] = dataclasses.field(default_factory=dict)
    segment_columns: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, eq=False)
class Variant:
    """The test metrics of one version of the predictions. `binary` is set for a binary task."""

    top_label: MetricSet
    binary: BinaryMetrics | None = None
    fit: FitSummary | None = None


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Results:
    """Every number and sentence of a report.

    Attributes:
      task: the task's name.
      variants: "raw", and where they could be fitted "temperature", "platt" and "calibrated".
      tested: the variant that the verdict is about: "raw", or "temperature" for `temperature_scaling`.
      reading: one line that says how the input was read.
      calibrated_verdict: the verdict after calibration. `calibrated_classes` is likewise.
      confusion: the results of the top class, or of a threshold of 50%, after calibration.
      decision: the decision rule and its results, if one was asked for.
      strength: a run's final regularisation strength.
      shift: a run's metrics under distribution shift.
    """

    task: str
    positive_label: str | None
    num_bins: int
    reading: str | None
    variants: dict[str, Variant]
    tested: str
    verdict: Verdict
    base_rate: BaseRate | None
    classes: list[ClassRow]
    segments: SegmentTable
    comparison: Comparison | None
    calibrated_verdict: Verdict | None
    calibrated_classes: list[ClassRow]
    confusion: Confusion | None
    decision: Decision | None
    guarantees: Guarantees | None
    notes: list[str]
    strength: Any = None
    shift: Json | None = None

    @property
    def count(self) -> int:
        """The number of test rows."""
        return int(self.variants["raw"].top_label.values["count"])

    def fit_summary(self, variant: str) -> FitSummary | None:
        """Returns the scaling or calibrator behind `variant`, or None if there is none."""
        return self.variants[variant].fit if variant in self.variants else None

    @property
    def uses_saved_calibrator(self) -> bool:
        return (fit := self.fit_summary("calibrated")) is not None and fit.fitted_on == SAVED

    @staticmethod
    def from_json(saved: Json) -> "Results":
        """Reads the content of a `results.json` of any release."""
        return from_jsonable(Results, from_released_keys(saved))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Analysis(Results):
    """`Results`, with the row-level data that plots and exports need.

    Attributes:
      scored: the predictions behind each variant.
      calibrator: the calibrator to save, fitted on all the rows that may be used for fitting.
      applied_calibrator: the calibrator behind the "calibrated" variant: `calibrator`, or else a saved one.
    """

    scored: dict[str, ScoredPredictions]
    calibrator: Calibrator | None
    applied_calibrator: Calibrator | None
    run: RunFacts | None

    @property
    def final_predictions(self) -> ScoredPredictions:
        """The predictions that `predict` writes: the calibrated ones, if there is a calibrator."""
        return self.scored.get("calibrated", self.scored["raw"])

    def to_json(self) -> Json:
        """Returns the content of `results.json`."""
        return to_released_keys(
            # Only the fields of `Results`, without the row-level data that `Analysis` adds.
            {field.name: jsonable(getattr(self, field.name)) for field in dataclasses.fields(Results)}
        )

    def files(self, **more_results: object) -> dict[str, str | bytes]:
        """Returns the content of `results.json` and of any `calibrator.json`, by their file names.

        `more_results` are further entries for `results.json`.
        """
        calibrator = {} if self.calibrator is None else {file_names.CALIBRATOR: self.calibrator.to_json()}
        return {file_names.RESULTS: json_text(self.to_json() | more_results), **calibrator}
