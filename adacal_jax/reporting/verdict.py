"""The figures in plain words."""

from typing import Any

from scipy import stats

from adacal_jax.reporting.figures import Figures

LEVEL = 0.05
_BINARY_LEVEL = LEVEL / 3  # The binary verdict rests on three tests.
_FINER_LEVEL = 0.005  # For a second look, which must add few false alarms.
_MINOR_PART = 0.1  # A part of ECE under this share of the other does not make a model "both".


def percent(value: float) -> str:
    """Two decimals, or two significant digits for what is smaller."""
    return f"{value:.2%}" if value == 0 or abs(value) >= 1e-3 else f"{100 * value:.2g}%"


def beside_floor(error: float, floor: float) -> str:
    return f"{percent(error)} (floor {percent(floor)})"


def _undetected(count: int, error: float, floor: float, most: float) -> dict[str, str]:
    return {
        "kind": "undetected",
        "headline": "No error detected",
        "text": f"ECE is {percent(error)}, and a perfectly calibrated model would score about "
        f"{percent(floor)} by chance. With {count:,} rows there is too little data to detect less than "
        f"{percent(most)}: the true error may be anything up to that.",
    }


def _hidden_in_bins(figures: Figures) -> dict[str, str]:
    coarse, fine = (
        beside_floor(figures.values[name], figures.floors[name]["mean"]) for name in ("ece", "equal_mass_ece")
    )
    return {
        "kind": "uneven",
        "headline": "Off in some ranges of confidence",
        "text": f"ECE is {coarse}, which is within noise. But on bins of equal counts it is {fine}, which is "
        "not: bins of equal width hide this model's error.",
    }


def top_label_verdict(figures: Figures) -> dict[str, str]:
    values, floors = figures.values, figures.floors
    if floors["ece"]["p_value"] > LEVEL:
        if floors["equal_mass_ece"]["p_value"] <= _FINER_LEVEL:
            return _hidden_in_bins(figures)
        return _undetected(values["count"], values["ece"], values["noise_floor"], figures.intervals["ece"][1])
    over, under = values["overconfidence_error"], values["underconfidence_error"]
    lesser = "underconfidence_error" if over > under else "overconfidence_error"
    # The lesser part counts if it is more than noise by itself, or nearly as large as the other.
    balance = values["confidence_balance"]
    if balance > 0.67 or (floors[lesser]["p_value"] <= LEVEL and balance > _MINOR_PART):
        kind, headline = "both", "Both over- and underconfident"
        detail = f"Ranges of too much confidence add {percent(over)}, and of too little {percent(under)}."
    else:
        kind = "overconfident" if over > under else "underconfident"
        headline = kind.capitalize()
        accuracy = values["accuracy"]
        detail = f"Mean confidence is {percent(accuracy + over - under)}, and accuracy {percent(accuracy)}."
    error, floor = percent(values["ece"]), percent(values["noise_floor"])
    text = f"ECE is {error}, against a noise floor of {floor}. {detail}"
    return {"kind": kind, "headline": headline, "text": text}


def beyond_top_label(figures: Figures, classes: list[dict[str, Any]]) -> str:
    """What the other probabilities add to a top-label verdict, if anything."""
    if flagged := sum(row["flag"] is not None for row in classes):
        return (
            f" Apart from the top label, {flagged} of the {len(classes)} classes get too much or too little "
            "probability overall."
        )
    floor = figures.floors.get("classwise_ece")
    if floor and floor["p_value"] <= _FINER_LEVEL and figures.floors["ece"]["p_value"] > LEVEL:
        error = beside_floor(figures.values["classwise_ece"], floor["mean"])
        return f" That is for the top label. Over all classes, classwise ECE is {error}, which exceeds noise."
    return ""


def _times(ratio: float) -> str:
    if 1.7 <= ratio <= 2.4:
        return "twice"
    return (
        f"{ratio - 1:.0%}" if ratio < 1.5 else f"{ratio:.1f} times" if ratio < 10 else f"{ratio:,.0f} times"
    )


def binary_verdict(binary: dict[str, Any]) -> dict[str, str]:
    count, positives, mean, slope = (
        binary["count"],
        binary["positives"],
        binary["mean_prediction"],
        binary["slope"],
    )
    error, floor = binary["equal_mass_ece"], binary["noise_floor"]
    ratio = mean * count / positives if positives else 0
    findings = []
    # A binomial varies more than unequal probabilities with the same mean do, so this test is cautious.
    if stats.binomtest(positives, count, mean).pvalue <= _BINARY_LEVEL:
        if mean * count > positives:
            findings.append(
                (
                    "too_often",
                    f"predicts the positive class {f'about {_times(ratio)} ' if positives else ''}too often",
                )
            )
        else:
            findings.append(
                ("too_rarely", f"predicts the positive class too rarely, at {ratio:.0%} of its true rate")
            )
    if slope and abs(slope["value"] - 1) > stats.norm.isf(_BINARY_LEVEL / 2) * slope["error"]:
        extreme = slope["value"] < 1
        kind, word = ("too_extreme", "extreme") if extreme else ("too_flat", "close together")
        findings.append(
            (
                kind,
                "gives higher scores to negatives"
                if slope["high"] < 0
                else f"gives scores that are too {word}",
            )
        )
    if not findings and floor["p_value"] <= _BINARY_LEVEL:
        findings.append(("uneven", "is off in some ranges of the score"))
    if not findings:
        return _undetected(count, error["value"], floor["mean"], error["high"])
    return {
        "kind": findings[0][0],
        "headline": f"The model {', and '.join(words for _, words in findings)}",
        "text": f"It predicts {percent(mean)} positives, and {percent(positives / count)} were. The positive "
        f"class's ECE is {percent(error['value'])}, against a noise floor of {percent(floor['mean'])}.",
    }


def scaling_outcome(name: str, errors: tuple[float, float], floors: tuple[dict, dict]) -> dict[str, Any]:
    """Whether scaling lowered ECE by more than ECE varies by chance."""
    helped = errors[0] - errors[1] > floors[0]["high"] - floors[0]["mean"]
    words = "helped" if helped else "did not help" if errors[1] >= errors[0] else "did not help beyond noise"
    before, after = (beside_floor(e, f["mean"]) for e, f in zip(errors, floors, strict=True))
    return {"helped": helped, "text": f"{name} {words}: ECE went from {before} to {after}."}
