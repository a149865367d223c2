"""The tables of metrics, as text cells for the console and the page."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from adacal_jax.metrics.noise import NoiseFloor
from adacal_jax.metrics.offline.summary import MetricSet
from adacal_jax.reporting.analysis.binary import BinaryMetrics, Estimate
from adacal_jax.reporting.analysis.classes import BaseRate
from adacal_jax.reporting.analysis.verdict import percent
from adacal_jax.reporting.results import Results

NAMES = {
    "accuracy": "Accuracy",
    "ece": "ECE",
    "overconfidence_error": "Overconfidence error",
    "underconfidence_error": "Underconfidence error",
    "nll": "NLL",
    "perplexity": "Perplexity",
    "brier": "Brier",
    "auroc": "AUROC",
    "average_precision": "Average precision",
    "aurc": "AURC",
    "confidence_balance": "Confidence balance",
    "mce": "MCE",
    "equal_mass_ece": "Equal-mass ECE",
    "debiased_ece": "Debiased ECE (L2)",
    "smooth_ece": "SmoothECE",
    "classwise_ece": "Classwise ECE",
    "top_label_brier": "Top-label Brier",
}
_NOT_PERCENT = ("nll", "perplexity", "brier", "top_label_brier", "auroc", "average_precision")


class Cell(NamedTuple):
    value: str
    interval: str = ""
    floor: str = ""
    p_value: str = ""


class MetricTable(NamedTuple):
    """The column headings, and each metric's row of cells by its title."""

    headings: list[str]
    rows: dict[str, list[Cell]]


def decimal(value: float) -> str:
    return f"{value:z.4f}"  # "z" turns -0.0000 into 0.0000.


def count_or_percent(value: float, cases: int | None) -> str:
    """Formats a share of the cases as their count, or as a percentage if they are weighted."""
    return percent(value) if cases is None else f"{round(value * cases):,}"


def _ratio(value: float) -> str:
    """Formats with two decimals, or with two significant digits if that would show 0.00 or a huge number."""
    return f"{value:z.2f}" if value == 0 or 0.005 <= abs(value) < 1e4 else f"{value:.2g}"


def _cell(
    format_value: Callable[[float], str],
    value: float | None,
    interval: Sequence[float] = (),
    floor: NoiseFloor | None = None,
) -> Cell:
    """Formats a metric's value, with its confidence interval `(low, high)` and noise floor if it has them."""
    if value is None or not math.isfinite(value):
        return Cell("n/a")
    interval_text = " to ".join(format_value(end) if math.isfinite(end) else "∞" for end in interval)
    if floor is None:
        return Cell(format_value(value), interval_text)
    return Cell(
        format_value(value), interval_text, floor=format_value(floor.mean), p_value=f"{floor.p_value:.3f}"
    )


def changes_anything(results: Results) -> bool:
    """Returns whether there is a calibrator, and it is not the identity."""
    fit = results.fit_summary("calibrated")
    return fit is not None and (fit.method != "identity" or bool(fit.segment_columns))


def _nll(results: Results, variant: str) -> float:
    """Returns a variant's NLL, or 0 if the results do not have it."""
    metrics = results.variants[variant].top_label.values if variant in results.variants else {}
    return metrics.get("nll") or 0


def shown_variants(results: Results, is_run: bool) -> dict[str, str]:
    """Returns a column heading for each version of the predictions to show, by the version's name.

    "raw" is always shown, and "calibrated" if the calibrator changes anything. "temperature" is shown for a
    training run, or if there is no calibrator.
    """
    headings = {"raw": "As predicted"}
    temperature_fit, calibrator_fit = results.fit_summary("temperature"), results.fit_summary("calibrated")
    temperature = temperature_fit.parameters["temperature"] if temperature_fit else 1
    # Leave out a temperature column that repeats another, as when the calibrator is that same temperature.
    repeats_calibrated = math.isclose(_nll(results, "temperature"), _nll(results, "calibrated"), rel_tol=1e-5)
    differs_from_raw = abs(temperature - 1) >= 5e-4  # It does not round to 1.000.
    if (is_run or calibrator_fit is None) and differs_from_raw and not repeats_calibrated:
        headings["temperature"] = f"At temperature {temperature:.3f}"
    if calibrator_fit is None or not changes_anything(results):
        return headings
    # For example, "Calibrated (platt, by region)". An underscore in the method's name becomes a comma.
    steps = [] if calibrator_fit.method == "identity" else [calibrator_fit.method.replace("_", ", ")]
    steps += [f"by {column}" for column in calibrator_fit.segment_columns]
    return headings | {"calibrated": f"Calibrated ({', '.join(steps)})"}


