"""Turns the metrics into a verdict in plain words."""

import dataclasses

from scipy import special

from adacal_jax.metrics.offline.outcomes import Outcomes
from adacal_jax.metrics.offline.summary import MetricSet
from adacal_jax.reporting.analysis.binary import BinaryMetrics
from adacal_jax.reporting.analysis.classes import LEVEL, ClassRow
from adacal_jax.reporting.analysis.segments import SegmentTable, flagged

_BINARY_LEVEL = LEVEL / 3  # Bonferroni correction for the binary verdict's three tests.
_SECONDARY_LEVEL = 0.005  # Stricter, so that the secondary tests add few false alarms.
_MIN_UNITS = 5  # The smallest effective sample size that gets a verdict.


@dataclasses.dataclass(frozen=True)
class Verdict:
    kind: str
    headline: str
    text: str


def percent(value: float) -> str:
    """Formats a fraction as a percentage with two decimals, or two significant digits below 0.1%."""
    return f"{value:.2%}" if value == 0 or abs(value) >= 1e-3 else f"{100 * value:.2g}%"


def beside_floor(error: float, floor: float) -> str:
    """Formats a calibration error with its noise floor, as in "2.00% (floor 1.00%)"."""
    return f"{percent(error)} (floor {percent(floor)})"


def _undetected(count: float, ece: float, floor: float, upper_bound: float) -> Verdict:
    """Returns the verdict for an ECE within noise. `upper_bound` is the top of its confidence interval."""
    return Verdict(
        "undetected",
        "No miscalibration detected",
        f"ECE is {percent(ece)}, and a perfectly calibrated model would score about {percent(floor)} by "
        f"chance. With {count:,} rows there is too little data to detect less than {percent(upper_bound)}: "
        "the true calibration error may be anything up to that.",
    )


def _hidden_in_bins(metrics: MetricSet) -> Verdict:
    """Returns the verdict for when equal-mass ECE is significant, but the usual, equal-width ECE is not."""
    equal_width = beside_floor(metrics.values["ece"], metrics.floors["ece"].mean)
    equal_mass = beside_floor(metrics.values["equal_mass_ece"], metrics.floors["equal_mass_ece"].mean)
    return Verdict(
        "uneven",
        "Miscalibrated in some confidence ranges",
        f"ECE is {equal_width}, which is within noise. But equal-mass ECE is {equal_mass}, "
        "which is significant: equal-width bins hide this model's miscalibration.",
    )


def top_label_verdict(metrics: MetricSet) -> Verdict:
    """Tests top-label ECE against its noise floor, and says in which direction the model is miscalibrated.

    A metric's noise floor is what a perfectly calibrated model would score by chance.
    """
    values, floors = metrics.values, metrics.floors
    if floors["ece"].p_value > LEVEL:  # ECE is not significant, but equal-mass ECE may be.
        if floors["equal_mass_ece"].p_value <= _SECONDARY_LEVEL:
            return _hidden_in_bins(metrics)
        return _undetected(
            values["count"], values["ece"], values["noise_floor"], upper_bound=metrics.intervals["ece"][1]
        )
    over, under = values["overconfidence_error"], values["underconfidence_error"]
    smaller_part = "underconfidence_error" if over > under else "overconfidence_error"
    # ECE is `over + under`. The verdict is "both" if the smaller part is over two thirds of the larger, or if
    # it is significant by itself and over a tenth of the larger.
    balance = values["confidence_balance"]  # The smaller part divided by the larger.
    if balance > 0.67 or (floors[smaller_part].p_value <= LEVEL and balance > 0.1):
        kind, headline = "both", "Both over- and underconfident"
        detail = f"Overconfidence contributes {percent(over)}, and underconfidence {percent(under)}."
    else:
        kind = "overconfident" if over > under else "underconfident"
        headline = kind.capitalize()
        accuracy = values["accuracy"]  # Mean confidence exceeds it by `over - under`.
        detail = f"Mean confidence is {percent(accuracy + over - under)}, and accuracy {percent(accuracy)}."
    text = f"ECE is {percent(values['ece'])}, against a noise floor of {percent(values['noise_floor'])}."
    return Verdict(kind, headline, f"{text} {detail}")


def beyond_top_label(metrics: MetricSet, classes: list[ClassRow]) -> str:
    """Returns text on per-class miscalibration to append to a top-label verdict, or "" if there is none."""
    if count := sum(row.flag is not None for row in classes):
        return (
            f" Apart from the top label, {count} of the {len(classes)} classes get too much or too little "
            "probability overall."
        )
    # Mention classwise ECE only if it is significant and top-label ECE is not.
    floor = metrics.floors.get("classwise_ece")
    if floor and floor.p_value <= _SECONDARY_LEVEL and metrics.floors["ece"].p_value > LEVEL:
        error = beside_floor(metrics.values["classwise_ece"], floor.mean)
        return (
            f" That is for the top label. Over all classes, classwise ECE is {error}, which is significant."
        )
    return ""


def _times(ratio: float) -> str:
    """Words a ratio above 1 to go before "too often": 1.2 gives "20%", 2.1 "twice", and 3 "3.0 times"."""
    if 1.7 <= ratio <= 2.4:
        return "twice"
    if ratio < 1.5:
        return f"{ratio - 1:.0%}"
    return f"{ratio:.1f} times" if ratio < 10 else f"{ratio:,.0f} times"


