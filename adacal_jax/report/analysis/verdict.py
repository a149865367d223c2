"""The figures in plain words."""

import dataclasses

from scipy import special

from adacal_jax.metrics.offline.summary import MetricSet
from adacal_jax.report.analysis.binary import BinaryMetrics
from adacal_jax.report.analysis.classes import ClassRow
from adacal_jax.report.analysis.segments import SegmentTable, flagged

LEVEL = 0.05
_BINARY_LEVEL = LEVEL / 3  # The binary verdict rests on three tests.
_FINER_LEVEL = 0.005  # For a second look, which must add few false alarms.
_MINOR_PART = 0.1  # A part of ECE under this share of the other does not make a model "both".


@dataclasses.dataclass(frozen=True)
class Verdict:
    kind: str
    headline: str
    text: str


def percent(value: float) -> str:
    """Two decimals, or two significant digits for what is smaller."""
    return f"{value:.2%}" if value == 0 or abs(value) >= 1e-3 else f"{100 * value:.2g}%"


def beside_floor(error: float, floor: float) -> str:
    return f"{percent(error)} (floor {percent(floor)})"


def _undetected(count: float, error: float, floor: float, most: float) -> Verdict:
    return Verdict(
        "undetected",
        "No error detected",
        f"ECE is {percent(error)}, and a perfectly calibrated model would score about {percent(floor)} by "
        "chance. With "
        f"{count:,} rows there is too little data to detect less than {percent(most)}: "
        "the true error may be anything up to that.",
    )


def _hidden_in_bins(figures: MetricSet) -> Verdict:
    coarse, fine = (
        beside_floor(figures.values[name], figures.floors[name].mean) for name in ("ece", "equal_mass_ece")
    )
    return Verdict(
        "uneven",
        "Off in some ranges of confidence",
        f"ECE is {coarse}, which is within noise. But on bins of equal counts it is {fine}, which is not: "
        "bins of equal "
        "width hide this model's error.",
    )


def top_label_verdict(figures: MetricSet) -> Verdict:
    values, floors = figures.values, figures.floors
    if floors["ece"].p_value > LEVEL:
        if floors["equal_mass_ece"].p_value <= _FINER_LEVEL:
            return _hidden_in_bins(figures)
        return _undetected(values["count"], values["ece"], values["noise_floor"], figures.intervals["ece"][1])
    over, under = values["overconfidence_error"], values["underconfidence_error"]
    lesser = "underconfidence_error" if over > under else "overconfidence_error"
    # The lesser part counts if it is more than noise by itself, or nearly as large as the other.
    balance = values["confidence_balance"]
    if balance > 0.67 or (floors[lesser].p_value <= LEVEL and balance > _MINOR_PART):
        kind, headline = "both", "Both over- and underconfident"
        detail = f"Ranges of too much confidence add {percent(over)}, and of too little {percent(under)}."
    else:
        kind = "overconfident" if over > under else "underconfident"
        headline = kind.capitalize()
        accuracy = values["accuracy"]
        detail = f"Mean confidence is {percent(accuracy + over - under)}, and accuracy {percent(accuracy)}."
    error, floor = percent(values["ece"]), percent(values["noise_floor"])
    text = f"ECE is {error}, against a noise floor of {floor}. {detail}"
    return Verdict(kind, headline, text)


def beyond_top_label(figures: MetricSet, classes: list[ClassRow]) -> str:
    """What the other probabilities add to a top-label verdict, if anything."""
    if count := sum(row.flag is not None for row in classes):
        return (
            f" Apart from the top label, {count} of the {len(classes)} classes get too much or too little "
            "probability overall."
        )
    floor = figures.floors.get("classwise_ece")
    if floor and floor.p_value <= _FINER_LEVEL and figures.floors["ece"].p_value > LEVEL:
        error = beside_floor(figures.values["classwise_ece"], floor.mean)
        return f" That is for the top label. Over all classes, classwise ECE is {error}, which exceeds noise."
    return ""


def _times(ratio: float) -> str:
    if 1.7 <= ratio <= 2.4:
        return "twice"
    if ratio < 1.5:
        return f"{ratio - 1:.0%}"
    return f"{ratio:.1f} times" if ratio < 10 else f"{ratio:,.0f} times"


def _binary_findings(figures: BinaryMetrics) -> dict[str, str]:
    findings, ratio, slope = {}, figures.predicted_over_observed, figures.slope
    if figures.rate_p_value <= _BINARY_LEVEL:
        if ratio is None:
            findings["too_often"] = "predicts the positive class too often"
        elif ratio.value > 1:
            findings["too_often"] = f"predicts the positive class about {_times(ratio.value)} too often"
        else:
            findings["too_rarely"] = (
                f"predicts the positive class too rarely, at {ratio.value:.0%} of its true rate"
            )
    if slope and abs(slope.value - 1) > -special.ndtri(_BINARY_LEVEL / 2) * slope.error:
        if slope.value > 1:
            findings["too_flat"] = "gives scores that are too close together"
        elif slope.high < 0:
            findings["too_extreme"] = "gives higher scores to negatives"
        else:
            findings["too_extreme"] = "gives scores that are too extreme"
    if not findings and figures.noise_floor.p_value <= _BINARY_LEVEL:
        findings["uneven"] = "is off in some ranges of the score"
    return findings


def binary_verdict(figures: BinaryMetrics) -> Verdict:
    error, floor = figures.equal_mass_ece, figures.noise_floor.mean
    if not (findings := _binary_findings(figures)):
        return _undetected(figures.count, error.value, floor, error.high)
    return Verdict(
        next(iter(findings)),
        f"The model {', and '.join(findings.values())}",
        f"It predicts {percent(figures.mean_prediction)} positives, "
        f"and {percent(figures.observed_rate.value)} were. The "
        f"positive class's ECE is {percent(error.value)}, against a noise floor of {percent(floor)}.",
    )


def _with_segments(verdict: Verdict, segments: SegmentTable) -> Verdict:
    if not (found := flagged(segments)):
        return verdict
    listed = "; ".join(
        f"{column} {value} (predicted {percent(row.predicted)}, observed {percent(row.observed)})"
        for column, value, row in found[:4]
    )
    count = f"{len(found)} of {sum(map(len, segments.values()))} segments"
    text = f"Calibration is off beyond noise in {count}: {listed}{'; and more' if len(found) > 4 else ''}."
    if verdict.kind == "undetected":
        return Verdict(
            "segments", f"Off in {count}", f"{text} Over all rows together no error shows. {verdict.text}"
        )
    return dataclasses.replace(verdict, text=f"{verdict.text} {text}")


def overall_verdict(verdict: Verdict, segments: SegmentTable, why_uninformative: str | None) -> Verdict:
    """Adds the flagged segments, and any reason why the model is no better than the base rate."""
    verdict = _with_segments(verdict, segments)
    if why_uninformative is None:
        return verdict
    text = f"{why_uninformative} {verdict.text}"
    if verdict.kind == "undetected":
        return Verdict("base_rate", "No better than the base rate", text)
    return Verdict(verdict.kind, f"No better than the base rate. {verdict.headline}", text)
