"""`--fail_if`: conditions on the figures that a report shows."""

import math
import operator
import re
from collections.abc import Sequence
from typing import NamedTuple

from adacal_jax._io.cells import number
from adacal_jax._io.errors import UserError
from adacal_jax._io.files import Json

FAILED_STATUS = 3
_OPERATORS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_SHARES = ("ece", "accuracy", "mce", "auroc", "aurc", "_error", "average_precision")


class Condition(NamedTuple):
    name: str
    sign: str
    limit: float


def parse_conditions(texts: Sequence[str]) -> list[Condition]:
    conditions = []
    for text in texts:
        match = re.fullmatch(r"\s*([\w.]+)\s*(>=|<=|>|<)(.+)", text)
        if not match or not math.isfinite(limit := number(match[3])):
            raise UserError(
                f"--fail_if has {text!r}. Write a figure, < or >, and a number, in quotes: "
                "--fail_if='ece>0.02'."
            )
        if match[1].lower().endswith(_SHARES) and abs(limit) > 1:
            raise UserError(
                f"--fail_if has {text!r}, but that figure is a fraction. For a percentage write {limit:g}%."
            )
        conditions.append(Condition(match[1].lower(), match[2], limit))
    return conditions


def _version(results: Json, suffix: str) -> dict[str, float | None]:
    """With two classes the report is about the positive one, and so are these."""
    found = results.get(f"binary{suffix}" if "binary" in results else f"test{suffix}") or {}
    figures = {
        name: x["value"] if isinstance(x, dict) else x for name, x in found.items() if name != "noise_floor"
    }
    if "binary" in results and found:
        figures |= {"ece": figures["equal_mass_ece"], "brier": figures["squared_error"]}
    return figures | ({"nll": math.inf} if figures.get("nll", 0) is None else {})


def _figures(results: Json) -> dict[str, float | None]:
    figures = _version(results, "") | {
        f"calibrated.{name}": x for name, x in _version(results, "_calibrated").items()
    }
    if results["segments"]:
        figures["flagged_segments"] = sum(
            row["flagged"] for rows in results["segments"].values() for row in rows.values()
        )
    for name, found in (results["comparison"] or {}).get("differences", {}).items():
        figures |= {f"difference.{name}": found["difference"]} | {
            f"difference.{name}.{end}": found[end] for end in ("low", "high")
        }
    return figures


def failures(conditions: Sequence[Condition], results: Json) -> list[str]:
    """A sentence for each condition that holds. A figure that is not there is an error, and never a pass."""
    figures, found = _figures(results), []
    for name, sign, limit in conditions:
        if (value := figures.get(name)) is None:
            known = ", ".join(
                key for key, x in figures.items() if x is not None and not key.startswith("calibrated.")
            )
            raise UserError(
                f"--fail_if names {name!r}, which this report does not have. It has {known}, "
                "and with a calibrator calibrated.NAME."
            )
        if _OPERATORS[sign](value, limit):
            found.append(f"Failed: {name} is {value:.6g}, which is {sign} {limit:g}.")
    return found
