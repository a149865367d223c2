"""Draws the manual's pictures.

    python docs/make_pictures.py calibration
    python docs/make_pictures.py steering STANDARD_RUN ADACAL_RUN
    python docs/make_pictures.py full_size

report.png is a screenshot of the report that the README's first command writes.
"""

import json
import sys
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

import adacal_jax
from adacal_jax import metrics, posthoc, reporting
from adacal_jax.reporting.rendering.drawing import GREY, PERCENT, styled

HERE = Path(__file__).parent


def calibration() -> Figure:
    """A simulated model whose logits are twice too large."""
    rng = np.random.default_rng(0)
    truth = 2.5 * rng.normal(size=(30_000, 10))
    labels = (truth + rng.gumbel(size=truth.shape)).argmax(1)
    calibrator = posthoc.calibrate(2 * truth[-5000:], labels[-5000:], from_logits=True)
    figure = Figure(figsize=(10, 3.3), layout="constrained")
    *diagrams, last = figure.subplots(1, 3)
    versions = {
        "Overconfident": jax.nn.softmax(2 * truth[:5000]),
        "Calibrated": calibrator.predict(2 * truth[:5000]),
    }
    for ax, (title, probs) in zip(diagrams, versions.items(), strict=True):
        reporting.plot_reliability(probs, labels[:5000], ax=ax)
        ax.set_title(f"{title}: ECE {metrics.ece(probs, labels[:5000]):.1%}", size=11)
    sizes = [100, 300, 1000, 3000, 10_000, 30_000]
    floors = [metrics.noise_floor(jax.random.key(0), truth[:n], labels[:n], from_logits=True) for n in sizes]
    low, mean, high = (100 * np.array([getattr(x, name) for x in floors]) for name in ("low", "mean", "high"))
    last.plot(sizes, mean, ".-")
    last.fill_between(sizes, low, high, alpha=0.2)
    last.set(xscale="log", xlabel="Test rows", ylabel="ECE of a perfect model (%)", ylim=(0, None))
    last.set_title("The noise floor", size=11)
    last.spines[["top", "right"]].set_visible(False)
    return figure


def steering(*folders: str) -> Figure:
    runs = [adacal_jax.load(folder) for folder in folders]
    figure = Figure(figsize=(10, 3.3), layout="constrained")
    *diagrams, last = figure.subplots(1, 3)
    for ax, run in zip(diagrams, runs, strict=True):
        saved, method = np.load(run.workdir / "predictions.npz"), run.description["config"]["method"]
        reporting.plot_reliability(saved["logits"], saved["labels"], from_logits=True, ax=ax)
        ax.set_title(f"{method}: ECE {run.test['ece']:.1%} (floor {run.test['noise_floor']:.1%})", size=11)
    reporting.plot_strength(runs[1].history, ax=last).set_title("Its share of mixing", size=11)
    return figure


def full_size() -> Figure:
    """Validation metrics and the steered strength by epoch, for each history in full_size/."""
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    labels = ("Validation accuracy", "Validation NLL", "Confidence − accuracy", "Strength")
    accuracy, nll, gap, strength = (
        styled(ax, "Epoch", label) for ax, label in zip(figure.subplots(2, 2).flat, labels, strict=True)
    )
    for path in sorted(HERE.glob("full_size/*.jsonl")):
        history = [json.loads(line) for line in path.read_text().splitlines()]
        epochs, val = [record["epoch"] for record in history], [record["val"] for record in history]
        curves = {
            accuracy: [scores["accuracy"] for scores in val],
            nll: [scores["nll"] for scores in val],
            gap: [scores["overconfidence_error"] - scores["underconfidence_error"] for scores in val],
            strength: [record["strength"] for record in history],
        }
        for ax, values in curves.items():
            ax.plot(epochs, values, ".-", ms=4, label=path.stem)
    gap.axhline(0, color=GREY, linestyle="--", linewidth=1)
    for ax in (accuracy, gap):
        ax.yaxis.set_major_formatter(PERCENT)
    accuracy.legend(frameon=False)
    return figure


if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    figure = {"calibration": calibration, "steering": steering, "full_size": full_size}[name](*arguments)
    figure.savefig(HERE / f"{name}.png", dpi=110)