def _top_label_column(metrics: MetricSet) -> dict[str, Cell]:
    return {
        title: _cell(
            decimal if name in _NOT_PERCENT else percent,
            value=metrics.values[name],
            interval=metrics.intervals.get(name, ()),
            floor=metrics.floors.get(name),
        )
        for name, title in NAMES.items()
        if name in metrics.values
    }


def _binary_column(metrics: BinaryMetrics) -> dict[str, Cell]:
    def with_interval(
        format_value: Callable[[float], str], estimate: Estimate | None, floor: NoiseFloor | None = None
    ) -> Cell:
        return (
            _cell(format_value, estimate.value, (estimate.low, estimate.high), floor)
            if estimate
            else Cell("n/a")
        )

    return {
        "Observed rate": with_interval(percent, metrics.observed_rate),
        "Mean prediction": _cell(percent, metrics.mean_prediction),
        "Predicted / observed": with_interval(_ratio, metrics.predicted_over_observed),
        "Calibration slope": with_interval(_ratio, metrics.slope),
        "Calibration intercept": with_interval(_ratio, metrics.intercept),
        "ECE": with_interval(percent, metrics.equal_mass_ece, metrics.noise_floor),
        "NLL": _cell(decimal, metrics.nll),
        "Mean squared error": _cell(decimal, metrics.squared_error),
        "AUROC": with_interval("{:.3f}".format, metrics.auroc),
        "Average precision": _cell("{:.3f}".format, metrics.average_precision),
        "Accuracy at 50%": _cell(percent, metrics.accuracy),
    }


def _base_rate_scores(base: BaseRate, binary: BinaryMetrics | None) -> dict[str, str]:
    """Formats the scores of a model that predicts the class frequencies, by the metric's title."""
    if binary is None:
        return {"Accuracy": percent(base.accuracy), "NLL": decimal(base.nll), "Brier": decimal(base.brier)}
    return {
        "NLL": decimal(base.nll),
        "Mean squared error": decimal(base.brier / 2),  # The Brier score sums over both classes.
        "AUROC": "0.500",
        "Average precision": f"{binary.observed_rate.value:.3f}",  # That of a constant score.
        "Accuracy at 50%": percent(base.accuracy),
    }


def metric_table(results: Results, is_run: bool) -> MetricTable:
    """Builds the table of metrics, with a column for each shown variant and one for the base rate.

    They are the positive class's for a binary task, and otherwise the top label's.
    """
    columns = {}  # The cells, by heading and then by the metric's title.
    for name, heading in shown_variants(results, is_run).items():
        variant = results.variants[name]
        if results.task != "binary":
            columns[heading] = _top_label_column(variant.top_label)
        elif variant.binary:  # Older releases did not save them for every variant.
            columns[heading] = _binary_column(variant.binary)
    titles = next(iter(columns.values())).keys()  # Every column has the same ones.
    if results.base_rate:
        scores = _base_rate_scores(results.base_rate, results.variants[results.tested].binary)
        columns["Base rate"] = {title: Cell(scores.get(title, "")) for title in titles}
    return MetricTable(
        headings=list(columns),
        rows={title: [column[title] for column in columns.values()] for title in titles},
    )


def aligned(corner: str, table: MetricTable) -> list[str]:
    """Formats a table as lines of aligned text, with `corner` in the top-left cell."""
    grid = [[corner, *table.headings]]
    grid += [
        [name, *(cell.value + (f" (floor {cell.floor})" if cell.floor else "") for cell in cells)]
        for name, cells in table.rows.items()
    ]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in grid]
