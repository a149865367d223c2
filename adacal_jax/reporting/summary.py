"""The table of figures and the advice, for the terminal and the page, from `results.json`'s content."""

import math
import shlex
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from adacal_jax._io import file_names
from adacal_jax._io.files import Json
from adacal_jax.analysis.verdict import percent

_TO_APPLY = "To apply it:"
NAMES = {
    "accuracy": "Accuracy",
    "ece": "ECE",
    "overconfidence_error": "Overconfidence error",
    "underconfidence_error": "Underconfidence error",
    "nll": "NLL",
    "brier": "Brier",
    "aurc": "AURC",
    "confidence_balance": "Confidence balance",
    "mce": "MCE",
    "equal_mass_ece": "Equal-mass ECE",
    "debiased_ece": "Debiased ECE (L2)",
    "smooth_ece": "SmoothECE",
    "classwise_ece": "Classwise ECE",
    "top_label_brier": "Top-label Brier",
}
MAIN_ROWS = 7  # Of the top label's. The page folds the rest away.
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

    def part(self, rows: slice) -> "Summary":
        return Summary(self.headings, dict(list(self.rows.items())[rows]))


def decimal(value: float) -> str:
    return f"{value:.4f}"


def _ratio(value: float) -> str:
    return f"{value:.2f}" if value == 0 or 0.005 <= abs(value) < 1e4 else f"{value:.2g}"


def _cell(
    show: Callable[[float], str],
    value: float | None,
    interval: Sequence | None = None,
    floor: Json | None = None,
) -> Cell:
    if value is None:
        return Cell("n/a")
    span = " to ".join("∞" if end is None else show(end) for end in interval or ())
    return (
        Cell(show(value), span, show(floor["mean"]), f"{floor['p_value']:.3f}")
        if floor
        else Cell(show(value), span)
    )


def _changes_anything(results: Json) -> bool:
    found = results.get("calibrator")
    return found is not None and (found["method"] != "identity" or bool(found["segment_columns"]))


def calibrator_adds_to(results: Json, plain: str) -> bool:
    """Whether the calibrator's figures are other than those after `plain` scaling.

    When cross-fitted they can be, though it is of that kind: each fold chooses for itself.
    """
    if not _changes_anything(results):
        return False
    scaled = results.get("binary_scaled" if plain == "platt" else "test_scaled")
    calibrated = results["binary_calibrated" if plain == "platt" else "test_calibrated"]
    return not (scaled and math.isclose(scaled["nll"] or 0, calibrated["nll"] or 0, rel_tol=1e-5))


def _columns(results: Json, plain: str, scaled: dict[str, str]) -> dict[str, str]:
    """Headings by the suffix of their keys."""
    columns = {"_unscaled" if "test_unscaled" in results else "": "As predicted"} | scaled
    if calibrator_adds_to(results, plain):
        found = results["calibrator"]
        parts = [] if found["method"] == "identity" else [found["method"]]
        parts += [f"by {column}" for column in found["segment_columns"]]
        columns["_calibrated"] = f"Calibrated ({', '.join(parts)})"
    return columns


def _at_temperature(results: Json, suffix: str) -> dict[str, str]:
    return {} if results["temperature"] is None else {suffix: f"At temperature {results['temperature']:.3f}"}


def _with_base_rate(summary: Summary, figures: dict[str, str]) -> Summary:
    rows = {name: [*cells, Cell(figures.get(name, ""))] for name, cells in summary.rows.items()}
    return Summary([*summary.headings, "Base rate"], rows)


def top_label_summary(results: Json) -> Summary:
    columns = _columns(results, "temperature", _at_temperature(results, "_scaled"))

    def cell(name: str, suffix: str) -> Cell:
        parts = (results[f"{part}{suffix}"].get(name) for part in ("test", "intervals", "floors"))
        return _cell(decimal if name in _NOT_PERCENT else percent, *parts)

    rows = {
        title: [cell(name, suffix) for suffix in columns]
        for name, title in NAMES.items()
        if name in results["test"]
    }
    summary = Summary(list(columns.values()), rows)
    base = results.get("base_rate")
    if not base:
        return summary
    return _with_base_rate(
        summary,
        {"Accuracy": percent(base["accuracy"]), "NLL": decimal(base["nll"]), "Brier": decimal(base["brier"])},
    )


