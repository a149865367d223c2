"""Everything that a report says, and its form in `results.json`."""

import dataclasses
from typing import NamedTuple

import numpy as np

from adacal_jax._io.files import Json, jsonable
from adacal_jax.analysis.advice import Effect
from adacal_jax.analysis.calibration import Scaling
from adacal_jax.analysis.classes import BaseRate, ClassRow
from adacal_jax.analysis.comparison import Comparison
from adacal_jax.analysis.guarantees import Guarantees
from adacal_jax.analysis.segments import SegmentTable
from adacal_jax.analysis.verdict import Verdict
from adacal_jax.analysis.version import ScoredPredictions
from adacal_jax.compat.results import FORMAT_VERSION
from adacal_jax.posthoc.calibrator import Calibrator
from adacal_jax.predictions.predictions import Predictions
from adacal_jax.training.history import Epoch


class RunFacts(NamedTuple):
    """What a run adds to the report on its predictions."""

    settings: Json
    is_scaled: bool  # The method serves temperature-scaled probabilities.
    is_steered: bool
    history: list[Epoch]
    learned_epochs: np.ndarray | None
    shift: Json | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Rescaled:
    """The test rows after temperature scaling or Platt scaling."""

    scaling: Scaling
    predictions: Predictions
    version: ScoredPredictions
    outcome: Effect


@dataclasses.dataclass(frozen=True, eq=False)
class Calibrated:
    """The calibrator to keep, and the test rows after it or, when cross-fitted, after its like."""

    calibrator: Calibrator
    predictions: Predictions
    version: ScoredPredictions
    outcome: Effect


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Results:
    """`tested` is the model of the verdict: `raw`, or for `temperature_scaling` the tempered one."""

    predictions: Predictions
    num_bins: int
    raw: ScoredPredictions
    tested: ScoredPredictions
    fitted_on: str | None
    tempered: Rescaled | None
    platt: Rescaled | None
    calibrated: Calibrated | None
    verdict: Verdict
    base_rate: BaseRate | None
    classes: list[ClassRow]
    segments: SegmentTable
    comparison: Comparison | None
    guarantees: Guarantees | None
    notes: list[str]
    run: RunFacts | None

    def _versions(self) -> Json:
        versions = {
            "": self.tested,
            "_unscaled": None if self.raw is self.tested else self.raw,
            "_scaled": self.tempered.version if self.tempered else None,
            "_calibrated": self.calibrated.version if self.calibrated else None,
        }
        found: Json = {"test_scaled": None, "test_calibrated": None}
        for suffix, version in versions.items():
            if version is not None:
                figures = version.figures
                found |= {
                    f"test{suffix}": figures.values,
                    f"intervals{suffix}": figures.intervals,
                    f"floors{suffix}": figures.floors,
                }
        if self.raw.positive:  # Here "scaled" is Platt scaling.
            versions |= {
                "_tempered": versions["_scaled"],
                "_scaled": self.platt.version if self.platt else None,
            }
            found |= {
                f"binary{suffix}": v.positive.figures for suffix, v in versions.items() if v and v.positive
            }
            found["positive_label"] = self.predictions.class_names[self.predictions.task.positive]
        return found

    def _fits(self) -> Json:
        found: Json = {
            "temperature": self.tempered and self.tempered.scaling.parameters["temperature"],
            "calibrator": None,
        }
        for name, fit in (("scaling", self.tempered), ("platt", self.platt)):
            if fit is not None:
                found[name] = {
                    "fitted_on": self.fitted_on,
                    "converged": fit.scaling.converged,
                    **vars(fit.outcome),
                }
        if self.platt is not None:
            found["platt"] |= self.platt.scaling.parameters
        if self.calibrated is not None:
            kept = self.calibrated.calibrator
            found["calibrator"] = {
                "method": kept.method,
                "candidates": dict(kept.candidates),
                "segment_columns": [cut.column for cut in kept.cuts],
                "fitted_on": self.fitted_on,
                **vars(self.calibrated.outcome),
            }
        return found

    def to_json(self) -> Json:
        segments = {
            column: {
                value: {k: v for k, v in vars(row).items() if k != "diagram"} for value, row in rows.items()
            }
            for column, rows in self.segments.items()
        }
        return jsonable(
            {
                "format_version": FORMAT_VERSION,
                "num_bins": self.num_bins,
                "reading": self.predictions.reading,
                "verdict": self.verdict,
                "strength": self.run and self.run.history[-1]["strength"],
                **self._fits(),
                **self._versions(),
                "base_rate": self.base_rate,
                "segments": segments,
                "comparison": self.comparison,
                "conformal": self.guarantees,
                "shift": self.run and self.run.shift,
                "notes": self.notes,
                "classes": self.classes,
            }
        )
