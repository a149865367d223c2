"""Draws the manual's pictures.

    python docs/make_pictures.py calibration
    python docs/make_pictures.py steering

report.png is a screenshot of the report that the README's `adacal evaluate` writes.
"""

import json
import sys
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

from adacal_jax import metrics, posthoc, reporting
from adacal_jax.reporting.rendering.drawing import PERCENT, styled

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


def steering() -> Figure:
    """The strength by share of the run, for each history in steering/."""
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    ax = styled(figure.subplots(), "Share of the run", "Strength of augmentation")
    for path in sorted(HERE.glob("steering/*.jsonl")):
        strengths = [json.loads(line)["strength"] for line in path.read_text().splitlines()]
        shares = np.arange(1, len(strengths) + 1) / len(strengths)
        ax.plot(shares, strengths, ".-", ms=4, label=path.stem.replace("_", " "))
    ax.xaxis.set_major_formatter(PERCENT)
    figure.legend(frameon=False, loc="outside lower center", ncols=2)
    return figure


if __name__ == "__main__":
    (name,) = sys.argv[1:]
    figure = {"calibration": calibration, "steering": steering}[name]()
    figure.savefig(HERE / f"{name}.png", dpi=110)
