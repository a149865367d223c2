"""From predictions to the content of `results.json`."""

from typing import Any, NamedTuple

import numpy as np

from adacal_jax import posthoc
from adacal_jax.files import plain
from adacal_jax.metrics.scores import PROBABILITY_FLOOR
from adacal_jax.reporting import verdict
from adacal_jax.reporting.binary import binary_figures, positive_rows
from adacal_jax.reporting.classes import class_table
from adacal_jax.reporting.figures import compute_figures
from adacal_jax.reporting.predictions import Predictions, Rows
from adacal_jax.reporting.run_files import FORMAT_VERSION
from adacal_jax.reporting.scaling import FEWEST_ROWS, Scaled, rescale

_AMPLE_VALIDATION = 500


class Analysis(NamedTuple):
    """`results`, and the test rows after temperature scaling and, for two classes, after Platt scaling."""

    results: dict[str, Any]
    tempered: Scaled | None
    platt: Scaled | None


def _limits(predictions: Predictions) -> list[str]:
    """What these rows cannot tell."""
    (values, labels), notes = predictions.test, []
    if predictions.top_label_only:
        notes.append(
            "NLL, the class-summed Brier score, classwise ECE and scaling cannot be computed from top-1 "
            "confidences."
        )
        labels = np.arange(2) if predictions.true_classes is None else predictions.true_classes
    else:
        own = values[np.arange(len(labels)), labels]
        if predictions.from_logits and (count := np.isneginf(own).sum()):
            notes.append(
                f"NLL is infinite (null): {count:,} rows give their true class a logit of -inf. No fit uses "
                "those."
            )
        if not predictions.from_logits and (count := (own < PROBABILITY_FLOOR).sum()):
            notes.append(
                f"{count:,} rows give their true class a probability under 1e-12, which was floored there. "
                "NLL and the scaling depend on that floor: save logits, or more digits."
            )
        if predictions.val is None and len(labels) < FEWEST_ROWS:
            notes.append(
                f"Scaling cannot be computed: it needs validation data, or {FEWEST_ROWS} rows to cross-fit "
                "on."
            )
        if predictions.val is not None and (count := len(predictions.val.labels)) < _AMPLE_VALIDATION:
            notes.append(f"The validation data has only {count} rows, so whatever is fitted on it is noisy.")
    if (labels == labels[0]).all():
        notes.append(
            "All rows are of one class, so recall and calibration of the other classes cannot be computed."
        )
    return notes


def _scaling_entry(
    name: str, scaled: Scaled, errors: tuple[float, float], floors: tuple[dict, dict]
) -> dict[str, Any]:
    return {
        "fitted_on": scaled.fitted_on,
        "converged": scaled.converged,
        **verdict.scaling_outcome(name, errors, floors),
    }


def _binary_entries(
    predictions: Predictions, num_bins: int, temperature: float
) -> tuple[dict[str, Any], Scaled | None, list[str]]:
    test, val = (
        rows and positive_rows(rows, predictions.from_logits, predictions.positive)
        for rows in (predictions.test, predictions.val)
    )
    assert test is not None
    before, notes = binary_figures(Rows(test.values / temperature, test.labels), num_bins), []
    entries = {
        "positive_label": predictions.class_names[predictions.positive],
        "binary": before,
        "verdict": verdict.binary_verdict(before),
    }
    if before["slope"] is None:
        notes.append(
            "The calibration slope cannot be computed: it needs positives and negatives whose scores overlap."
        )
    if not before["positives"]:
        notes.append("Predicted over observed, and the intercept, cannot be computed without a positive row.")
    platt = rescale(posthoc.fit_platt, test, val, from_logits=True)
    if platt is None or not platt.converged:
        notes += ["Platt scaling cannot be computed: its fit has no finite optimum on these rows."] * (
            platt is not None
        )
        return entries, None, notes
    after = binary_figures(Rows(platt.logits, test.labels), num_bins)
    errors = before["equal_mass_ece"]["value"], after["equal_mass_ece"]["value"]
    fit = _scaling_entry("Platt scaling", platt, errors, (before["noise_floor"], after["noise_floor"]))
    return (
        entries
        | {"binary_scaled": after, "platt": fit | {n: platt.parameter(n) for n in ("slope", "intercept")}},
        platt,
        notes,
    )


def analyse(predictions: Predictions, num_bins: int, scaled_is_test: bool = False) -> Analysis:
    """With `scaled_is_test`, the model under test is the scaled one, and the raw figures are `*_unscaled`."""
    test, notes = predictions.test, [*predictions.notes, *_limits(predictions)]
    figures, temperature = compute_figures(test, predictions.from_logits, num_bins), 1.0
    results = {"format_version": FORMAT_VERSION, "strength": None, "temperature": None, "num_bins": num_bins}
    entries: dict[str, Any] = figures.entries() | {"test_scaled": None}

    tempered = platt = None
    if not predictions.top_label_only:
        tempered = rescale(posthoc.fit_temperature, test, predictions.val, predictions.from_logits)
    if tempered is not None:
        after = compute_figures(Rows(tempered.logits, test.labels), True, num_bins)
        errors, floors = (
            (figures.values["ece"], after.values["ece"]),
            (figures.floors["ece"], after.floors["ece"]),
        )
        entries |= after.entries("_scaled") | {
            "scaling": _scaling_entry("Temperature scaling", tempered, errors, floors)
        }
        entries["temperature"] = tempered.parameter("temperature")
        if not tempered.converged:
            notes.append(
                "The temperature fit found no optimum between 0.01 and 100. Do not rely on the figures after "
                "temperature scaling." + " Platt scaling is a fit of its own." * predictions.binary
            )
        if scaled_is_test:
            entries |= figures.entries("_unscaled") | after.entries()
            figures, temperature = after, tempered.parameter("temperature")
    entries["verdict"] = verdict.top_label_verdict(figures)
    if predictions.binary:
        binary, platt, limits = _binary_entries(predictions, num_bins, temperature)
        entries |= binary
        notes += limits
    classes = class_table(predictions, temperature)
    if not predictions.binary:
        entries["verdict"]["text"] += verdict.beyond_top_label(figures, classes)
    entries |= {"notes": notes, "classes": classes}
    return Analysis(plain(results | entries), tempered, platt)