def _binary_findings(metrics: BinaryMetrics) -> dict[str, str]:
    """Returns a phrase for each significant miscalibration, keyed by its kind of verdict."""
    findings = {}
    ratio, slope = metrics.predicted_over_observed, metrics.slope
    if metrics.rate_p_value <= _BINARY_LEVEL:  # The mean prediction differs from the observed rate.
        if ratio is None:  # No row is positive.
            findings["too_often"] = "predicts the positive class too often"
        elif ratio.value > 1:
            findings["too_often"] = f"predicts the positive class about {_times(ratio.value)} too often"
        else:
            findings["too_rarely"] = (
                f"predicts the positive class too rarely, at {ratio.value:.0%} of its true rate"
            )
    # A two-sided z-test of whether the slope is 1. `ndtri` is the normal quantile function.
    if slope and abs(slope.value - 1) > -special.ndtri(_BINARY_LEVEL / 2) * slope.error:
        if slope.value > 1:
            findings["too_flat"] = "gives scores that are too close together"
        elif slope.high < 0:  # Its whole confidence interval is negative.
            findings["too_extreme"] = "gives higher scores to negatives"
        else:
            findings["too_extreme"] = "gives scores that are too extreme"
    if not findings and metrics.noise_floor.p_value <= _BINARY_LEVEL:  # Equal-mass ECE is significant.
        findings["uneven"] = "is miscalibrated in some score ranges"
    return findings


def binary_verdict(metrics: BinaryMetrics) -> Verdict:
    """Judges P(positive) by three tests: its mean, its calibration slope and its equal-mass ECE."""
    ece, floor = metrics.equal_mass_ece, metrics.noise_floor.mean
    # `findings` has a phrase for each significant test, keyed by its kind of verdict.
    if not (findings := _binary_findings(metrics)):
        return _undetected(metrics.count, ece.value, floor, upper_bound=ece.high)
    return Verdict(
        kind=next(iter(findings)),
        headline=f"The model {', and '.join(findings.values())}",
        text=f"The mean predicted probability is {percent(metrics.mean_prediction)}, "
        f"and the observed rate of positives is {percent(metrics.observed_rate.value)}. "
        f"The positive class's ECE is {percent(ece.value)}, against a noise floor of {percent(floor)}.",
    )


def _with_segments(verdict: Verdict, segments: SegmentTable, calibrated: bool) -> Verdict:
    """Adds the miscalibrated segments to a verdict: those after calibration if `calibrated`, else before.

    `segments` is by column and then by value. The kind "undetected" means no miscalibration overall.
    """
    if not (failing := flagged(segments, calibrated)):
        return verdict
    total = sum(map(len, segments.values()))
    count = f"{len(failing)} of {total} segments"
    # If most segments fail (and over two), the overall miscalibration explains them, so they are not listed.
    if verdict.kind != "undetected" and len(failing) > max(total / 2, 2):
        return dataclasses.replace(verdict, text=f"{verdict.text} It shows in {count}.")
    listed = "; ".join(
        f"{segment.name} (predicted {percent(segment.predicted)}, observed {percent(segment.observed)})"
        for segment in failing[:4]
    )
    text = f"Miscalibration is significant in {count}: {listed}{'; and more' if len(failing) > 4 else ''}."
    if verdict.kind == "undetected":
        return Verdict(
            "segments", f"Miscalibrated in {count}", f"{text} None is detected overall. {verdict.text}"
        )
    return dataclasses.replace(verdict, text=f"{verdict.text} {text}")


def overall_verdict(
    verdict: Verdict,
    outcomes: Outcomes,
    segments: SegmentTable,
    calibrated: bool = False,
    why_uninformative: str | None = None,
) -> Verdict:
    """Extends a verdict on calibration with the miscalibrated segments, and with any lack of skill.

    A verdict of the kind "undetected" claims no miscalibration: none was found, or there is too little data.

    Args:
      verdict: the verdict on all the rows together.
      outcomes: those rows. If they count as too few independent ones, the result says only that.
      segments: the results for subgroups of the rows, such as each country.
      calibrated: whether `verdict` is on a calibrator's output. The segments are then judged on it too.
      why_uninformative: why the model is no better than predicting the class frequencies, if that is so.
    """
    if not outcomes.is_iid and outcomes.effective_sample_size < _MIN_UNITS:
        cause = "weights" if outcomes.groups is None else "groups"
        return Verdict(
            "undetected",
            "Too little evidence to judge calibration",
            f"Because of their {cause}, the {len(outcomes):,} rows count as only "
            f"{outcomes.effective_sample_size:.1f} independent rows, so the metrics describe little more "
            "than those.",
        )
    verdict = _with_segments(verdict, segments, calibrated)
    if why_uninformative is None:
        return verdict
    text = f"{why_uninformative} {verdict.text}"
    if verdict.kind == "undetected":  # There is no miscalibration to keep in the headline.
        return Verdict("base_rate", "No better than the base rate", text)
    return Verdict(verdict.kind, f"No better than the base rate. {verdict.headline}", text)
