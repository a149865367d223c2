"""The tables of metrics, as text cells for the console and the page."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from adacal_jax.metrics.offline.resampling import Floor
from adacal_jax.reporting.analysis.binary import BinaryMetrics, Estimate
from adacal_jax.reporting.analysis.verdict import percent
from adacal_jax.reporting.results import Results, Variant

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
MAIN_ROWS = 7  # The other top-label metrics go in a collapsed table.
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

    def part(self, rows: slice) -> "MetricTable":
        """Returns a table with only this slice of the rows."""
        return MetricTable(self.headings, dict(list(self.rows.items())[rows]))


def decimal(value: float) -> str:
    return f"{value:.4f}"


def per_thousand(value: float) -> str:
    """Formats a share, or a mean cost, as an amount per 1,000 cases. A small amount keeps two digits."""
    amount = round(1000 * value, 8) + 0.0
    return f"{amount:,.0f}" if abs(amount) >= 10 else f"{amount:.2g}"


def _ratio(value: float) -> str:
    return f"{value:.2f}" if value == 0 or 0.005 <= abs(value) < 1e4 else f"{value:.2g}"


def _cell(
    show: Callable[[float], str],
    value: float | None,
    interval: Sequence[float] = (),
    floor: Floor | None = None,
) -> Cell:
    if value is None or not math.isfinite(value):
        return Cell("n/a")
    span = " to ".join(show(end) if math.isfinite(end) else "∞" for end in interval)
    return (
        Cell(show(value), span, show(floor.mean), f"{floor.p_value:.3f}")
        if floor
        else Cell(show(value), span)
    )


def changes_anything(results: Results) -> bool:
    """Returns whether there is a calibrator, and it is not the identity."""
    fit = results.fit("calibrated")
    return fit is not None and (fit.method != "identity" or bool(fit.segment_columns))


def _nll(variant: Variant) -> float:
    return (
        variant.binary.nll if variant.binary else variant.top_label.values["nll"] if variant.top_label else 0
    )


def shown_variants(results: Results, scaling: str) -> dict[str, str]:
    """Returns the heading of each variant to show: raw, after `scaling`, and calibrated.

    `scaling` is left out where it repeats the calibrator.
    """
    headings = {"raw": "As predicted"}
    fit, calibrator = results.fit(scaling), results.fit("calibrated")
    temperature = fit.parameters.get("temperature") if fit else None
    if fit:
        headings[scaling] = (
            "After Platt scaling" if temperature is None else f"At temperature {temperature:.3f}"
        )
    if calibrator is None or not changes_anything(results):
        return headings
    parts = [] if calibrator.method == "identity" else [calibrator.method.replace("_", ", ")]
    parts += [f"by {column}" for column in calibrator.segment_columns]
    if fit and (
        parts == [scaling]
        or math.isclose(_nll(results.variants[scaling]), _nll(results.variants["calibrated"]), rel_tol=1e-5)
    ):
        del headings[scaling]
        parts = [f"temperature {temperature:.3f}"] if temperature and parts == [scaling] else parts
    return headings | {"calibrated": f"Calibrated ({', '.join(parts)})"}


def _table(columns: dict[str, dict[str, Cell]], base_rate: dict[str, str] | None) -> MetricTable:
    titles = next(iter(columns.values()))
    if base_rate:
        columns = columns | {"Base rate": {title: Cell(base_rate.get(title, "")) for title in titles}}
    return MetricTable(
        list(columns), {title: [column[title] for column in columns.values()] for title in titles}
    )


def top_label_table(results: Results) -> MetricTable:
    """Builds the table of top-label metrics, with a column for each shown variant and the base rate."""
    columns = {}
    for variant, heading in shown_variants(results, "temperature").items():
        if metrics := results.variants[variant].top_label:
            columns[heading] = {
                title: _cell(
                    decimal if name in _NOT_PERCENT else percent,
                    metrics.values[name],
                    metrics.intervals.get(name, ()),
                    metrics.floors.get(name),
                )
                for name, title in NAMES.items()
                if name in metrics.values
            }
    if (base := results.base_rate) is None:
        return _table(columns, None)
    return _table(
        columns, {"Accuracy": percent(base.accuracy), "NLL": decimal(base.nll), "Brier": decimal(base.brier)}
    )


def _binary_column(metrics: BinaryMetrics) -> dict[str, Cell]:
    def estimate(show: Callable[[float], str], x: Estimate | None, floor: Floor | None = None) -> Cell:
        return _cell(show, x.value, (x.low, x.high), floor) if x else Cell("n/a")

    return {
        "Observed rate": estimate(percent, metrics.observed_rate),
        "Mean prediction": _cell(percent, metrics.mean_prediction),
        "Predicted / observed": estimate(_ratio, metrics.predicted_over_observed),
        "Calibration slope": estimate(_ratio, metrics.slope),
        "Calibration intercept": estimate(_ratio, metrics.intercept),
        "ECE": estimate(percent, metrics.equal_mass_ece, metrics.noise_floor),
        "NLL": _cell(decimal, metrics.nll),
        "Mean squared error": _cell(decimal, metrics.squared_error),
        "AUROC": estimate("{:.3f}".format, metrics.auroc),
        "Average precision": _cell("{:.3f}".format, metrics.average_precision),
        "Accuracy at 50%": _cell(percent, metrics.accuracy),
    }


def binary_table(results: Results, scaling: str) -> MetricTable:
    """Builds the table of positive-class metrics. `scaling` names the plain scaling method to show."""
    headings = shown_variants(results, scaling)
    shown = {title: metrics for name, title in headings.items() if (metrics := results.variants[name].binary)}
    columns = {title: _binary_column(metrics) for title, metrics in shown.items()}
    if (base := results.base_rate) is None:
        return _table(columns, None)
    return _table(
        columns,
        {
            "NLL": decimal(base.nll),
            "Mean squared error": decimal(base.brier / 2),
            "AUROC": "0.500",
            "Average precision": f"{next(iter(shown.values())).observed_rate.value:.3f}",
            "Accuracy at 50%": percent(base.accuracy),
        },
    )


def aligned(corner: str, table: MetricTable) -> list[str]:
    """Formats a table as lines of aligned text, with `corner` in the top-left cell."""
    grid = [[corner, *table.headings]]
    grid += [
        [name, *(c.value + (f" (floor {c.floor})" if c.floor else "") for c in cells)]
        for name, cells in table.rows.items()
    ]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    return [*("   ".join(map(str.ljust, row, widths)).rstrip() for row in grid), ""]
