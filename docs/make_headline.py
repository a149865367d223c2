"""Draws the README's picture from two run folders.

python docs/make_headline.py STANDARD_RUN ADACAL_RUN
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import adacal_jax
from adacal_jax import reporting

runs = [adacal_jax.load(folder) for folder in sys.argv[1:3]]
figure = Figure(figsize=(10, 3.3), layout="constrained")
*diagrams, last = figure.subplots(1, 3)
for ax, run in zip(diagrams, runs, strict=True):
    saved, method = np.load(run.workdir / "predictions.npz"), run.description["config"]["method"]
    reporting.plot_reliability(saved["logits"], saved["labels"], from_logits=True, ax=ax)
    ax.set_title(f"{method}: ECE {run.test['ece']:.1%} (floor {run.test['noise_floor']:.1%})", size=11)
reporting.plot_strength(runs[1].history, ax=last).set_title("Its share of mixing", size=11)
figure.savefig(Path(__file__).with_name("headline.png"), dpi=110)