def _binary_column(figures: Json) -> dict[str, Cell]:
    def estimate(show: Callable[[float], str], name: str, floor: Json | None = None) -> Cell:
        found = figures.get(name)
        return _cell(show, found["value"], (found["low"], found["high"]), floor) if found else Cell("n/a")

    return {
        "Observed rate": estimate(percent, "observed_rate"),
        "Mean prediction": _cell(percent, figures["mean_prediction"]),
        "Predicted / observed": estimate(_ratio, "predicted_over_observed"),
        "Calibration slope": estimate(_ratio, "slope"),
        "Calibration intercept": estimate(_ratio, "intercept"),
        "Equal-mass ECE": estimate(percent, "equal_mass_ece", figures["noise_floor"]),
        "NLL": _cell(decimal, figures["nll"]),
        "Mean squared error": _cell(decimal, figures["squared_error"]),
        "AUROC": estimate("{:.3f}".format, "auroc"),
        "Average precision": _cell("{:.3f}".format, figures.get("average_precision")),
        "Accuracy at 50%": _cell(percent, figures["accuracy"]),
    }


def binary_summary(results: Json, is_run: bool) -> Summary:
    """A run serves a temperature, and not Platt scaling, beside its calibrator."""
    if is_run:
        headings = _columns(results, "temperature", _at_temperature(results, "_tempered"))
    else:
        headings = _columns(
            results, "platt", {"_scaled": "After Platt scaling"} if "platt" in results else {}
        )
    headings = {suffix: title for suffix, title in headings.items() if f"binary{suffix}" in results} or {
        "": "As served"
    }
    columns = [_binary_column(results[f"binary{suffix}"]) for suffix in headings]
    summary = Summary(
        list(headings.values()), {name: [column[name] for column in columns] for name in columns[0]}
    )
    if not (base := results.get("base_rate")):
        return summary
    return _with_base_rate(
        summary,
        {
            "NLL": decimal(base["nll"]),
            "Mean squared error": decimal(base["brier"] / 2),
            "AUROC": "0.500",
            "Average precision": f"{results['binary']['observed_rate']['value']:.3f}",
            "Accuracy at 50%": percent(base["accuracy"]),
        },
    )


def summaries(results: Json, is_run: bool) -> list[tuple[str, Summary]]:
    """The main table and then the lesser ones, each with its title."""
    top = top_label_summary(results)
    if "binary" not in results:
        return [("Metrics", top.part(slice(MAIN_ROWS))), ("More figures", top.part(slice(MAIN_ROWS, None)))]
    return [
        ("The positive class", binary_summary(results, is_run)),
        *([("The top label", top)] if is_run else []),
    ]


def _fitted_how(fit: Json) -> str:
    if fit["fitted_on"] == "validation":
        return "It was fitted on the validation data."
    return "The figures are cross-fitted: each fifth was scored by a choice and a fit on the other four."


def advice(results: Json, is_run: bool, output: Path = Path()) -> list[str]:
    """What to do, in sentences. `output` is the report's folder, as the reader would name it."""
    scaling = results.get("platt" if "binary" in results and not is_run else "scaling")
    found = results.get("calibrator")
    if found is None:
        return [f"{scaling['text']} {_fitted_how(scaling)}"] if scaling else []
    sentences = [f"{found['text']} {_fitted_how(found)}" if _changes_anything(results) else found["text"]]
    if is_run:
        plain = "at the temperature" if "test_unscaled" in results else "as predicted"
        sentences.append(
            f"run.predict(x) is {plain}, and scaled=True at the temperature. calibrated=True, "
            "run.export and the predict "
            "command apply the calibrator."
        )
    elif found["helped"]:
        flag = shlex.quote(f"--calibrator={output / file_names.CALIBRATOR}")
        sentences.append(f"{_TO_APPLY} python -m adacal_jax.predict {flag} --input=NEW --output=OUT.csv")
    return sentences


def aligned(corner: str, summary: Summary) -> list[str]:
    grid = [[corner, *summary.headings]]
    grid += [
        [name, *(c.value + (f" (floor {c.floor})" if c.floor else "") for c in cells)]
        for name, cells in summary.rows.items()
    ]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    return [*("   ".join(map(str.ljust, row, widths)).rstrip() for row in grid), ""]


def closing_table(results: Json, is_run: bool = False, output: Path = Path()) -> str:
    """The figures, the verdict, the advice and the notes, as text."""
    rows = f"{results['test']['count']:,} test rows"
    lines = [f"Read as: {results['reading']}", ""] if results.get("reading") else []
    if is_run or "binary" not in results:
        lines += aligned(rows, top_label_summary(results))
    if "binary" in results:
        lines += [
            f"The positive class is {results['positive_label']!r}.",
            *aligned(rows, binary_summary(results, is_run)),
        ]
    sentences = [
        f"{results['verdict']['headline']}. {results['verdict']['text']}",
        *advice(results, is_run, output),
    ]
    sentences += [results["comparison"]["text"]] if results.get("comparison") else []
    for text in (*sentences, *results["notes"]):
        is_command = text.startswith(_TO_APPLY)
        lines.append(text if is_command else textwrap.fill(text, 110, break_on_hyphens=False))
    return "\n".join(lines)
