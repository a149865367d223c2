"""The table of figures, for the terminal and for the page."""

import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple

from adacal_jax.reporting.verdict import percent

_NAMES = {
    "accuracy": "Accuracy",
    "ece": "ECE",
    "overconfidence_error": "Overconfidence error",
    "underconfidence_error": "Underconfidence error",
    "confidence_balance": "Confidence balance",
    "mce": "MCE",
    "equal_mass_ece": "Equal-mass ECE",
    "debiased_ece": "Debiased ECE (L2)",
    "smooth_ece": "SmoothECE",
    "classwise_ece": "Classwise ECE",
    "nll": "NLL",
    "brier": "Brier",
    "top_label_brier": "Top-label Brier",
}
_NOT_PERCENT = ("nll", "brier", "top_label_brier")


class Cell(NamedTuple):
    value: str
    interval: str = ""
    floor: str = ""
    p_value: str = ""


class Summary(NamedTuple):
    """A table: the columns' headings, and each metric's cells by its name."""

    headings: list[str]
    rows: dict[str, list[Cell]]


def _decimal(value: float) -> str:
    return f"{value:.4f}"


def _cell(
    show: Callable[[float], str], value: float | None, interval: Any = None, floor: dict | None = None
) -> Cell:
    if value is None:
        return Cell("n/a")
    span = " to ".join("∞" if end is None else show(end) for end in interval or ())
    return Cell(show(value), span, *((show(floor["mean"]), f"{floor['p_value']:.3f}") if floor else ()))


def top_label_summary(results: dict[str, Any]) -> Summary:
    columns = {"_unscaled" if "test_unscaled" in results else "": "Unscaled"}
    if results["test_scaled"] is not None:
        columns["_scaled"] = f"At temperature {results['temperature']:.3f}"
    rows = {
        title: [
            _cell(
                _decimal if name in _NOT_PERCENT else percent,
                *(results[f"{part}{suffix}"].get(name) for part in ("test", "intervals", "floors")),
            )
            for suffix in columns
        ]
        for name, title in _NAMES.items()
        if name in results["test"]
    }
    return Summary(list(columns.values()), rows)


def binary_summary(results: dict[str, Any]) -> Summary:
    def estimate(show: Callable[[float], str], found: dict | None, floor: dict | None = None) -> Cell:
        return _cell(show, found["value"], (found["low"], found["high"]), floor) if found else Cell("n/a")

    def column(figures: dict[str, Any]) -> dict[str, Cell]:
        return {
            "Accuracy at 50%": _cell(percent, figures["accuracy"]),
            "Observed rate": estimate(percent, figures["observed_rate"]),
            "Mean prediction": _cell(percent, figures["mean_prediction"]),
            "Predicted / observed": estimate("{:.2f}".format, figures["predicted_over_observed"]),
            "Calibration slope": estimate("{:.2f}".format, figures["slope"]),
            "Calibration intercept": estimate("{:.2f}".format, figures["intercept"]),
            "Equal-mass ECE": estimate(percent, figures["equal_mass_ece"], figures["noise_floor"]),
            "NLL": _cell(_decimal, figures["nll"]),
            "Mean squared error": _cell(_decimal, figures["squared_error"]),
        }

    headings = {"binary": "As predicted", "binary_scaled": "After Platt scaling"}
    columns = {title: column(results[key]) for key, title in headings.items() if key in results}
    return Summary(
        list(columns), {name: [c[name] for c in columns.values()] for name in columns["As predicted"]}
    )


def _aligned(corner: str, summary: Summary) -> list[str]:
    grid = [[corner, *summary.headings]]
    grid += [
        [name, *(c.value + (f" (floor {c.floor})" if c.floor else "") for c in cells)]
        for name, cells in summary.rows.items()
    ]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    return [*("   ".join(map(str.ljust, row, widths)).rstrip() for row in grid), ""]


def closing_table(results: dict[str, Any], trained: bool = False) -> str:
    """The figures, the verdict and the notes, as text. A `trained` run always shows its top label."""
    binary, rows = "binary" in results, f"{results['test']['count']:,} test rows"
    lines = _aligned(rows, top_label_summary(results)) if trained or not binary else []
    if binary:
        lines += [
            f"The positive class is {results['positive_label']!r}.",
            *_aligned(rows, binary_summary(results)),
        ]
    scaling = results.get("platt" if binary else "scaling")
    sentences = [f"{results['verdict']['headline']}. {results['verdict']['text']}"]
    sentences += [f"{scaling['text']} It was {fitted_how(scaling)}."] if scaling else []
    return "\n".join([*lines, *(textwrap.fill(text, 100) for text in (*sentences, *results["notes"]))])


def fitted_how(scaling: dict[str, Any]) -> str:
    if scaling["fitted_on"] == "validation":
        return "fitted on the validation data"
    return "cross-fitted: each fifth of the rows was scaled by a fit on the other four"
