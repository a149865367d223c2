"""Plots of a sweep's runs, after Figures 5.1 and 1.2 of the thesis.

A `Column` holds the runs that share a dataset, a model and other settings (a setup). It maps the label of
each row, a method, to a `Record` for each of its seeds.
"""

import math
import textwrap
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from adacal_jax.metrics.offline.row_scores import score_rows
from adacal_jax.reporting.analysis.verdict import beside_floor
from adacal_jax.reporting.rendering import drawing
from adacal_jax.runs.sweeps.across_seeds import reported_test_logits, with_predictions
from adacal_jax.runs.sweeps.layout import Column, finished, strength_grid

_MAX_COLUMNS = 4
_MAX_DIAGRAMS = 32


def reliability_grid(column: Column, workdir: Path) -> Figure | None:
    """Plots one reliability diagram per method, from its lowest seed. Returns None if there are no runs."""
    # A row's runs are sorted by seed, so this is the lowest that has saved predictions.
    runs = [done[0] for records in column.values() if (done := with_predictions(workdir, records))]
    runs = runs[:_MAX_DIAGRAMS]
    if not runs:
        return None
    ncols, nrows = min(_MAX_COLUMNS, len(runs)), math.ceil(len(runs) / _MAX_COLUMNS)
    figure = Figure(figsize=(2.7 * ncols, 2.8 * nrows), layout="constrained")
    for index, run in enumerate(runs, 1):
        test = reported_test_logits(workdir, run)
        ax = figure.add_subplot(nrows, ncols, index)
        top_label = score_rows(test, from_logits=True, num_bins=run.setup["num_bins"]).top_label
        drawing.draw_reliability(top_label.diagram(top_label.equal_width_bins), top_label.num_bins, ax)
        ax.legend().remove()
        # Such as "ECE 2.00% (floor 1.00%)". The floor is what sampling noise alone would score.
        ece_text = f"ECE {beside_floor(run.metrics['ece'], run.metrics['noise_floor'])}"
        ax.set_title(f"{textwrap.fill(run.row_label, 34)}\n{ece_text}", fontsize="small", parse_math=False)
        ax.tick_params(labelsize="small")
    return figure


def smoothing_curve(column: Column) -> Figure | None:
    """Plots test over- and underconfidence against the fixed label-smoothing factor.

    Vertical lines mark the adaptive methods' final factors. Returns None without a grid of `ls` runs.
    """
    if not (runs_by_strength := strength_grid(column, "ls")):
        return None
    figure = Figure(figsize=(6, 3.8), layout="constrained")
    ax = drawing.styled(figure.add_subplot(), "Smoothing factor", "Error on test")
    for metric, label, color, style in (
        ("overconfidence_error", "Overconfidence", drawing.RED, "o-"),
        ("underconfidence_error", "Underconfidence", drawing.BLUE, "o-"),
        ("noise_floor", "Noise floor of their sum", drawing.GREY, "--"),
    ):
        means = [np.mean([run.metrics[metric] for run in runs]) for runs in runs_by_strength.values()]
        ax.plot(list(runs_by_strength), means, style, color=color, ms=4, label=label)
    for method, color in (("adaptive_ls", "black"), ("auto_ls", "#2f855a")):
        if runs := finished(column.get(method, [])):
            final = np.mean([run.metrics["final_strength"] for run in runs])
            ax.axvline(float(final), color=color, linestyle=":", label=f"{method} ended at {final:.3f}")
    ax.set_ylim(bottom=0)
    ax.yaxis.set_major_formatter(drawing.PERCENT)
    drawing.add_legend(ax)
    return figure
