"""The pictures of a report."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import special

from adacal_jax.reporting import plots, run_plots
from adacal_jax.reporting.analysis import Analysis
from adacal_jax.reporting.binary import positive_rows
from adacal_jax.reporting.page import Picture, stacked
from adacal_jax.reporting.predictions import Predictions, Rows
from adacal_jax.reporting.verdict import beside_floor


def _title(when: str, error: float, floor: float) -> str:
    return f"{when}: ECE {beside_floor(error, floor)}"


def _top_label_diagram(name: str, when: str, rows: Rows, figures: dict[str, Any], **options: Any) -> Picture:
    figure, (upper, lower) = stacked(3.9, 1.1)
    plots.plot_reliability(*rows, ax=upper, **options).set_xlabel("")
    plots.plot_confidence_histogram(*rows, ax=lower, **options)
    upper.set_title(_title(when, figures["ece"], figures["noise_floor"]), fontsize="medium")
    return Picture.of(name, f"{when}: reliability. Below the diagonal, confidence is too high.", figure)


def _binary_diagram(name: str, when: str, rows: Rows, figures: dict[str, Any], num_bins: int) -> Picture:
    figure, (upper, lower) = stacked(3.9, 1.1)
    scores = special.expit(rows.values)
    plots.plot_binary_reliability(scores, rows.labels, ax=upper, num_bins=num_bins).set_xlabel("")
    low, high = upper.get_xlim()
    edges = np.geomspace(low, high, 31) if upper.get_xscale() == "log" else np.linspace(low, high, 31)
    plots.styled(lower, "Predicted probability", "Rows").hist(
        scores.clip(edges[0], edges[-1]), list(edges), color=plots.GREY
    )
    upper.set_title(
        _title(when, figures["equal_mass_ece"]["value"], figures["noise_floor"]["mean"]), fontsize="medium"
    )
    return Picture.of(
        name,
        f"{when}: the positive class, on equal-mass bins. Below the diagonal, scores are too high.",
        figure,
    )


def prediction_pictures(predictions: Predictions, analysis: Analysis) -> Iterator[Picture]:
    results, test, bins = analysis.results, predictions.test, analysis.results["num_bins"]
    form = {"from_logits": predictions.from_logits, "top_label": predictions.top_label_only}
    if predictions.binary:
        odds, outcomes = positive_rows(test, predictions.from_logits, predictions.positive)
        odds = odds / results["temperature"] if "test_unscaled" in results else odds
        yield _binary_diagram("reliability", "As predicted", Rows(odds, outcomes), results["binary"], bins)
        if analysis.platt is not None:
            rows = Rows(analysis.platt.logits, outcomes)
            yield _binary_diagram("reliability_scaled", "Platt-scaled", rows, results["binary_scaled"], bins)
    else:
        raw = results.get("test_unscaled", results["test"])
        yield _top_label_diagram("reliability", "Unscaled", test, raw, num_bins=bins, **form)
        if analysis.tempered is not None:
            rows, when = Rows(analysis.tempered.logits, test.labels), f"At T = {results['temperature']:.2f}"
            yield _top_label_diagram(
                "reliability_scaled", when, rows, results["test_scaled"], num_bins=bins, from_logits=True
            )
    figure, (ax,) = stacked(4)
    plots.plot_risk_coverage(*test, ax=ax, **form)
    yield Picture.of(
        "risk_coverage", "The error rate if only the most confident predictions are kept, unscaled.", figure
    )


def run_pictures(history: run_plots.History, learned_epochs: np.ndarray | None) -> Iterator[Picture]:
    figure, (upper, lower) = stacked(1.7, 2.3)
    run_plots.plot_strength(history, ax=upper).set_xlabel("")
    run_plots.plot_validation_errors(history, ax=lower)
    yield Picture.of("strength", "The strength in each epoch, and the errors on validation after it.", figure)
    if learned_epochs is not None:
        figure, (ax,) = stacked(4)
        run_plots.plot_learned_epochs(learned_epochs, len(history), ax=ax)
        yield Picture.of(
            "learned_epochs",
            "The epoch from which each training example stayed correctly classified.",
            figure,
        )
