"""The plots of a report. To add one, yield it from `all_pictures` and list it in `_io.outputs`."""

import math
import textwrap
from collections.abc import Iterator

from matplotlib.figure import Figure

from adacal_jax._io.files import Json
from adacal_jax.reporting.analysis.segments import SegmentTable
from adacal_jax.reporting.analysis.verdict import beside_floor
from adacal_jax.reporting.rendering import drawing, run_plots
from adacal_jax.reporting.rendering.decision_plots import risk_coverage_picture, threshold_picture
from adacal_jax.reporting.rendering.page import Picture, stacked_figure
from adacal_jax.reporting.rendering.tables import shown_variants
from adacal_jax.reporting.results import Analysis, RunFacts

_MAX_SEGMENTS = 12
_DIAGRAM_FILES = {
    "raw": "reliability",
    "temperature": "reliability_scaled",
    "calibrated": "reliability_calibrated",
}
_SHIFT_LINES = {  # The mean lines in each plot of shift, as (metric, label, colour, style).
    "accuracy": [("accuracy", "", drawing.BLUE, "o-")],
    "ece": [
        ("ece", "As predicted", drawing.BLUE, "o-"),
        ("scaled_ece", "Temperature-scaled", drawing.RED, "o-"),
        ("noise_floor", "Noise floor", drawing.GREY, "--"),
    ],
}


def _reliability_diagrams(analysis: Analysis, is_top_label: bool) -> Iterator[Picture]:
    """Yields the reliability diagrams before and after calibration, on the same scale.

    If `is_top_label`, they plot accuracy against confidence in equal-width bins, above a histogram. Otherwise
    they plot the observed rate against P(positive) in equal-mass bins, with multi-label data pooled.
    """
    headings = shown_variants(analysis, is_run=analysis.run is not None)
    diagrams = {}
    for variant in headings:
        outcomes = analysis.scored[variant].outcomes
        diagrams[variant] = outcomes.diagram(
            outcomes.equal_width_bins if is_top_label else outcomes.equal_mass_bins
        )
    for variant, bins in diagrams.items():
        if is_top_label:
            figure, (ax, histogram) = stacked_figure(3.4, 1.1)  # Their heights, in inches.
            largest_share = max(diagram.share.max() for diagram in diagrams.values())
            drawing.draw_reliability(bins, analysis.num_bins, ax).set_xlabel("")
            drawing.draw_confidence_histogram(bins, analysis.num_bins, histogram).set_ylim(
                0, 1.05 * largest_share
            )
            caption = "Reliability diagram. Below the diagonal, confidence is too high."
        else:
            figure, (ax,) = stacked_figure(4.2)
            drawing.draw_binary_reliability(bins, drawing.shared_range(list(diagrams.values())), ax)
            caption = "Each point holds an equal share of rows. Below the diagonal, scores are too high."
        ece, floor = analysis.scored[variant].ece_and_floor
        # Of a heading such as "Calibrated (platt)", the title keeps only "Calibrated".
        title = f"{headings[variant].partition(' (')[0]}: ECE {beside_floor(ece, floor.mean)}"
        ax.set_title(title, fontsize="medium")
        yield Picture.of(_DIAGRAM_FILES[variant], caption, figure)


