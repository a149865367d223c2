"""Describes the effect of scaling and calibration in plain words."""

import dataclasses
import shlex
from collections.abc import Sequence

import numpy as np

from adacal_jax._io.cells import normalised_name
from adacal_jax.posthoc.calibrator import Calibrator
from adacal_jax.posthoc.table import maps_for
from adacal_jax.reporting.analysis.comparison import Difference
from adacal_jax.reporting.analysis.scored import ScoredPredictions
from adacal_jax.reporting.analysis.segments import SegmentTable
from adacal_jax.reporting.analysis.verdict import beside_floor
from adacal_jax.reporting.results import SAVED, FitSummary

# What the calibrator does, by `Difference.better`. The "baseline" is the uncalibrated model.
_PHRASE_BY_WINNER = {
    "model": "helps",
    "baseline": "makes the predictions worse on these rows",
    None: "is applied, since cross-validation favours it, but its gain is within noise",
}


def with_scaling_effect(fit: FitSummary, before: ScoredPredictions, after: ScoredPredictions) -> FitSummary:
    """Returns a temperature or Platt `fit` with `helped` (ECE fell by more than chance) and `text` set.

    Each ECE comes with its noise floor: the ECE that a perfectly calibrated model would score by chance.
    """
    # Temperature scaling is judged by top-label ECE, even for a binary task.
    ece_before, floor_before = (
        before.top_label_ece_and_floor if fit.method == "temperature" else before.ece_and_floor
    )
    ece_after, floor_after = (
        after.top_label_ece_and_floor if fit.method == "temperature" else after.ece_and_floor
    )
    # By chance alone, ECE varies by about the gap between the floor's mean and its 95th percentile.
    helped = ece_before - ece_after > floor_before.high - floor_before.mean
    outcome = "helped" if helped else "gave no significant improvement"
    if ece_after >= ece_before:
        outcome = "did not help"
    text = (
        f"{fit.method.capitalize()} scaling {outcome}: ECE went "
        f"from {beside_floor(ece_before, floor_before.mean)} to {beside_floor(ece_after, floor_after.mean)}."
    )
    return dataclasses.replace(fit, helped=helped, text=text)


def identity_text(calibrator: Calibrator, fitted_on: str) -> str:
    """Says why a calibrator changes nothing."""
    if fitted_on == SAVED:
        return "The saved calibrator leaves the model's probabilities as they are."
    if calibrator.candidates:  # The methods that were compared.
        return "Leave the model as it is: no calibrator significantly lowered its NLL."
    return "Leave the model as it is: no calibrator was tried."


def calibrator_text(
    calibrator: Calibrator, before: ScoredPredictions, after: ScoredPredictions, nll: Difference | None
) -> str:
    """Describes the calibrator's effect on NLL and ECE, and then its side effects.

    For example, "<Method> helps: NLL goes from 0.5000 to 0.4000, and ECE from 8.00% to 1.00% (floor 0.90%)."
    In the paired comparison `nll`, the "model" is `after` calibration, and the "baseline" is `before` it.
    """
    method = maps_for(is_multilabel=calibrator.multilabel)[calibrator.method]
    name = method.title
    if calibrator.cuts:  # It also corrects the segments of these columns.
        correction = f"correction for each {' and each '.join(cut.column for cut in calibrator.cuts)}"
        name = f"A {correction}" if calibrator.method == "identity" else f"{name} with a {correction}"
    winner = nll.better if nll else None  # "model", "baseline", or None if neither is significantly better.
    outcome = _PHRASE_BY_WINNER[winner]  # Such as "helps".
    if winner is None and not calibrator.candidates:  # Only `auto` has candidates, so the user chose it.
        outcome = "is applied as asked, but its gain is within noise"
    ece_before, _ = before.ece_and_floor
    ece_after, floor = after.ece_and_floor
    nll_text = f"NLL goes from {nll.baseline:.4f} to {nll.model:.4f}, and " if nll else ""
    text = f"{name} {outcome}: {nll_text}ECE from {ece_before:.2%} to {beside_floor(ece_after, floor.mean)}."

    # Add the side effects.
    is_binary = after.binary is not None  # Only a binary task has these metrics of the positive class.
    share_changed = after.row_scores.top_label.mean(  # A weighted mean over the rows.
        np.asarray(before.row_scores.predicted != after.row_scores.predicted)
    )
    if share_changed and not is_binary:
        text += (
            f" It changes the top class in {share_changed:.1%} of the rows, and accuracy from "
            f"{before.top_label_metrics.values['accuracy']:.2%} to "
            f"{after.top_label_metrics.values['accuracy']:.2%}."
        )
    if nll and nll.difference < 0 and ece_after > ece_before:
        text += " ECE rises although NLL falls: NLL also measures errors that ECE does not capture."
    if is_binary and (calibrator.cuts or not method.keeps_order):
        text += " It can change the ranking of the scores."
    return text


def segment_advice(segments: SegmentTable, corrected: Sequence[str]) -> list[str]:
    """Suggests `--calibrate_by` for the columns that have a miscalibrated segment. Returns one note or none.

    The `corrected` columns are left out, as that flag already names them.
    """
    columns = [
        name
        for name, by_value in segments.items()
        if normalised_name(name) not in map(normalised_name, corrected)
        and any(segment.is_miscalibrated for segment in by_value.values())
    ]
    flag = shlex.quote(f"--calibrate_by={','.join(columns)}")
    text = f"{flag} would correct the miscalibrated segments. Use it only if decisions may depend on them."
    return [text] if columns else []
