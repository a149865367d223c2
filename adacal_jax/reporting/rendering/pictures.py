"""The plots of a report. To add one, yield it from `all_pictures` and list it in `_io.outputs`."""

import textwrap
from collections.abc import Iterator

from matplotlib.figure import Figure

from adacal_jax._io.files import Json
from adacal_jax.metrics.offline.outcomes import Diagram
from adacal_jax.reporting.analysis.segments import SegmentTable
from adacal_jax.reporting.analysis.verdict import beside_floor
from adacal_jax.reporting.rendering import drawing, run_plots
from adacal_jax.reporting.rendering.decision_plots import decision_pictures
from adacal_jax.reporting.rendering.page import Picture, stacked
from adacal_jax.reporting.rendering.tables import shown_variants
from adacal_jax.reporting.results import Analysis, RunFacts

_MAX_SEGMENTS = 12


_DIAGRAM_FILES = {"raw": "reliability", "calibrated": "reliability_calibrated"}


def _diagrams(analysis: Analysis) -> list[tuple[str, str, Diagram]]:
    """Returns the file name, title and bins of each reliability diagram."""
    diagrams = []
    for name, heading in shown_variants(analysis, analysis.run is not None).items():
        scored = analysis.scored[name]
        ece, floor = scored.ece
        title = f"{heading.partition(' (')[0]}: ECE {beside_floor(ece, floor.mean)}"
        diagrams.append((_DIAGRAM_FILES.get(name, "reliability_scaled"), title, scored.diagram()))
    return diagrams


def _top_label_diagrams(analysis: Analysis) -> Iterator[Picture]:
    diagrams = _diagrams(analysis)
    tallest = max(bins.share.max() for _, _, bins in diagrams)
    for name, title, bins in diagrams:
        figure, (upper, lower) = stacked(3.4, 1.1)
        drawing.draw_reliability(bins, analysis.num_bins, upper).set_xlabel("")
        drawing.draw_shares(bins, analysis.num_bins, lower).set_ylim(0, 1.05 * tallest)
        upper.set_title(title, fontsize="medium")
        yield Picture.of(name, "Reliability diagram. Below the diagonal, confidence is too high.", figure)


def _binary_diagrams(analysis: Analysis) -> Iterator[Picture]:
    diagrams = _diagrams(analysis)
    limits = drawing.shared_range([bins for _, _, bins in diagrams])
    for name, title, bins in diagrams:
        figure, (ax,) = stacked(4.2)
        drawing.draw_rates(bins, limits, ax).set_title(title, fontsize="medium")
        yield Picture.of(
            name, "Each point holds an equal share of rows. Below the diagonal, scores are too high.", figure
        )


_DIAGRAMS = {
    "multilabel": _binary_diagrams,
    "binary": _binary_diagrams,
    "multiclass": _top_label_diagrams,
    "top_label": _top_label_diagrams,
}


def _segment_diagrams(segments: SegmentTable) -> Picture:
    panels = [
        (f"{column}: {value}", row, row.diagram)
        for column, rows in segments.items()
        for value, row in rows.items()
        if row.diagram
    ]
    if len(panels) > _MAX_SEGMENTS:
        panels = sorted(panels, key=lambda item: (not item[1].is_still_flagged, -item[1].count))[
            :_MAX_SEGMENTS
        ]
    num_columns, num_rows = min(4, len(panels)), -(-len(panels) // 4)
    figure = Figure(figsize=(0.6 + 2.1 * num_columns, 0.4 + 2.1 * num_rows), layout="constrained")
    limits = drawing.shared_range([bins for _, _, bins in panels])
    for index, (title, row, bins) in enumerate(panels, 1):
        color = drawing.RED if row.is_still_flagged else drawing.BLUE
        ax = figure.add_subplot(num_rows, num_columns, index)
        drawing.draw_rates(bins, limits, ax, color=color, legend=False).set(xlabel="", ylabel="")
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
    figure = Figure(figsize=(7, 3), layout="constrained")
    levels = [shift["clean"], *shift["by_severity"]]
    left, right = (
        drawing.styled(ax, "Severity (0 is clean)", name)
        for ax, name in zip(figure.subplots(1, 2), ("Accuracy", "ECE"), strict=True)
    )
    for severities in shift["corruptions"].values():
        for ax, name in ((left, "accuracy"), (right, "ece")):
            ax.plot(
                [metrics[name] for metrics in (shift["clean"], *severities)],
                color=drawing.GREY,
                alpha=0.3,
                linewidth=0.8,
            )
    left.plot([metrics["accuracy"] for metrics in levels], "o-", color=drawing.BLUE, ms=4)
    for name, label, color, style in (
        ("ece", "As predicted", drawing.BLUE, "o-"),
        ("scaled_ece", "Temperature-scaled", drawing.RED, "o-"),
        ("noise_floor", "Noise floor", drawing.GREY, "--"),
    ):
        right.plot([metrics[name] for metrics in levels], style, color=color, ms=4, label=label)
    right.legend(frameon=False, fontsize="small")
    for ax in (left, right):
        ax.set_ylim(bottom=0)
        ax.yaxis.set_major_formatter(drawing.PERCENT)
    return Picture.of("shift", "Means over the corruptions. Each thin line is one corruption.", figure)


def _run_pictures(run: RunFacts) -> Iterator[Picture]:
    if run.history[-1]["strength"] is not None:
        figure, (upper, lower) = stacked(1.8, 2.4)
        run_plots.plot_strength(run.history, ax=upper).set_xlabel("")
        run_plots.plot_validation_errors(run.history, ax=lower)
        caption = "The strength in each epoch, and the validation calibration errors after it."
        yield Picture.of("strength", caption, figure)
    elif len(run.history) > 1:
        figure, (ax,) = stacked(3.2)
        run_plots.plot_validation_errors(run.history, ax=ax)
        yield Picture.of("strength", "The validation calibration errors after each epoch.", figure)
    if run.shift and "by_severity" in run.shift:
        yield _shift_curves(run.shift)
    if run.learned_epochs is not None:
        figure, (ax,) = stacked(4.2)
        run_plots.plot_learned_epochs(run.learned_epochs, len(run.history), ax=ax)
        yield Picture.of(
            "learned_epochs",
            "The epoch from which each training example stayed correctly classified.",
            figure,
        )


def all_pictures(results: Analysis) -> Iterator[Picture]:
    """Yields every plot that applies to these results."""
    yield from _DIAGRAMS[results.task](results)
    yield from decision_pictures(results)
    if results.segments:
        yield _segment_diagrams(results.segments)
    if results.run is not None:
        yield from _run_pictures(results.run)