def _segment_diagrams(segments: SegmentTable) -> Picture:
    """Draws a grid of small reliability diagrams, one for each segment, four to a row."""
    panels = [  # (title, segment, bins)
        (f"{column}: {value}", segment, segment.diagram)
        for column, by_value in segments.items()
        for value, segment in by_value.items()
        if segment.diagram
    ]
    if len(panels) > _MAX_SEGMENTS:  # Keep the miscalibrated segments first, and then the largest.
        panels.sort(key=lambda panel: (not panel[1].is_miscalibrated, -panel[1].count))
        panels = panels[:_MAX_SEGMENTS]
    num_columns, num_rows = min(4, len(panels)), math.ceil(len(panels) / 4)
    figure = Figure(figsize=(0.6 + 2.1 * num_columns, 0.4 + 2.1 * num_rows), layout="constrained")
    limits = drawing.shared_range([bins for _, _, bins in panels])
    for index, (title, segment, bins) in enumerate(panels, 1):
        color = drawing.RED if segment.is_miscalibrated else drawing.BLUE
        ax = figure.add_subplot(num_rows, num_columns, index)
        drawing.draw_binary_reliability(bins, limits, ax, color=color, legend=False).set(xlabel="", ylabel="")
        # A long title is cut to about two lines.
        ax.set_title(textwrap.fill(title[:56], 28), fontsize="small", color=color, parse_math=False)
        ax.tick_params(labelsize="x-small")
    figure.supxlabel("Predicted", fontsize="small")
    figure.supylabel("Observed", fontsize="small")
    return Picture.of(
        "segments",
        "Reliability per segment after any calibration, on shared axes. Flagged segments are red.",
        figure,
    )


def _shift_curves(shift: Json) -> Picture:
    """Plots accuracy and ECE against the severity of corruption, from a run's `shift` results.

    `shift["corruptions"]` has each corruption's metrics at severities 1 to 5, and "by_severity" their means.
    """
    figure = Figure(figsize=(7, 3), layout="constrained")
    mean_by_severity = [shift["clean"], *shift["by_severity"]]
    for ax, name, title in zip(figure.subplots(1, 2), ("accuracy", "ece"), ("Accuracy", "ECE"), strict=True):
        drawing.styled(ax, "Severity (0 is clean)", title)
        for by_severity in shift["corruptions"].values():
            values = [metrics[name] for metrics in (shift["clean"], *by_severity)]
            ax.plot(values, color=drawing.GREY, alpha=0.3, linewidth=0.8)
        for key, label, color, style in _SHIFT_LINES[name]:
            ax.plot([metrics[key] for metrics in mean_by_severity], style, color=color, ms=4, label=label)
        ax.set_ylim(bottom=0)
        ax.yaxis.set_major_formatter(drawing.PERCENT)
        drawing.add_legend(ax)
    return Picture.of("shift", "Means over the corruptions. Each thin line is one corruption.", figure)


def _run_pictures(run: RunFacts) -> Iterator[Picture]:
    """Yields a training run's plots: its history and, where they were measured, shift and learned epochs."""
    if run.history[-1]["strength"] is not None:  # The method has a regularisation strength.
        figure, (upper, lower) = stacked_figure(1.8, 2.4)
        run_plots.plot_strength(run.history, ax=upper).set_xlabel("")
        run_plots.plot_validation_errors(run.history, ax=lower)
        caption = "The strength in each epoch, and the validation calibration errors after it."
        yield Picture.of("strength", caption, figure)
    elif len(run.history) > 1:
        figure, (ax,) = stacked_figure(3.2)
        run_plots.plot_validation_errors(run.history, ax=ax)
        # The page shows the plot named "strength" under "Training".
        yield Picture.of("strength", "The validation calibration errors after each epoch.", figure)
    if run.shift and "by_severity" in run.shift:
        yield _shift_curves(run.shift)
    if run.learned_epochs is not None:
        figure, (ax,) = stacked_figure(4.2)
        run_plots.plot_learned_epochs(run.learned_epochs, len(run.history), ax=ax)
        yield Picture.of(
            "learned_epochs",
            "The epoch from which each training example stayed correctly classified.",
            figure,
        )


def all_pictures(results: Analysis) -> Iterator[Picture]:
    is_top_label = results.task not in ("binary", "multilabel")
    yield from _reliability_diagrams(results, is_top_label)
    if not is_top_label:
        yield threshold_picture(results)
    if results.task != "multilabel":
        yield risk_coverage_picture(results)
    if results.segments:
        yield _segment_diagrams(results.segments)
    if results.run is not None:
        yield from _run_pictures(results.run)
