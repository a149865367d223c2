"""Describes the effect of scaling and calibration in plain words."""

import dataclasses
import shlex
from collections.abc import Sequence

import numpy as np

from adacal_jax._io.cells import key
from adacal_jax.metrics.offline.resampling import Floor
from adacal_jax.posthoc.calibrator import Calibrator
from adacal_jax.posthoc.table import maps_for
from adacal_jax.reporting.analysis.comparison import Difference
from adacal_jax.reporting.analysis.scored import ScoredPredictions
from adacal_jax.reporting.analysis.segments import SegmentTable
from adacal_jax.reporting.analysis.verdict import beside_floor

_EFFECTS = {
    "model": "helps",
    "baseline": "makes the predictions worse on these rows",
    None: "is applied, since cross-validation favours it, but its gain is within noise",
}


@dataclasses.dataclass(frozen=True)
class Effect:
    """Whether a scaling or calibrator helped significantly, and a sentence that describes its effect."""

    helped: bool
    text: str


def scaling_outcome(name: str, before: tuple[float, Floor], after: tuple[float, Floor]) -> Effect:
    """Says whether scaling lowered ECE by more than chance. `before` and `after` are (ECE, noise floor)."""
    ece_before, floor = before
    ece_after, floor_after = after
    helped = ece_before - ece_after > floor.high - floor.mean
    outcome = "helped" if helped else "gave no significant improvement"
    if ece_after >= ece_before:
        outcome = "did not help"
    change = f"from {beside_floor(ece_before, floor.mean)} to {beside_floor(ece_after, floor_after.mean)}"
    return Effect(helped, f"{name} {outcome}: ECE went {change}.")


def calibrator_outcome(
    calibrator: Calibrator, before: ScoredPredictions, after: ScoredPredictions, nll: Difference | None
) -> Effect:
    """Describes the calibrator's effect. `nll` is the paired difference, `after` minus `before`."""
    if calibrator.method == "identity" and not calibrator.cuts:
        reason = (
            "no calibrator significantly lowered its NLL"
            if calibrator.candidates
            else "no calibrator was tried"
        )
        return Effect(False, f"Leave the model as it is: {reason}.")
    name = maps_for(calibrator.multilabel)[calibrator.method].title
    if calibrator.cuts:
        correction = f"correction for each {' and each '.join(cut.column for cut in calibrator.cuts)}"
        name = f"A {correction}" if calibrator.method == "identity" else f"{name} with a {correction}"
    ece_before, _ = before.ece
    ece_after, floor = after.ece
    outcome = _EFFECTS[nll.better if nll else None]
    if not (nll and nll.better) and not calibrator.candidates:
        outcome = "is applied as asked, but its gain is within noise"
    losses = f"NLL goes from {nll.baseline:.4f} to {nll.model:.4f}, and " if nll else ""
    text = f"{name} {outcome}: {losses}ECE from {ece_before:.2%} to {beside_floor(ece_after, floor.mean)}."
    changed = after.rows.top.mean(np.asarray(before.rows.predicted != after.rows.predicted))
    if after.binary is None and changed:
        accuracies = (scored.top_label.values["accuracy"] for scored in (before, after))
        text += " It changes the top class in {:.1%} of the rows, and accuracy from {:.2%} to {:.2%}.".format(
            changed, *accuracies
        )
    if nll and nll.difference < 0 and ece_after > ece_before:
        text += " ECE rises although NLL falls: NLL also measures errors that ECE does not capture."
    if after.binary is not None and (
        calibrator.cuts or not maps_for(calibrator.multilabel)[calibrator.method].keeps_order
    ):
        text += " It can change the ranking of the scores."
    return Effect(nll is not None and nll.better == "model", text)


def segment_advice(segments: SegmentTable, corrected: Sequence[str]) -> list[str]:
    """Suggests `--calibrate_by` for the columns whose segments are still miscalibrated."""
    columns = [
        name
        for name, rows in segments.items()
        if key(name) not in map(key, corrected) and any(x.is_still_flagged for x in rows.values())
    ]
    flag = shlex.quote(f"--calibrate_by={','.join(columns)}")
    text = f"{flag} would correct the miscalibrated segments. Use it only if decisions may depend on them."
    return [text] if columns else []
