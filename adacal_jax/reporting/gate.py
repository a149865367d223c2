"""`--fail_if`: conditions on the metrics that a report shows."""

import math
import operator
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from adacal_jax._io.cells import parse_number
from adacal_jax.errors import UserError
from adacal_jax.reporting.analysis.binary import Estimate
from adacal_jax.reporting.analysis.segments import flagged
from adacal_jax.reporting.results import Results, Variant

FAILED_STATUS = 3
_OPERATORS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
# A metric whose name ends in one of these is a fraction, so a limit above 1 is a mistake.
_FRACTION_SUFFIXES = (
    "ece",
    "accuracy",
    "mce",
    "auroc",
    "aurc",
    "error",
    "recall",
    "precision",
    ".referred",
    ".wrong",
)


class Condition(NamedTuple):
    name: str
    sign: str
    limit: float


def parse_conditions(texts: Sequence[str]) -> list[Condition]:
    """Parses conditions such as "ece>0.02" or "accuracy<90%". Raises `UserError` for a malformed one."""
    conditions = []
    for text in texts:
        match = re.fullmatch(r"\s*(?P<name>[\w.]+)\s*(?P<sign>>=|<=|>|<)(?P<limit>.+)", text)
        # "90%" parses as 0.9, and anything that is not a number as NaN.
        if not match or not math.isfinite(limit := parse_number(match["limit"])):
            raise UserError(
                f"--fail_if has {text!r}. Write a metric, < or >, and a number, in quotes: "
                "--fail_if='ece>0.02'."
            )
        if match["name"].lower().endswith(_FRACTION_SUFFIXES) and abs(limit) > 1:
            raise UserError(
                f"--fail_if has {text!r}, but that metric is a fraction. For a percentage write {limit:g}%."
            )
        limit = float(f"{limit:.15g}")  # 99.9 / 100 is 0.9990000000000001, which 0.999 would fail.
        conditions.append(Condition(match["name"].lower(), match["sign"], limit))
    return conditions


def variant_metrics(variant: Variant) -> dict[str, float | None]:
    """Returns, for one version of the predictions (such as raw), the metrics that a condition can name.

    The noise floor is left out, as no model controls it.
    """
    if (binary := variant.binary) is None:
        metrics = variant.top_label.values
    else:  # A binary task: the positive class's metrics. Of a value with an interval, only the value is kept.
        metrics = {
            name: metric.value if isinstance(metric, Estimate) else metric
            for name, metric in vars(binary).items()
        }
        # Two of them also get the names that the other tasks use.
        metrics |= {"ece": binary.equal_mass_ece.value, "brier": binary.squared_error}
    return {name: value for name, value in metrics.items() if name != "noise_floor"}


def report_metrics(results: Results) -> dict[str, float | None]:
    """Returns a report's metrics by the names that `--fail_if` uses, such as "ece" or "calibrated.ece".

    A name without a prefix is about the model's own predictions. If a saved calibrator was scored, it is
    about that calibrator's output, and the model's own get the prefix "raw.". A NaN metric becomes None.
    """
    if results.uses_saved_calibrator:
        variant_by_prefix = {"": "calibrated", "raw.": "raw"}
    else:  # `tested` is "raw", or "temperature" for a run whose method is temperature scaling.
        variant_by_prefix = {"": results.tested}
    if "calibrated" in results.variants:
        variant_by_prefix["calibrated."] = "calibrated"
    metrics = {
        prefix + name: value
        for prefix, variant in variant_by_prefix.items()
        for name, value in variant_metrics(results.variants[variant]).items()
    }
    if results.segments:
        metrics["flagged_segments"] = len(flagged(results.segments, calibrated=results.uses_saved_calibrator))
        if results.calibrated_verdict:  # There are calibrated predictions.
            metrics["calibrated.flagged_segments"] = len(flagged(results.segments, calibrated=True))
    if results.decision:  # Its `outcome` is the confusion matrix of the decision rule.
        metrics |= {
            f"decision.{name}": getattr(results.decision.outcome, name)
            for name in ("cost", "referred", "wrong")
        }
        if results.task == "multilabel":
            metrics["decision.macro_f1"] = results.decision.outcome.macro_f1
        if results.decision.guaranteed is not None:
            metrics["decision.guaranteed"] = int(results.decision.guaranteed)
    if results.comparison:
        for name, change in results.comparison.differences.items():
            key = f"difference.{name}"
            metrics |= {key: change.difference, f"{key}.low": change.low, f"{key}.high": change.high}
    return {name: None if value is None or math.isnan(value) else value for name, value in metrics.items()}


def failures(conditions: Sequence[Condition], metrics: Mapping[str, float | None]) -> list[str]:
    """Returns a message for each condition that holds. A missing metric raises, so it can never pass."""
    messages = []
    for name, sign, limit in conditions:
        if (value := metrics.get(name)) is None:
            available = ", ".join(
                key
                for key, metric in metrics.items()
                if metric is not None and not key.startswith("calibrated.")
            )
            raise UserError(
                f"--fail_if names {name!r}, which this report does not have. It has {available}, "
                "and calibrated.NAME if a calibrator was fitted."
            )
        if _OPERATORS[sign](value, limit):
            messages.append(f"Failed: {name} is {value:.6g}, which is {sign} {limit:g}.")
    return messages
