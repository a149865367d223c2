"""What scaling and calibration did, in plain words."""

import dataclasses

import numpy as np

from adacal_jax.metrics.offline.resampling import Floor
from adacal_jax.posthoc.calibrator import Calibrator
from adacal_jax.posthoc.table import MAPS
from adacal_jax.report.analysis.comparison import Difference
from adacal_jax.report.analysis.scored import ScoredPredictions
from adacal_jax.report.analysis.verdict import beside_floor

_EFFECTS = {"model": "helps", "baseline": "does harm on these rows", None: "does not help beyond noise"}


@dataclasses.dataclass(frozen=True)
class Effect:
    helped: bool
    text: str


def scaling_outcome(name: str, before: tuple[float, Floor], after: tuple[float, Floor]) -> Effect:
    """Says whether scaling lowered ECE by more than chance. `before` and `after` are (ECE, noise floor)."""
    first, floor = before
    second, later_floor = after
    helped = first - second > floor.high - floor.mean
    words = "helped" if helped else "did not help beyond noise"
    if second >= first:
        words = "did not help"
    change = f"from {beside_floor(first, floor.mean)} to {beside_floor(second, later_floor.mean)}"
    return Effect(helped, f"{name} {words}: ECE went {change}.")


def calibrator_outcome(
    calibrator: Calibrator, before: ScoredPredictions, after: ScoredPredictions, nll: Difference | None
) -> Effect:
    if calibrator.method == "identity" and not calibrator.cuts:
        tried = (
            "no calibrator lowered its NLL beyond noise"
            if calibrator.candidates
            else "no calibrator was tried"
        )
        return Effect(False, f"Leave the model as it is: {tried}.")
    name = MAPS[calibrator.method].title
    if calibrator.cuts:
        correction = f"correction for each {' and each '.join(cut.column for cut in calibrator.cuts)}"
        name = f"A {correction}" if calibrator.method == "identity" else f"{name} with a {correction}"
    first, _ = before.ece
    second, floor = after.ece
    words = _EFFECTS[nll.better if nll else None]
    losses = f"NLL goes from {nll.baseline:.4f} to {nll.model:.4f}, and " if nll else ""
    text = f"{name} {words}: {losses}ECE from {first:.2%} to {beside_floor(second, floor.mean)}."
    changed = after.rows.top.mean(np.asarray(before.rows.predicted != after.rows.predicted))
    if after.binary is None and changed:
        accuracies = (version.top_label.values["accuracy"] for version in (before, after))
        text += " It changes the top class in {:.1%} of the rows, and accuracy from {:.2%} to {:.2%}.".format(
            changed, *accuracies
        )
    if nll and nll.difference < 0 and second > first:
        text += " So ECE rises while NLL, which also counts what ECE cannot see, falls."
    if after.binary is not None and (calibrator.cuts or not MAPS[calibrator.method].keeps_order):
        text += " It can change the order of the scores."
    return Effect(nll is not None and nll.better == "model", text)
