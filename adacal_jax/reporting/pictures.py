"""The pictures of a report. A new one is yielded by `all_pictures`, and named in `ownership.PICTURES`."""

import textwrap
from collections.abc import Iterator

from matplotlib.figure import Figure

from adacal_jax._io.files import Json
from adacal_jax.analysis.results import Results, RunFacts
from adacal_jax.analysis.segments import SegmentTable
from adacal_jax.analysis.verdict import beside_floor
from adacal_jax.analysis.version import ScoredPredictions
from adacal_jax.reporting import drawing, run_plots
from adacal_jax.reporting.page import Picture, stacked
from adacal_jax.reporting.summary import calibrator_adds_to

_MOST_SEGMENTS = 12


def _shown_versions(results: Results) -> dict[str, tuple[str, ScoredPredictions]]:
    """By file name: the model as it is, after plain scaling, and after the calibrator if that differs."""
    shown = {"reliability": ("As predicted", results.raw)}
    plain = "platt" if results.raw.positive and results.run is None else "temperature"
    if plain == "platt" and results.platt is not None:
        shown["reliability_scaled"] = ("Platt-scaled", results.platt.version)
    elif plain == "temperature" and results.tempered is not None:
        shown["reliability_scaled"] = (
            f"At T = {results.tempered.scaling.parameters['temperature']:.2f}",
            results.tempered.version,
        )
    found = results.calibrated
    if found is not None and calibrator_adds_to(results.to_json(), plain):
        shown["reliability_calibrated"] = ("Calibrated", found.version)
    return shown


def _top_label_diagrams(results: Results) -> Iterator[Picture]:
    shown = _shown_versions(results)
    tallest = max(version.figures.diagram.share.max() for _, version in shown.values())
    for name, (when, version) in shown.items():
        figure, (upper, lower) = stacked(3.4, 1.1)
        values, bins = version.figures.values, version.figures.diagram
        drawing.draw_reliability(bins, results.num_bins, upper).set_xlabel("")
        drawing.draw_shares(bins, results.num_bins, lower).set_ylim(0, 1.05 * tallest)
        upper.set_title(
            f"{when}: ECE {beside_floor(values['ece'], values['noise_floor'])}", fontsize="medium"
        )
        yield Picture.of(name, f"{when}: reliability. Below the diagonal, confidence is too high.", figure)


def _binary_diagrams(results: Results) -> Iterator[Picture]:
    shown = {
        name: (when, version.positive)
        for name, (when, version) in _shown_versions(results).items()
        if version.positive
    }
    limits = drawing.shared_range([positive.diagram for _, positive in shown.values()])
    for name, (when, positive) in shown.items():
        figure, (ax,) = stacked(4.2)
        error = beside_floor(positive.figures.equal_mass_ece.value, positive.figures.noise_floor.mean)
        drawing.draw_rates(positive.diagram, limits, ax).set_title(f"{when}: ECE {error}", fontsize="medium")
        yield Picture.of(
            name,
            f"{when}: each point stands for an equal share. Below the diagonal, scores are too high.",
            figure,
        )


def _risk_coverage(results: Results) -> Picture:
    figure, (ax,) = stacked(4.2)
    drawing.draw_risk_coverage(*results.raw.figures.risk_coverage, ax)
    return Picture.of(
        "risk_coverage",
        "The error rate if only the most confident predictions are kept, as predicted.",
        figure,
    )


def _segment_diagrams(segments: SegmentTable) -> Picture:
    found = [(f"{column}: {value}", row) for column, rows in segments.items() for value, row in rows.items()]
    if len(found) > _MOST_SEGMENTS:
        found = sorted(found, key=lambda item: (not item[1].flagged, -item[1].count))[:_MOST_SEGMENTS]
    across, down = min(4, len(found)), -(-len(found) // 4)
    figure = Figure(figsize=(0.6 + 2.1 * across, 0.4 + 2.1 * down), layout="constrained")
    limits = drawing.shared_range([row.diagram for _, row in found])
    for place, (title, row) in enumerate(found, 1):
        color = drawing.RED if row.flagged else drawing.BLUE
        ax = figure.add_subplot(down, across, place)
        drawing.draw_rates(row.diagram, limits, ax, color, legend=False).set(xlabel="", ylabel="")
        ax.set_title(textwrap.fill(title[:56], 28), fontsize="small", color=color, parse_math=False)
        ax.tick_params(labelsize="x-small")
    figure.supxlabel("Predicted", fontsize="small")
    figure.supylabel("Observed", fontsize="small")
    return Picture.of(
        "segments", "Each segment as predicted, on the same axes. The flagged ones are red.", figure
    )


def _shift_curves(shift: Json) -> Picture:
    figure = Figure(figsize=(7, 3), layout="constrained")
    levels = [shift["clean"], *shift["by_severity"]]
    left, right = (
        drawing.styled(ax, "Severity (0 is clean)", name)
        for ax, name in zip(figure.subplots(1, 2), ("Accuracy", "ECE"), strict=True)
    )
    for found in shift["corruptions"].values():
        for ax, name in ((left, "accuracy"), (right, "ece")):
            ax.plot(
                [at[name] for at in (shift["clean"], *found)], color=drawing.GREY, alpha=0.3, linewidth=0.8
            )
    left.plot([at["accuracy"] for at in levels], "o-", color=drawing.BLUE, ms=4)
    for name, label, color, style in (
        ("ece", "As predicted", drawing.BLUE, "o-"),
        ("scaled_ece", "At the temperature", drawing.RED, "o-"),
        ("noise_floor", "Noise floor", drawing.GREY, "--"),
    ):
        right.plot([at[name] for at in levels], style, color=color, ms=4, label=label)
    right.legend(frameon=False, fontsize="small")
    for ax in (left, right):
        ax.set_ylim(bottom=0)
        ax.yaxis.set_major_formatter(drawing.PERCENT)
    return Picture.of("shift", "Means over the corruptions, each of which is a thin line.", figure)


def _run_pictures(run: RunFacts) -> Iterator[Picture]:
    figure, (upper, lower) = stacked(1.8, 2.4)
    run_plots.plot_strength(run.history, ax=upper).set_xlabel("")
    run_plots.plot_validation_errors(run.history, ax=lower)
    yield Picture.of("strength", "The strength in each epoch, and the errors on validation after it.", figure)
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


def all_pictures(results: Results) -> Iterator[Picture]:
    yield from _binary_diagrams(results) if results.raw.positive else _top_label_diagrams(results)
    yield _risk_coverage(results)
    if results.segments:
        yield _segment_diagrams(results.segments)
    if results.run is not None:
        yield from _run_pictures(results.run)
