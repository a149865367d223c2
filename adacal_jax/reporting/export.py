"""Writing calibrated probabilities."""

import csv
import io
from pathlib import Path

import numpy as np
from scipy import special

from adacal_jax.errors import UserError
from adacal_jax.files import atomic, make_folder
from adacal_jax.reporting.analysis import Analysis
from adacal_jax.reporting.escaping import csv_text
from adacal_jax.reporting.predictions import Predictions


def check_export(path: Path, predictions: Predictions, sources: list[Path]) -> None:
    if path.suffix.lower() not in (".csv", ".npy", ".npz"):
        raise UserError(f"--export must name a .csv, .npy or .npz file, not {path}.")
    if path.exists() and any(source.exists() and path.samefile(source) for source in sources):
        raise UserError(f"--export would overwrite the input {path}. Choose another name.")
    if predictions.top_label_only:
        raise UserError(
            "--export needs every class's probability, and this table has top-1 confidences only."
        )
    make_folder(path.parent, "--export")


def export_calibrated(path: Path, predictions: Predictions, analysis: Analysis) -> None:
    """`[N, K]` probabilities in the input's order: Platt-scaled for two classes, else temperature-scaled."""
    scaled = analysis.platt if predictions.binary else analysis.tempered
    if scaled is None or not scaled.converged:
        raise UserError("There is nothing to export: no scaling could be fitted. The report says why.")
    logits = scaled.logits
    if predictions.binary:
        logits = logits[:, None] * (np.arange(2) == predictions.positive)
    probs, labels, names = special.softmax(logits, axis=1), predictions.test.labels, predictions.class_names
    with atomic(path) as file:
        if path.suffix.lower() == ".npy":
            np.save(file, probs)
        elif path.suffix.lower() == ".npz":
            np.savez(file, probs=probs, labels=labels, class_names=np.array(names))
        else:
            text = io.TextIOWrapper(file, encoding="utf-8", newline="")
            writer = csv.writer(text)
            writer.writerow(["label", *(f"p_{name}" for name in names)])
            writer.writerows(
                [csv_text(names[label]), *row.astype(str)] for label, row in zip(labels, probs, strict=True)
            )
            text.detach()
